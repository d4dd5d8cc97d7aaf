//! Building the index from what a start finds on the disk.

use std::fs::Metadata;
use std::io;
use std::sync::Arc;

use tierio_types::object::Object;

use super::Stamp;
use super::files::{Mirror, MirrorFiles, ScannedMirrors};
use super::format::Map;
use super::index::MirrorIndex;
use super::pack_format::PackEntry;
use crate::health::Health;

#[derive(Default)]
pub struct Recovery {
    pub index: MirrorIndex,
    /// The pinned files whose mirrors were damaged.
    pub lost_pins: Vec<Object>,
    /// The entries of packed files that are cached elsewhere too, which are still to be erased.
    pub doubles: Vec<(Arc<Mirror>, PackEntry)>,
}

impl Recovery {
    pub fn scan(files: &MirrorFiles, health: &Health) -> io::Result<Self> {
        let (mut found, mut packs) = (Self::default(), Vec::new());
        files.scan(|scanned| match scanned {
            ScannedMirrors::Mirror { mirror, map, data } => {
                if !found.add_mirror(mirror.clone(), *map, data, health) {
                    files.remove(&mirror);
                }
            }
            ScannedMirrors::Pack { pack, map, is_whole } => {
                if !is_whole {
                    health.found_damage("a pack's map");
                }
                packs.push((pack, map));
            }
            ScannedMirrors::Unreadable => health.found_damage("a mirror's map"),
        })?;
        // Packs come last, since a file that has a mirror too may be pinned there.
        for (pack, map) in packs {
            match found.index.get(map.id).is_none().then(|| found.index.add_pack(&pack, map)) {
                Some((doubles, false)) => {
                    found.doubles.extend(doubles.into_iter().map(|entry| (pack.clone(), entry)));
                }
                _ => files.remove(&pack),
            }
        }
        Ok(found)
    }

    /// Returns whether the mirror is kept.
    fn add_mirror(
        &mut self,
        mirror: Arc<Mirror>,
        map: Map,
        data: io::Result<Metadata>,
        health: &Health,
    ) -> bool {
        if self.index.get(map.object.id).is_some() {
            return false;
        }
        let data = data.ok().filter(|data| {
            !map.was_sealed || (data.len() == map.object.size && !map.sums.contains(&0))
        });
        let Some(data) = data else {
            health.found_damage(&map.object.name);
            self.lost_pins.extend(map.pinned.then_some(map.object));
            return false;
        };
        let record = self.index.add(mirror, map.sums, map.used_at_ms);
        record.was_sealed = map.was_sealed;
        record.seal = map.seal.filter(|seal| seal.stamp == Stamp::of(&data));
        self.index.set_pinned(map.object.id, map.pinned);
        true
    }
}
