//! The metadata cache: lookups and listings, cached for the TTL and remembered for outages.
//!
//! Concurrent requests for one path share one request to the origin. Each answer is also written to
//! disk (`remembered`), and is served from there once the origin has been silent for a few seconds.
//! The mount's own writes invalidate answers, even ones still in flight (`changes`). `access`
//! tracks which files the origin lets this mount read.
//!
//! Start with [`Catalog::lookup`].

mod access;
mod changes;
mod record;
mod remembered;
#[cfg(test)]
mod tests;

use std::collections::btree_map;
use std::ffi::{OsStr, OsString};
use std::num::NonZeroUsize;
use std::ops::Bound;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;
use moka::Expiry;
use moka::future::Cache;
use parking_lot::Mutex;
use tierio_types::clock;
use tierio_types::counter::Counter;
use tierio_types::entry::{Entry, Kind, Listing};
use tierio_types::error::{Error, Result};

use crate::Link;
use access::{Damaged, Grants};
use changes::{ChangeClock, ChangeCount, ChangeKind};
pub use remembered::{NamesFolder, Remembered};

const CACHED_ENTRIES: u64 = 32_768;
const CACHED_LISTED_ENTRIES: u64 = 65_536;
const REMEMBERED_REMOVALS: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();
const LOOKUPS_AHEAD: usize = 32;
const MAX_LINKS_FOLLOWED: usize = 40;
const MAX_SKIP_WARNINGS: u64 = 100;
/// How long the origin must be silent before a remembered name is used.
const OUTAGE_AFTER: Duration = Duration::from_secs(3);
/// How long the origin must be silent before a name remembered as absent is reported so. It is
/// longer, since a file that is wrongly absent fails a program where waiting would not.
const ABSENT_AFTER: Duration = Duration::from_secs(10);
const CHECK_SILENCE_EVERY: Duration = Duration::from_millis(50);
const REMEMBERED_TTL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Known<T> {
    pub value: T,
    pub valid_until: Instant,
    /// The origin is down, and this is what it said earlier.
    pub is_remembered: bool,
    asked: ChangeCount,
}

impl<T> Known<T> {
    fn new(value: T, valid_until: Instant, asked: ChangeCount) -> Self {
        Self { value, valid_until, is_remembered: false, asked }
    }

    pub fn time_left(&self) -> Duration {
        self.valid_until.saturating_duration_since(clock::now())
    }
}

/// Frees the memory of expired answers. The cache goes by a clock of its own, so [`valid`] decides.
struct UntilInvalid;

impl<T> Expiry<PathBuf, Known<T>> for UntilInvalid {
    fn expire_after_create(&self, _: &PathBuf, known: &Known<T>, _: Instant) -> Option<Duration> {
        Some(known.time_left())
    }
}

/// The cached answer, unless it has expired.
async fn valid<T>(answers: &Cache<PathBuf, Known<T>>, path: &Path) -> Option<Known<T>>
where
    T: Clone + Send + Sync + 'static,
{
    let known = answers.get(path).await?;
    if known.time_left().is_zero() {
        answers.invalidate(path).await;
        return None;
    }
    Some(known)
}

/// Returns the cached answer or joins the request in flight, and asks again if that was made before
/// `since`.
async fn ask<T, F>(
    answers: &Cache<PathBuf, Known<T>>,
    path: &Path,
    since: ChangeCount,
    request: impl Fn() -> F,
) -> std::result::Result<Known<T>, Arc<Error>>
where
    T: Clone + Send + Sync + 'static,
    F: Future<Output = Result<Known<T>>>,
{
    if let Some(known) = valid(answers, path).await.filter(|known| known.asked >= since) {
        return Ok(known);
    }
    loop {
        match answers.try_get_with_by_ref(path, request()).await {
            Ok(known) if known.asked < since => answers.invalidate(path).await,
            answer => return answer,
        }
    }
}

pub struct Catalog {
    pub link: Arc<Link>,
    pub ttl: Duration,
    changes: ChangeClock,
    entries: Cache<PathBuf, Known<Option<Entry>>>,
    listings: Cache<PathBuf, Known<Arc<Listing>>>,
    grants: Grants,
    damaged: Damaged,
    /// When the mount removed each of the most recently removed paths. This must be exact: a
    /// collision in the stripes of `changes` would hide other names from a listing.
    removed: Mutex<LruCache<PathBuf, ChangeCount>>,
    pub remembered: Arc<Remembered>,
    skipped: Counter,
}

impl Catalog {
    pub fn new(link: Arc<Link>, ttl: Duration, remembered: Arc<Remembered>) -> Arc<Self> {
        let lru = moka::policy::EvictionPolicy::lru;
        // A huge directory pushes others out, but is never too large to be cached itself.
        let weight = |_: &PathBuf, listing: &Known<Arc<Listing>>| {
            let entries = (listing.value.len() as u64 + 4).min(CACHED_LISTED_ENTRIES / 2);
            u32::try_from(entries).unwrap_or(u32::MAX)
        };
        Arc::new(Self {
            link,
            ttl,
            changes: ChangeClock::default(),
            entries: Cache::builder()
                .max_capacity(CACHED_ENTRIES)
                .eviction_policy(lru())
                .expire_after(UntilInvalid)
                .build(),
            listings: Cache::builder()
                .max_capacity(CACHED_LISTED_ENTRIES)
                .weigher(weight)
                .eviction_policy(lru())
                .expire_after(UntilInvalid)
                .build(),
            grants: Grants::default(),
            damaged: Damaged::default(),
            removed: LruCache::new(REMEMBERED_REMOVALS).into(),
            remembered,
            skipped: Counter::default(),
        })
    }

    pub async fn lookup(self: &Arc<Self>, path: &Path) -> Result<Known<Option<Entry>>> {
        if let Some(known) = self.cached(path).await {
            return Ok(known);
        }
        self.look_ahead(path).await;
        self.ask_about(path).await
    }

    /// Prefetches the next lookups when a listing is walked in order. `ls -l` does that, and would
    /// otherwise wait a round trip for each name.
    async fn look_ahead(self: &Arc<Self>, path: &Path) {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return };
        let Some(listing) = valid(&self.listings, parent).await else { return };
        let before =
            listing.value.range::<OsStr, _>((Bound::Unbounded, Bound::Excluded(name))).next_back();
        if before.is_some_and(|(name, _)| self.entries.contains_key(&parent.join(name))) {
            let after = listing.value.range::<OsStr, _>((Bound::Excluded(name), Bound::Unbounded));
            for (name, _) in after.take(LOOKUPS_AHEAD).filter(|(_, entry)| entry.is_partial) {
                tokio::spawn(self.clone().ask_later(parent.join(name)));
            }
        }
    }

    async fn ask_later(self: Arc<Self>, path: PathBuf) {
        let _ = ask(&self.entries, &path, 0, || self.stat(&path)).await;
    }

    async fn ask_about(self: &Arc<Self>, path: &Path) -> Result<Known<Option<Entry>>> {
        let (this, owned) = (self.clone(), path.to_owned());
        let since = self
            .changes
            .last(ChangeKind::Entry, path)
            .max(self.changes.last(ChangeKind::Freshness, path));
        let asking = async move { ask(&this.entries, &owned, since, || this.stat(&owned)).await };
        self.or_remembered(path, asking, || async {
            let entry = self.remembered.entry(path).await?;
            Some((if entry.is_some() { OUTAGE_AFTER } else { ABSENT_AFTER }, entry))
        })
        .await
    }

    pub async fn list(self: &Arc<Self>, path: &Path) -> Result<Known<Arc<Listing>>> {
        let since = self.changes.last(ChangeKind::Listing, path);
        if let Some(known) = valid(&self.listings, path).await.filter(|known| known.asked >= since)
        {
            return Ok(known);
        }
        let (this, owned) = (self.clone(), path.to_owned());
        let asking =
            async move { ask(&this.listings, &owned, since, || this.read_pages(&owned)).await };
        self.or_remembered(path, asking, || async {
            Some((OUTAGE_AFTER, Arc::new(self.remembered.listing(path).await?)))
        })
        .await
    }

    /// The directory's listing, if that can be had without a request.
    pub async fn cached_listing(&self, path: &Path) -> Option<Arc<Listing>> {
        valid(&self.listings, path).await.map(|known| known.value)
    }

    pub fn has_listing(&self, path: &Path) -> bool {
        self.listings.contains_key(path)
    }

    /// Resolves `path`, following symlinks. Returns `None` if it is absent or leads out of the
    /// mount.
    pub async fn resolve(self: &Arc<Self>, path: &Path) -> Result<Option<(PathBuf, Entry)>> {
        let (mut reached, mut rest) = (PathBuf::new(), path.to_owned());
        let mut links = 0;
        while let Some(component) = rest.components().next() {
            let mut after: PathBuf = rest.components().skip(1).collect();
            match component {
                Component::CurDir => {}
                Component::ParentDir if reached.pop() => {}
                Component::Normal(name) => match self.lookup(&reached.join(name)).await?.value {
                    Some(Entry { kind: Kind::Symlink(target), .. })
                        if links < MAX_LINKS_FOLLOWED =>
                    {
                        links += 1;
                        after = Path::new(&target).join(after);
                    }
                    Some(Entry { kind: Kind::Symlink(_), .. }) | None => return Ok(None),
                    Some(_) => reached.push(name),
                },
                _ => return Ok(None),
            }
            rest = after;
        }
        Ok(self.lookup(&reached).await?.value.map(|entry| (reached, entry)))
    }

    pub fn has_universal_versions(&self) -> bool {
        self.link.origin.has_universal_versions()
    }

    /// Makes the next lookup of `path` ask the origin.
    pub async fn invalidate(&self, path: &Path) {
        self.entries.invalidate(path).await;
        self.listings.invalidate(path.parent().unwrap_or(path)).await;
    }

    /// Looks `path` up, accepting no answer requested before this call unless the origin is down.
    pub async fn lookup_afresh(self: &Arc<Self>, path: &Path) -> Result<Known<Option<Entry>>> {
        self.changes.note(ChangeKind::Freshness, path);
        self.look_ahead(path).await;
        self.ask_about(path).await
    }

    /// Whether the mount has made no change to `path` since that answer was asked for.
    pub fn is_current<T>(&self, path: &Path, known: &Known<T>) -> bool {
        known.asked >= self.changes.last(ChangeKind::Entry, path)
    }

    /// Whether the mount itself has removed `path` since that answer was asked for.
    pub fn has_removed_since<T>(&self, path: &Path, known: &Known<T>) -> bool {
        self.removed.lock().peek(path).is_some_and(|removed| *removed > known.asked)
    }

    /// Invalidates a directory's listing, because a lookup found something that it may not show.
    pub fn outdate_listing(&self, directory: &Path) {
        self.changes.note(ChangeKind::Listing, directory);
    }

    /// Invalidates `path` after the mount has changed it without learning its new entry.
    pub fn outdate(&self, path: &Path) {
        self.changes.note(ChangeKind::Entry, path);
        self.changes.note(ChangeKind::Listing, path.parent().unwrap_or(path));
    }

    /// Remembers a new directory as empty, so that files can be made in it while the origin is
    /// down.
    pub fn note_new_directory(&self, path: &Path) {
        self.remembered.note_listing(path, Arc::default());
    }

    pub fn outdate_all(&self) {
        self.changes.note_all();
    }

    /// Invalidates all that is known under a directory's old and new names.
    pub async fn forget_trees(&self, directories: &[&Path]) {
        self.outdate_all();
        for directory in directories {
            self.remembered.forget_tree(directory).await;
            self.save_grants_under(directory);
        }
    }

    /// Records that a bucket has this directory, since the mount has given it a key.
    pub async fn note_implied_directory(&self, path: &Path) {
        let entry = Some(Entry { is_partial: true, ..Entry::directory() });
        match self.cached(path).await.map(|known| known.value) {
            Some(Some(_)) => {}
            Some(None) => {
                self.outdate(path);
                self.remembered.note_change(path, entry);
                self.remembered.withhold(path.parent().unwrap_or(path)).await;
            }
            // This comes with every further key, and a crash must not cost the parent's record.
            None => self.remembered.note_entry(path, entry),
        }
    }

    /// Records that the mount has changed `path`, and has not learned its new entry.
    pub async fn note_unknown(&self, path: &Path) {
        let directory = path.parent().unwrap_or(path);
        self.outdate(path);
        self.remembered.forget(directory);
        self.remembered.withhold(directory).await;
    }

    /// Records the entry that the mount itself has just given `path`, or `None` for a removal.
    pub async fn note(&self, path: &Path, entry: Option<Entry>) {
        self.outdate(path);
        self.changes.note(ChangeKind::Listing, path);
        self.remembered.note_change(path, entry.clone());
        let (valid_until, asked) = (clock::now() + self.ttl, self.changes.now());
        match entry {
            None => drop(self.removed.lock().put(path.into(), asked)),
            Some(_) => drop(self.removed.lock().pop(path)),
        }
        // Invalidate first, since a replaced value would keep the old one's expiry.
        self.entries.invalidate(path).await;
        self.entries.insert(path.into(), Known::new(entry, valid_until, asked)).await;
        self.remembered.withhold(path.parent().unwrap_or(path)).await;
    }

    /// Returns the cached entry from a lookup or from the parent's listing, whichever is newer.
    pub async fn cached(&self, path: &Path) -> Option<Known<Option<Entry>>> {
        let since = self.changes.last(ChangeKind::Entry, path);
        let looked_up = valid(&self.entries, path).await.filter(|known| known.asked >= since);
        let parent = path.parent().filter(|parent| self.link.origin.lists_all_of(parent));
        let (Some(parent), Some(name)) = (parent, path.file_name()) else {
            return looked_up;
        };
        let listed = valid(&self.listings, parent).await.filter(|listing| listing.asked >= since);
        let listed = listed.map(|listing| Known {
            value: listing.value.get(name).cloned(),
            valid_until: listing.valid_until,
            is_remembered: listing.is_remembered,
            asked: listing.asked,
        });
        let listed = listed.filter(|known| !known.value.as_ref().is_some_and(|it| it.is_partial));
        looked_up.into_iter().chain(listed).max_by_key(|known| known.valid_until)
    }

    /// Waits for `asking`, and falls back on a remembered answer in an outage. `recall` returns
    /// that answer, and how long the origin must have been silent before it is used. The request
    /// keeps running afterwards, so that the origin's return is noticed.
    async fn or_remembered<T, F>(
        &self,
        path: &Path,
        asking: impl Future<Output = std::result::Result<Known<T>, Arc<Error>>> + Send + 'static,
        recall: impl Fn() -> F,
    ) -> Result<Known<T>>
    where
        T: Send + 'static,
        F: Future<Output = Option<(Duration, T)>>,
    {
        let after_silence = async {
            self.silence_of(path, OUTAGE_AFTER).await;
            let (silence, value) = recall().await?;
            self.silence_of(path, silence).await;
            Some(value)
        };
        let began = clock::now();
        let value = tokio::select! {
            biased;
            answer = tokio::spawn(asking) => {
                let answer = answer.map_err(|error| Error::unavailable(error.to_string()))?;
                match answer.map_err(Arc::unwrap_or_clone) {
                    Err(error) if error.is_outage() => {
                        let (silence, value) = recall().await.ok_or(error)?;
                        tokio::time::sleep(silence.saturating_sub(clock::now() - began)).await;
                        value
                    }
                    answer => return answer,
                }
            }
            Some(value) = after_silence => value,
        };
        self.link.counters.remembered_answers.add(1);
        tracing::debug!(?path, "the origin is down, so a remembered answer is used");
        let valid_until = clock::now() + self.ttl.min(REMEMBERED_TTL);
        Ok(Known { value, valid_until, is_remembered: true, asked: self.changes.now() })
    }

    async fn silence_of(&self, path: &Path, length: Duration) {
        while self.link.outstanding.silence_about(path) < length {
            tokio::time::sleep(CHECK_SILENCE_EVERY).await;
        }
    }

    async fn stat(&self, path: &Path) -> Result<Known<Option<Entry>>> {
        let (valid_until, asked) = (clock::now() + self.ttl, self.changes.now());
        let answer = self.link.stat(path).await;
        match &answer {
            // The answer may be older than the mount's own change.
            Ok(_) if asked < self.changes.last(ChangeKind::Entry, path) => {}
            Ok(entry) => self.remembered.note_entry(path, entry.clone()),
            Err(Error::Denied(_)) => self.remembered.forget(path.parent().unwrap_or(path)),
            Err(_) => {}
        }
        Ok(Known::new(answer?, valid_until, asked))
    }

    async fn read_pages(&self, path: &Path) -> Result<Known<Arc<Listing>>> {
        let (valid_until, asked) = (clock::now() + self.ttl, self.changes.now());
        let mut listing = Listing::new();
        let mut bookmark = None;
        loop {
            let request = || self.link.origin.list(path, bookmark.clone());
            let page =
                self.link.ask(path, self.link.timeout, request).await.inspect_err(|error| {
                    if matches!(error, Error::Denied(_)) {
                        self.remembered.forget(path);
                    }
                })?;
            for key in &page.skipped {
                self.warn_of_skipped(key, "it cannot be a path");
            }
            for (name, entry) in page.entries {
                self.add_to(&mut listing, path, name, entry);
            }
            if page.next.is_some() && page.next == bookmark {
                return Err(Error::Invalid("the origin's listing goes round in a circle".into()));
            }
            bookmark = page.next;
            if bookmark.is_none() {
                if !self.link.origin.lists_all_of(path) {
                    // Any lookup may add to such a listing, so it is neither cached nor remembered.
                    listing.extend(self.remembered.directories_in(path).await);
                    return Ok(Known::new(Arc::new(listing), clock::now(), asked));
                }
                let listing = Arc::new(listing);
                if asked >= self.changes.last(ChangeKind::Listing, path) {
                    self.remembered.note_listing(path, listing.clone());
                }
                return Ok(Known::new(listing, valid_until, asked));
            }
        }
    }

    /// A bucket can hold both `x` and `x/y`. The directory wins, since it hides less.
    fn add_to(&self, listing: &mut Listing, directory: &Path, name: OsString, entry: Entry) {
        match listing.entry(name) {
            btree_map::Entry::Vacant(place) => drop(place.insert(entry)),
            btree_map::Entry::Occupied(mut place) => {
                let is_directory = entry.kind == Kind::Directory;
                if is_directory != (place.get().kind == Kind::Directory) {
                    let key = self.link.origin.name_of(&directory.join(place.key()));
                    self.warn_of_skipped(&key, "a directory has the same name");
                }
                if is_directory {
                    place.insert(entry);
                }
            }
        }
    }

    fn warn_of_skipped(&self, key: &str, reason: &str) {
        if self.skipped.add(1) < MAX_SKIP_WARNINGS {
            tracing::warn!(?key, "skipping a key: {reason}");
        }
    }
}
