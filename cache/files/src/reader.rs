//! An open file: one version of it, for as long as it stays open.

use std::fs::File;
use std::ops::{Deref, Range};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use bytes::Bytes;
use futures::future::try_join_all;
use tierio_io::arena::Lease;
use tierio_io::to_usize;
use tierio_local::socket::handle_token::NodeVersion;
use tierio_store::mirror::{Hold, Stamp};
use tierio_types::error::{Error, Result};
use tierio_types::object::{BLOCK_BYTES, Block, Object};
use tierio_types::usage::{Tier, Usage};
use tokio::sync::OnceCell;

use crate::cache::{FileCache, Verify};
use crate::digests;
use crate::load_log::{LoadMeter, WaitCause};
use crate::prefetch::LoadMember;

/// Part of the answer to a read.
pub enum Piece {
    InBlock(Block, Range<usize>),
    /// The range lies in one run.
    InValue(Arc<Lease>, Range<usize>),
    Copied(Bytes),
}

impl Deref for Piece {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::InBlock(block, range) => &block[range.clone()],
            Self::InValue(value, run) => value.chunks(run.clone()).next().unwrap_or_default(),
            Self::Copied(bytes) => bytes,
        }
    }
}

/// A sealed mirror, for the kernel to read by itself.
pub struct Backing {
    pub file: File,
    pub stamp: Stamp,
    /// Direct I/O goes past the checked pages, to the disk.
    pub takes_direct_io: bool,
    object: Arc<Object>,
    usage: Arc<Usage>,
    meter: Arc<LoadMeter>,
}

impl Backing {
    /// Counts the file as read. Call it once the kernel has taken it, since the node sees no more.
    pub fn note_use(&self) {
        self.meter.note_served(&self.object, self.usage.note_passthrough(&self.object), true);
    }
}

pub struct Reader {
    cache: Arc<FileCache>,
    member: LoadMember,
    meter: Arc<LoadMeter>,
    opened: Instant,
    /// Set once the origin has shown that this mount may read the file.
    access: OnceCell<()>,
    hold: OnceLock<Hold>,
}

impl Reader {
    pub(crate) fn new(cache: Arc<FileCache>, member: LoadMember, meter: Arc<LoadMeter>) -> Self {
        cache.local.add_reader(member.source.object.id, member.source.load.id);
        // Other members may have sent all of it, or a restart may have cut its check short.
        digests::check_later(&cache, &member.source);
        Self {
            cache,
            member,
            meter,
            opened: tierio_types::clock::now(),
            access: OnceCell::new(),
            hold: OnceLock::new(),
        }
    }

    pub fn path(&self) -> &std::path::Path {
        &self.member.source.path
    }

    pub fn object(&self) -> &Arc<Object> {
        &self.member.source.object
    }

    pub fn version(&self) -> NodeVersion {
        let is_universal = self.member.source.catalog.has_universal_versions();
        NodeVersion { object: self.object().id.0, is_universal }
    }

    /// `kernel_may_have_it` says that reads may not reach the node. If they will, and nothing is
    /// cached, the first fetch is the check, which spares a request.
    pub async fn check_access_at_open(&self, kernel_may_have_it: bool) -> Result<()> {
        let is_cached = self.cache.local.cached_bytes(self.object().id) > 0;
        if kernel_may_have_it || is_cached { self.check_access().await } else { Ok(()) }
    }

    /// Checks that this mount may read the file. Call it after waiting for bytes, whose fetch may
    /// have proved that already, and before giving any out.
    pub async fn check_access(&self) -> Result<()> {
        let source = &self.member.source;
        let checked = self
            .access
            .get_or_try_init(|| async {
                let _wait = self.meter.begin_wait(self.object(), WaitCause::Access);
                source.require_readable(self.opened).await
            })
            .await;
        if let Err(Error::Changed | Error::Denied(_)) = checked {
            source.catalog.invalidate(&source.path).await;
        }
        checked.copied()
    }

    /// Whether the origin has shown that this mount may read the file.
    pub fn has_access(&self) -> bool {
        self.access.initialized()
    }

    /// For a file whose access an earlier process has checked. The origin may no longer have the
    /// version, and what is cached of it stays readable all the same.
    pub fn assume_access(&self) {
        let _ = self.access.set(());
    }

    /// Tells prefetch of a read that [`Self::read`] does not make.
    pub(crate) fn touch(&self, index: usize) {
        self.member.touch(index);
    }

    /// The whole file on the local disk, if the kernel may serve that. If not yet, this reader's
    /// reads help to make it so.
    pub async fn backing(&self) -> Option<Backing> {
        let (disk, verify) = (self.cache.disk.as_ref()?, self.cache.verify);
        let (file, stamp) = match verify {
            Verify::Always => return None,
            Verify::Auto => {
                let _wait = self.meter.begin_wait(self.object(), WaitCause::Block(Tier::Disk));
                self.member.until_checked().await;
                let hold = disk.hold(self.object().id).await?;
                disk.checked_file(self.hold.get_or_init(|| hold)).await?
            }
            Verify::Scrub => self.unchecked().await?,
        };
        self.check_access().await.ok()?;
        self.member.read_if_index().await;
        let (object, usage) = (self.object().clone(), self.cache.usage.clone());
        let (takes_direct_io, meter) = (verify == Verify::Scrub, self.meter.clone());
        Some(Backing { file, stamp, takes_direct_io, object, usage, meter })
    }

    /// The whole file on the local disk, if the settings let others read that without a check.
    pub(crate) async fn unchecked(&self) -> Option<(File, Stamp)> {
        let is_allowed = self.cache.verify == Verify::Scrub;
        let disk = self.cache.disk.as_ref().filter(|_| is_allowed)?;
        let sealed = disk.open_sealed(self.object().id).await?;
        self.check_access().await.ok().map(|()| sealed)
    }

    /// Checks what [`Self::backing`] still waits for. Returns whether the next open will get one.
    pub async fn complete_backing(&self) -> bool {
        match (&self.cache.disk, self.hold.get()) {
            (Some(disk), Some(hold)) => disk.check_rest(hold).await,
            _ => false,
        }
    }

    /// All `len` bytes at `offset`, or as many as the file has there.
    pub async fn read(&self, offset: u64, len: usize) -> Result<Vec<Piece>> {
        let object = &self.member.source.object;
        let start = to_usize(offset.min(object.size));
        let end = to_usize(object.size).min(start + len);
        if start == end {
            return Ok(Vec::new());
        }
        let blocks = start / BLOCK_BYTES..end.div_ceil(BLOCK_BYTES);
        let part_of = |index: usize| {
            let base = index * BLOCK_BYTES;
            start.saturating_sub(base)..BLOCK_BYTES.min(end - base)
        };
        blocks.clone().for_each(|index| self.member.touch(index));
        self.member.read_if_index().await;

        let in_memory = || {
            let piece = |index| {
                Some(Piece::InBlock(self.cache.memory.get((object.id, index))?, part_of(index)))
            };
            blocks.clone().map(piece).collect::<Option<Vec<_>>>()
        };
        let asked = Instant::now();
        let pieces = if let Some(pieces) = in_memory() {
            self.cache.usage.note_answer(Tier::Memory, asked);
            pieces
        } else if blocks.len() == 1 {
            vec![Piece::InBlock(self.block(blocks.start).await?, part_of(blocks.start))]
        } else {
            // Readers that each held one block while waiting for another could hold all of memory.
            let arrive = |index| async move { self.block(index).await.map(drop) };
            try_join_all(blocks.clone().map(arrive)).await?;
            let mut pieces = in_memory().unwrap_or_default();
            for index in blocks.clone().skip(pieces.len()) {
                let part = Bytes::copy_from_slice(&self.block(index).await?[part_of(index)]);
                pieces.push(Piece::Copied(part));
            }
            pieces
        };
        self.check_access().await?;
        blocks.for_each(|index| self.note_served(index, part_of(index).len()));
        Ok(pieces)
    }

    /// Records that `len` bytes of a block have gone from memory to the reader.
    pub(crate) fn note_served(&self, index: usize, len: usize) {
        self.cache.memory.note_served((self.object().id, index), len);
        self.note_served_at(Tier::Memory, index, len);
    }

    pub(crate) fn note_served_at(&self, tier: Tier, index: usize, len: usize) {
        let served = self.cache.usage.note_served(self.object(), index, len, tier);
        self.meter.note_served(self.object(), served, false);
    }

    pub(crate) async fn block(&self, index: usize) -> Result<Block> {
        let source = &self.member.source;
        let mut wait = self.meter.begin_wait(self.object(), WaitCause::Block(Tier::Origin));
        let (key, was_on_disk) =
            ((source.object.id, index), self.cache.is_on_disk((source.object.id, index)));
        let block =
            self.cache.block(source, index, |on_disk| self.member.missed(index, on_disk)).await;
        let from = if was_on_disk { Some(Tier::Disk) } else { self.cache.usage.tier_of(key) };
        wait.cause = from.map_or(wait.cause, WaitCause::Block);
        drop(wait);
        if let Err(Error::Changed | Error::Denied(_)) = block {
            source.catalog.invalidate(&source.path).await;
        }
        block
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        // The last block may have come unasked, from another member of the pool.
        digests::check_later(&self.cache, &self.member.source);
        self.cache.local.remove_reader(self.member.source.object.id);
    }
}
