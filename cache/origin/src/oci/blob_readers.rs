//! Blocking readers of a layer, which the libraries for archives and compression need.

use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use futures::StreamExt;
use futures::stream::BoxStream;
use tierio_io::to_usize;
use tierio_types::error::{Error, Result};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::background::Background;
use super::blob::Blob;
use crate::digest::DigestCheck;

const LEAST_WINDOW_BYTES: u64 = 16 << 10;
const MAX_WINDOW_BYTES: u64 = 4 << 20;
const WINDOWS_AT_ONCE: usize = 8;

/// Gives back an error of the registry that has passed through such a library.
pub fn cause_of(error: io::Error, blob: &Blob) -> Error {
    let unfit = |error| Error::Invalid(format!("cannot unpack the layer {}: {error}", blob.digest));
    error.downcast().unwrap_or_else(unfit)
}

/// Reads the headers of an archive in place. It asks for more at once where they lie close together.
pub struct SeekingReader {
    blob: Arc<Blob>,
    background: Arc<Background>,
    position: u64,
    /// The last answer, and its offset.
    window: (u64, Bytes),
}

impl SeekingReader {
    pub fn new(blob: Arc<Blob>, background: Arc<Background>) -> Self {
        Self { blob, background, position: 0, window: Default::default() }
    }
}

impl Read for SeekingReader {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        let (start, len, position) = (self.window.0, self.window.1.len() as u64, self.position);
        if position >= self.blob.size {
            return Ok(0);
        } else if !(start..start + len).contains(&position) {
            let wanted = if position < start + 2 * len { 2 * len } else { 0 };
            let end = position + wanted.clamp(LEAST_WINDOW_BYTES, MAX_WINDOW_BYTES);
            let fetching = self.blob.fetch(position..end.min(self.blob.size), &self.background);
            self.window =
                (position, Handle::current().block_on(fetching).map_err(io::Error::other)?);
        }
        let count = (&self.window.1[to_usize(position - self.window.0)..]).read(room)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for SeekingReader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
            SeekFrom::End(step) => self.blob.size.checked_add_signed(step),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

/// Reads all of a layer in order, over several connections, and checks its digest.
pub struct WholeReader {
    windows: BoxStream<'static, Result<Bytes>>,
    unread: Bytes,
    check: DigestCheck,
}

impl WholeReader {
    pub fn new(blob: Arc<Blob>, background: Arc<Background>) -> Self {
        let (check, starts) =
            (blob.digest.begin_check(), (0..blob.size).step_by(to_usize(MAX_WINDOW_BYTES)));
        let fetch = move |start: u64| {
            let (blob, background) = (blob.clone(), background.clone());
            let range = start..blob.size.min(start + MAX_WINDOW_BYTES);
            let task = AbortOnDropHandle::new(tokio::spawn(async move {
                blob.fetch(range, &background).await
            }));
            async { task.await.map_err(|error| Error::Invalid(error.to_string()))? }
        };
        let windows = futures::stream::iter(starts).map(fetch).buffered(WINDOWS_AT_ONCE).boxed();
        Self { windows, unread: Bytes::new(), check }
    }

    /// Reads what is left, and checks the digest.
    pub fn finish(mut self) -> io::Result<()> {
        io::copy(&mut self, &mut io::sink())?;
        self.check.finish().map_err(io::Error::other)
    }
}

impl Read for WholeReader {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() {
            let next = Handle::current().block_on(self.windows.next()).transpose();
            self.unread = next.map_err(io::Error::other)?.unwrap_or_default();
            self.check.update(&self.unread);
        }
        (&mut self.unread).reader().read(room)
    }
}
