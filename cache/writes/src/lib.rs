//! Files that are being written, and the stores that a writable mount keeps them in.
//!
//! The FUSE layer sees a [`Store`], and there are two. [`OriginFiles`] makes an origin behave as a
//! local disk: it keeps a working copy of each open file, and uploads in an order that leaves the
//! origin usable if the machine is lost. [`KvFiles`] shows a KV namespace as files, whose values
//! appear whole or not at all.
//!
//! Both keep unfinished bytes in the node's one [`WriteArea`], in memory or in the cache directory,
//! within the same budgets as cached data. Start with the trait [`Store`], then the module
//! `origin`.

mod attempts;
mod inherited_names;
mod inodes;
mod kv;
mod live_names;
mod origin;
mod path_locks;
mod store;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use tierio_files::View;
use tierio_io::stash::Stash;
use tierio_kv::Kv;
use tierio_local::report::{OwedStats, OwedTo};
use tierio_staging::StagingArea;
pub use tierio_staging::{Allocation, InheritedBytes, copy_open_bytes, holds_owed_files};
use tierio_store::mirror::Mirrors;

pub use attempts::{Attempt, Attempts};
pub use inodes::{InodeId, number_for};
pub use kv::KvFiles;
pub use live_names::{LiveNames, Paths};
pub use origin::OriginFiles;
use origin::WriteJournal;
pub use store::{
    Caching, Close, Creation, Found, Intent, Name, Names, OpenFile, OpenFiles, Position, Shape,
    Space, Stat, Store,
};

/// The room for files that are being written, and the journal of pending uploads.
pub struct WriteArea {
    staging: Arc<StagingArea>,
    journal: WriteJournal,
}

impl WriteArea {
    /// Blocks while it reads the journal, and fails only if that has a newer format.
    pub fn recover(
        cache_dir: &Path,
        kv: Arc<Kv>,
        disk: Option<Arc<Mirrors>>,
        stash: Stash,
    ) -> io::Result<Arc<Self>> {
        let staging = StagingArea::new(cache_dir, kv, disk, stash);
        Ok(Arc::new(Self { journal: WriteJournal::recover(&staging)?, staging }))
    }

    /// The number by which the stash names this process's arena.
    pub fn arena_id(&self) -> u64 {
        self.staging.arena_id
    }

    /// Takes over the bytes of the predecessor's open files, before any mount is opened. `arenas`
    /// are from [`copy_open_bytes`]. What no store has resumed goes when the result is dropped.
    pub fn inherit_bytes(&self, arenas: HashMap<u64, File>) -> InheritedBytes {
        InheritedBytes::take(self.staging.clone(), arenas)
    }

    pub fn owed(&self) -> OwedStats {
        self.journal.stats()
    }

    pub fn owed_to(&self, view: &View) -> OwedTo {
        self.journal.account(&view.home(), &view.stats().name).stats()
    }
}
