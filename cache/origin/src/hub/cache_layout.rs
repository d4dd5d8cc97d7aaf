//! The whole Hub, laid out as `huggingface_hub` keeps its cache, so that it finds every file there.
//!
//! It trusts any file at `models--OWNER--NAME/snapshots/COMMIT/PATH`. Offline it learns the commit
//! from the file `refs/REVISION` beside `snapshots`.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use lru::LruCache;
use parking_lot::Mutex;
use tierio_io::to_usize;
use tierio_types::counter::Counter;
use tierio_types::entry::{Entry, is_file_name};
use tierio_types::error::{Error, Result};

use super::{DEFAULT_REVISION, Hub, HubClient, refusal};
use crate::address::Repository;
use crate::{Body, Bookmark, FileAt, ListingPage, Origin};

const MAX_OPEN_COMMITS: NonZeroUsize = NonZeroUsize::new(256).unwrap();
const MAX_REFERRED_REPOSITORIES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
const MAX_REFERRED_COMMITS: usize = 64;
const MAX_REFUSAL_WARNINGS: u64 = 100;

/// Where a path leads. A repository has the revision that the path names, if any.
#[derive(Debug, PartialEq)]
enum CachePath<'a> {
    Root,
    Repository(Repository),
    /// `refs`, or a folder on the way to `refs/refs/pr/N`.
    Refs(Repository),
    Ref(Repository),
    Snapshots(Repository),
    InSnapshot(Repository, &'a Path),
}

impl<'a> CachePath<'a> {
    fn of(path: &'a Path) -> Option<Self> {
        let mut parts = path.iter();
        let Some(folder) = parts.next() else { return Some(Self::Root) };
        let repository = Repository::in_folder(folder.to_str()?)?;
        let Some(section) = parts.next() else { return Some(Self::Repository(repository)) };
        Some(match (section.to_str()?, parts.as_path().to_str()?) {
            ("refs", "" | "refs" | "refs/pr" | "refs/convert") => Self::Refs(repository),
            ("refs", revision) => Self::Ref(repository.at(revision)),
            ("snapshots", "") => Self::Snapshots(repository),
            ("snapshots", _) => {
                Self::InSnapshot(repository.at(parts.next()?.to_str()?), parts.as_path())
            }
            _ => return None,
        })
    }
}

pub struct CacheLayout {
    client: HubClient,
    /// The open commits. Only those that exist are kept, so that mistyped names evict no listing.
    commits: Mutex<LruCache<Repository, Arc<Hub>>>,
    /// By repository, the commits that refs have led to. `huggingface_hub` reads a ref and then
    /// looks for its commit in a listing, and the Hub has too many to list them all.
    referred: Mutex<LruCache<String, VecDeque<String>>>,
    refusals: Counter,
}

impl CacheLayout {
    pub fn new(client: HubClient) -> Self {
        let commits = Mutex::new(LruCache::new(MAX_OPEN_COMMITS));
        let referred = Mutex::new(LruCache::new(MAX_REFERRED_REPOSITORIES));
        Self { client, commits, referred, refusals: Counter::default() }
    }

    /// Opens a commit. Returns `None` unless the revision is a full commit hash, which never moves.
    async fn at_commit(&self, repository: &Repository) -> Result<Option<Arc<Hub>>> {
        let open = self.commits.lock().get(repository).cloned();
        let hub = open.unwrap_or_else(|| Arc::new(Hub::new(self.client.clone(), repository)));
        if self.commit_of(&hub).await? != repository.revision {
            return Ok(None);
        }
        let hub = self.commits.lock().get_or_insert_ref(repository, || hub).clone();
        hub.admit().await?;
        Ok(Some(hub))
    }

    async fn commit_of(&self, hub: &Hub) -> Result<Option<String>> {
        match hub.resolve().await {
            Ok(commit) => Ok(Some(commit.sha().into())),
            Err(Error::NotFound(_)) => Ok(None),
            // The Hub refuses a name that does not exist as it does a private one.
            Err(Error::Denied(cause)) => {
                if self.refusals.add(1) < MAX_REFUSAL_WARNINGS {
                    let name = &hub.repository;
                    tracing::warn!("hf://{name} is shown as absent: {}", refusal(&cause));
                }
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn note_referred(&self, repository: &Repository, commit: &str) {
        let mut referred = self.referred.lock();
        let commits = referred.get_or_insert_mut(repository.to_string(), VecDeque::new);
        commits.retain(|known| known != commit);
        commits.push_front(commit.into());
        commits.truncate(MAX_REFERRED_COMMITS);
    }

    async fn ref_file(&self, repository: &Repository) -> Result<Option<Entry>> {
        let hub = Hub::new(self.client.clone(), repository);
        let Some(commit) = self.commit_of(&hub).await?.filter(|it| is_file_name(it)) else {
            return Ok(None);
        };
        self.note_referred(repository, &commit);
        let size = commit.len() as u64;
        Ok(Some(Entry::file(&[b"hub ref"], commit, size, None)))
    }
}

#[async_trait]
impl Origin for CacheLayout {
    fn name_of(&self, path: &Path) -> String {
        match CachePath::of(path) {
            Some(CachePath::InSnapshot(repository, inner)) => {
                format!("hf://{repository}/{}", inner.display())
            }
            _ => format!("hf://{}", path.display()),
        }
    }

    fn identity(&self) -> String {
        format!("{} {}", self.client.server.endpoint, self.client.principal())
    }

    fn has_universal_versions(&self) -> bool {
        true
    }

    /// There is nothing to check, since no one URL stands for the whole Hub, least of all on a
    /// mirror.
    async fn check(&self) -> Result<()> {
        Ok(())
    }

    fn lists_all_of(&self, directory: &Path) -> bool {
        matches!(
            CachePath::of(directory),
            Some(CachePath::Repository(_) | CachePath::InSnapshot(..))
        )
    }

    async fn stat(&self, path: &Path) -> Result<Option<Entry>> {
        match CachePath::of(path) {
            None => Ok(None),
            Some(CachePath::Root | CachePath::Refs(_) | CachePath::Snapshots(_)) => {
                Ok(Some(Entry::directory()))
            }
            Some(CachePath::Repository(repository)) => {
                Ok(self.ref_file(&repository).await?.map(|_| Entry::directory()))
            }
            Some(CachePath::Ref(repository)) => self.ref_file(&repository).await,
            Some(CachePath::InSnapshot(repository, inner)) => {
                match self.at_commit(&repository).await? {
                    Some(hub) => hub.stat(inner).await,
                    None => Ok(None),
                }
            }
        }
    }

    async fn list(&self, directory: &Path, from: Option<Bookmark>) -> Result<ListingPage> {
        let folder = |name: &std::ffi::OsStr| (name.to_owned(), Entry::directory());
        let entries = match CachePath::of(directory) {
            Some(CachePath::InSnapshot(repository, inner)) => {
                match self.at_commit(&repository).await? {
                    Some(hub) => return hub.list(inner, from).await,
                    None => Vec::new(),
                }
            }
            Some(CachePath::Repository(_)) => {
                ["refs", "snapshots"].map(|name| folder(name.as_ref())).into()
            }
            Some(CachePath::Refs(repository)) if directory.iter().count() == 2 => {
                let main = self.ref_file(&repository).await?;
                main.map(|file| (DEFAULT_REVISION.into(), file)).into_iter().collect()
            }
            Some(CachePath::Snapshots(repository)) => {
                let commits = self.referred.lock().get(&repository.to_string()).cloned();
                commits.iter().flatten().map(|commit| folder(commit.as_ref())).collect()
            }
            _ => Vec::new(),
        };
        Ok(ListingPage { entries, ..ListingPage::default() })
    }

    async fn check_readable(&self, file: FileAt<'_>) -> Result<()> {
        let Some(CachePath::InSnapshot(repository, path)) = CachePath::of(file.path) else {
            return Ok(());
        };
        let hub = self.at_commit(&repository).await?.ok_or(Error::Changed)?;
        hub.check_readable(FileAt { path, ..file }).await
    }

    async fn read(&self, file: FileAt<'_>, range: Range<u64>) -> Result<Body> {
        match CachePath::of(file.path) {
            Some(CachePath::InSnapshot(repository, path)) => {
                let hub = self.at_commit(&repository).await?.ok_or(Error::Changed)?;
                hub.read(FileAt { path, ..file }, range).await
            }
            Some(CachePath::Ref(_)) => {
                let commit = Bytes::from(file.version.tag.clone());
                let part = commit.slice(to_usize(range.start)..to_usize(range.end));
                Ok(futures::stream::iter([Ok(part)]).boxed())
            }
            _ => Err(Error::Changed),
        }
    }

    fn signed_at(&self, file: FileAt<'_>) -> Option<Instant> {
        let CachePath::InSnapshot(repository, _) = CachePath::of(file.path)? else { return None };
        self.commits.lock().peek(&repository)?.signed_at(file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::RepositoryKind::{Dataset, Model};

    #[test]
    fn paths_lead_where_huggingface_hub_expects() {
        let place = |path| CachePath::of(Path::new(path));
        let repository = |kind, id: &str| Repository {
            kind,
            id: id.into(),
            revision: None,
            folder: String::new(),
        };
        assert_eq!(
            place("datasets--o--n-1"),
            Some(CachePath::Repository(repository(Dataset, "o/n-1")))
        );
        assert_eq!(
            place("models--gpt2/refs/refs/pr/1"),
            Some(CachePath::Ref(repository(Model, "gpt2").at("refs/pr/1")))
        );
        assert_eq!(
            place("models--o--n/snapshots/c1/a/b"),
            Some(CachePath::InSnapshot(repository(Model, "o/n").at("c1"), "a/b".as_ref()))
        );
        for path in [
            ".locks",
            "models--",
            "models--a--b--c",
            "models--..--n",
            "models--o--a?b",
            "buckets--o--n",
            "models--o--n/blobs",
        ] {
            assert_eq!(place(path), None, "{path}");
        }
    }
}
