//! A namespace as files: a file's path is its key, and its content the value.

mod changes;
mod directories;
mod folders;
mod index;
mod pooled;
mod pooled_directories;
mod reading;
mod spelling;
mod value;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rustix::io::Errno;
use tierio_transports::wire::kv::{MAX_KEY_BYTES, MAX_VALUE_BYTES, check_namespace};

use super::entry::Now;
use super::namespaces::too_many_namespaces;
use super::policy::{Group, Slot};
use super::state::State;
use super::{KEYS_PER_STEP, Kv};
use crate::attributes::Change;
use crate::entry::Access;
use crate::error::{Error, Result};
use crate::staging::{Stage, Staging};
use crate::store::{Cursor, Names, Opened, Publication, Rejected, Shape, Space, Stat, Store};
use crate::tiers::Cache;
use changes::{disk_error, no_room};
pub use index::FileIndex;
use spelling::key_of;
pub use spelling::path_of;

pub struct KvFiles {
    kv: Arc<Kv>,
    staging: Arc<Staging>,
    name: String,
    namespace: Group,
    /// No key is evicted, and writers get `ENOSPC` instead.
    keeps: bool,
    /// For directories alone, which change only when they go with their last key.
    ttl: Duration,
}

fn text_of(path: &Path) -> Result<&str> {
    let cause =
        "a KV file's name is UTF-8 without control characters; write other keys as hex=00ff";
    spelling::as_text(path).ok_or_else(|| Error::refused(Errno::ILSEQ, cause))
}

fn not_a_value() -> Error {
    Error::refused(Errno::PERM, "a KV namespace holds only files and directories")
}

impl KvFiles {
    pub async fn open(cache: &Cache, name: &str, keeps: bool, ttl: Duration) -> Result<Self> {
        check_namespace(name).map_err(disk_error)?;
        let (kv, staging) = (cache.kv.clone(), cache.staging.clone());
        let (namespace, end) = {
            let mut state = kv.state.lock();
            let namespace = state.table.namespaces.find_or_add(name);
            let namespace = namespace.ok_or_else(|| disk_error(too_many_namespaces()))?;
            state.mount(namespace, keeps);
            (namespace, state.table.end())
        };
        let files = Self { kv, staging, name: name.into(), namespace, keeps, ttl };
        for start in (0..end).step_by(KEYS_PER_STEP) {
            tokio::task::coop::consume_budget().await;
            let mut state = files.kv.state.lock();
            for slot in (start..end).take(KEYS_PER_STEP) {
                if !state.table[slot].is_free() && state.table[slot].namespace == namespace {
                    state.list_key(slot);
                }
            }
        }
        Ok(files)
    }

    pub fn address(&self) -> String {
        format!("kv://{}", self.name)
    }

    fn find(&self, state: &State, path: &str) -> Option<Slot> {
        state.find(Some(self.namespace), &key_of(path), Now::read())
    }

    /// What other namespaces have can be evicted, unless it is pinned.
    fn space_in(&self, state: &State) -> Space {
        let own = &state.table.namespaces[self.namespace];
        let left_bytes = state.capacity_bytes().saturating_sub(state.pins.bytes - own.pinned_bytes);
        let capacity_bytes = left_bytes.min(own.quota_bytes.unwrap_or(usize::MAX)) as u64;
        Space { capacity_bytes, free_bytes: capacity_bytes.saturating_sub(own.value_bytes as u64) }
    }

    fn has_room_for(&self, state: &State, bytes: u64) -> bool {
        state.files.mounted[&self.namespace].keepers == 0
            || bytes <= self.space_in(state).free_bytes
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

impl Drop for KvFiles {
    fn drop(&mut self) {
        self.kv.state.lock().unmount(self.namespace, self.keeps);
    }
}

#[async_trait]
impl Store for KvFiles {
    fn hides_drafts(&self) -> bool {
        true
    }

    fn has_links(&self) -> bool {
        false
    }

    fn directory_ttl(&self) -> Duration {
        self.ttl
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

    fn check_size(&self, size: u64) -> Result<()> {
        self.has_room_for(&self.kv.state.lock(), size).then_some(()).ok_or_else(no_room)
    }

    fn space(&self) -> Space {
        self.kv.disk().iter().for_each(|disk| _ = self.kv.measure_disk(disk));
        self.space_in(&self.kv.state.lock())
    }

    fn stage(&self) -> Stage {
        Stage::in_memory(&self.staging)
    }

    async fn stat(&self, path: &Path) -> Result<Option<Stat>> {
        let Some(path) = spelling::as_text(path) else { return Ok(None) };
        Ok(self.stat_anywhere(path).await)
    }

    async fn list(&self, directory: &Path, from: Option<Cursor>) -> Result<Names> {
        Ok(match self.kv.pool() {
            Some(pool) => self.list_pool(pool, text_of(directory)?).await,
            None => self.list_page(text_of(directory)?, from),
        })
    }

    async fn open(&self, path: &Path) -> Result<Option<Opened>> {
        self.open_value(text_of(path)?).await
    }

    async fn publish(&self, file: Publication<'_>) -> std::result::Result<Opened, Rejected> {
        self.publish_file(file).await
    }

    async fn sync(&self, _path: &Path, _shape: &Shape) -> Result<()> {
        self.make_last(true).await
    }

    async fn make(&self, path: &Path, shape: Shape, access: Access) -> Result<Stat> {
        if shape != Shape::Directory {
            return Err(not_a_value());
        }
        self.make_directory(text_of(path)?, access).await
    }

    async fn link(&self, _from: &Path, _to: &Path) -> Result<Stat> {
        Err(not_a_value())
    }

    async fn remove(&self, path: &Path, is_directory: bool) -> Result<()> {
        match is_directory {
            true => self.remove_directory(text_of(path)?).await,
            false => self.remove_file(text_of(path)?).await,
        }
    }

    async fn rename(&self, from: &Path, to: &Path, may_replace: bool) -> Result<()> {
        self.rename_file(text_of(from)?, text_of(to)?, may_replace).await
    }

    async fn change(&self, path: &Path, change: &Change) -> Result<Stat> {
        self.change_attributes(text_of(path)?, change).await
    }
}
