//! Fetching ahead through a directory whose small files are being read in the order of their names.
//!
//! A small file is a single request, so a reader of many would wait a round trip for each. Once a
//! few files have been opened in a row, those after them are fetched too, and the further the longer
//! the run. Only a directory that the mount has listed is followed, since a listing can cost more
//! requests than it would spare.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::num::NonZeroUsize;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use futures::StreamExt;
use lru::LruCache;
use parking_lot::Mutex;
use tierio_link::catalog::Catalog;
use tierio_types::entry::{Kind, Listing};
use tierio_types::load::Load;
use tierio_types::object::BLOCK_BYTES;
use tokio::sync::mpsc;

use crate::BlockSource;
use crate::cache::{Ahead, FileCache};

/// A larger file is left to its own load's prefetch, which fetches little for a reader of headers.
const MAX_FILE_BYTES: u64 = 2 * BLOCK_BYTES as u64;
/// The steps that earn nothing, so that a model's few small files start no walk.
const FREE_STEPS: usize = 3;
const EARNED_PER_STEP: usize = 4;
const MAX_FILES_AHEAD: usize = 128;
/// A reader is still in order if it passes over this many names, such as labels between images.
const MAX_SKIPPED: usize = 4;
const DIRECTORIES_FOLLOWED: NonZeroUsize = NonZeroUsize::new(16).unwrap();
const MAX_QUEUED_OPENS: usize = 1024;
const LOOKUPS_AT_ONCE: usize = 32;

/// Where the readers of one directory are. No I/O happens here.
#[derive(Default)]
struct Walk {
    last: Option<OsString>,
    steps: usize,
    /// The names that have been fetched ahead and not opened yet, in order.
    ahead: VecDeque<OsString>,
}

fn small_files_after<'a>(
    listing: &'a Listing,
    name: &OsStr,
) -> impl Iterator<Item = &'a OsString> + use<'a> {
    let after = listing.range::<OsStr, _>((Bound::Excluded(name), Bound::Unbounded));
    // The bound keeps an open cheap in a directory of other things.
    let near = after.take(MAX_SKIPPED * MAX_FILES_AHEAD);
    near.filter(|(_, entry)| matches!(entry.kind, Kind::File(_)) && is_small(entry.size))
        .map(|(name, _)| name)
}

fn is_small(size: u64) -> bool {
    (1..=MAX_FILE_BYTES).contains(&size)
}

impl Walk {
    /// Follows the open of a small file, and gives the names to fetch for it.
    fn follow(&mut self, listing: &Listing, name: &OsStr) -> Vec<OsString> {
        let is_next = |last: &OsString| {
            small_files_after(listing, last).take(MAX_SKIPPED + 1).any(|next| next == name)
        };
        if let Some(position) = self.ahead.iter().position(|ahead| ahead == name) {
            self.ahead.drain(..=position);
        } else if self.last.as_ref().is_some_and(is_next) {
            self.ahead.clear();
        } else if self.last.as_deref().is_some_and(|last| is_just_behind(listing, name, last)) {
            // Several threads open their files only roughly in order.
            return Vec::new();
        } else {
            *self = Self { last: Some(name.into()), ..Self::default() };
            return Vec::new();
        }
        (self.last, self.steps) = (Some(name.into()), self.steps + 1);
        let earned = self.steps.saturating_sub(FREE_STEPS) * EARNED_PER_STEP;
        let count = earned.min(MAX_FILES_AHEAD).saturating_sub(self.ahead.len());
        let frontier = self.ahead.back().map_or(name, OsString::as_os_str);
        let next: Vec<_> = small_files_after(listing, frontier).take(count).cloned().collect();
        self.ahead.extend(next.iter().cloned());
        next
    }
}

fn is_just_behind(listing: &Listing, name: &OsStr, last: &OsStr) -> bool {
    name == last || small_files_after(listing, name).take(MAX_FILES_AHEAD).any(|next| next == last)
}

/// One mount's prefetch through directories. It ends when this is dropped.
pub struct DirectoryPrefetch {
    fetcher: Arc<DirectoryFetcher>,
    opens: mpsc::Sender<PathBuf>,
}

impl DirectoryPrefetch {
    pub fn start(cache: Arc<FileCache>, catalog: Arc<Catalog>) -> Self {
        let (opens, opened) = mpsc::channel(MAX_QUEUED_OPENS);
        let stop = catalog.link.stop.clone();
        let walks = LruCache::new(DIRECTORIES_FOLLOWED).into();
        let fetcher = Arc::new(DirectoryFetcher { cache, catalog, load: Load::new(true), walks });
        tokio::spawn(stop.run_until_cancelled_owned(fetcher.clone().run(opened)));
        Self { fetcher, opens }
    }

    /// The opener never waits. If prefetch has fallen far behind, it does not hear of the open.
    pub fn note_open(&self, path: &Path, size: u64) {
        let DirectoryFetcher { catalog, walks, .. } = &*self.fetcher;
        // Waking the fetcher costs as much as the open itself.
        let is_listed = |parent| catalog.has_listing(parent) || walks.lock().contains(parent);
        if is_small(size) && path.parent().is_some_and(is_listed) {
            let _ = self.opens.try_send(path.into());
        }
    }
}

struct DirectoryFetcher {
    cache: Arc<FileCache>,
    catalog: Arc<Catalog>,
    load: Arc<Load>,
    /// A walk keeps its listing beyond the TTL, since that only says which names to look up.
    walks: Mutex<LruCache<PathBuf, (Arc<Listing>, Walk)>>,
}

impl DirectoryFetcher {
    async fn run(self: Arc<Self>, mut opened: mpsc::Receiver<PathBuf>) {
        let opens = futures::stream::poll_fn(|context| opened.poll_recv(context));
        let wanted =
            opens.filter_map(|path| self.wanted_after(path)).flat_map(futures::stream::iter);
        let mut sources = wanted.map(|path| self.look_up(path)).buffered(LOOKUPS_AT_ONCE).boxed();
        while let Some(source) = sources.next().await {
            if let Some(source) = source {
                self.fetch(source).await;
            }
        }
    }

    async fn wanted_after(&self, path: PathBuf) -> Option<Vec<PathBuf>> {
        let (directory, name) = path.parent().zip(path.file_name())?;
        let (fresh, mut walks) = (self.catalog.cached_listing(directory).await, self.walks.lock());
        if let Some(fresh) = fresh {
            let walk = walks.pop(directory).map(|(_, walk)| walk).unwrap_or_default();
            walks.put(directory.into(), (fresh, walk));
        }
        let (listing, walk) = walks.get_mut(directory)?;
        Some(walk.follow(listing, name).iter().map(|name| directory.join(name)).collect())
    }

    async fn look_up(&self, path: PathBuf) -> Option<Arc<BlockSource>> {
        let entry = self.catalog.lookup(&path).await.ok()?.value.filter(|it| is_small(it.size))?;
        BlockSource::new(&self.catalog, &self.load, &path, &entry).ok()
    }

    /// Whatever fails here is left for the file's reader to meet.
    async fn fetch(&self, source: Arc<BlockSource>) {
        let (slot, cache) =
            (source.link.slots.for_prefetch(self.load.id).await, self.cache.clone());
        match cache.claim_ahead(&source, 0..source.object.block_count()) {
            Ahead::Claimed(span) => {
                drop(tokio::spawn(async move { span.fetch(&cache, slot).await }))
            }
            // The reader of a cached file would still wait a round trip for the right to read it.
            Ahead::NotNeeded(_) if cache.is_on_disk((source.object.id, 0)) => {
                tokio::spawn(
                    async move { (source.require_readable(Instant::now()).await, slot).0 },
                );
            }
            Ahead::NotNeeded(_) | Ahead::NoMemory => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tierio_types::entry::{Entry, Version};
    use tierio_types::object::ObjectId;

    use super::*;

    fn name(number: usize) -> OsString {
        format!("{number:05}").into()
    }

    /// Opens these of 5,000 files. Gives how many had not been fetched, and how many were fetched.
    fn misses_and_fetches(opens: impl IntoIterator<Item = usize>) -> (usize, usize) {
        let kind = Kind::File(Version { tag: String::new(), object: ObjectId([0; 16]) });
        let entry = Entry { kind, size: 100_000, ..Entry::directory() };
        let listing = (0..5000).map(|number| (name(number), entry.clone())).collect();
        let (mut walk, mut fetched, mut misses) = (Walk::default(), Vec::new(), 0);
        for name in opens.into_iter().map(name) {
            misses += usize::from(!fetched.contains(&name));
            fetched.extend(walk.follow(&listing, &name));
        }
        (misses, fetched.len())
    }

    #[test]
    fn a_reader_in_order_misses_only_its_first_files_and_none_is_fetched_twice() {
        assert_eq!(misses_and_fetches(0..1000), (5, 995 + MAX_FILES_AHEAD));
        assert_eq!(misses_and_fetches((0..1000).step_by(2)).0, 5);
    }

    #[test]
    fn threads_that_overtake_one_another_are_one_reader() {
        let mut opens = Vec::from_iter(0..1000);
        opens[16..].chunks_mut(8).for_each(|some| fastrand::Rng::with_seed(1).shuffle(some));
        let (misses, fetches) = misses_and_fetches(opens);
        assert!(misses == 5 && fetches <= 995 + MAX_FILES_AHEAD, "{misses} and {fetches}");
    }

    #[test]
    fn a_few_files_or_a_shuffled_directory_cost_no_prefetch() {
        let mut opens = Vec::from_iter(0..5000);
        fastrand::Rng::with_seed(1).shuffle(&mut opens);
        assert_eq!((misses_and_fetches(0..4).1, misses_and_fetches(opens).1), (0, 0));
    }
}
