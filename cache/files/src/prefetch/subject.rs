//! Which files are one load. Their names say so, or an index that lists them.

use std::num::NonZeroUsize;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use lru::LruCache;
use parking_lot::Mutex;
use tierio_link::catalog::Catalog;
use tierio_origin::FileAt;
use tierio_types::object::ObjectId;

use super::model::{self, MAX_HEADER_BYTES, index};
use super::shards::{MAX_SHARDS, ShardSet};
use super::study::{Permits, read_head};
use crate::cache::FileCache;
use crate::fetch::BlockSource;

const SHARDS_LOOKED_UP_AHEAD: usize = 8;
const MAX_LINKS: NonZeroUsize = NonZeroUsize::new(2 * MAX_SHARDS).unwrap();
const MAX_INDEXES: NonZeroUsize = NonZeroUsize::new(32).unwrap();

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum LoadSubject {
    File(PathBuf),
    Numbered(ShardSet),
    Listed(Arc<ListedShard>),
}

#[derive(PartialEq, Eq, Hash)]
pub struct ListedShard {
    directory: PathBuf,
    index: PathBuf,
    /// The shards' paths relative to the directory, in the model's order.
    shards: Vec<String>,
}

impl LoadSubject {
    pub fn places(&self) -> usize {
        match self {
            Self::File(_) => 1,
            Self::Numbered(set) => set.count,
            Self::Listed(listed) => listed.shards.len(),
        }
    }

    pub fn path(&self, place: usize) -> PathBuf {
        match self {
            Self::File(path) => path.clone(),
            Self::Numbered(set) => set.path(place),
            Self::Listed(listed) => listed.directory.join(&listed.shards[place]),
        }
    }

    /// The one path that stands for the whole subject.
    pub fn title(&self) -> PathBuf {
        match self {
            Self::Listed(listed) => listed.index.clone(),
            _ => self.path(0),
        }
    }
}

/// Looks up the first few of these shards. A loader would otherwise wait a round trip to the origin
/// for each shard's name, and for a cached one another for the right to read it.
pub fn look_up_early(
    cache: &Arc<FileCache>,
    catalog: &Arc<Catalog>,
    shards: impl IntoIterator<Item = PathBuf>,
) {
    for path in shards.into_iter().take(SHARDS_LOOKED_UP_AHEAD) {
        let (cache, catalog) = (cache.clone(), catalog.clone());
        tokio::spawn(async move {
            let (path, entry) = catalog.resolve(&path).await.ok()??;
            let version = entry.version().filter(|it| cache.local.cached_bytes(it.object) > 0)?;
            let file = FileAt { path: &path, version, size: entry.size };
            catalog.require_readable(file, Instant::now()).await.ok()
        });
    }
}

/// An index's version, and its shards unless their names say as much.
type ShardIndex = (ObjectId, Option<Arc<ListedShard>>);

/// What one mount has learnt of which files belong together.
pub struct Subjects {
    /// For a blob, the link that led to it. In a Hugging Face cache only links have telling names.
    links: Mutex<LruCache<PathBuf, PathBuf>>,
    indexes: Mutex<LruCache<PathBuf, ShardIndex>>,
}

impl Subjects {
    pub fn new() -> Arc<Self> {
        let (links, indexes) = (LruCache::new(MAX_LINKS), LruCache::new(MAX_INDEXES));
        Arc::new(Self { links: Mutex::new(links), indexes: Mutex::new(indexes) })
    }

    /// `target` is what the link holds.
    pub fn note_link(&self, link: &Path, target: &Path) {
        let mut blob = link.parent().unwrap_or(link).to_owned();
        for component in target.components() {
            match component {
                Component::CurDir => {}
                Component::ParentDir => drop(blob.pop()),
                other => blob.push(other),
            }
        }
        self.note_alias(link, &blob);
    }

    pub fn note_alias(&self, link: &Path, blob: &Path) {
        let is_telling = model::is_named_as_model(link)
            || index::is_named_as_index(link)
            || self.shard(link).is_some();
        if is_telling && link != blob {
            self.links.lock().put(blob.into(), link.into());
        }
    }

    pub fn known_as(&self, path: &Path) -> PathBuf {
        self.links.lock().get(path).map_or(path, PathBuf::as_path).into()
    }

    /// What the file at `path` belongs to, and its place there.
    pub fn of(&self, path: &Path) -> (LoadSubject, usize) {
        let shard = self.shard(&self.known_as(path)).or_else(|| self.shard(path));
        shard.unwrap_or_else(|| (LoadSubject::File(path.into()), 0))
    }

    fn shard(&self, path: &Path) -> Option<(LoadSubject, usize)> {
        let listed = self.indexes.lock().iter().find_map(|(_, (_, listed))| {
            let listed = listed.as_ref()?;
            let name = path.strip_prefix(&listed.directory).ok()?.to_str()?;
            let place = listed.shards.iter().position(|shard| shard == name)?;
            Some((LoadSubject::Listed(listed.clone()), place))
        });
        listed
            .or_else(|| ShardSet::of(path).map(|(set, place)| (LoadSubject::Numbered(set), place)))
    }

    /// The name of `source`, if it is an index that has not been read yet.
    pub fn unread_index(&self, source: &BlockSource) -> Option<PathBuf> {
        let name = Some(self.known_as(&source.path)).filter(|it| index::is_named_as_index(it))?;
        let is_read = self.indexes.lock().get(&name).is_some_and(|it| it.0 == source.object.id);
        (!is_read && source.object.size <= MAX_HEADER_BYTES as u64).then_some(name)
    }

    /// Gives the paths of the shards that it lists.
    pub async fn read_index(
        &self,
        cache: &Arc<FileCache>,
        source: &Arc<BlockSource>,
        name: PathBuf,
    ) -> Vec<PathBuf> {
        let mut permits = Permits::default();
        let Some(text) = read_head(cache, source, MAX_HEADER_BYTES, &mut permits).await else {
            return Vec::new();
        };
        let shards = tokio::task::spawn_blocking(move || index::shards(&text)).await.ok().flatten();
        let is_news = |shards: &Vec<String>| {
            let mut sets = shards.iter().map(|shard| Some(ShardSet::of(shard.as_ref())?.0));
            let first = sets.next().flatten();
            shards.len() > 1 && (first.is_none() || sets.any(|set| set != first))
        };
        let directory: PathBuf = name.parent().unwrap_or(&name).into();
        let paths = shards.iter().flatten().map(|shard| directory.join(shard)).collect();
        let listed = |shards| Arc::new(ListedShard { directory, index: name.clone(), shards });
        let listed = shards.filter(is_news).map(listed);
        self.indexes.lock().put(name, (source.object.id, listed));
        paths
    }
}
