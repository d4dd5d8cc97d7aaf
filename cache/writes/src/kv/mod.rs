//! A KV namespace as files: a file's path is its key, and its content is the value.
//!
//! A value is whole or absent, but a file is written in pieces. So a writer works on a *draft*,
//! which other readers do not see, and which is *published* as the key's value at a sync or once
//! the file is released. A reader keeps the value that it opened, whatever becomes of the key. In a
//! pool, a new file with a temporary name stays *private* to this node for a moment, since it is
//! likely to be renamed.
//!
//! [`NamespaceFiles`] has what is done to whole values and directories, by their paths. [`KvFiles`]
//! serves a mount from that, with the inodes and drafts of its open files. Start with `file.rs`,
//! which follows one open file to its publication, and then `inodes.rs`.

mod body;
mod changes;
mod directories;
mod file;
mod inodes;
mod pooled;
mod pooled_directories;
mod reading;
mod resuming;
mod stashed;
mod store;
mod value;

use std::path::Path;
use std::sync::Arc;

use rustix::io::Errno;
use tierio_folders::spelling::{self, key_of, path_of};
use tierio_index::{KEYS_PER_STEP, KeyIndex, Now, ValueStamp, too_many_namespaces};
use tierio_kv::Kv;
use tierio_local::wire::kv::{MAX_KEY_BYTES, MAX_VALUE_BYTES, check_namespace};
use tierio_policy::{Group, Slot};
use tierio_pool::ReplicatedKv;
use tierio_staging::StagingArea;
use tierio_types::error::{Error, Result};

use crate::WriteArea;
use crate::path_locks::Reach;
use crate::store::{Shape, Space, Stat};
use changes::{disk_error, no_room};
pub use reading::ListingPosition;
pub use store::KvFiles;

struct NamespaceFiles {
    replicated: Arc<ReplicatedKv>,
    /// The KV that `replicated` wraps, which has the index.
    kv: Arc<Kv>,
    staging: Arc<StagingArea>,
    name: String,
    namespace: Group,
    /// No key is evicted, and writers get `ENOSPC` instead.
    keeps: bool,
}

fn text_of(path: &Path) -> Result<&str> {
    let cause =
        "a KV file's name is UTF-8 without control characters; write other keys as hex=00ff";
    spelling::as_text(path).ok_or_else(|| Error::refused(Errno::ILSEQ, cause))
}

fn stat_of(ValueStamp { version, attributes, .. }: ValueStamp, len: usize) -> Stat {
    Stat::new(Shape::File, len as u64, attributes, version)
}

fn stat_of_key(index: &KeyIndex, slot: Slot) -> Stat {
    stat_of(index.stamp(slot), index[slot].len())
}

impl NamespaceFiles {
    async fn open(
        area: &WriteArea,
        replicated: Arc<ReplicatedKv>,
        name: &str,
        keeps: bool,
    ) -> Result<Self> {
        check_namespace(name).map_err(disk_error)?;
        let (kv, staging) = (replicated.local.clone(), area.staging.clone());
        let (namespace, end) = {
            let mut index = kv.index();
            let namespace = index.mount(name, keeps);
            let namespace = namespace.ok_or_else(|| disk_error(too_many_namespaces(name)))?;
            (namespace, index.table().end())
        };
        let files = Self { replicated, kv, staging, name: name.into(), namespace, keeps };
        for start in (0..end).step_by(KEYS_PER_STEP) {
            tokio::task::coop::consume_budget().await;
            let mut index = files.kv.index();
            for slot in (start..end).take(KEYS_PER_STEP) {
                if !index[slot].is_free() && index[slot].namespace == namespace {
                    index.list_key(slot);
                }
            }
        }
        files.restore_directories().await?;
        Ok(files)
    }

    fn address(&self) -> String {
        format!("kv://{}", self.name)
    }

    fn name_of(&self, path: &Path) -> String {
        format!("{}/{}", self.address(), path.display())
    }

    fn check_name(&self, path: &Path) -> Result<()> {
        match key_of(text_of(path)?).len() {
            ..=MAX_KEY_BYTES => Ok(()),
            _ => Err(Errno::NAMETOOLONG.into()),
        }
    }

    async fn await_closings(&self, path: &Path, reach: Reach) {
        let is_there = |other: &Path| {
            if reach == Reach::Tree { other.starts_with(path) } else { other == path }
        };
        self.kv
            .closed_keys
            .wait_for(|namespace, key| {
                namespace == self.name && is_there(Path::new(&*path_of(key)))
            })
            .await;
    }

    fn find(&self, index: &KeyIndex, path: &str) -> Option<Slot> {
        index.find(Some(self.namespace), &key_of(path), Now::read())
    }

    /// The namespace's capacity and free room. Others' values count as free unless pinned.
    fn space_in(&self, index: &KeyIndex) -> Space {
        let own = &index.table().namespaces[self.namespace];
        let left_bytes =
            index.capacity_bytes().saturating_sub(index.pinned_bytes() - own.pinned_bytes);
        let capacity_bytes = left_bytes.min(own.quota_bytes.unwrap_or(usize::MAX)) as u64;
        let reserved_bytes: u64 = index.mounted(self.namespace).reserved.values().sum();
        Space {
            capacity_bytes,
            free_bytes: capacity_bytes.saturating_sub(own.value_bytes as u64 + reserved_bytes),
        }
    }

    fn space(&self) -> Space {
        self.kv.measure_disk();
        self.space_in(&self.kv.index())
    }

    fn has_room_for(&self, index: &KeyIndex, bytes: u64) -> bool {
        !index.mounted(self.namespace).keeps_every_key() || bytes <= self.space_in(index).free_bytes
    }

    /// Checks that a draft of `size` would fit, counting the room that its handle has reserved.
    fn check_room(&self, handle: u64, size: u64) -> Result<()> {
        let mut index = self.kv.index();
        let own_bytes =
            index.mounted_mut(self.namespace).reserved.get(&handle).copied().unwrap_or(0);
        self.has_room_for(&index, size.saturating_sub(own_bytes)).then_some(()).ok_or_else(no_room)
    }

    /// Fails if a draft of that size could not be published, and otherwise keeps its room for it.
    fn reserve_for(&self, handle: u64, path: &str, size: u64) -> Result<()> {
        self.check_value_size(size)?;
        let mut index = self.kv.index();
        index.mounted_mut(self.namespace).reserved.remove(&handle);
        let more_bytes =
            size.saturating_sub(self.find(&index, path).map_or(0, |slot| index[slot].len() as u64));
        if size > self.space_in(&index).capacity_bytes || !self.has_room_for(&index, more_bytes) {
            return Err(no_room());
        }
        index.mounted_mut(self.namespace).reserved.insert(handle, more_bytes);
        Ok(())
    }

    fn end_reservation(&self, handle: u64) {
        self.kv.index().mounted_mut(self.namespace).reserved.remove(&handle);
    }

    fn check_value_size(&self, size: u64) -> Result<()> {
        let limit_bytes = MAX_VALUE_BYTES.min(self.kv.memory_bytes());
        if size <= limit_bytes as u64 {
            return Ok(());
        }
        let cause = format!(
            "the file has {size} bytes, and a value at most {limit_bytes}: 2 GiB, or KV's part of --memory"
        );
        Err(Error::refused(Errno::FBIG, cause))
    }
}

impl Drop for NamespaceFiles {
    fn drop(&mut self) {
        self.kv.index().unmount(self.namespace, self.keeps);
    }
}
