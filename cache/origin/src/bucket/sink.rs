//! Writes to a bucket, and what a bucket cannot hold.

use std::path::Path;

use async_trait::async_trait;
use http::Method;
use rustix::io::Errno;
use tierio_types::attributes::Attributes;
use tierio_types::entry::{Entry, Kind, MAX_NAME_BYTES};
use tierio_types::error::{Error, Result};
use tierio_types::object::{BLOCK_BYTES, MAX_OBJECT_BYTES};

use super::conditions::Verb;
use super::markers::FOLDER_SUFFIX;
use super::multipart::Multipart;
use super::writes::WriteRequest;
use super::{Bucket, Cloud, target};
use crate::sink::{
    Condition, ObjectMetadata, ObjectStore, Observed, OriginSink, PendingWrite, WriteSource,
};

const MAX_KEY_BYTES: usize = 1024;
const MAX_AZURE_SEGMENTS: usize = 254;
const MIN_PART_BYTES: u64 = 8 << 20;
/// S3's and Google's limit. Azure's is higher.
const MAX_PARTS: u64 = 10_000;
const MAX_MULTIPART_BYTES: u64 = 5 << 40;
const MAX_S3_COPY_BYTES: u64 = 5 << 30;

fn key_too_long() -> Error {
    Error::refused(Errno::NAMETOOLONG, "the path is too long to be a key of the bucket")
}

impl Bucket {
    pub(super) fn key_to_write(&self, path: &Path) -> Result<String> {
        self.key_of(path).ok_or_else(|| Error::refused(Errno::ILSEQ, "a bucket's keys are UTF-8"))
    }

    pub(super) async fn delete_key(&self, key: &str, condition: Condition<'_>) -> Result<()> {
        let write =
            WriteRequest::new(Method::DELETE, target(key)).only_if(self, Verb::Delete, condition);
        match (write.send(self).await, condition) {
            (Ok(_) | Err(Error::NotFound(_)), _) | (Err(Error::Changed), Condition::Any) => Ok(()),
            (Err(error), _) => Err(error),
        }
    }

    async fn holds_more_than(&self, marker: &str) -> Result<bool> {
        let mut token = None;
        loop {
            let keys = self.keys(marker, 2, token.as_deref()).await?;
            let objects = keys.objects.iter().map(|object| &object.key);
            if objects.chain(&keys.prefixes).any(|key| key != marker) {
                return Ok(true);
            }
            if keys.next.is_none() {
                return Ok(false);
            }
            token = keys.next;
        }
    }
}

#[async_trait]
impl OriginSink for Bucket {
    fn object_store(&self) -> Option<&dyn ObjectStore> {
        Some(self)
    }

    fn check_name(&self, path: &Path) -> Result<()> {
        let key = self.key_to_write(path)?;
        match self.cloud {
            _ if key.len() > MAX_KEY_BYTES => Err(key_too_long()),
            Cloud::Azure if key.split('/').count() > MAX_AZURE_SEGMENTS => Err(key_too_long()),
            _ if self.folder_marked_by(&key, 0).is_some() => {
                Err(Error::refused(Errno::INVAL, "such a name marks a directory of the bucket"))
            }
            Cloud::Google if key.contains(['\r', '\n']) => {
                Err(Error::refused(Errno::INVAL, "Google's keys cannot hold a line break"))
            }
            _ => Ok(()),
        }
    }

    fn name_room(&self, directory: &Path) -> usize {
        let taken = self.prefix.len() + directory.join("").as_os_str().len();
        MAX_KEY_BYTES.saturating_sub(taken).min(MAX_NAME_BYTES)
    }

    fn max_file_bytes(&self) -> u64 {
        if self.cloud == Cloud::Azure { MAX_OBJECT_BYTES } else { MAX_MULTIPART_BYTES }
    }

    fn part_bytes(&self, size: u64) -> u64 {
        size.div_ceil(MAX_PARTS).next_multiple_of(BLOCK_BYTES as u64).max(MIN_PART_BYTES)
    }

    async fn look(&self, path: &Path) -> Result<Option<Observed>> {
        self.find(path).await
    }

    async fn begin(
        &self,
        path: &Path,
        size: u64,
        id: u64,
        labels: &ObjectMetadata,
    ) -> Result<Option<Box<dyn PendingWrite>>> {
        let draft =
            Multipart::begin(self.clone(), self.key_to_write(path)?, size, id, labels.clone())
                .await?;
        Ok(draft.map(|draft| Box::new(draft) as _))
    }

    async fn abandon(&self, path: &Path, trace: &str) -> Result<()> {
        // Without an upload's id, the request would delete the object.
        if trace.is_empty() || self.cloud == Cloud::Azure {
            return Ok(());
        }
        self.abort(&self.key_to_write(path)?, trace).await
    }

    async fn make(&self, path: &Path, kind: &Kind, attributes: Attributes) -> Result<Entry> {
        if *kind != Kind::Directory {
            return Err(Error::refused(Errno::PERM, "a bucket holds only files and directories"));
        }
        let marker = self.key_to_write(path)? + "/";
        if marker.len() > MAX_KEY_BYTES {
            return Err(key_too_long());
        }
        let mut write = WriteRequest::new(Method::PUT, target(&marker)).labels(
            self,
            &ObjectMetadata::of_file(attributes),
            true,
        );
        if self.cloud == Cloud::Azure {
            // Azure's own tools recognise a directory by this field.
            write = write.header("x-ms-meta-hdi_isfolder", "true");
            write = write.header("x-ms-blob-type", "BlockBlob");
        }
        write.send(self).await.map(|_| Entry::directory())
    }

    async fn remove(&self, path: &Path, is_directory: bool) -> Result<()> {
        if !is_directory {
            return Err(Error::refused(Errno::INVAL, "an object is deleted by its version"));
        }
        let key = self.key_to_write(path)?;
        let marker = format!("{key}/");
        if self.holds_more_than(&marker).await? {
            return Err(Errno::NOTEMPTY.into());
        }
        // Other tools mark a directory without the slash, as does an account with a hierarchical
        // namespace.
        let (bare, has_folder_key) = tokio::try_join!(self.head(&key), self.has_folder_key(&key))?;
        if has_folder_key {
            self.delete_key(&format!("{key}{FOLDER_SUFFIX}"), Condition::Any).await?;
        }
        if bare.is_some_and(|found| found.entry.kind == Kind::Directory) {
            self.delete_key(&key, Condition::Any).await?;
            if self.head(&marker).await?.is_none() {
                return Ok(());
            }
        }
        self.delete_key(&marker, Condition::Any).await
    }
}

#[async_trait]
impl ObjectStore for Bucket {
    fn max_copy_bytes(&self) -> u64 {
        if self.cloud == Cloud::S3 { MAX_S3_COPY_BYTES } else { u64::MAX }
    }

    async fn put(
        &self,
        path: &Path,
        size: u64,
        source: WriteSource<'_>,
        condition: Condition<'_>,
        labels: Option<&ObjectMetadata>,
    ) -> Result<Entry> {
        let key = self.key_to_write(path)?;
        let body = match source {
            WriteSource::Bytes(body) => reqwest::Body::wrap_stream(body),
            WriteSource::Object(from) => return self.copy(from, &key, condition, labels).await,
        };
        let mut write = WriteRequest::new(Method::PUT, target(&key)).body(size, body);
        write = write.labels(self, labels.unwrap_or(&ObjectMetadata::default()), false);
        if self.cloud == Cloud::Azure {
            write = write.header("x-ms-blob-type", "BlockBlob");
        }
        write.only_if(self, Verb::Put, condition).send(self).await?.entry(self, &key, size)
    }

    async fn delete(&self, path: &Path, known: &Observed) -> Result<()> {
        let key = self.key_to_write(path)?;
        if self.cloud != Cloud::Google || known.generation.is_some() {
            return self.delete_key(&key, Condition::Holds(known)).await;
        }
        // Google's condition takes the generation, which a cached entry lacks.
        let found = self.head(&key).await?.filter(|found| found.tag() == known.tag());
        self.delete_key(&key, Condition::Holds(&found.ok_or(Error::Changed)?)).await
    }
}
