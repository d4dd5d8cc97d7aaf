//! Page locks that outlast this process.
//!
//! The kernel goes on serving a mirror by passthrough after a crash or an upgrade, but a process's
//! own locks end with it. So a mirror is given to the kernel only once the node's supervisor has
//! locked its checked pages too, and the next process takes that lock over.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tierio_io::stash::{Stash, StashEntry, Stashed};
use tierio_types::object::Object;

use super::Stamp;

/// Another process, which locks pages for this one and for its successors.
#[async_trait]
pub trait PageKeeper: Send + Sync {
    /// Returns whether the whole file was in the page cache, and is now locked there.
    async fn lock(&self, id: u64, file: &File) -> io::Result<bool>;

    fn unlock(&self, id: u64);
}

/// Says that the keeper has had a mirror's pages locked ever since they were checked.
#[derive(Serialize, Deserialize)]
pub(super) struct StashedPages {
    pub id: u64,
    pub object: Object,
    pub serial: u64,
    pub stamp: Stamp,
}

impl Stashed for StashedPages {
    const KIND: [u8; 8] = *b"pages   ";
}

#[derive(Clone)]
pub struct PageKeeping {
    pub keeper: Arc<dyn PageKeeper>,
    pub stash: Stash,
}

/// One of the keeper's locks, until it is dropped.
pub(super) struct KeptPages {
    keeper: Arc<dyn PageKeeper>,
    id: u64,
    entry: Option<StashEntry>,
}

impl PageKeeping {
    pub(super) async fn lock(
        &self,
        file: &File,
        pages: StashedPages,
    ) -> io::Result<Option<KeptPages>> {
        let mut kept = KeptPages { keeper: self.keeper.clone(), id: pages.id, entry: None };
        Ok(self.keeper.lock(pages.id, file).await?.then(|| {
            kept.entry = Some(self.stash.add(&pages));
            kept
        }))
    }

    /// For a process without a disk tier, which cannot tell when the locks may end.
    pub fn leave_to_successor(&self) {
        std::mem::forget(self.stash.take::<StashedPages>());
    }

    /// Takes over the locks of the keeper's `files`, and ends those that no reader can rely on.
    pub(super) fn inherit(
        &self,
        mut files: HashMap<u64, File>,
    ) -> Vec<(KeptPages, File, StashedPages)> {
        let take = |(entry, pages): (StashEntry, StashedPages)| {
            let file = files.remove(&pages.id)?;
            let kept = KeptPages { keeper: self.keeper.clone(), id: pages.id, entry: Some(entry) };
            Some((kept, file, pages))
        };
        let taken = self.stash.take().into_iter().filter_map(take).collect();
        files.into_keys().for_each(|id| self.keeper.unlock(id));
        taken
    }
}

impl Drop for KeptPages {
    fn drop(&mut self) {
        drop(self.entry.take());
        self.keeper.unlock(self.id);
    }
}
