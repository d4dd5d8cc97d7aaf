//! What an operator does to the cache by hand: warm, pin, unpin and evict.

mod copying;
mod patterns;
mod revisions;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use bytesize::ByteSize;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tierio_io::arena::footprint;
use tierio_local::wire::Patterns;
use tierio_origin::LayerNote;
use tierio_store::mirror;
use tierio_types::counter::Counter;
use tierio_types::entry::Kind;
use tierio_types::error::{Error, Result};
use tierio_types::load::Load;
use tierio_types::object::{BLOCK_BYTES, Object, ObjectId};
use tokio::task::JoinSet;

use crate::cache::{Ahead, FileCache};
use crate::digests;
use crate::fetch::BlockSource;
use crate::prefetch::{Subjects, remembered_runs};
use crate::view::View;
pub use copying::{BlockSupply, Copying};
use patterns::NameFilter;
use revisions::Objects;
pub use revisions::{PinnedRevisions, Revision};

const FILES_AT_ONCE: usize = 64;
const LISTINGS_AT_ONCE: usize = 16;
const NOT_KEPT: &str =
    "the cache disk did not keep it: it is full, failing, or taken by open files or KV";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Tally {
    pub files: u64,
    pub bytes: u64,
}

impl Tally {
    fn add(&mut self, bytes: u64) {
        self.files += 1;
        self.bytes += bytes;
    }
}

fn memory_cost(object: &Object) -> u64 {
    (0..object.block_count()).map(|index| footprint(object.block_len(index)) as u64).sum()
}

/// The files that a command is about.
pub struct Selection {
    cache: Arc<FileCache>,
    load: Arc<Load>,
    filter: NameFilter,
    sources: Vec<Arc<BlockSource>>,
    /// What each source's mount knows of which files belong together, in the order of `sources`.
    subjects: Vec<Arc<Subjects>>,
    /// The selected objects, including those that only the cache knows, such as older versions.
    objects: Objects,
    pub revisions: Vec<Revision>,
    finished_bytes: Counter,
    /// For each file being warmed, the bytes fetched so far.
    warming: Mutex<HashMap<ObjectId, u64>>,
}

fn naming(source: &BlockSource) -> impl Fn(Error) -> Error + use<> {
    let object = source.object.clone();
    move |error| Error::Invalid(format!("{:?}: {error}", object.name))
}

impl Selection {
    pub fn new(cache: Arc<FileCache>, patterns: &Patterns) -> Result<Self> {
        let (sources, subjects, objects, revisions, finished_bytes, warming) = Default::default();
        let (load, filter) = (Load::new(false), NameFilter::new(patterns)?);
        Ok(Self {
            cache,
            load,
            filter,
            sources,
            subjects,
            objects,
            revisions,
            finished_bytes,
            warming,
        })
    }

    /// Adds the file at `path`, or all files under it, following links that stay in the mount.
    /// Returns their ids.
    pub async fn add_tree(&mut self, view: &View, path: &Path) -> Result<Vec<ObjectId>> {
        let absent = || {
            Error::NotFound(
                "there is no such file or directory in the mount, or its links lead nowhere".into(),
            )
        };
        let resolve = async |link: &Path| {
            let found = view.catalog.resolve(link).await?;
            Result::Ok(found.inspect(|(blob, _)| view.subjects.note_alias(link, blob)))
        };
        // Each comes with the name that led to it, since only that means something to a pattern.
        let top = path;
        let mut found = vec![(top.to_owned(), resolve(top).await?.ok_or_else(absent)?)];
        let (mut visited, mut ids) = (HashSet::new(), Vec::new());
        while !found.is_empty() {
            let mut directories = Vec::new();
            while let Some((name, (path, entry))) = found.pop() {
                match &entry.kind {
                    Kind::Symlink(_) => found.extend(resolve(&path).await?.map(|it| (name, it))),
                    Kind::Directory if visited.insert(path.clone()) => {
                        directories.push((name, path))
                    }
                    Kind::File(_) if !self.filter.admits(top, &name) => {}
                    Kind::File(version) if !self.objects.contains_key(&version.object) => {
                        let source = BlockSource::new(&view.catalog, &self.load, &path, &entry)?;
                        self.objects.insert(source.object.id, source.object.clone());
                        ids.push(version.object);
                        self.sources.push(source);
                        self.subjects.push(view.subjects.clone());
                    }
                    Kind::File(version) => ids.push(version.object),
                    _ => {}
                }
            }
            let list = |(name, path): (PathBuf, PathBuf)| async {
                view.list(&path).await.map(|known| (name, path, known))
            };
            let mut listings =
                futures::stream::iter(directories).map(list).buffer_unordered(LISTINGS_AT_ONCE);
            while let Some((name, path, listing)) = listings.try_next().await? {
                found.extend(
                    listing
                        .value
                        .iter()
                        .rev()
                        .map(|(n, e)| (name.join(n), (path.join(n), e.clone()))),
                );
            }
        }
        Ok(ids)
    }

    /// Adds every cached version whose name is `name` or is under it. Returns whether there is one.
    pub fn add_cached(&mut self, name: &str) -> bool {
        let name = name.trim_end_matches('/');
        let is_under = |object: &Object| {
            object
                .name
                .strip_prefix(name)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        let cached = self.cache.local.objects(is_under);
        let any = !cached.is_empty();
        let wanted =
            cached.into_iter().filter(|it| self.filter.admits(name.as_ref(), it.name.as_ref()));
        self.add_objects(wanted.map(Arc::new).collect());
        any
    }

    /// Adds files that have no source on this node.
    pub fn add_objects(&mut self, objects: Vec<Arc<Object>>) {
        self.objects.extend(objects.into_iter().map(|object| (object.id, object)));
    }

    pub fn objects(&self) -> Vec<Arc<Object>> {
        self.objects.values().cloned().collect()
    }

    fn one_source_of_each_view(&self) -> impl Iterator<Item = &Arc<BlockSource>> {
        let mut seen = HashSet::new();
        self.sources.iter().filter(move |source| seen.insert(source.link.id))
    }

    pub async fn layer_notes(&self) -> Vec<LayerNote> {
        let mut notes = Vec::new();
        for source in self.one_source_of_each_view() {
            notes.extend(source.link.origin.layer_notes().await);
        }
        notes
    }

    pub fn total(&self) -> Tally {
        let bytes = self.objects.values().map(|object| object.size).sum();
        Tally { files: self.objects.len() as u64, bytes }
    }

    pub fn warmed_bytes(&self) -> u64 {
        let progress = |(id, fetched): (&ObjectId, &u64)| match self.cache.local.exists() {
            true => self.cache.local.cached_bytes(*id),
            false => *fetched,
        };
        self.warming.lock().iter().map(progress).sum::<u64>() + self.finished_bytes.get()
    }

    /// Returns once every file is whole and sealed on the disk, or in memory if there is no disk.
    pub async fn warm(&self) -> Result<Tally> {
        self.make_room(mirror::unpinned_cost)?;
        // A loader that starts meanwhile finds first what it needs first.
        let runs = remembered_runs(&self.cache, &self.sources, &self.subjects).await;
        self.fetch_missing(runs).await?;
        self.warm_each(self.sources.clone(), |bytes| _ = self.finished_bytes.add(bytes)).await?;
        self.sync_devices().await?;
        // After a crash, an outage must still find the files' names and the right to read them.
        for source in self.one_source_of_each_view() {
            source.catalog.remembered.save().await;
        }
        Ok(self.total())
    }

    /// Keeps what is cached of the files from being evicted for the rest of them.
    fn make_room(&self, disk_cost: fn(&Object) -> u64) -> Result<()> {
        self.require_room(disk_cost)?;
        self.objects.keys().for_each(|id| self.cache.local.touch(*id, self.load.id));
        Ok(())
    }

    async fn sync_devices(&self) -> Result<()> {
        if self.objects.keys().any(|&id| self.cache.local.bytes_on_devices(id) > 0) {
            let synced = self.cache.local.sync_devices().await;
            synced.map_err(|error| Error::Invalid(format!("cannot sync the devices: {error}")))?;
        }
        Ok(())
    }

    fn require_room_to_pin(&self) -> Result<()> {
        if !self.cache.local.exists() {
            return Err(Error::Invalid("pins are kept on disk, and the node has --disk 0".into()));
        }
        self.require_room(mirror::cost)
    }

    pub async fn pin(&self) -> Result<Tally> {
        self.require_room_to_pin()?;
        // Warming comes first, so that a command which fails or is stopped pins no half of a file.
        self.warm().await?;
        self.pin_objects().await?;
        // Other loads may have evicted some meanwhile, and small files have left their packs.
        let is_unsettled = |source: &&Arc<BlockSource>| {
            let object = &source.object;
            mirror::is_small(object) || self.cache.local.cached_bytes(object.id) < object.size
        };
        self.warm_each(self.sources.iter().filter(is_unsettled).cloned().collect(), drop).await?;
        Ok(self.total())
    }

    /// `on_done` is given the size of each file that has been warmed.
    async fn warm_each(
        &self,
        sources: Vec<Arc<BlockSource>>,
        on_done: impl Fn(usize),
    ) -> Result<()> {
        let on_done = &on_done;
        let warm = |source: Arc<BlockSource>| async move {
            self.warming.lock().entry(source.object.id).or_default();
            let warmed = self.warm_file(&source).await;
            digests::check(&self.cache, &source).await.map_err(naming(&source)).and(warmed)?;
            self.warming.lock().remove(&source.object.id);
            on_done(tierio_io::to_usize(source.object.size));
            Ok(())
        };
        futures::stream::iter(sources).map(Ok).try_for_each_concurrent(FILES_AT_ONCE, warm).await
    }

    pub async fn unpin(&self) -> Result<Tally> {
        let (record, objects) = (&self.cache.revisions, self.with_earlier_files().await);
        record.note_unpinned(&self.revisions, &objects).await;
        self.set_pinned(&record.without_others(&self.revisions, objects).await, false).await
    }

    /// A branch or tag may have moved since it was pinned.
    async fn with_earlier_files(&self) -> Objects {
        let mut objects = self.cache.revisions.files_of(&self.revisions, &self.filter).await;
        objects.extend(self.objects.clone());
        objects
    }

    /// Evicts nothing if any of the files is pinned, unless that is for another revision.
    pub async fn evict(&self) -> Result<Tally> {
        let objects = self.with_earlier_files().await;
        let objects = self.cache.revisions.without_others(&self.revisions, objects).await;
        let is_pinned = |id| self.cache.local.is_pinned(id);
        if let Some(pinned) = objects.values().find(|object| is_pinned(object.id)) {
            return Err(Error::Invalid(format!("{:?} is pinned; unpin it first", pinned.name)));
        }
        self.cache.loads.reset(|id| objects.contains_key(&id)).await;
        let mut tally = Tally::default();
        for &id in objects.keys() {
            let bytes = self.cache.evict(id).await;
            if bytes > 0 {
                tally.add(bytes);
            }
        }
        Ok(tally)
    }

    async fn pin_objects(&self) -> Result<()> {
        self.set_pinned(&self.objects, true).await?;
        self.cache.revisions.note_pinned(&self.revisions, &self.objects).await;
        Ok(())
    }

    async fn set_pinned(&self, objects: &Objects, pinned: bool) -> Result<Tally> {
        let objects: Vec<_> = objects.values().map(|object| &**object).collect();
        let changed = self.cache.local.set_pinned(&objects, pinned).await;
        let changed = changed
            .map_err(|error| Error::Invalid(format!("cannot write to the cache disk: {error}")))?;
        Ok(Tally {
            files: changed.len() as u64,
            bytes: changed.iter().map(|object| object.size).sum(),
        })
    }

    fn require_room(&self, disk_cost: fn(&Object) -> u64) -> Result<()> {
        let objects = || self.objects.values().map(|object| &**object);
        let local = &self.cache.local;
        let (needed, room, cure) = match local.exists() {
            true => (
                objects().map(disk_cost).sum(),
                local
                    .capacity_bytes()
                    .saturating_sub(local.pinned_bytes_besides(&Vec::from_iter(objects()))),
                "raise --disk, add a device or unpin something",
            ),
            false => (
                objects().map(memory_cost).sum(),
                self.cache.memory.ahead_capacity_bytes() as u64,
                "raise --memory or give the node a disk",
            ),
        };
        if needed <= room {
            return Ok(());
        }
        let (needed, room) = (ByteSize(needed), ByteSize(room));
        Err(Error::Invalid(format!(
            "that needs {needed} and the cache has room for {room}; {cure}"
        )))
    }

    async fn warm_file(&self, source: &Arc<BlockSource>) -> Result<()> {
        let (object, began) = (&source.object, Instant::now());
        // A second round makes good the blocks in which sealing has found damage.
        for _ in 0..2 {
            self.fetch_missing(vec![(source.clone(), 0..object.block_count())]).await?;
            // A listing may lack the file's mode, which an outage must find too.
            source.catalog.lookup(&source.path).await.map_err(naming(source))?;
            // Others may have fetched it all, and an outage must find it readable too.
            source.require_readable(began).await.map_err(naming(source))?;
            if !self.cache.local.exists() || object.size == 0 {
                // Some blocks may be on their way for other readers.
                for index in 0..object.block_count() {
                    self.cache.block(source, index, |_| ()).await.map_err(naming(source))?;
                }
                return Ok(());
            }
            if self.write_missing(source).await.map_err(naming(source))?
                && self.seal(object.id).await
            {
                return Ok(());
            }
        }
        Err(naming(source)(Error::Invalid(NOT_KEPT.into())))
    }

    /// Seals the file's mirror. A file on devices needs no seal, since each read of it is checked.
    async fn seal(&self, id: ObjectId) -> bool {
        match self.cache.disk.as_ref().filter(|_| self.cache.local.bytes_on_devices(id) == 0) {
            Some(mirrors) => mirrors.prove(id).await,
            None => true,
        }
    }

    /// Fetches what the cache lacks of `runs`, in their order.
    async fn fetch_missing(&self, runs: Vec<(Arc<BlockSource>, Range<usize>)>) -> Result<()> {
        let (cache, mut fetches) = (&self.cache, JoinSet::new());
        for (source, mut blocks) in runs {
            let (link, object) = (&source.link, &source.object);
            while !blocks.is_empty() {
                if cache.is_on_disk((object.id, blocks.start)) {
                    blocks.start += 1;
                    continue;
                }
                let slot = link.slots.for_prefetch(self.load.id).await;
                let most = link.span_blocks(cache.memory.ahead_capacity_bytes() / BLOCK_BYTES);
                let end = blocks.end.min(blocks.start + most);
                match cache.claim_ahead(&source, blocks.start..end) {
                    Ahead::Claimed(span) => {
                        blocks.start += span.block_count();
                        self.note_fetched(object, span.block_count());
                        let (cache, name) = (cache.clone(), naming(&source));
                        fetches.spawn(async move { span.fetch(&cache, slot).await.map_err(name) });
                    }
                    Ahead::NotNeeded(count) => blocks.start += count,
                    Ahead::NoMemory => {
                        drop(slot);
                        cache.memory.changed().await;
                    }
                }
                while let Some(Ok(outcome)) = fetches.try_join_next() {
                    outcome?;
                }
            }
        }
        while let Some(Ok(outcome)) = fetches.join_next().await {
            outcome?;
        }
        Ok(())
    }

    fn note_fetched(&self, object: &Object, blocks: usize) {
        let mut warming = self.warming.lock();
        let bytes = warming.entry(object.id).or_default();
        *bytes = object.size.min(*bytes + (blocks * BLOCK_BYTES) as u64);
    }

    /// Most blocks have been written behind by now. Returns whether the disk has them all.
    async fn write_missing(&self, source: &Arc<BlockSource>) -> Result<bool> {
        let disk = &self.cache.local;
        for index in 0..source.object.block_count() {
            if !disk.has((source.object.id, index)) {
                let block = self.cache.block(source, index, |_| ()).await?;
                if !disk.write(&source.object, index, block, &self.load).await {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}
