//! Staging: where a file's bytes are while it is written, and until its origin has them.
//!
//! A [`Stage`] is the bytes of one such file. In memory it uses KV's heap, so that a KV file
//! becomes a value without a copy. It *spills* to the cache directory's `writes` when it grows
//! large or memory is crowded, and an origin's file starts there if it can. On the disk it is
//! *charged* to the [`StagingBudget`] that cached files use too: a writer evicts those, then waits for
//! uploads to free room, and only then gets `ENOSPC`.
//!
//! A [`WorkingCopy`] is the stage of an origin's file. A [`Snapshot`] of it keeps its bytes for an
//! upload while the writer goes on. Start with [`Stage::write`].

mod budget;
mod content;
mod data_file;
mod in_memory;
mod on_disk;
mod stage;
mod stashed;
mod working_copy;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tierio_io::anchor::Anchor;
use tierio_io::arena::Lease;
use tierio_io::stash::{Stash, StashEntry};
use tierio_kv::Kv;
use tierio_store::mirror::Mirrors;
use tokio::runtime::Handle;

use budget::StagingBudget;
pub use budget::{Moving, Phase};
pub use content::Content;
pub use data_file::{OWED, STAGED};
pub use in_memory::HeldMemory;
pub use stage::{Allocation, Stage};
pub use stashed::{InheritedBytes, copy_open_bytes, inherited_sizes};
pub use working_copy::{Snapshot, WorkingCopy};

const FOLDER: &str = "writes";

pub struct StagingArea {
    kv: Arc<Kv>,
    folder: Option<Anchor>,
    /// The disk budget, which a node without a disk lacks.
    pub budget: Option<Arc<StagingBudget>>,
    held_bytes: AtomicUsize,
    runtime: Handle,
    pub stash: Stash,
    /// Tells this process's arena from those of its predecessors.
    pub arena_id: u64,
}

impl StagingArea {
    pub fn new(
        cache_dir: &Path,
        kv: Arc<Kv>,
        disk: Option<Arc<Mirrors>>,
        stash: Stash,
    ) -> Arc<Self> {
        let folder = Anchor::open(&cache_dir.join(FOLDER)).ok();
        let budget = disk.filter(|_| folder.is_some()).map(StagingBudget::new);
        let (runtime, arena_id) = (Handle::current(), fastrand::u64(..));
        Arc::new(Self { kv, folder, budget, held_bytes: 0.into(), runtime, stash, arena_id })
    }

    /// Says where an open value lies. The entry must be dropped before the lease.
    pub fn stash_value(&self, id: u64, value: &Lease) -> StashEntry {
        let bytes = stashed::StashedBytes { id, in_memory: Some((self.arena_id, value.runs())) };
        self.stash.add_with(&bytes, [value.bytes() as u64; 2])
    }

    pub fn folder(&self) -> PathBuf {
        // Without a folder this gives a path under which nothing can be created.
        self.folder.as_ref().map_or_else(|| "/dev/null".into(), Anchor::path)
    }

    pub fn path_of(&self, id: u64, extension: &str) -> PathBuf {
        self.folder().join(format!("{id:016x}.{extension}"))
    }

    pub fn has_working_disk(&self) -> bool {
        self.budget.as_ref().is_some_and(|budget| budget.disk.takes_writes())
    }

    pub fn memory_bytes(&self) -> usize {
        self.kv.memory_bytes()
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes.load(Ordering::Relaxed)
    }

    /// What files on their way to an origin could have in all, and what they have.
    pub fn room_bytes(&self) -> (u64, u64) {
        match &self.budget {
            Some(budget) => budget.disk.staging_bytes(),
            None => (self.memory_bytes() as u64, self.held_bytes() as u64),
        }
    }

    /// Open files leave half of KV's memory to the cache, if they have a disk to go to.
    pub fn should_spill(&self, more_bytes: usize) -> bool {
        self.held_bytes() + more_bytes > self.memory_bytes() / 2 && self.has_working_disk()
    }
}

/// Whether the cache directory has pending uploads, for a command that has no node to ask.
pub fn holds_owed_files(cache_dir: &Path) -> bool {
    let mut files = cache_dir.join(FOLDER).read_dir().into_iter().flatten().flatten();
    files.any(|file| file.path().extension().is_some_and(|extension| extension == OWED))
}

/// Runs a call that waits for a disk. It yields first, since a request starts out on one of the
/// few threads that take the kernel's requests.
pub async fn blocking<T>(call: impl FnOnce() -> T) -> T {
    tokio::task::yield_now().await;
    tokio::task::block_in_place(call)
}
