//! Publishing, renaming, removing and changing KV files.

use std::sync::Arc;

use chrono::{TimeDelta, Utc};
use rustix::io::Errno;
use tierio_folders::spelling::key_of;
use tierio_index::{KeyIndex, Need, Now, OwnPins, Parent};
use tierio_io::arena::{Draft, Lease};
use tierio_kv::ChangeMark;
use tierio_local::wire::kv::Refusal;
use tierio_policy::Slot;
use tierio_pool::kv::{KeyWrite, ReplicatedKv, Resolution};
use tierio_types::attributes::{self, Attributes};
use tierio_types::error::{Error, Result};
use tierio_types::version::{KvVersion, Role};

use super::stashed::MovingValue;
use super::value::Pin;
use super::{NamespaceFiles, stat_of_key};
use crate::store::{Shape, Stat};

/// A value this young that nobody has flushed is promised to no one, so its rename need not wait.
const UNPROMISED_FOR: TimeDelta = TimeDelta::seconds(1);

struct StoredFile {
    stat: Stat,
    pin: Pin,
    replaces_flushed: bool,
    change: Option<KeyWrite>,
}

pub fn no_room() -> Error {
    let cause = "no room for the file, and nothing may be evicted; delete files, or raise the quota, --disk or --memory";
    Error::refused(Errno::NOSPC, cause)
}

pub fn disk_error(refusal: Refusal) -> Error {
    Error::refused(Errno::IO, refusal.cause())
}

/// Whether a program may count on the file to survive a crash.
fn is_promised(index: &KeyIndex, slot: Slot) -> bool {
    index.is_flushed(slot) || Utc::now() - index.stamp(slot).attributes.changed > UNPROMISED_FOR
}

impl NamespaceFiles {
    /// Stores the file as a value. Returns its bytes for further reads, even if that has failed.
    pub(super) async fn publish(
        &self,
        handle: u64,
        path: &str,
        value: Draft,
        attributes: Attributes,
        must_last: bool,
    ) -> (Arc<Lease>, Option<Pin>, Result<Stat>) {
        let before = self.query_versions_to_publish(path).await;
        let mark = self.kv.change_mark();
        let (value, stored) = self.set_file(handle, path, value, attributes, &before);
        self.kv.wake_writer_for_file();
        let (outcome, pin) = match stored {
            Some(StoredFile { stat, pin, replaces_flushed, change }) => {
                // The pool's journal must not say that the old value has gone before it has.
                if replaces_flushed && (!must_last || change.is_some()) {
                    self.outlast_formers().await;
                }
                let lasting = async {
                    self.share(change).await?;
                    if must_last {
                        self.flush().await?;
                    }
                    self.make_last(mark).await.map(|()| stat)
                };
                (lasting.await, Some(pin))
            }
            None => (Err(no_room()), None),
        };
        (value.into(), pin, outcome)
    }

    fn set_file(
        &self,
        handle: u64,
        path: &str,
        mut value: Draft,
        attributes: Attributes,
        before: &Resolution,
    ) -> (Lease, Option<StoredFile>) {
        value.clear_padding();
        let (key, now, len) = (key_of(path), Now::read(), value.bytes());
        let mut index = self.kv.index();
        index.mounted_mut(self.namespace).reserved.remove(&handle);
        let existing = index.find_to_replace(&self.name, &key, now);
        let need = Need { spared: [existing, None], ..Need::plain(now) };
        let more_bytes = len.saturating_sub(existing.map_or(0, |slot| index[slot].len()));
        let admitted = (self.has_room_for(&index, more_bytes as u64))
            .then(|| index.admit(&self.name, &key, len, Parent::None, need));
        let Some(slot) = admitted.flatten() else {
            self.kv.events.refused_puts.add(1);
            return (value.into_lease(), None);
        };
        let replaces_flushed = existing.is_some_and(|slot| index.is_flushed(slot));
        let formers = if replaces_flushed { index.take_formers(slot) } else { Vec::new() };
        index.set_value(slot, value, None);
        index.keep_formers(slot, formers);
        index.set_attributes(slot, |own| *own = Attributes { changed: own.changed, ..attributes });
        index.mounted_mut(self.namespace).folders.touch_parent_of(path);
        self.kv.events.puts.add(1);
        let mut pins = OwnPins::default();
        index.pin(slot, &mut pins);
        let value = index.lend(slot).expect("it has just been put in memory");
        (
            value,
            Some(StoredFile {
                stat: stat_of_key(&index, slot),
                pin: Pin(self.kv.clone(), pins),
                replaces_flushed,
                change: self.note_written(&mut index, slot, path, before),
            }),
        )
    }

    /// Waits until the new value is on the disk, so that the one it replaced can go. If the disk
    /// refuses it, a restart loses the file, as it would a put.
    async fn outlast_formers(&self) {
        self.kv.write_and_sync().await;
    }

    async fn share(&self, write: Option<KeyWrite>) -> Result<()> {
        self.replicated.share(&self.name, write.into_iter().collect()).await.map_err(disk_error)
    }

    pub(super) async fn flush(&self) -> Result<()> {
        self.replicated.flush_for(None).await.map_err(disk_error)
    }

    /// Makes sure that the values replaced since `mark` never come back.
    async fn make_last(&self, mark: ChangeMark) -> Result<()> {
        self.kv.make_changes_last(mark).await.map_err(disk_error)
    }

    /// Gives `None` if this node has no value at `from`, and so has none to lose.
    pub(super) fn describe_moving(
        &self,
        from: &str,
        replaced: Option<KvVersion>,
    ) -> Option<MovingValue> {
        let index = self.kv.index();
        let slot = self.find(&index, from)?;
        let Stat { size, attributes, .. } = stat_of_key(&index, slot);
        let modified = index.has_own_stamp(slot).then(|| attributes.modified.into());
        Some(MovingValue { from: from.into(), size, modified, replaced })
    }

    /// `before` is the caller's query of the versions at `to`.
    pub(super) async fn rename_file(
        &self,
        from: &str,
        to: &str,
        may_replace: bool,
        before: &Resolution,
    ) -> Result<()> {
        if self.replicated.pool().is_some() && !self.is_private(from) {
            self.fetch_to_change(from).await?;
        }
        if !may_replace && before.remote.is_some() {
            return Err(Errno::EXIST.into());
        }
        let mark = self.kv.change_mark();
        let (must_last, change, deletion) = {
            let (mut index, key) = (self.kv.index(), key_of(to));
            let slot = self.find(&index, from).ok_or(Errno::NOENT)?;
            let target = index.find_to_replace(&self.name, &key, Now::read());
            let must_last =
                is_promised(&index, slot) || target.is_some_and(|slot| index.is_flushed(slot));
            let mut formers = Vec::new();
            match target {
                Some(_) if !may_replace => return Err(Errno::EXIST.into()),
                Some(target) if target == slot => return Ok(()),
                Some(target) => {
                    formers.extend(must_last.then(|| index.take_formers(target)));
                    index.remove(target);
                }
                None => {}
            }
            let folders = &mut index.mounted_mut(self.namespace).folders;
            [from, to].into_iter().for_each(|path| folders.touch_parent_of(path));
            index.rename(slot, &key, must_last);
            index.keep_formers(slot, formers.into_iter().flatten().collect());
            let is_shared =
                self.replicated.is_replicated() && index.versions().tag(slot).role != Role::Private;
            let deletion = is_shared.then(|| ReplicatedKv::deletion(&mut index, &key_of(from)));
            (must_last, self.note_written(&mut index, slot, to, before), deletion)
        };
        self.kv.wake_writer_for_labels();
        if must_last {
            self.outlast_formers().await;
        }
        let shared = self.share(change).await;
        if deletion.is_some() {
            // The old name's replicas may have the only copies that are on a disk.
            self.replicated.flush_without_telling().await;
        }
        shared.and(self.share(deletion).await)?;
        self.make_last(mark).await
    }

    pub(super) async fn remove_file(&self, path: &str) -> Result<()> {
        let mark = self.kv.change_mark();
        if self.replicated.is_replicated() && !self.is_private(path) {
            self.kv.index().mounted_mut(self.namespace).folders.touch_parent_of(path);
            let deleted = self.replicated.delete_in_pool(&self.name, &[&key_of(path)]).await;
            if deleted.map_err(disk_error)? == [false] {
                return Err(Errno::NOENT.into());
            }
        } else {
            let mut index = self.kv.index();
            let slot = self.find(&index, path).ok_or(Errno::NOENT)?;
            index.mounted_mut(self.namespace).folders.touch_parent_of(path);
            index.remove(slot);
        }
        self.make_last(mark).await
    }

    pub(super) async fn change_attributes(
        &self,
        path: &str,
        change: &attributes::Change,
    ) -> Result<Stat> {
        if self.replicated.pool().is_some() && !self.is_private(path) {
            match self.stat_anywhere(path).await.ok_or(Errno::NOENT)?.shape {
                Shape::Directory => {
                    _ = self.kv.index().mounted_mut(self.namespace).folders.get_or_add(path)
                }
                _ => self.fetch_to_change(path).await?,
            }
        }
        let (stat, shared) = {
            let (mut index, mut shared) = (self.kv.index(), None);
            if let Some(folder) = index.mounted_mut(self.namespace).folders.get_mut(path) {
                folder.attributes.apply(change);
            } else if let Some(slot) = self.find(&index, path) {
                index.set_attributes(slot, |attributes| attributes.apply(change));
                // Backends set the time of access at every hit, and that alone is not worth a
                // record.
                if *change
                    != (attributes::Change { accessed: change.accessed, ..Default::default() })
                {
                    index.relabel(slot);
                    self.kv.wake_writer_for_labels();
                    if self.replicated.is_replicated()
                        && index.versions().tag(slot).role != Role::Private
                    {
                        shared = Some(self.replicated.owe_attributes(&mut index, slot));
                    }
                }
            }
            (self.stat_in(&index, path), shared)
        };
        if shared.is_some() {
            // The journal is about to void the version that the file's record still has.
            self.outlast_formers().await;
        }
        self.share(shared).await?;
        let stat = stat.ok_or(Errno::NOENT)?;
        if stat.shape == Shape::Directory
            && (change.mode.is_some() || change.uid.or(change.gid).is_some())
        {
            self.save_access_around(path).await;
        }
        Ok(stat)
    }
}
