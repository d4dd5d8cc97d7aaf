//! Checks a file against the digest that its origin publishes, once the cache has all of it.
//!
//! Readers do not wait for that, or no file could be read before it was whole. A file that fails is
//! evicted from the whole pool, and its mount refuses it from then on.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tierio_io::on_thread;
use tierio_origin::FileAt;
use tierio_origin::digest::{DigestCheck, DigestPlan, Digested, DigestedPart};
use tierio_types::entry::Entry;
use tierio_types::error::{Error, Result};
use tierio_types::object::{Block, Object, ObjectId, block_count};

use crate::{BlockSource, FileCache};

#[derive(Default)]
pub struct DigestState {
    /// The digest also covers a file that is not cached, whose own check will include this one.
    awaits_others: AtomicBool,
    checking: tokio::sync::Mutex<()>,
}

fn is_whole(cache: &FileCache, id: ObjectId, size: u64) -> bool {
    (0..block_count(size)).rev().all(|index| cache.has((id, index)))
}

fn is_due(cache: &FileCache, source: &BlockSource) -> bool {
    let Object { id, size, .. } = *source.object;
    source.link.origin.publishes_digests()
        && size > 0
        && !cache.verified.contains(id)
        && is_whole(cache, id, size)
}

pub fn check_later(cache: &Arc<FileCache>, source: &Arc<BlockSource>) {
    if !source.digest.awaits_others.load(Ordering::Relaxed)
        && is_due(cache, source)
        && let Ok(runtime) = tokio::runtime::Handle::try_current()
    {
        let (cache, source) = (cache.clone(), source.clone());
        runtime.spawn(async move { check(&cache, &source).await });
    }
}

/// Fails if the file has been found to be damaged, now or earlier.
pub async fn check(cache: &FileCache, source: &BlockSource) -> Result<()> {
    let (link, _turn) = (&source.link, source.digest.checking.lock().await);
    if is_due(cache, source) {
        let is_cached =
            |it: &Entry| it.version().is_some_and(|own| is_whole(cache, own.object, it.size));
        let asking = || link.origin.digest_plan(source.file(), &is_cached);
        match link.ask(&source.path, link.timeout, asking).await? {
            DigestPlan::Needless => cache.verified.confirm(cache, vec![source.object.id]).await,
            DigestPlan::Later => source.digest.awaits_others.store(true, Ordering::Relaxed),
            DigestPlan::Now(digested) => check_whole(cache, source, &digested).await,
        }
    }
    source.catalog.require_undamaged(source.object.id)
}

async fn check_whole(cache: &FileCache, source: &BlockSource, digested: &Digested) {
    let files = Vec::from_iter(digested.files());
    let ids = Vec::from_iter(files.iter().map(|file| file.version.object));
    let _turn = cache.verified.turn(&digested.digest).await;
    if cache.verified.contains(source.object.id) {
        return;
    }
    match hash(cache, digested).await.map(DigestCheck::finish) {
        Some(Ok(())) => cache.verified.confirm(cache, ids).await,
        Some(Err(error)) => discard(cache, source, &files, error).await,
        None => {}
    }
}

async fn discard(cache: &FileCache, source: &BlockSource, files: &[FileAt<'_>], error: Error) {
    tracing::error!(file = ?source.object.name, "{error}");
    let mut objects = Vec::new();
    for &file @ FileAt { path, version, size } in files {
        source.catalog.note_damaged(file, error.clone());
        cache.evict(version.object).await;
        objects.push(
            Object { id: version.object, size, name: source.link.origin.name_of(path) }.into(),
        );
    }
    // Their copies have the id that the mended file will have.
    if let Some(pool) = cache.pool() {
        pool.evict_from_members(objects).await;
    }
}

/// Gives `None` if a block has been evicted meanwhile.
async fn hash(cache: &FileCache, digested: &Digested) -> Option<DigestCheck> {
    let mut check = digested.digest.begin_check();
    for part in &digested.parts {
        match part {
            DigestedPart::Bytes(bytes) => check.update(bytes),
            DigestedPart::File(_, entry) => {
                for index in 0..block_count(entry.size) {
                    let block = cached_block(cache, entry.version()?.object, index).await?;
                    let hashing = on_thread(move || {
                        check.update(&block);
                        Ok(check)
                    });
                    check = hashing.await.ok()?;
                }
            }
        }
    }
    Some(check)
}

async fn cached_block(cache: &FileCache, id: ObjectId, index: usize) -> Option<Block> {
    if let Some(block) = cache.memory.get((id, index)) {
        return Some(block);
    }
    let buffer = cache.memory.allocate(cache.local.block_len((id, index))?).await;
    cache.local.read((id, index), buffer).await.map(Arc::new)
}
