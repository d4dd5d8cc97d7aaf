//! What can be learnt of a file without reading it, and changes whenever its bytes do.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use rustix::fs::FsWord;
use tierio_transports::disk::mount_name;
use tierio_transports::local::badge::{Badge, NodeVersion};

const TMPFS_MAGIC: FsWord = 0x0102_1994;
/// Twice the longest tick of a kernel, by which it dates changes.
const FINE_TICK: Duration = Duration::from_millis(20);
/// FAT keeps even seconds.
const COARSE_TICK: Duration = Duration::from_secs(2);

/// How far an equal stamp proves that the bytes are equal.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    Everywhere,
    ThisMachine,
    /// It shows most changes, but a digest must not be remembered by it.
    ThisMoment,
}

#[derive(PartialEq)]
pub struct Stamp {
    pub hash: blake3::Hash,
    pub reach: Reach,
}

impl Stamp {
    /// One that any later write is sure to change.
    pub fn settled(file: &File) -> io::Result<Self> {
        if NodeVersion::of(file).is_some() {
            return Self::of(file);
        }
        // A write to a page that is mapped and already dirty leaves the times as they are.
        let _ = file.sync_data();
        let stamp = Self::of(file)?;
        await_next_tick(&file.metadata()?);
        Ok(stamp)
    }

    pub fn of(file: &File) -> io::Result<Self> {
        if let Some(NodeVersion { object, is_universal }) = NodeVersion::of(file) {
            let reach = if is_universal { Reach::Everywhere } else { Reach::ThisMachine };
            // Derived, so that it is the hash of no file's content.
            let hash = blake3::derive_key("tierio: a node's version of a file", &object).into();
            return Ok(Self { hash, reach });
        }
        let metadata = file.metadata()?;
        let is_coarse = metadata.ctime_nsec() == 0;

        let mut hasher = blake3::Hasher::new();
        let times =
            [metadata.mtime(), metadata.mtime_nsec(), metadata.ctime(), metadata.ctime_nsec()];
        for number in [metadata.dev(), metadata.ino(), metadata.size()] {
            hasher.update(&number.to_le_bytes());
        }
        for number in times {
            hasher.update(&number.to_le_bytes());
        }
        // tmpfs dates no write through a mapping, and `kv://` has no time of change that lasts.
        let mut is_dated =
            rustix::fs::fstatfs(file)?.f_type != TMPFS_MAGIC && Badge::of(file).is_none();
        // Images, such as squashfs, give whole seconds, and two of them may agree in every number.
        if is_coarse {
            is_dated &= mount_name(file).map(|mount| hasher.update(mount.as_bytes())).is_some();
        }
        let reach = if is_dated { Reach::ThisMachine } else { Reach::ThisMoment };
        Ok(Self { hash: hasher.finalize(), reach })
    }
}

/// A second change within the tick of the last one would get the same time.
fn await_next_tick(metadata: &Metadata) {
    let seconds = u64::try_from(metadata.ctime()).unwrap_or(0);
    let changed = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
    if !changed.elapsed().is_ok_and(|age| age > 2 * COARSE_TICK) {
        std::thread::sleep(if metadata.ctime_nsec() == 0 { COARSE_TICK } else { FINE_TICK });
    }
}
