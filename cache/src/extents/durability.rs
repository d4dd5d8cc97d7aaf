//! Every write and sync of the store and its ledger is announced here, so that tests can undo what
//! a power cut would.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

#[cfg(test)]
pub use super::power::{sync, writing};

/// The write is over once the result is dropped.
#[cfg(not(test))]
pub fn writing(_: &File, _position: u64, _len: usize) -> impl Sized + use<> {
    std::marker::PhantomData::<File>
}

#[cfg(not(test))]
pub fn sync(file: &File) -> io::Result<()> {
    file.sync_data()
}

pub fn write_at(file: &File, bytes: &[u8], position: u64) -> io::Result<()> {
    let _watched = writing(file, position, bytes.len());
    file.write_all_at(bytes, position)
}
