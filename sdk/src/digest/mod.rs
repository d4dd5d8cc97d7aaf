//! Telling a file's content from any other, without reading it again at every start.
//!
//! It is for tierio's own libraries, and may change.

mod records;
mod stamp;

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use crate::direct::failure;
use crate::{Error, Options, Result, launch};
use records::Record;
use stamp::{Reach, Stamp};

/// Large enough for all of BLAKE3's lanes, and small enough to stay in a core's cache.
const READ_BYTES: usize = 1 << 20;

/// What a path held at one moment. Noting it reads none of the file.
#[doc(hidden)]
pub struct FileVersion {
    path: PathBuf,
    stamp: Stamp,
}

impl FileVersion {
    pub fn of(path: &Path) -> Result<Self> {
        let (_, stamp) = open(path, Stamp::settled)?;
        Ok(Self { path: path.into(), stamp })
    }

    pub fn is_current(&self) -> bool {
        open(&self.path, Stamp::of).is_ok_and(|(_, stamp)| stamp == self.stamp)
    }

    /// It is equal only for equal bytes, on any machine. `None` if the file has changed since.
    pub fn digest(&self, options: &Options) -> Result<Option<[u8; 32]>> {
        let Some((file, _)) =
            open(&self.path, Stamp::of).ok().filter(|(_, now)| *now == self.stamp)
        else {
            return Ok(None);
        };
        let record = match self.stamp.reach {
            Reach::Everywhere => return Ok(Some(*self.stamp.hash.as_bytes())),
            Reach::ThisMachine => Record::lock(&launch::cache_dir(options)?, &self.stamp.hash).ok(),
            Reach::ThisMoment => None,
        };
        if let Some(digest) = record.as_ref().and_then(Record::read) {
            return Ok(Some(digest));
        }
        let digest = self.hash(file, options.should_stop)?;
        if !self.is_current() {
            return Ok(None);
        }
        // Without a record, the next start only takes longer.
        let _ = record.map(|record| record.write(&digest));
        Ok(Some(digest))
    }

    fn hash(&self, mut file: File, should_stop: Option<fn() -> bool>) -> Result<[u8; 32]> {
        let (mut hasher, mut buffer) = (blake3::Hasher::new(), vec![0; READ_BYTES]);
        while !should_stop.is_some_and(|ask| ask()) {
            match file.read(&mut buffer) {
                Ok(0) => return Ok(hasher.finalize().into()),
                Ok(count) => drop(hasher.update(&buffer[..count])),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(failure("read", &self.path, &error)),
            }
        }
        Err(Error::interrupted())
    }
}

fn open(path: &Path, stamp_of: fn(&File) -> io::Result<Stamp>) -> Result<(File, Stamp)> {
    let opening = || {
        // A pipe would wait for its other end.
        let flags = OFlags::NONBLOCK.bits().cast_signed();
        let file = File::options().read(true).custom_flags(flags).open(path)?;
        if !file.metadata()?.is_file() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file"));
        }
        rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
        let stamp = stamp_of(&file)?;
        Ok((file, stamp))
    };
    opening().map_err(|error| failure("open", path, &error))
}
