//! The Hugging Face Hub.
//!
//! [`Hub`] is one repository, pinned to a commit for the life of the mount. It reads the commit's
//! whole list of files once, and answers lookups from that. Reads go to the storage URL that the
//! Hub redirects to, because the Hub limits its own request rate. [`CacheLayout`] shows all
//! repositories as the cache of `huggingface_hub`, and [`HubBucket`] is a storage bucket.

mod bucket;
mod cache_layout;
mod client;
mod commit;
mod tree;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Instant;

use async_trait::async_trait;
use reqwest::Url;
use tierio_types::entry::{Entry, Kind};
use tierio_types::error::{Error, Result};
use tokio::sync::{Mutex, OnceCell};

use super::address::Repository;
use super::file_tree::FileTree;
use super::redirects::{Redirects, destination};
use super::{Body, Bookmark, FileAt, ListingPage, Origin, web};
pub use bucket::HubBucket;
pub use cache_layout::CacheLayout;
pub use client::HubClient;
use commit::{HubCommit, ListingProgress};

const DEFAULT_REVISION: &str = "main";

pub struct Hub {
    client: HubClient,
    repository: Repository,
    commit: OnceCell<HubCommit>,
    /// Set once the token has proved good for the repository's files.
    admitted: OnceCell<()>,
    progress: Mutex<ListingProgress>,
    tree: OnceLock<FileTree>,
    redirects: Redirects,
}

fn refusal(cause: &str) -> String {
    format!("{cause}; check the name, and if it is private or gated, set a valid HF_TOKEN")
}

impl Hub {
    pub fn new(client: HubClient, repository: &Repository) -> Self {
        Self {
            client,
            repository: repository.clone(),
            commit: OnceCell::new(),
            admitted: OnceCell::new(),
            progress: Mutex::default(),
            tree: OnceLock::new(),
            redirects: Redirects::default(),
        }
    }

    async fn resolve(&self) -> Result<&HubCommit> {
        self.commit.get_or_try_init(|| HubCommit::resolve(&self.client, &self.repository)).await
    }

    /// Turns a path in the mount into one in the repository.
    fn in_repository(&self, path: &Path) -> PathBuf {
        let folder = self.commit.get().map_or(&self.repository.folder, |commit| &commit.folder);
        Path::new(folder).iter().chain(path).collect()
    }

    async fn file_url(&self, path: &Path) -> Result<Url> {
        self.resolve().await?.file_url(&self.in_repository(path).to_string_lossy())
    }

    /// Reads one more step of the list of files, and gives the list if it is whole.
    async fn read_more(&self) -> Result<Option<&FileTree>> {
        let commit = self.resolve().await?;
        let mut progress = self.progress.lock().await;
        Ok(match self.tree.get().is_none() && commit.read_more(&mut progress).await? {
            true => None,
            false => Some(self.tree.get_or_init(|| std::mem::take(&mut progress.tree))),
        })
    }

    async fn tree(&self) -> Result<&FileTree> {
        let mut tree = self.tree.get();
        loop {
            match tree {
                Some(tree) => return Ok(tree),
                None => tree = self.read_more().await?,
            }
        }
    }

    /// Checks access to a gated repository, which shows its metadata to all and refuses only its
    /// files. Checking early gives an error that says what to do.
    async fn admit(&self) -> Result<()> {
        self.admitted.get_or_try_init(|| self.check_gate()).await.copied()
    }

    async fn check_gate(&self) -> Result<()> {
        let commit = self.resolve().await?;
        let Some(file) = commit.guarded_file() else { return Ok(()) };
        match self.client.server.head(&commit.file_url(file)?).await {
            Err(error) if error.is_transient() => Err(error),
            Err(Error::Denied(_)) => Err(Error::Denied(format!(
                "it is gated; accept its terms at {}/{} and set HF_TOKEN to that account's token",
                web::shown(&self.client.server.endpoint),
                self.repository
            ))),
            _ => Ok(()),
        }
    }

    async fn locate(&self, url: &Url) -> Result<Url> {
        Ok(destination(&self.client.server.head(url).await?))
    }
}

#[async_trait]
impl Origin for Hub {
    fn name_of(&self, path: &Path) -> String {
        format!("hf://{}/{}", self.repository, self.in_repository(path).display())
    }

    fn identity(&self) -> String {
        let Repository { revision, folder, .. } = &self.repository;
        let revision = Path::new(revision.as_deref().unwrap_or(DEFAULT_REVISION));
        let place: PathBuf = revision.iter().chain(Path::new(folder)).collect();
        let (endpoint, principal) = (&self.client.server.endpoint, self.client.principal());
        format!("{endpoint} {}@{} {principal}", self.repository, place.display())
    }

    fn has_universal_versions(&self) -> bool {
        true
    }

    async fn check(&self) -> Result<()> {
        let folder = match self.resolve().await {
            Ok(commit) => &commit.folder,
            Err(Error::NotFound(cause)) => {
                let cure = "check the repository's name and revision";
                return Err(Error::NotFound(format!("{cause}; {cure}")));
            }
            // The Hub refuses a name that does not exist as it does a private one.
            Err(error) => return Err(error.when_denied(|cause| refusal(&cause))),
        };
        self.admit().await?;
        let found = loop {
            match self.read_more().await? {
                _ if folder.is_empty() => return Ok(()),
                Some(tree) => break tree.get(folder.as_ref()),
                None => match self.progress.lock().await.tree.get(folder.as_ref()) {
                    None => continue,
                    found => break found,
                },
            }
        };
        match found.map(|entry| entry.kind) {
            Some(Kind::Directory) => Ok(()),
            Some(_) => Err(Error::Invalid(format!("{folder:?} is a file; name its folder"))),
            None => Err(Error::NotFound(format!(
                "the repository has no folder {folder:?}; write one as hf://OWNER/NAME@REVISION/FOLDER"
            ))),
        }
    }

    fn commit(&self) -> Option<String> {
        self.commit.get().map(|commit| match commit.folder.as_str() {
            "" => commit.sha().into(),
            folder => format!("{}/{folder}", commit.sha()),
        })
    }

    async fn stat(&self, path: &Path) -> Result<Option<Entry>> {
        match path.parent() {
            Some(_) => Ok(self.tree().await?.get(&self.in_repository(path))),
            None => Ok(Some(Entry::directory())),
        }
    }

    async fn list(&self, directory: &Path, _from: Option<Bookmark>) -> Result<ListingPage> {
        Ok(self.tree().await?.list(&self.in_repository(directory)))
    }

    async fn check_readable(&self, file: FileAt<'_>) -> Result<()> {
        let (url, asked) = (self.file_url(file.path).await?, Instant::now());
        let located = self.locate(&url).await;
        self.redirects.note(file, &url, asked, &located);
        located.map(drop).map_err(web::changed_if_gone)
    }

    async fn read(&self, file: FileAt<'_>, range: Range<u64>) -> Result<Body> {
        // A version remembered from an earlier mount may not be in this commit.
        if self.stat(file.path).await?.as_ref().and_then(Entry::version) != Some(file.version) {
            return Err(Error::Changed);
        }
        let url = self.file_url(file.path).await?;
        let locate = || self.locate(&url);
        let answer = self.client.server.read(&self.redirects, (file, &url), &range, locate).await;
        web::body(answer.map_err(web::changed_if_gone)?, &range, file.size)
    }

    fn signed_at(&self, file: FileAt<'_>) -> Option<Instant> {
        self.redirects.signed_at(file)
    }
}
