//! An archive's members are kept on disk, so that a later mount need not fetch it to list it. Every
//! call here blocks.

use std::path::{Path, PathBuf};

use tierio_types::notes::{self, Format};
use tierio_types::object::ObjectId;

use super::archive::ArchiveMember;

const FORMAT: Format = Format { magic: b"tiolayr1", max_bytes: LayerNote::MAX_BYTES as u64 };

/// One layer's list as it is stored, which another node can keep as well.
pub struct LayerNote {
    pub layer: ObjectId,
    pub bytes: Vec<u8>,
}

fn path_of(folder: &Path, layer: ObjectId) -> PathBuf {
    folder.join(format!("{layer}.members"))
}

pub fn read(folder: &Path, layer: ObjectId) -> Option<Vec<ArchiveMember>> {
    FORMAT.read(&path_of(folder, layer))
}

pub fn write(folder: &Path, layer: ObjectId, members: &[ArchiveMember]) {
    FORMAT.write(&path_of(folder, layer), &members);
    let _ = notes::prune([folder.into()], FORMAT.max_bytes);
}

impl LayerNote {
    /// For one list, and for all of a node's together.
    pub const MAX_BYTES: usize = 64 << 20;

    pub(super) fn find(folder: &Path, layer: ObjectId) -> Option<Self> {
        Some(Self { layer, bytes: std::fs::read(path_of(folder, layer)).ok()? })
    }

    /// A list that is cut short fails its checksum, and counts as absent.
    pub fn keep(&self, folder: &Path) {
        let _ = std::fs::write(path_of(folder, self.layer), &self.bytes);
        let _ = notes::prune([folder.into()], FORMAT.max_bytes);
    }
}
