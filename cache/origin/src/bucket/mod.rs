//! S3, Google Cloud Storage and Azure Blob Storage, with their keys shown as a tree of files.
//!
//! A bucket has no directories, so a lookup sends a `HEAD` for the key and a listing of `KEY/` at
//! once, and a directory wins over a file. A file's version is its ETag, which every read requires.
//!
//! [`Bucket`] gives keys their meaning as names, and `sink` adds writes. [`BucketClient`] makes the
//! requests, and each cloud's module says how those are addressed and signed, and where the
//! credentials come from. Start with [`Bucket::find_key`].

mod aws_credentials;
mod aws_profile;
mod azure;
mod client;
mod conditions;
mod copy;
mod google;
mod labels;
mod listing;
mod markers;
mod multipart;
mod s3;
mod sink;
mod writes;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use chrono::{DateTime, Utc};
use futures::future::try_join_all;
use http::header;
use tierio_types::entry::{Access, Entry, Kind, is_file_name};
use tierio_types::error::{Error, Result};

use super::address::Cloud;
use super::sink::{Observed, OriginSink};
use super::{Body, Bookmark, Environment, FileAt, ListingPage, Origin, Use, web};
use client::{BucketClient, RequestHeader};
use conditions::Conditions;
use listing::{Dialect, KeyPage, ListedObject};
use markers::FOLDER_SUFFIX;

const KEYS_PER_PAGE: usize = 1000;
/// How many empty objects of a listing page get a `HEAD`, which alone tells an empty file from a
/// directory marker. The rest are checked when they are looked up.
const EMPTY_OBJECTS_CHECKED: usize = 32;

#[derive(Clone)]
pub struct Bucket {
    client: BucketClient,
    cloud: Cloud,
    /// The bucket's name, as `SCHEME://BUCKET`.
    name: String,
    prefix: String,
    usage: Use,
    conditions: Arc<Conditions>,
}

/// Strips an ETag's quotes, which listings have in some services and not in others.
fn unquoted(etag: &str) -> &str {
    etag.trim_matches('"')
}

/// What follows the bucket in the URL of `key`.
fn target(key: &str) -> String {
    format!("/{}", web::encode_path(key))
}

impl Bucket {
    pub fn open(
        cloud: Cloud,
        bucket: &str,
        prefix: &str,
        environment: &Environment,
        usage: Use,
    ) -> Result<Self> {
        let client = match cloud {
            Cloud::S3 => s3::client(bucket, environment)?,
            Cloud::Google => google::client(bucket, environment)?,
            Cloud::Azure => azure::client(bucket, environment)?,
        };
        let name = format!("{}://{bucket}", cloud.scheme());
        Ok(Self { client, cloud, name, prefix: prefix.into(), usage, conditions: Arc::default() })
    }

    /// See [`BucketClient::probing`].
    fn probing(&self) -> Self {
        Self { client: self.client.probing(), ..self.clone() }
    }

    fn key_of(&self, path: &Path) -> Option<String> {
        Some(format!("{}{}", self.prefix, path.to_str()?))
    }

    async fn keys(&self, prefix: &str, limit: usize, from: Option<&str>) -> Result<KeyPage> {
        let dialect = if self.cloud == Cloud::Azure { Dialect::Azure } else { Dialect::S3 };
        let response = self.client.get(&dialect.query(prefix, limit, from), &[]).await?;
        let label = web::label_of(&response).to_owned();
        let unfit = |cause| Error::Invalid(format!("{label} was answered with {cause}"));
        match dialect.parse(&web::document(response).await?).map_err(unfit)? {
            keys if from.is_some() && keys.next.as_deref() == from => {
                Err(unfit("the same page again".into()))
            }
            keys => Ok(keys),
        }
    }

    /// Lists until a key is found. A page may be empty yet not the last, as when the service has
    /// skipped deleted keys.
    async fn first_keys(&self, prefix: &str) -> Result<KeyPage> {
        let mut keys = self.keys(prefix, 1, None).await?;
        while let Some(next) = keys.next.as_deref().filter(|_| keys.is_empty()) {
            keys = self.keys(prefix, KEYS_PER_PAGE, Some(next)).await?;
        }
        Ok(keys)
    }

    async fn head(&self, key: &str) -> Result<Option<Observed>> {
        let response = match self.client.head(&target(key)).await.map_err(Error::from) {
            Err(Error::NotFound(_)) => return Ok(None),
            other => other?,
        };
        let is_directory = key.ends_with('/') || markers::is_marked(&response);
        let mut entry = match (web::header(&response, header::ETAG), web::content_length(&response))
        {
            _ if is_directory => Entry::directory(),
            (Some(etag), Some(size)) => self.file(key, etag, size, web::last_modified(&response)),
            _ => {
                let label = web::label_of(&response);
                return Err(Error::Invalid(format!("{label} was given no ETag or no size")));
            }
        };
        // `HEAD` needs the right to read, but not that to use the object's KMS key.
        let cipher = web::header(&response, "x-amz-server-side-encryption");
        entry.is_readable = !cipher.is_some_and(|cipher| cipher.starts_with("aws:kms"));
        if self.shows_attributes() {
            let (access, modified) = labels::attributes(self.cloud, &response);
            // The one user of a private mount has the credentials, whoever wrote the object.
            let is_sole_user = self.usage.private && !rustix::process::geteuid().is_root();
            entry.access = access.map(|it| if is_sole_user { Access::own(it.mode) } else { it });
            entry.modified = modified.or(entry.modified);
        }
        let generation = web::header(&response, "x-goog-generation").map(String::from);
        Ok(Some(Observed { entry, generation, labels: labels::others(self.cloud, &response) }))
    }

    /// Whether to show modes and owners from object metadata. That costs a request for each file of
    /// a listing, and a private read-only mount has no use for them.
    fn shows_attributes(&self) -> bool {
        self.usage.writable || !self.usage.private
    }

    /// The directory that an object stands for by the ending of its key.
    fn folder_marked_by<'a>(&self, key: &'a str, size: u64) -> Option<&'a str> {
        key.strip_suffix(FOLDER_SUFFIX).filter(|_| size == 0 && self.cloud != Cloud::Azure)
    }

    async fn has_folder_key(&self, key: &str) -> Result<bool> {
        if self.cloud == Cloud::Azure {
            return Ok(false);
        }
        match self.probing().head(&format!("{key}{FOLDER_SUFFIX}")).await {
            Err(error) if error.is_outage() => Err(error),
            found => Ok(found.ok().flatten().is_some_and(|found| found.entry.size == 0)),
        }
    }

    /// Looks a path up. Credentials may allow only some of a lookup's requests, so a refusal renews
    /// them only if the whole lookup fails.
    async fn find(&self, path: &Path) -> Result<Option<Observed>> {
        let Some(key) = self.key_of(path) else { return Ok(None) };
        if key == self.prefix {
            return Ok(Some(Observed::of(Entry::directory())));
        }
        match self.probing().find_key(&key).await {
            Err(Error::Denied(_)) => self.find_key(&key).await,
            other => other,
        }
    }

    async fn find_key(&self, key: &str) -> Result<Option<Observed>> {
        let (marker, directory) = (format!("{key}/"), || Observed::of(Entry::directory()));
        let (keys, object, has_folder_key) =
            tokio::join!(self.first_keys(&marker), self.head(key), self.has_folder_key(key));
        match (keys, object) {
            (Ok(keys), _)
                if self.shows_attributes() && keys.objects.iter().any(|it| it.key == marker) =>
            {
                Ok(Some(self.head(&marker).await?.unwrap_or_else(directory)))
            }
            (_, Ok(Some(found))) if found.entry.kind == Kind::Directory => Ok(Some(found)),
            (Ok(keys), _) if !keys.is_empty() => Ok(Some(directory())),
            _ if has_folder_key? => Ok(Some(directory())),
            (Ok(_) | Err(Error::NotFound(_)), object)
            | (Err(Error::Denied(_)), object @ Ok(Some(_))) => {
                Ok(object?.filter(|it| self.folder_marked_by(key, it.entry.size).is_none()))
            }
            (Err(error), _) => Err(error),
        }
    }

    /// The entry of a listed object. `is_checked` sends a `HEAD` rather than trust the listing.
    async fn entry_of(&self, object: &ListedObject, is_checked: bool) -> Result<Option<Entry>> {
        let Some(etag) = &object.etag else {
            return Ok(self.head(&object.key).await?.map(|found| found.entry));
        };
        let file = self.file(&object.key, etag, object.size, object.modified);
        if !is_checked {
            let is_partial = self.shows_attributes() || self.may_be_marker(object);
            return Ok(Some(Entry { is_partial, ..file }));
        }
        match self.probing().head(&object.key).await {
            Err(error) if !error.is_outage() => Ok(Some(Entry { is_partial: true, ..file })),
            found => Ok(found?.map(|found| found.entry)),
        }
    }

    /// Whether only a `HEAD` can tell the object from a marker. Azure's listings already say.
    fn may_be_marker(&self, object: &ListedObject) -> bool {
        object.size == 0 && self.cloud != Cloud::Azure
    }

    fn file(&self, key: &str, etag: &str, size: u64, modified: Option<DateTime<Utc>>) -> Entry {
        let place = self.client.service.place();
        let place = [b"bucket", place.as_bytes(), key.as_bytes()];
        Entry::file(&place, unquoted(etag).into(), size, modified)
    }
}

#[async_trait]
impl Origin for Bucket {
    fn name_of(&self, path: &Path) -> String {
        format!("{}/{}{}", self.name, self.prefix, path.display())
    }

    fn identity(&self) -> String {
        let principal = self.client.credentials.principal();
        format!("{} {principal} {}", self.client.service.place(), self.prefix)
    }

    fn anonymous_identity(&self) -> Option<String> {
        let place = self.client.service.place();
        self.client.credentials.are_absent().then(|| format!("{place}  {}", self.prefix))
    }

    fn has_universal_versions(&self) -> bool {
        true
    }

    fn home(&self) -> String {
        format!("{}/{}", self.client.service.place(), self.prefix)
    }

    fn sink(&self) -> Option<&dyn OriginSink> {
        Some(self)
    }

    async fn check(&self) -> Result<()> {
        let variables = self.client.service.credential_variables();
        match self.first_keys(&self.prefix).await {
            Ok(keys) if !keys.is_empty() || self.usage.writable || self.prefix.is_empty() => Ok(()),
            Ok(_) => Err(Error::NotFound(format!(
                "no key starts with {:?}; name a directory of the bucket",
                self.prefix
            ))),
            Err(Error::NotFound(cause)) => {
                Err(Error::NotFound(format!("{cause}; check the bucket's name")))
            }
            Err(error) => Err(error.when_denied(|cause| match &self.client.credentials {
                credentials if credentials.has_had_one() => {
                    format!("{cause}; check {variables}, which must allow listing")
                }
                credentials if credentials.are_absent() => {
                    format!("{cause}, and was sent without credentials; set {variables}")
                }
                _ => cause,
            })),
        }
    }

    fn awaits_credentials(&self) -> bool {
        self.client.credentials.are_awaited()
    }

    async fn stat(&self, path: &Path) -> Result<Option<Entry>> {
        Ok(self.find(path).await?.map(|found| found.entry))
    }

    async fn list(&self, directory: &Path, from: Option<Bookmark>) -> Result<ListingPage> {
        let Some(mut prefix) = self.key_of(directory) else { return Ok(ListingPage::default()) };
        if prefix != self.prefix {
            prefix.push('/');
        }
        let token = match &from {
            Some(Bookmark::Token(token)) => Some(token.as_str()),
            _ => None,
        };
        let keys = self.keys(&prefix, KEYS_PER_PAGE, token).await?;
        let mut directories: Vec<&str> = keys.prefixes.iter().map(String::as_str).collect();
        let mut objects = Vec::new();
        // A key equal to the prefix only marks the directory itself.
        for object in keys.objects.iter().filter(|object| object.key != prefix) {
            match self.folder_marked_by(&object.key, object.size) {
                Some(folder) if folder != prefix => directories.push(folder),
                Some(_) => {}
                None if object.key.ends_with('/') => directories.push(&object.key),
                None => objects.push(object),
            }
        }
        // Names without a dot are checked first, as they are likelier to be directories.
        objects
            .sort_by_key(|object| object.key.rsplit('/').next().is_some_and(|it| it.contains('.')));
        let mut checks = 0..EMPTY_OBJECTS_CHECKED;
        let entries = objects.iter().map(|object| {
            self.entry_of(object, self.may_be_marker(object) && checks.next().is_some())
        });
        let entries = try_join_all(entries.collect::<Vec<_>>()).await?;

        let mut page =
            ListingPage { next: keys.next.clone().map(Bookmark::Token), ..ListingPage::default() };
        let directory = Entry { is_partial: self.shows_attributes(), ..Entry::directory() };
        let directories = directories.into_iter().map(|key| (key, directory.clone()));
        let objects =
            objects.iter().zip(entries).filter_map(|(it, entry)| Some((&*it.key, entry?)));
        for (key, entry) in directories.chain(objects) {
            let name = key.strip_prefix(&prefix).map(|name| name.strip_suffix('/').unwrap_or(name));
            match name.filter(|name| is_file_name(name)) {
                Some(name) => page.entries.push((name.into(), entry)),
                None => page.skipped.push(key.into()),
            }
        }
        Ok(page)
    }

    async fn check_readable(&self, file: FileAt<'_>) -> Result<()> {
        let key = self.key_of(file.path).ok_or(Error::Changed)?;
        match self.head(&key).await?.ok_or(Error::Changed)? {
            found if found.entry.is_readable => Ok(()),
            _ => self.read(file, 0..1).await.map(drop),
        }
    }

    async fn read(&self, file: FileAt<'_>, range: Range<u64>) -> Result<Body> {
        let key = self.key_of(file.path).ok_or(Error::Changed)?;
        let headers = [
            (header::RANGE, web::range_header(&range)),
            (header::IF_MATCH, format!("\"{}\"", file.version.tag)),
        ];
        let response = self.client.get(&target(&key), &headers).await;
        let response = response.map_err(web::changed_if_gone)?;
        // Not every server that speaks S3 honours `If-Match`.
        if web::header(&response, header::ETAG).is_some_and(|e| unquoted(e) != file.version.tag) {
            return Err(Error::Changed);
        }
        web::body(response, &range, file.size)
    }
}
