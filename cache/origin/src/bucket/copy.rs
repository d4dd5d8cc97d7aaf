//! Server-side copies, which a bucket needs because it cannot rename.

use std::time::Duration;

use http::Method;
use tierio_types::entry::Entry;
use tierio_types::error::{Error, Result};

use super::conditions::Verb;
use super::writes::WriteRequest;
use super::{Bucket, Cloud, target, unquoted};
use crate::sink::{Condition, ObjectMetadata, Observed};
use crate::{FileAt, web};

const POLL_PAUSE: Duration = Duration::from_millis(250);

impl Bucket {
    /// Makes `write` take its bytes from this version of `from`.
    pub(super) async fn copying(
        &self,
        write: WriteRequest,
        from: FileAt<'_>,
    ) -> Result<WriteRequest> {
        let key = target(&self.key_to_write(from.path)?);
        let bucket = self.name.split_once("://").unwrap_or_default().1;
        let (name, condition, source) = match self.cloud {
            Cloud::S3 => {
                ("x-amz-copy-source", "x-amz-copy-source-if-match", format!("/{bucket}{key}"))
            }
            Cloud::Google => {
                ("x-goog-copy-source", "x-goog-copy-source-if-match", format!("{bucket}{key}"))
            }
            // A shared access signature must be in the source's URL too.
            Cloud::Azure => {
                let url = self.client.signed(Method::GET, &key, &[]).await?.0.uri.to_string();
                ("x-ms-copy-source", "x-ms-source-if-match", url)
            }
        };
        Ok(write.header(name, source).header(condition, format!("\"{}\"", from.version.tag)))
    }

    pub(super) async fn copy(
        &self,
        from: FileAt<'_>,
        key: &str,
        condition: Condition<'_>,
        labels: Option<&ObjectMetadata>,
    ) -> Result<Entry> {
        let mut write =
            WriteRequest::new(Method::PUT, target(key)).only_if(self, Verb::Copy, condition);
        if let Some(labels) = labels {
            write = match self.cloud {
                Cloud::S3 => write.header("x-amz-metadata-directive", "REPLACE"),
                Cloud::Google => write.header("x-goog-metadata-directive", "REPLACE"),
                Cloud::Azure => write,
            }
            .labels(self, labels, false);
        }
        let answer = self.copying(write, from).await?.send(self).await?;
        match &answer.pending_copy {
            Some(id) => self.finished_copy(key, id, from.size).await,
            None => answer.entry(self, key, from.size),
        }
    }

    async fn finished_copy(&self, key: &str, id: &str, size: u64) -> Result<Entry> {
        loop {
            tokio::time::sleep(POLL_PAUSE).await;
            let response = self.client.head(&target(key)).await.map_err(web::changed_if_gone)?;
            let header = |name| web::header(&response, name);
            if header("x-ms-copy-id") != Some(id) {
                return Err(Error::Changed);
            }
            match (header("x-ms-copy-status"), header("etag").map(unquoted)) {
                (Some("pending"), _) => {}
                (Some("success"), Some(etag)) => {
                    return Ok(self.file(key, etag, size, web::last_modified(&response)));
                }
                (_, etag) => {
                    // The next attempt would take the empty blob that is left for somebody else's.
                    if let (Some(etag), Some(0)) = (etag, web::content_length(&response)) {
                        let left = Observed::of(self.file(key, etag, 0, None));
                        self.delete_key(key, Condition::Holds(&left)).await?;
                    }
                    return Err(Error::unavailable("the origin failed to finish a copy"));
                }
            }
        }
    }
}
