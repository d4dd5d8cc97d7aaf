//! Extents for a client to read by itself.

use std::sync::Arc;

use tierio_transports::disk::reopen_read_only;

use super::{Extent, Store, format};
use crate::direct::OnDisk;

impl Store {
    /// It does no I/O. The room may be reused at any time, which the checksum then shows.
    pub fn lend(&self, extent: &Extent) -> Option<OnDisk> {
        let reopen = || reopen_read_only(&self.file).ok().map(Arc::new);
        let file =
            self.read_only.get_or_init(reopen).clone().filter(|_| self.health.takes_reads())?;
        let (position, len) =
            (format::position(extent.segment, extent.offset as usize), extent.len);
        self.read_bytes.add(len as usize);
        Some(OnDisk { file, position, len: len as usize, checksum: extent.checksum })
    }
}
