//! Markers that tell any node of a directory, whose keys may all be elsewhere.
//!
//! A marker is an empty value in a namespace that no client can name. Losing one hides the
//! directory from nodes that have nothing in it, until a write to it or a listing of its parent.

use std::collections::BTreeSet;
use std::sync::Arc;

use tierio_folders::spelling::path_of;
use tierio_index::{Now, Parent, ValueInfo, VersionedValue};
use tierio_local::wire::tenant::split_stored_name;
use tierio_types::version::Role;

use super::ReplicatedKv;
use super::copies::adopt;
use super::{Effect, QueryPurpose};

pub const DIRECTORIES: &str = "\0directories";

pub type Marker = [u8; 16];

pub fn marker_of(namespace: &str, directory: &str) -> Marker {
    tierio_types::object::ObjectId::of(&[namespace.as_bytes(), directory.as_bytes()]).0
}

impl ReplicatedKv {
    pub(super) async fn announce_directories_of(
        self: &Arc<Self>,
        namespace: &str,
        keys: Vec<&[u8]>,
    ) {
        let mut markers = BTreeSet::new();
        // A tenant's namespace cannot be mounted.
        let is_mountable = namespace != DIRECTORIES && split_stored_name(namespace).0.is_none();
        for key in keys.into_iter().filter(|_| is_mountable && self.pool().is_some()) {
            let path = path_of(key);
            for (end, _) in path.rmatch_indices('/') {
                if !markers.insert(marker_of(namespace, &path[..end])) {
                    break;
                }
            }
        }
        self.announce(markers.into_iter().collect()).await;
    }

    pub async fn announce(self: &Arc<Self>, markers: Vec<Marker>) {
        let Some(replicator) = self.replicator.get().filter(|_| !markers.is_empty()) else {
            return;
        };
        let keys: Vec<_> = markers.iter().map(|marker| &marker[..]).collect();
        let resolutions = self.query(DIRECTORIES, &keys, QueryPurpose::Put, true).await;
        let mut writes = Vec::new();
        for (key, _) in keys.into_iter().zip(resolutions).filter(|(_, one)| one.remote.is_none()) {
            {
                let mut index = self.local.index();
                let own = index.find_named(DIRECTORIES, key, Now::read());
                if let Some(slot) =
                    own.filter(|&slot| index.versions().tag(slot).role != Role::Spare)
                {
                    index.note_put(slot);
                    continue;
                }
            }
            let Some(empty) = self.local.allocate(0).await else { break };
            let mut index = self.local.index();
            let value = ValueInfo { len: 0, expires_at_ms: None, file: None };
            let found = VersionedValue { version: index.versions_mut().next_version(), value };
            if let Ok(slot) =
                adopt(&mut index, DIRECTORIES, key, &found, empty, Role::Owed, Parent::None)
            {
                writes.push(self.owe(&mut index, slot, Effect::Adds));
            }
        }
        // All markers are alike, so they outdate nothing and there is no change to fail.
        let _ = replicator.share(DIRECTORIES, &writes, None).await;
    }
}
