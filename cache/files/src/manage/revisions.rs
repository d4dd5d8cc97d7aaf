//! Which revision each file was pinned for.
//!
//! Revisions of a model share files, and a branch or tag moves on. So only this record lets `unpin`
//! and `evict` find what an address once stood for, and spare what another revision still needs. The
//! pins themselves are the disk tier's, and outlast the loss of this record.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tierio_io::on_thread;
use tierio_types::notes::Format;
use tierio_types::object::{Object, ObjectId};

use super::patterns::NameFilter;
use crate::file_tier::FileTier;

const FORMAT: Format = Format { magic: b"TIOREVS\x01", max_bytes: 1 << 30 };

pub type Objects = HashMap<ObjectId, Arc<Object>>;

/// An address of a hub or a registry that a command names, with the files that it has now.
#[derive(Clone, Serialize, Deserialize)]
pub struct Revision {
    pub address: String,
    /// The name under which those files are cached, from which patterns count.
    pub top: String,
    pub files: Vec<ObjectId>,
}

#[derive(Default, Serialize, Deserialize)]
struct PinnedRevision {
    top: String,
    /// Each with whether it is still pinned for this revision. The others are kept for `evict`.
    files: HashMap<ObjectId, (Arc<Object>, bool)>,
}

type ByAddress = BTreeMap<String, PinnedRevision>;

pub struct PinnedRevisions {
    path: PathBuf,
    local: Arc<FileTier>,
    changing: tokio::sync::Mutex<()>,
}

impl PinnedRevisions {
    pub fn new(path: PathBuf, local: Arc<FileTier>) -> Self {
        Self { path, local, changing: Default::default() }
    }

    async fn read(&self) -> ByAddress {
        let path = self.path.clone();
        on_thread(move || Ok(FORMAT.read(&path))).await.ok().flatten().unwrap_or_default()
    }

    async fn change(&self, change: impl FnOnce(&mut ByAddress)) {
        let _turn = self.changing.lock().await;
        let (mut all, path) = (self.read().await, self.path.clone());
        change(&mut all);
        all.retain(|_, revision| {
            revision
                .files
                .retain(|&id, _| self.local.is_pinned(id) || self.local.cached_bytes(id) > 0);
            !revision.files.is_empty()
        });
        let saving = move || match all.is_empty() {
            true => std::fs::remove_file(path),
            false => Ok(_ = FORMAT.write(&path, &all)),
        };
        let _ = on_thread(saving).await;
    }

    pub async fn has(&self, address: &str) -> bool {
        self.read().await.contains_key(address)
    }

    pub async fn note_pinned(&self, revisions: &[Revision], objects: &Objects) {
        self.change(|all| {
            for Revision { address, top, files } in revisions {
                let pinned = all.entry(address.clone()).or_default();
                pinned.top.clone_from(top);
                let files = files.iter().filter_map(|id| objects.get(id));
                pinned.files.extend(files.map(|object| (object.id, (object.clone(), true))));
            }
        })
        .await
    }

    /// Without `revisions` the files were named as such, and then no revision keeps them.
    pub async fn note_unpinned(&self, revisions: &[Revision], objects: &Objects) {
        self.change(|all| {
            let named =
                all.iter_mut().filter(|it| revisions.is_empty() || is_among(it.0, revisions));
            for (id, (_, is_pinned)) in named.flat_map(|(_, revision)| &mut revision.files) {
                *is_pinned &= !objects.contains_key(id);
            }
        })
        .await
    }

    /// The files that `revisions` had when they were pinned.
    pub async fn files_of(&self, revisions: &[Revision], filter: &NameFilter) -> Objects {
        let mut objects = Objects::new();
        for (_, PinnedRevision { top, files }) in
            self.read().await.into_iter().filter(|it| is_among(&it.0, revisions))
        {
            let files = files.into_iter().map(|(id, (object, _))| (id, object));
            objects.extend(files.filter(|(_, it)| filter.admits(top.as_ref(), it.name.as_ref())));
        }
        objects
    }

    /// Leaves out the files that are pinned for a revision other than `revisions`.
    pub async fn without_others(&self, revisions: &[Revision], mut objects: Objects) -> Objects {
        let all = self.read().await;
        let others = all.iter().filter(|it| !revisions.is_empty() && !is_among(it.0, revisions));
        for (&id, (_, is_pinned)) in others.flat_map(|(_, revision)| &revision.files) {
            if *is_pinned && self.local.is_pinned(id) {
                objects.remove(&id);
            }
        }
        objects
    }
}

fn is_among(address: &str, revisions: &[Revision]) -> bool {
    revisions.iter().any(|revision| revision.address == address)
}
