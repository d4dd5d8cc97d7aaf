//! A storage bucket on the Hub, whose files change in place and have no commits.

use std::ops::Range;
use std::path::Path;
use std::time::Instant;

use async_trait::async_trait;
use reqwest::{Response, Url};
use serde::Deserialize;
use tierio_types::entry::{Entry, is_file_name};
use tierio_types::error::{Error, Result};

use super::{HubClient, refusal};
use crate::redirects::{Redirects, destination};
use crate::{Body, Bookmark, FileAt, ListingPage, Origin, web};

pub struct HubBucket {
    client: HubClient,
    /// The bucket's name, as `OWNER/NAME`.
    id: String,
    /// The mounted folder, which is empty or ends in a slash.
    prefix: String,
    redirects: Redirects,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct BucketItem {
    path: String,
    #[serde(default)]
    size: u64,
    /// The hash of the file's content. A directory has none.
    xet_hash: Option<String>,
    mtime: Option<String>,
    uploaded_at: Option<String>,
}

/// Checks the version that the Hub answered with, since no request can ask for one. The storage
/// that it redirects to is content-addressed, so that needs no check.
fn require_version(response: &Response, file: FileAt<'_>) -> Result<()> {
    match web::header(response, "x-xet-hash") {
        Some(hash) if hash == file.version.tag => Ok(()),
        Some(_) => Err(Error::Changed),
        None => {
            let label = web::label_of(response);
            Err(Error::Invalid(format!("{label} was not told which version it got")))
        }
    }
}

impl HubBucket {
    pub fn new(client: HubClient, id: &str, prefix: &str) -> Self {
        Self { client, id: id.into(), prefix: prefix.into(), redirects: Redirects::default() }
    }

    fn key_of(&self, path: &Path) -> Option<String> {
        Some(format!("{}{}", self.prefix, path.to_str()?).trim_end_matches('/').into())
    }

    fn file_url(&self, file: FileAt<'_>) -> Result<Url> {
        let key = self.key_of(file.path).ok_or(Error::Changed)?;
        self.client.url(&format!("buckets/{}/resolve/{}", self.id, web::encode_path(&key)))
    }

    fn entry(&self, item: BucketItem) -> Entry {
        let Some(hash) = item.xet_hash else { return Entry::directory() };
        let bucket = format!("{}/{}", web::shown(&self.client.server.endpoint), self.id);
        let modified = item.mtime.or(item.uploaded_at).as_deref().and_then(web::parse_time);
        let place = [b"hub bucket", bucket.as_bytes(), item.path.as_bytes()];
        Entry::file(&place, hash, item.size, modified)
    }

    async fn holds_anything(&self, directory: &Path) -> Result<bool> {
        let mut page = self.list(directory, None).await?;
        while page.entries.is_empty() && page.next.is_some() {
            page = self.list(directory, page.next).await?;
        }
        Ok(!page.entries.is_empty())
    }

    async fn locate(&self, file: FileAt<'_>, url: &Url) -> Result<Url> {
        let response = self.client.server.head(url).await.map_err(web::changed_if_gone)?;
        require_version(&response, file)?;
        // Only storage is content-addressed, so a file that the Hub serves itself is checked each
        // time.
        Ok(if response.status().is_success() { url.clone() } else { destination(&response) })
    }
}

#[async_trait]
impl Origin for HubBucket {
    fn name_of(&self, path: &Path) -> String {
        format!("hf://buckets/{}/{}{}", self.id, self.prefix, path.display())
    }

    fn identity(&self) -> String {
        format!("{} {} {}", self.client.server.endpoint, self.home(), self.client.principal())
    }

    fn has_universal_versions(&self) -> bool {
        true
    }

    async fn check(&self) -> Result<()> {
        match self.holds_anything(Path::new("")).await {
            Ok(found) if found || self.prefix.is_empty() => Ok(()),
            Ok(_) => Err(Error::NotFound(format!("the bucket has no folder {:?}", self.prefix))),
            Err(Error::NotFound(cause)) => Err(Error::NotFound(refusal(&cause))),
            Err(error) => Err(error.when_denied(|cause| refusal(&cause))),
        }
    }

    async fn stat(&self, path: &Path) -> Result<Option<Entry>> {
        let Some(key) = self.key_of(path) else { return Ok(None) };
        if path.parent().is_none() {
            return Ok(Some(Entry::directory()));
        }
        let url = self.client.url(&format!("api/buckets/{}/paths-info", self.id))?;
        let files = self
            .client
            .post_json::<Vec<BucketItem>>(&url, serde_json::json!({"paths": [key]}).to_string());
        match tokio::join!(self.holds_anything(path), files) {
            (Ok(true), _) => Ok(Some(Entry::directory())),
            (Ok(false) | Err(Error::NotFound(_)), files) => {
                Ok(files?.into_iter().find(|item| item.path == key).map(|item| self.entry(item)))
            }
            (Err(error), _) => Err(error),
        }
    }

    async fn list(&self, directory: &Path, from: Option<Bookmark>) -> Result<ListingPage> {
        let Some(key) = self.key_of(directory) else { return Ok(ListingPage::default()) };
        let (folder, prefix) = match key.as_str() {
            "" => Default::default(),
            _ => (format!("/{}", web::encode(&key)), format!("{key}/")),
        };
        let mut url = self.client.url(&format!("api/buckets/{}/tree{folder}", self.id))?;
        url.set_query(Some(match &from {
            Some(Bookmark::Token(query)) => query,
            _ => "recursive=false",
        }));
        let (items, next) = self.client.get_json::<Vec<BucketItem>>(&url).await?;
        let next = next.and_then(|url| Some(Bookmark::Token(url.query()?.into())));
        let mut page = ListingPage { next, ..ListingPage::default() };
        for item in items {
            // The Hub takes the folder as a key prefix, so `logs` also finds `logs-old`.
            let Some(rest) = item.path.strip_prefix(&prefix).map(String::from) else { continue };
            match rest.split_once('/').map_or(rest.as_str(), |(name, _)| name) {
                name if !is_file_name(name) => page.skipped.push(item.path),
                name if name == rest => page.entries.push((name.into(), self.entry(item))),
                name => page.entries.push((name.into(), Entry::directory())),
            }
        }
        Ok(page)
    }

    async fn check_readable(&self, file: FileAt<'_>) -> Result<()> {
        let (url, asked) = (self.file_url(file)?, Instant::now());
        let located = self.locate(file, &url).await;
        self.redirects.note(file, &url, asked, &located);
        located.map(drop)
    }

    async fn read(&self, file: FileAt<'_>, range: Range<u64>) -> Result<Body> {
        let url = self.file_url(file)?;
        let get = async |location: Url| {
            if location != url {
                return self.client.server.get_part(&url, location, &range).await;
            }
            let response = self.client.server.ask_for_part(&url, &range).await?;
            require_version(&response, file)?;
            match response.status().is_redirection() {
                true => self.client.server.get_part(&url, destination(&response), &range).await,
                false => Ok(response),
            }
        };
        let answer = self.redirects.get(file, &url, || self.locate(file, &url), get).await;
        web::body(answer.map_err(web::changed_if_gone)?, &range, file.size)
    }

    fn signed_at(&self, file: FileAt<'_>) -> Option<Instant> {
        self.redirects.signed_at(file)
    }
}
