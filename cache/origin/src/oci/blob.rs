//! A layer's bytes at the registry.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use futures::TryStreamExt;
use reqwest::Url;
use tierio_types::entry::Version;
use tierio_types::error::{Error, Result};
use tierio_types::object::ObjectId;

use super::background::Background;
use crate::authorized::AuthorizedClient;
use crate::digest::Digest;
use crate::redirects::Redirects;
use crate::{Body, FileAt, web};

const STALLED_AFTER: Duration = Duration::from_secs(30);

pub struct Blob {
    client: AuthorizedClient,
    redirects: Arc<Redirects>,
    url: Url,
    /// Its id differs between repositories, which may give one digest to different readers.
    version: Version,
    pub digest: Digest,
    pub size: u64,
}

impl Blob {
    pub fn new(
        client: AuthorizedClient,
        redirects: Arc<Redirects>,
        url: Url,
        digest: Digest,
        size: u64,
    ) -> Self {
        let version =
            Version { object: ObjectId::of(&[url.as_str().as_bytes()]), tag: String::new() };
        Self { client, redirects, url, version, digest, size }
    }

    pub fn id(&self) -> ObjectId {
        self.version.object
    }

    fn file(&self) -> FileAt<'_> {
        FileAt { path: Path::new(""), version: &self.version, size: self.size }
    }

    pub fn signed_at(&self) -> Option<Instant> {
        self.redirects.signed_at(self.file())
    }

    pub async fn check_readable(&self) -> Result<()> {
        let (asked, located) = (Instant::now(), self.client.locate_by_get(&self.url).await);
        self.redirects.note(self.file(), &self.url, asked, &located);
        located.map(drop).map_err(web::changed_if_gone)
    }

    pub async fn read(&self, range: Range<u64>) -> Result<Body> {
        let locate = || self.client.locate_by_get(&self.url);
        let response = self.client.read(&self.redirects, (self.file(), &self.url), &range, locate);
        web::body(response.await.map_err(web::changed_if_gone)?, &range, self.size)
    }

    /// Makes one attempt to get all of `range`.
    pub async fn collect(&self, range: Range<u64>, on_progress: impl Fn()) -> Result<Bytes> {
        let (stalled, mut all) = (|_| Error::Stalled(STALLED_AFTER), BytesMut::new());
        let mut body = tokio::time::timeout(STALLED_AFTER, self.read(range.clone()))
            .await
            .map_err(stalled)??;
        while (all.len() as u64) < range.end - range.start {
            let chunk =
                tokio::time::timeout(STALLED_AFTER, body.try_next()).await.map_err(stalled)??;
            all.extend(
                chunk.ok_or_else(|| Error::unavailable("the origin ended its answer early"))?,
            );
            on_progress();
        }
        all.truncate(tierio_io::to_usize(range.end - range.start));
        Ok(all.freeze())
    }

    /// Gets all of `range` for work in the background, which outlasts outages.
    pub async fn fetch(&self, range: Range<u64>, background: &Background) -> Result<Bytes> {
        background.with_retries(|| self.collect(range.clone(), || background.note_progress())).await
    }
}
