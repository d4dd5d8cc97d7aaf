//! What a client is told so that it can read bytes from the disk itself.

use std::fs::File;
use std::sync::Arc;

use tierio_local::wire::direct::Stretch;

/// Bytes on a disk that have one checksum.
pub struct LentStretch {
    /// Open for reading only.
    pub file: Arc<File>,
    pub position: u64,
    pub len: usize,
    pub checksum: u64,
}

/// The files that one client has been told of. It asks for a descriptor by its number here.
#[derive(Default)]
pub struct Descriptors(Vec<Arc<File>>);

impl Descriptors {
    pub fn get(&self, number: usize) -> Option<Arc<File>> {
        self.0.get(number).cloned()
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn number_of(&mut self, file: Arc<File>) -> usize {
        self.0.iter().rposition(|known| Arc::ptr_eq(known, &file)).unwrap_or_else(|| {
            self.0.push(file);
            self.0.len() - 1
        })
    }

    pub fn lend(&mut self, LentStretch { file, position, len, checksum }: LentStretch) -> Stretch {
        Stretch { descriptor: self.number_of(file), position, len, checksum }
    }
}
