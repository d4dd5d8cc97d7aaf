//! A model or dataset on the Hugging Face Hub, pinned to one commit for the life of the mount.

mod tree;

use std::ops::Range;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use http::header::{self, HeaderValue};
use moka::future::Cache;
use reqwest::redirect::Policy;
use reqwest::{Client, Response, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, OnceCell};

use super::address::Repository;
use super::{Body, Bookmark, Environment, FileAt, Origin, Page, web};
use crate::entry::{Entry, Kind};
use crate::error::{Error, Result};
use tree::Tree;

const MAX_SIGNED_URLS: u64 = 1024;

pub struct Hub {
    client: Client,
    endpoint: Url,
    repository: Repository,
    authorization: Option<HeaderValue>,
    commit: OnceCell<Commit>,
    /// The pages read so far, kept so that a retry goes on from the next.
    unfinished: Mutex<(Tree, NextPage)>,
    tree: OnceCell<Tree>,
    /// Where files were redirected to. Asking the Hub for each block would hit its rate limit.
    signed_urls: Cache<PathBuf, Url>,
}

#[derive(Default)]
enum NextPage {
    #[default]
    First,
    At(Url),
    None,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Commit {
    sha: String,
    last_modified: Option<String>,
    /// `false`, or the way in which access is granted.
    #[serde(default)]
    gated: serde_json::Value,
    #[serde(default)]
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

fn token(environment: &Environment) -> Option<String> {
    if let Some(token) = environment.first_of(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]) {
        return Some(token.into());
    }
    let file = environment
        .path("HF_TOKEN_PATH")
        .or_else(|| Some(environment.path("HF_HOME")?.join("token")))
        .or_else(|| Some(environment.path("XDG_CACHE_HOME")?.join("huggingface/token")))
        .or_else(|| environment.in_home(".cache/huggingface/token"))?;
    Some(std::fs::read_to_string(file).ok()?.trim().to_owned()).filter(|token| !token.is_empty())
}

impl Hub {
    pub fn open(repository: &Repository, environment: &Environment) -> Result<Self> {
        let endpoint = environment.get("HF_ENDPOINT").unwrap_or("https://huggingface.co");
        let bearer =
            |token| web::secret_header("the Hugging Face token", &format!("Bearer {token}"));
        Ok(Self {
            // The client drops the token when a redirect leaves the host.
            client: web::client(Policy::default())?,
            endpoint: web::endpoint("HF_ENDPOINT", endpoint)?,
            repository: repository.clone(),
            authorization: token(environment).map(bearer).transpose()?,
            commit: OnceCell::new(),
            unfinished: Mutex::default(),
            tree: OnceCell::new(),
            signed_urls: Cache::new(MAX_SIGNED_URLS),
        })
    }

    fn url(&self, path: &str) -> Result<Url> {
        web::endpoint("HF_ENDPOINT", &format!("{}/{path}", web::shown(&self.endpoint)))
    }

    fn api_url(&self, path: &str) -> Result<Url> {
        let kind = if self.repository.is_dataset { "datasets" } else { "models" };
        self.url(&format!("api/{kind}/{}/{path}", self.repository.id))
    }

    fn file_url(&self, commit: &Commit, path: &str) -> Result<Url> {
        self.url(&format!("{}/resolve/{}/{}", self.repository, commit.sha, web::encode_path(path)))
    }

    fn revision(&self) -> &str {
        self.repository.revision.as_deref().unwrap_or("main")
    }

    async fn get(&self, url: &Url, range: Option<&Range<u64>>) -> Result<Response> {
        let mut request = self.client.get(url.clone()).header(header::ACCEPT_ENCODING, "identity");
        if let Some(range) = range {
            request = request.header(header::RANGE, web::range_header(range));
        }
        if let Some(token) = &self.authorization
            && url.origin() == self.endpoint.origin()
        {
            request = request.header(header::AUTHORIZATION, token);
        }
        request.send().await.map_err(web::transport_error)
    }

    /// A document, and the address of the one after it.
    async fn get_json<T: DeserializeOwned>(&self, url: &Url) -> Result<(T, Option<Url>)> {
        let response = web::success(self.get(url, None).await?).await?;
        let next = web::header(&response, header::LINK)
            .and_then(|links| links.split(',').find(|link| link.contains("rel=\"next\"")))
            .and_then(|link| url.join(link.split_once('<')?.1.split_once('>')?.0).ok());
        let document =
            serde_json::from_slice(&web::document(response).await?).map_err(|error| {
                Error::Invalid(format!("the answer is not the Hub's ({error}); check HF_ENDPOINT"))
            })?;
        Ok((document, next))
    }

    async fn resolve(&self) -> Result<&Commit> {
        let resolve = || async {
            let url = self.api_url(&format!("revision/{}", web::encode(self.revision())))?;
            Ok(self.get_json(&url).await?.0)
        };
        self.commit.get_or_try_init(resolve).await
    }

    /// Returns whether there was one to read.
    async fn read_page(&self) -> Result<bool> {
        let commit = self.resolve().await?;
        let (tree, next) = &mut *self.unfinished.lock().await;
        let url = match next {
            NextPage::First => self.api_url(&format!("tree/{}?recursive=true", commit.sha))?,
            NextPage::At(url) => url.clone(),
            NextPage::None => return Ok(false),
        };
        let (items, after) = self.get_json(&url).await?;
        let place = format!("{}/{}", web::shown(&self.endpoint), self.repository);
        tree.add(items, &place, commit.last_modified.as_deref().and_then(web::parse_time));
        *next = after.map_or(NextPage::None, NextPage::At);
        Ok(true)
    }

    async fn tree(&self) -> Result<&Tree> {
        let load = || async {
            while self.read_page().await? {}
            Ok(std::mem::take(&mut self.unfinished.lock().await.0))
        };
        self.tree.get_or_try_init(load).await
    }

    /// A gated repository shows its metadata to all, and refuses only its files.
    async fn check_gate(&self, commit: &Commit) -> Result<()> {
        let is_public = |name: &str| {
            name.starts_with('.')
                || name.ends_with(".md")
                || name.to_lowercase().contains("license")
        };
        let is_gated = commit.gated.is_string() || commit.gated == true;
        let guarded = commit.siblings.iter().rfind(|file| is_gated && !is_public(&file.rfilename));
        let Some(file) = guarded else { return Ok(()) };
        let response = self.get(&self.file_url(commit, &file.rfilename)?, Some(&(0..1))).await?;
        match web::success(response).await {
            Err(Error::Denied(_)) => Err(Error::Denied(format!(
                "it is gated; accept its terms at {}/{} and set HF_TOKEN to that account's token",
                web::shown(&self.endpoint),
                self.repository
            ))),
            _ => Ok(()),
        }
    }
}

#[async_trait]
impl Origin for Hub {
    fn name_of(&self, path: &Path) -> String {
        format!("hf://{}/{}", self.repository, path.display())
    }

    fn identity(&self) -> String {
        let token = self.authorization.as_ref().and_then(|value| value.to_str().ok());
        format!("{} {}@{} {}", self.endpoint, self.repository, self.revision(), token.unwrap_or(""))
    }

    async fn check(&self) -> Result<()> {
        match self.resolve().await {
            Ok(commit) => {
                self.check_gate(commit).await?;
                self.read_page().await.map(drop)
            }
            Err(Error::NotFound(cause)) => {
                Err(Error::NotFound(format!("{cause}; check the repository's name and revision")))
            }
            // The Hub refuses a name that does not exist as it does a private one.
            Err(error) => Err(error.when_denied(|cause| {
                format!(
                    "{cause}; check the name, and if it is private or gated, set a valid HF_TOKEN"
                )
            })),
        }
    }

    fn commit(&self) -> Option<&str> {
        self.commit.get().map(|commit| commit.sha.as_str())
    }

    async fn stat(&self, path: &Path) -> Result<Option<Entry>> {
        match path.parent() {
            Some(_) => Ok(self.tree().await?.get(path)),
            None => Ok(Some(Entry::directory())),
        }
    }

    async fn list(&self, directory: &Path, _from: Option<Bookmark>) -> Result<Page> {
        Ok(Page { entries: self.tree().await?.list(directory), ..Page::default() })
    }

    async fn read(&self, file: FileAt<'_>, range: Range<u64>) -> Result<Body> {
        // A version remembered from an earlier mount may not be in this commit.
        let pinned = self.tree().await?.get(file.path).map(|entry| entry.kind);
        if !matches!(pinned, Some(Kind::File(version)) if version == *file.version) {
            return Err(Error::Changed);
        }
        if let Some(url) = self.signed_urls.get(file.path).await {
            match web::success(self.get(&url, Some(&range)).await?).await {
                Ok(response) => return web::body(response, &range, file.size),
                Err(error) if error.is_outage() => return Err(error),
                Err(_expired) => self.signed_urls.invalidate(file.path).await,
            }
        }
        let url = self.file_url(self.resolve().await?, &file.path.to_string_lossy())?;
        let response = web::success_of_read(self.get(&url, Some(&range)).await?).await?;
        if *response.url() != url {
            self.signed_urls.insert(file.path.into(), response.url().clone()).await;
        }
        web::body(response, &range, file.size)
    }
}
