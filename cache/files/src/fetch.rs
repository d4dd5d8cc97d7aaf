//! One request to an origin, for a span of blocks. Each is delivered as soon as it is whole.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use tierio_io::arena::Buffer;
use tierio_link::catalog::Catalog;
use tierio_link::{Link, RequestSlot, Retry};
use tierio_origin::FileAt;
use tierio_types::entry::{Entry, Kind, Version};
use tierio_types::error::{Error, Result};
use tierio_types::load::Load;
use tierio_types::object::{MAX_OBJECT_BYTES, Object};
use tierio_types::usage::Tier;

use crate::cache::FileCache;
use crate::digests::{self, DigestState};
use crate::in_flight_fetches::Claim;
use crate::{BlockSharing, ClaimedBlocks};

const SILENT_AFTER: Duration = Duration::from_millis(500);

/// An object as one mount can fetch it.
pub struct BlockSource {
    pub object: Arc<Object>,
    pub path: PathBuf,
    pub version: Version,
    pub link: Arc<Link>,
    pub catalog: Arc<Catalog>,
    pub load: Arc<Load>,
    pub(crate) digest: DigestState,
}

impl BlockSource {
    pub fn new(
        catalog: &Arc<Catalog>,
        load: &Arc<Load>,
        path: &Path,
        entry: &Entry,
    ) -> Result<Arc<Self>> {
        let Kind::File(version) = &entry.kind else {
            return Err(Error::Invalid(format!("{path:?} is not a file")));
        };
        if entry.size > MAX_OBJECT_BYTES {
            return Err(Error::TooLarge);
        }
        let link = &catalog.link;
        let object =
            Object { id: version.object, size: entry.size, name: link.origin.name_of(path) };
        Ok(Arc::new(Self {
            object: Arc::new(object),
            path: path.into(),
            version: version.clone(),
            link: link.clone(),
            catalog: catalog.clone(),
            load: load.clone(),
            digest: DigestState::default(),
        }))
    }

    pub(crate) fn file(&self) -> FileAt<'_> {
        FileAt { path: &self.path, version: &self.version, size: self.object.size }
    }

    /// See [`Catalog::require_readable`].
    pub async fn require_readable(&self, wanted_since: Instant) -> Result<()> {
        self.catalog.require_readable(self.file(), wanted_since).await
    }
}

pub struct Span {
    source: Arc<BlockSource>,
    blocks: ClaimedBlocks,
    /// How much of the first block has come.
    filled_bytes: usize,
    /// This is set if the blocks are read for the pool too.
    fill: Option<Arc<dyn BlockSharing>>,
}

impl Span {
    pub fn new(source: Arc<BlockSource>) -> Self {
        Self { source, blocks: VecDeque::new(), filled_bytes: 0, fill: None }
    }

    pub fn of(source: Arc<BlockSource>, claim: Claim) -> Self {
        Self { blocks: [(claim, None)].into(), ..Self::new(source) }
    }

    pub fn for_pool(
        source: Arc<BlockSource>,
        blocks: ClaimedBlocks,
        fill: Arc<dyn BlockSharing>,
    ) -> Self {
        Self { blocks, fill: Some(fill), ..Self::new(source) }
    }

    pub fn push(&mut self, claim: Claim, buffer: Buffer) {
        self.blocks.push_back((claim, Some(buffer)));
    }

    pub fn block_count(&self) -> usize {
        self.blocks.len()
    }

    /// Fetches the span, through the pool if there is one. Its waiters get the same outcome.
    pub async fn fetch(self, cache: &Arc<FileCache>, slot: RequestSlot) -> Result<()> {
        let source = self.source.clone();
        if let Err(error) = source.catalog.require_undamaged(source.object.id) {
            return self.fail(error);
        }
        let outcome = match cache.pool() {
            Some(pool) => pool.clone().gather(cache, self.source, self.blocks, slot).await,
            None => self.fetch_from_origin(cache, slot).await,
        };
        digests::check_later(cache, &source);
        outcome
    }

    fn fail(self, error: Error) -> Result<()> {
        for (claim, _) in self.blocks {
            claim.fail(error.clone(), self.source.link.id);
        }
        Err(error)
    }

    /// Reads the span from the origin. A retry resumes from where the last attempt broke off.
    pub async fn fetch_from_origin(
        mut self,
        cache: &FileCache,
        mut slot: RequestSlot,
    ) -> Result<()> {
        let link = self.source.link.clone();
        let mut retry = Retry::new(&link, link.timeout);
        while let Err(error) = self.attempt(cache, &mut retry, &mut slot).await {
            self.release_memory(matches!(error, Error::Stalled(_)));
            if error.is_outage() {
                slot.note_outage();
            }
            slot.stand_aside();
            if let Err(error) = retry.pause(error).await {
                if let Error::Denied(_) = error {
                    self.source.catalog.note_refused(self.source.file());
                }
                return self.fail(error);
            }
            slot.resume().await;
        }
        Ok(())
    }

    /// Frees the buffers between attempts, so that an outage does not tie up the memory that cached
    /// files are read through.
    fn release_memory(&mut self, even_partly_filled: bool) {
        if even_partly_filled {
            self.filled_bytes = 0;
        }
        for (_, buffer) in self.blocks.iter_mut().skip(usize::from(self.filled_bytes > 0)) {
            *buffer = None;
        }
    }

    async fn attempt(
        &mut self,
        cache: &FileCache,
        retry: &mut Retry<'_>,
        slot: &mut RequestSlot,
    ) -> Result<()> {
        let source = self.source.clone();
        let BlockSource { object, link, catalog, .. } = &*source;
        let (Some((first, _)), Some((last, _))) = (self.blocks.front(), self.blocks.back()) else {
            return Ok(());
        };
        let start = object.block_range(first.key.1).start + self.filled_bytes as u64;
        let range = start..object.block_range(last.key.1).end;

        link.counters.requests.add(1);
        let asked = tierio_types::clock::now();
        tracing::debug!(file = ?object.name, ?range, prefetch = slot.is_prefetch(), "reading the origin");
        let request = link.origin.read(source.file(), range.clone());
        let answer = retry.with_timeout(noting_silence(slot, request)).await;
        let mut body = answer?;
        slot.note_answer(asked.elapsed(), range.end - range.start);
        catalog.note_granted(source.file(), asked);
        cache.usage.note_answer(Tier::Origin, asked);
        let mut block_began = Instant::now();
        while !self.blocks.is_empty() {
            let cut_short = || Err(Error::unavailable("the origin ended its answer early"));
            let next = async { body.next().await.unwrap_or_else(cut_short) };
            let chunk = retry.with_timeout(noting_silence(slot, next)).await?;
            slot.note_bytes(chunk.len());
            self.fill.iter().for_each(|fill| fill.note_progress());
            link.counters.fetched_bytes.add(chunk.len());
            cache.usage.note_bytes(Tier::Origin, chunk.len());
            link.counters.prefetched_bytes.add(if slot.is_prefetch() { chunk.len() } else { 0 });
            if self.take(cache, &chunk, slot.is_prefetch()).await? {
                // Only whole blocks count as progress, since a stall loses a partial one.
                retry.progressed();
                link.note_block_time(std::mem::replace(&mut block_began, Instant::now()).elapsed());
            }
        }
        Ok(())
    }

    /// Returns whether a block became whole.
    async fn take(&mut self, cache: &FileCache, mut bytes: &[u8], ahead: bool) -> Result<bool> {
        let blocks_before = self.blocks.len();
        while !bytes.is_empty() {
            let Some((claim, buffer)) = self.blocks.pop_front() else {
                return Err(Error::Invalid("the origin sent more than was asked for".into()));
            };
            let mut buffer = match buffer {
                Some(buffer) => buffer,
                None => cache.memory.allocate(self.source.object.block_len(claim.key.1)).await,
            };
            if self.filled_bytes == 0 {
                cache.memory.back(&buffer).await;
            }
            let room = &mut buffer[self.filled_bytes..];
            let (now, later) = bytes.split_at(room.len().min(bytes.len()));
            room[..now.len()].copy_from_slice(now);
            (bytes, self.filled_bytes) = (later, self.filled_bytes + now.len());
            if self.filled_bytes < buffer.len() {
                self.blocks.push_front((claim, Some(buffer)));
            } else {
                self.filled_bytes = 0;
                buffer.clear_padding();
                let (index, block) = (claim.key.1, Arc::new(buffer));
                cache.deliver(&self.source, claim, block.clone(), Tier::Origin, ahead);
                self.fill.iter().for_each(|fill| fill.clone().share(&self.source, index, &block));
            }
        }
        Ok(self.blocks.len() < blocks_before)
    }
}

async fn noting_silence<T>(slot: &mut RequestSlot, step: impl Future<Output = T>) -> T {
    let mut step = std::pin::pin!(step);
    if let Ok(result) = tokio::time::timeout(SILENT_AFTER, &mut step).await {
        return result;
    }
    slot.set_silent(true);
    step.await
}
