//! KV files that other nodes have written, and sharing those that are written here.

use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use tierio_folders::folders::split;
use tierio_folders::spelling::key_of;
use tierio_index::{KeyIndex, ValueStamp, VersionedValue};
use tierio_io::arena::Lease;
use tierio_local::wire::kv::MAX_KEY_BYTES;
use tierio_policy::Slot;
use tierio_pool::kv::{KeyWrite, PRIVATE_FOR, QueryPurpose, Resolution};
use tierio_types::clock::Instant;
use tierio_types::error::{Error, Result};
use tierio_types::version::{KvVersion, Role};

use super::changes::{disk_error, no_room};
use super::{NamespaceFiles, stat_of};
use crate::attempts::{Attempt, Subject};
use crate::store::{Shape, Stat};

/// How often a read from the pool is tried. It fails if the value was replaced, or its replicas
/// failed, after the version query.
const MAX_PULLS: usize = 8;

fn looks_temporary(path: &str) -> bool {
    let name = split(path).1;
    let mut suffixes = name.split('.').skip(1);
    name.starts_with('.')
        || name.ends_with('~')
        || suffixes.any(|one| {
            ["tmp", "temp", "part", "incomplete"].iter().any(|start| one.starts_with(start))
        })
}

fn stat_elsewhere(found: &VersionedValue) -> Stat {
    stat_of(ValueStamp::of(found), found.value.len)
}

impl NamespaceFiles {
    /// Gives a file that has a new value or name its version, and what the pool is to be told now.
    pub(super) fn note_written(
        &self,
        index: &mut KeyIndex,
        slot: Slot,
        path: &str,
        before: &Resolution,
    ) -> Option<KeyWrite> {
        if self.replicated.pool().is_some() && looks_temporary(path) && !before.may_exist {
            index.versions_mut().renew(slot, Role::Private);
            index.versions_mut().offer_at(slot, Instant::now() + PRIVATE_FOR);
            return None;
        }
        index.versions_mut().clear(slot);
        index.versions_mut().renew(slot, self.replicated.first_role());
        let effect = before.effect_of_put(false, false);
        self.replicated.is_replicated().then(|| self.replicated.owe(index, slot, effect))
    }

    pub(super) async fn query_versions(&self, path: &str) -> Resolution {
        match key_of(path) {
            key if (1..=MAX_KEY_BYTES).contains(&key.len()) => {
                self.replicated.query_key_versions(&self.name, &key, QueryPurpose::Look).await
            }
            _ => Resolution::default(),
        }
    }

    /// The version of the value at `path`, after a query of its versions.
    pub(super) fn version_at(&self, path: &str, query: &Resolution) -> Option<KvVersion> {
        let index = self.kv.index();
        let own = self.find(&index, path).map(|slot| index.versions().tag(slot).version);
        own.or(query.remote.as_ref().map(|remote| remote.found.version))
    }

    /// Whether somebody else has written `version` since the key had `earlier`.
    pub(super) fn is_anothers(
        &self,
        version: Option<KvVersion>,
        earlier: Option<KvVersion>,
    ) -> bool {
        version > earlier && version.is_some_and(|it| !self.kv.index().versions().is_own(it))
    }

    pub(super) async fn aim(&self, attempt: &Attempt, path: &str) -> Result<()> {
        // For a first attempt, the kernel's lookup has just dropped this node's copy if it was old.
        let is_current = !attempt.is_repeated && self.find(&self.kv.index(), path).is_some();
        let query =
            if is_current { Resolution::default() } else { self.query_versions(path).await };
        let version = self.version_at(path, &query);
        attempt.aim_at(Subject::Kv(version), |earlier| {
            matches!(earlier, Subject::Kv(earlier) if self.is_anothers(version, *earlier))
        })
    }

    /// Whether other members have nothing to do with the file for now.
    fn is_new_and_temporary(&self, path: &str) -> bool {
        looks_temporary(path)
            && (self.is_private(path) || self.find(&self.kv.index(), path).is_none())
    }

    pub(super) async fn query_versions_to_publish(&self, path: &str) -> Resolution {
        match self.replicated.pool().is_some() && self.is_new_and_temporary(path) {
            true => Resolution::default(),
            false => {
                self.replicated
                    .query_key_versions(&self.name, &key_of(path), QueryPurpose::Publish)
                    .await
            }
        }
    }

    /// See [`tierio_kv::ClosedKeys`].
    pub(super) async fn announce_closing(&self, handle: u64, path: &str, timeout: Duration) {
        let key = key_of(path);
        self.kv.closed_keys.set(handle, &self.name, &key, timeout);
        if self.replicated.pool().is_some() && !self.is_new_and_temporary(path) {
            self.replicated
                .query_key_versions(&self.name, &key, QueryPurpose::Closing { handle, timeout })
                .await;
        }
    }

    /// Fails if too few members are up for a file to be published.
    pub(super) async fn check_majority(&self) -> Result<()> {
        self.replicated.check_majority().await.map_err(disk_error)
    }

    pub(super) fn is_private(&self, path: &str) -> bool {
        let index = self.kv.index();
        self.find(&index, path).is_some_and(|slot| index.versions().tag(slot).role == Role::Private)
    }

    /// Fetches a file that may be on another node, so that it can be changed here.
    pub(super) async fn fetch_to_change(&self, path: &str) -> Result<()> {
        self.fetch(path).await?.map_or(Ok(()), |_| Err(no_room()))
    }

    pub(super) async fn stat_anywhere(&self, path: &str) -> Option<Stat> {
        if self.replicated.pool().is_none() || path.is_empty() {
            return self.stat_in(&self.kv.index(), path);
        }
        let paths = [path];
        let (file, is_directory) =
            tokio::join!(self.query_versions(path), self.check_directories(&paths));
        let is_unknown = file.is_cut_off && !self.is_private(path);
        let (found, mut index) = (file.remote.map(|remote| remote.found), self.kv.index());
        let mounted = index.mounted_mut(self.namespace);
        if is_directory == [true] && mounted.folders.get(path).is_none() {
            return Some(Stat::new(Shape::Directory, 0, mounted.directory_elsewhere(path), 0));
        }
        let own = self.stat_in(&index, path);
        own.filter(|own| !is_unknown || own.shape == Shape::Directory)
            .or_else(|| found.as_ref().map(stat_elsewhere))
    }

    /// Makes this node's copy the newest. Gives the file if that was fetched but cannot be kept.
    pub(super) async fn fetch(&self, path: &str) -> Result<Option<(Stat, Arc<Lease>)>> {
        let Some(pool) = self.replicated.pool().filter(|_| !self.is_private(path)) else {
            return Ok(None);
        };
        for _ in 0..MAX_PULLS {
            let remote = match self.query_versions(path).await {
                Resolution { is_cut_off: true, .. } => return Err(Errno::NOENT.into()),
                Resolution { remote: None, .. } => return Ok(None),
                Resolution { remote: Some(remote), .. } => remote,
            };
            if self.find(&self.kv.index(), path).is_some() {
                return Ok(None);
            }
            let (key, found) = (key_of(path), &remote.found);
            self.check_value_size(found.value.len as u64)?;
            let Some(value) = self.replicated.pull_value(&self.name, &key, &remote).await else {
                continue;
            };
            pool.kv_hits.add(1);
            let has_room = |index: &KeyIndex| self.has_room_for(index, found.value.len as u64);
            let (value, is_kept) =
                self.replicated.keep_spare(&self.name, &key, &remote, value, has_room).await;
            return Ok((!is_kept).then(|| (stat_elsewhere(found), value)));
        }
        Err(Error::refused(Errno::IO, "the file cannot be had from the pool, or memory is full"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frameworks_temporary_names_are_told_from_their_final_ones() {
        for path in
            ["a/b.tmp", "b.bin.tmp.123", "b.tmp_7", ".b.Xa12", "b~", "b.incomplete", "b.part"]
        {
            assert!(looks_temporary(path), "{path}");
        }
        for path in ["a.tmp/b.bin", "tmp", "b.safetensors", ".cache/b.data"] {
            assert!(!looks_temporary(path), "{path}");
        }
    }
}
