//! One layer: which files it has, and how their bytes are read.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures::{StreamExt, TryFutureExt};
use parking_lot::Mutex;
use tierio_io::to_usize;
use tierio_types::error::{Error, Result};
use tierio_types::object::BLOCK_BYTES;

use super::archive::{self, ArchiveMember, MemberKind};
use super::background::{Background, Job, on_blocking_thread};
use super::blob::Blob;
use super::blob_readers::{SeekingReader, WholeReader, cause_of};
use super::flatten::inside;
use super::manifest::{Compression, Packing};
use super::member_lists;
use crate::Body;

/// Enough of a compressed layer to hold its first header, even in the largest block of zstd.
const PEEKED_BYTES: u64 = 192 << 10;

pub struct Layer {
    pub blob: Arc<Blob>,
    pub packing: Packing,
    background: Arc<Background>,
    folder: PathBuf,
    /// The archive without its compression, in a file that has no name.
    unpacked: Job<File>,
    /// When the registry last showed that the mount may read the layer.
    granted_at: Mutex<Instant>,
}

fn decoder<'a>(compression: Compression, input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match compression {
        Compression::Gzip => Box::new(flate2::read::MultiGzDecoder::new(input)),
        Compression::Zstd => Box::new(zstd::Decoder::new(input)?),
    })
}

impl Layer {
    pub fn new(blob: Blob, packing: Packing, background: Arc<Background>, folder: &Path) -> Self {
        Self {
            blob: blob.into(),
            packing,
            background,
            folder: folder.into(),
            unpacked: Job::default(),
            granted_at: Instant::now().into(),
        }
    }

    /// Whether the layer's digest is checked before any of its bytes is given out.
    pub fn is_checked_first(&self) -> bool {
        matches!(self.packing, Packing::Compressed { .. }) || self.blob.size <= BLOCK_BYTES as u64
    }

    /// See [`crate::Origin::signed_at`]. Reading an unpacked layer asks the registry nothing.
    pub fn signed_at(&self) -> Option<Instant> {
        match self.packing {
            Packing::Compressed { .. } => Some(*self.granted_at.lock()),
            _ => self.blob.signed_at(),
        }
    }

    pub async fn check_readable(&self) -> Result<()> {
        let asked = Instant::now();
        self.blob.check_readable().await.map(|()| *self.granted_at.lock() = asked)
    }

    pub async fn members(&self) -> Result<Vec<ArchiveMember>> {
        if let Packing::Raw(name) = &self.packing {
            let kind = MemberKind::File { offset: 0, size: self.blob.size };
            return Ok(vec![ArchiveMember { name: name.into(), kind }]);
        }
        let (folder, id) = (self.folder.clone(), self.blob.id());
        if let Some(members) =
            tierio_io::on_thread(move || Ok(member_lists::read(&folder, id))).await?
        {
            return Ok(members);
        }
        let (members, folder) = (self.read_members().await?, self.folder.clone());
        Ok(tierio_io::on_thread(move || {
            member_lists::write(&folder, id, &members);
            Ok(members)
        })
        .await?)
    }

    async fn read_members(&self) -> Result<Vec<ArchiveMember>> {
        let (blob, background) = (self.blob.clone(), self.background.clone());
        let Packing::Compressed { compression, only_file } = &self.packing else {
            let reading = move || {
                let headers = SeekingReader::new(blob.clone(), background);
                archive::members(headers, blob.size).map_err(|error| cause_of(error, &blob))
            };
            return on_blocking_thread(&self.background, reading).await;
        };
        if let Some(name) = only_file.as_ref().filter(|_| blob.size > BLOCK_BYTES as u64) {
            let start = blob.fetch(0..PEEKED_BYTES, &background).await?;
            let first = decoder(*compression, &start[..]).ok().and_then(archive::first_file);
            if let Some(first) = first.filter(|it| inside(&it.name) == inside(name.as_ref())) {
                return Ok(vec![first]);
            }
        }
        let file = self.unpack(*compression).await?;
        let reading = move || {
            let members = || {
                (&*file).rewind()?;
                archive::members(&*file, file.metadata()?.len())
            };
            members().map_err(|error| cause_of(error, &blob))
        };
        on_blocking_thread(&self.background, reading).await
    }

    async fn unpack(&self, compression: Compression) -> Result<Arc<File>> {
        let (blob, background, folder) =
            (self.blob.clone(), self.background.clone(), self.folder.clone());
        let unpacking = async move {
            let turns = background.clone();
            let work = move || {
                let input = WholeReader::new(blob.clone(), background.clone());
                unpack_into(&folder, compression, input, &background)
                    .map_err(|error| cause_of(error, &blob))
            };
            on_blocking_thread(&turns, work).await
        };
        self.unpacked.run(&self.background, unpacking).await
    }

    /// `range` counts from the start of the layer without its compression.
    pub async fn read(&self, range: Range<u64>) -> Result<Body> {
        let blob = &self.blob;
        match self.packing {
            Packing::Compressed { compression, .. } => {
                let file = self.background.await_briefly(self.unpack(compression)).await?;
                let starts = futures::stream::iter(range.clone().step_by(BLOCK_BYTES));
                let read = move |start: u64| {
                    let (file, len) = (file.clone(), BLOCK_BYTES.min(to_usize(range.end - start)));
                    let reading = tierio_io::on_thread(move || {
                        let mut bytes = vec![0; len];
                        file.read_exact_at(&mut bytes, start).map(|()| Bytes::from(bytes))
                    });
                    reading.map_err(|error| {
                        Error::Invalid(format!("cannot read an unpacked layer: {error}"))
                    })
                };
                Ok(starts.then(read).boxed())
            }
            _ if self.is_checked_first() => {
                blob.digest.checked_part(blob.collect(0..blob.size, || ()).await?, range)
            }
            _ => blob.read(range).await,
        }
    }
}

/// Nothing says beforehand how much a layer unpacks to.
fn unpack_into(
    folder: &Path,
    compression: Compression,
    mut input: WholeReader,
    background: &Background,
) -> io::Result<File> {
    let (mut file, mut chunk) = (tempfile::tempfile_in(folder)?, Vec::new());
    let mut output = decoder(compression, &mut input)?;
    while output.by_ref().take(BLOCK_BYTES as u64).read_to_end(&mut chunk)? > 0 {
        if !tierio_io::has_spare_room(&file)? {
            return Err(io::Error::other("the cache directory's disk has no room for it"));
        }
        file.write_all(&chunk)?;
        chunk.clear();
        background.note_progress();
    }
    drop(output);
    input.finish().map(|()| file)
}
