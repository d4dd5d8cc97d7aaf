//! A model on ModelScope, pinned to a commit for the life of the mount.
//!
//! The listing of a revision names its commit, and gives each file's SHA-256 and the commit that
//! last changed it. A file is read at that commit, and its digest, if it has one, is its version. The server cuts a
//! listing off without saying so, so a large repository is listed again by directory.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Instant;

use async_trait::async_trait;
use chrono::DateTime;
use reqwest::{Method, Url};
use serde::Deserialize;
use tierio_types::entry::{Entry, Kind};
use tierio_types::error::{Error, Result};
use tierio_types::object::{BLOCK_BYTES, ObjectId};
use tokio::sync::Mutex;

use crate::authorized::AuthorizedClient;
use crate::credentials::{Credentials, Secret};
use crate::digest::{Digest, DigestPlan, Digested, DigestedPart};
use crate::file_tree::{FileTree, is_usable_path};
use crate::redirects::Redirects;
use crate::{Body, Bookmark, Environment, FileAt, ListingPage, Origin, web};

const DEFAULT_REVISION: &str = "master";
/// The server gives no more entries than this in one answer, and has no pages.
const MAX_LISTED: usize = 3000;

pub struct ModelScope {
    client: AuthorizedClient,
    id: String,
    revision: String,
    progress: Mutex<ListedFiles>,
    commit: OnceLock<String>,
    files: OnceLock<RepositoryFiles>,
    redirects: Redirects,
}

#[derive(Default)]
struct RepositoryFiles {
    tree: FileTree,
    /// The commit at which each file is read.
    commits: HashMap<ObjectId, String>,
}

/// The list of files as far as it has been read, so that a retry goes on from there.
#[derive(Default)]
struct ListedFiles {
    files: RepositoryFiles,
    unlisted: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ApiAnswer {
    data: Option<ApiListing>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ApiListing {
    files: Option<Vec<Item>>,
    latest_committer: Option<ApiCommit>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct ApiCommit {
    id: String,
    short_id: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Item {
    r#type: String,
    path: String,
    size: u64,
    sha256: Option<String>,
    revision: String,
    committed_date: i64,
}

fn digest_of(file: FileAt<'_>) -> Option<Digest> {
    Digest::try_from(file.version.tag.clone()).ok()
}

impl ModelScope {
    pub fn new(id: &str, revision: Option<&str>, environment: &Environment) -> Result<Self> {
        let endpoint = environment.get("MODELSCOPE_ENDPOINT").unwrap_or("https://modelscope.cn");
        let credentials = match environment.get("MODELSCOPE_API_TOKEN") {
            Some(token) => Credentials::fixed(token, Secret::Bearer(token.into())),
            None => Credentials::none(),
        };
        let endpoint = web::endpoint("MODELSCOPE_ENDPOINT", endpoint)?;
        let mut client = AuthorizedClient::new(endpoint, credentials, |it| it.ends_with("/repo"))?;
        client.cookie = Some("m_session_id");
        let (id, revision) = (id.into(), revision.unwrap_or(DEFAULT_REVISION).into());
        let (progress, commit, files, redirects) = Default::default();
        Ok(Self { client, id, revision, progress, commit, files, redirects })
    }

    fn url(&self, call: &str, query: &[(&str, &str)]) -> Result<Url> {
        let url = format!("{}/api/v1/models/{}/{call}", web::shown(&self.client.endpoint), self.id);
        let mut url = web::endpoint("MODELSCOPE_ENDPOINT", &url)?;
        url.query_pairs_mut().extend_pairs(query);
        Ok(url)
    }

    async fn ask_for_files(&self, query: &[(&str, &str)]) -> Result<(Vec<Item>, ApiCommit)> {
        let url = self.url("repo/files", query)?;
        let (request, label) =
            (self.client.following.get(url.clone()), web::label(&Method::GET, &url));
        let document = web::document(self.client.send(request, label.clone()).await?).await?;
        let ApiAnswer { data } = serde_json::from_slice(&document).map_err(|error| {
            Error::Invalid(format!(
                "{label} was not answered as ModelScope does ({error}); check MODELSCOPE_ENDPOINT"
            ))
        })?;
        // The server says that something is absent in the body of a success.
        let found = data.and_then(|it| Some((it.files?, it.latest_committer.unwrap_or_default())));
        found.ok_or_else(|| Error::NotFound(format!("{label} was answered with no files")))
    }

    fn add(&self, files: &mut RepositoryFiles, items: Vec<Item>, commit: &str) {
        let place = format!("{}/{}", web::shown(&self.client.endpoint), self.id);
        for item in items.into_iter().filter(|it| it.r#type != "tree" && is_usable_path(&it.path)) {
            let commit = if item.revision.is_empty() { commit.into() } else { item.revision };
            let digest = Digest::try_from(format!("sha256:{}", item.sha256.unwrap_or_default()));
            let tag = digest.map_or_else(|_| commit.clone(), |digest| digest.to_string());
            let modified = DateTime::from_timestamp(item.committed_date, 0);
            let place = [b"modelscope", place.as_bytes(), item.path.as_bytes()];
            let entry = Entry::file(&place, tag, item.size, modified);
            files.commits.extend(entry.version().map(|version| (version.object, commit)));
            files.tree.insert(item.path.as_ref(), entry);
        }
    }

    /// Reads the listing of the revision, which pins the mount.
    async fn begin_listing(&self, progress: &mut ListedFiles) -> Result<&str> {
        if let Some(commit) = self.commit.get() {
            return Ok(commit);
        }
        let query = [("Revision", &*self.revision), ("Recursive", "True")];
        let (items, ApiCommit { id, short_id }) = self.ask_for_files(&query).await?;
        let commit = [id, short_id].into_iter().find(|it| !it.is_empty());
        let commit = commit.ok_or_else(|| {
            Error::Invalid("the server names no commit, so files of two could be mixed".into())
        })?;
        match items.len() < MAX_LISTED {
            true => self.add(&mut progress.files, items, &commit),
            false => progress.unlisted.push(String::new()),
        }
        Ok(self.commit.get_or_init(|| commit))
    }

    async fn files(&self) -> Result<&RepositoryFiles> {
        let progress = &mut *self.progress.lock().await;
        let commit = self.begin_listing(progress).await?;
        let Some(directory) = progress.unlisted.last() else {
            return Ok(self.files.get_or_init(|| std::mem::take(&mut progress.files)));
        };
        let query = [("Revision", commit), ("Recursive", "False"), ("Root", directory)];
        let (items, _) = self.ask_for_files(&query).await?;
        if items.len() >= MAX_LISTED {
            return Err(Error::Invalid(format!(
                "the folder {directory:?} has {MAX_LISTED} entries or more, and ModelScope lists no more than that"
            )));
        }
        let is_below = |it: &&Item| it.r#type == "tree" && it.path.len() > directory.len();
        let below = Vec::from_iter(items.iter().filter(is_below).map(|it| it.path.clone()));
        self.add(&mut progress.files, items, commit);
        progress.unlisted.pop();
        progress.unlisted.extend(below);
        Err(Error::Preparing)
    }

    /// A version that is remembered from an earlier mount may not be in this commit.
    async fn file_url(&self, file: FileAt<'_>) -> Result<Url> {
        let commit = self.files().await?.commits.get(&file.version.object).ok_or(Error::Changed)?;
        self.url("repo", &[("Revision", commit), ("FilePath", &file.path.to_string_lossy())])
    }
}

#[async_trait]
impl Origin for ModelScope {
    fn name_of(&self, path: &Path) -> String {
        format!("modelscope://{}/{}", self.id, path.display())
    }

    fn identity(&self) -> String {
        let AuthorizedClient { endpoint, credentials, .. } = &self.client;
        format!("{endpoint} {}@{} {}", self.home(), self.revision, credentials.principal())
    }

    fn has_universal_versions(&self) -> bool {
        true
    }

    async fn check(&self) -> Result<()> {
        let private = "if it is private, set a valid MODELSCOPE_API_TOKEN";
        match self.begin_listing(&mut *self.progress.lock().await).await {
            Err(Error::NotFound(cause)) => {
                Err(Error::NotFound(format!("{cause}; check the name and revision, and {private}")))
            }
            other => other.map(drop).map_err(|it| it.when_denied(|it| format!("{it}; {private}"))),
        }
    }

    fn commit(&self) -> Option<String> {
        self.commit.get().cloned()
    }

    async fn stat(&self, path: &Path) -> Result<Option<Entry>> {
        match path.parent() {
            Some(_) => Ok(self.files().await?.tree.get(path)),
            None => Ok(Some(Entry::directory())),
        }
    }

    async fn list(&self, directory: &Path, _from: Option<Bookmark>) -> Result<ListingPage> {
        Ok(self.files().await?.tree.list(directory))
    }

    async fn check_readable(&self, file: FileAt<'_>) -> Result<()> {
        let (url, asked) = (self.file_url(file).await?, Instant::now());
        let located = self.client.locate_by_get(&url).await;
        self.redirects.note(file, &url, asked, &located);
        located.map(drop).map_err(web::changed_if_gone)
    }

    async fn read(&self, file: FileAt<'_>, range: Range<u64>) -> Result<Body> {
        let url = self.file_url(file).await?;
        let checked_first = digest_of(file).filter(|_| file.size <= BLOCK_BYTES as u64);
        let asked = if checked_first.is_some() { 0..file.size } else { range.clone() };
        let locate = || self.client.locate_by_get(&url);
        let response = self.client.read(&self.redirects, (file, &url), &asked, locate).await;
        let response = response.map_err(web::changed_if_gone)?;
        match checked_first {
            Some(digest) => digest.checked_part(web::document(response).await?.into(), range),
            None => web::body(response, &range, file.size),
        }
    }

    fn signed_at(&self, file: FileAt<'_>) -> Option<Instant> {
        self.redirects.signed_at(file)
    }

    fn publishes_digests(&self) -> bool {
        true
    }

    async fn digest_plan(
        &self,
        file: FileAt<'_>,
        _is_cached: &(dyn for<'a> Fn(&'a Entry) -> bool + Sync),
    ) -> Result<DigestPlan> {
        let Some(digest) = digest_of(file).filter(|_| file.size > BLOCK_BYTES as u64) else {
            return Ok(DigestPlan::Needless);
        };
        let entry =
            Entry { kind: Kind::File(file.version.clone()), size: file.size, ..Entry::directory() };
        Ok(DigestPlan::Now(Digested {
            digest,
            parts: vec![DigestedPart::File(file.path.into(), entry)],
        }))
    }
}
