//! Where files come from: directories, buckets, hubs, registries and web servers.
//!
//! Each kind implements [`Origin`], which says what a name means, lists a directory, and reads a
//! range of one version of a file or fails. Those that can be written also have a [`sink::Sink`].
//! [`open`] makes one from an [`Address`] and the mount's own variables, since the mounts of one
//! node may have different credentials.
//!
//! An origin makes single attempts and caches no names. It only says, by the kind of its error,
//! whether another attempt could help. Timeouts, retries and caching are in `tierio-link`, so they
//! are the same for every kind. Start with [`Origin`], and then `http_file`, which is the simplest.

mod address;
mod authorized;
mod bucket;
mod credentials;
pub mod digest;
mod directory;
mod environment;
mod file_tree;
mod http_file;
mod hub;
mod modelscope;
mod oci;
mod redirects;
pub mod sink;
mod web;

use std::ffi::OsString;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use tierio_types::entry::{Entry, Version};
use tierio_types::error::Result;

pub use address::Address;
use digest::DigestPlan;
pub use directory::ResolvedRoot;
pub use environment::Environment;
pub use oci::{Artifact, LayerNote};
use sink::OriginSink;

pub type Body = BoxStream<'static, Result<Bytes>>;

/// Paths are relative to the origin's root, which is the empty path.
#[async_trait]
pub trait Origin: Send + Sync {
    /// The name under which the file at `path` is cached. It holds no password or signature.
    fn name_of(&self, path: &Path) -> String;

    /// Tells this origin and its user from every other. Only its hash is ever kept.
    fn identity(&self) -> String;

    /// The identity of a mount without credentials, if this one has found none so far.
    fn anonymous_identity(&self) -> Option<String> {
        None
    }

    /// Tells this origin's root from every other, whoever uses it and however.
    fn home(&self) -> String {
        self.name_of(Path::new(""))
    }

    /// Whether a file's version stands for the same bytes on every machine, and for ever. A version
    /// that is made from a path and a modification time does not.
    fn has_universal_versions(&self) -> bool {
        false
    }

    /// The write side, or `None` for an origin that cannot be written to.
    fn sink(&self) -> Option<&dyn OriginSink> {
        None
    }

    /// Checks that the origin exists and is readable. The error says what to fix.
    async fn check(&self) -> Result<()>;

    /// Whether the origin has had no credentials so far, and their source is worth waiting for.
    fn awaits_credentials(&self) -> bool {
        false
    }

    /// The commit that `check` pinned the origin to, if any, as [`Address::at_commit`] takes it.
    fn commit(&self) -> Option<String> {
        None
    }

    /// For a directory origin, what [`reopen_directory`] needs.
    fn resolved_root(&self) -> Option<ResolvedRoot> {
        None
    }

    /// Whether the directory's listing is complete. If not, a name that it lacks may still exist.
    fn lists_all_of(&self, _directory: &Path) -> bool {
        true
    }

    async fn stat(&self, path: &Path) -> Result<Option<Entry>>;

    async fn list(&self, directory: &Path, from: Option<Bookmark>) -> Result<ListingPage>;

    /// Fails with `Denied` unless [`Self::read`] would be allowed. Being listed proves nothing.
    async fn check_readable(&self, file: FileAt<'_>) -> Result<()>;

    /// Yields bytes of this version only, and fails with `Changed` if the origin has another.
    async fn read(&self, file: FileAt<'_>, range: Range<u64>) -> Result<Body>;

    /// When the origin signed the address that the file is read from, if there is one. A read from
    /// there shows only that the mount had access at that time.
    fn signed_at(&self, _file: FileAt<'_>) -> Option<Instant> {
        None
    }

    /// Whether [`Self::digest_plan`] is worth asking.
    fn publishes_digests(&self) -> bool {
        false
    }

    /// What to check now that the cache has all of `file`.
    async fn digest_plan(
        &self,
        _file: FileAt<'_>,
        _is_cached: &(dyn for<'a> Fn(&'a Entry) -> bool + Sync),
    ) -> Result<DigestPlan> {
        Ok(DigestPlan::Needless)
    }

    /// What the node has kept of the artifact's layers, for one that has any.
    async fn layer_notes(&self) -> Vec<LayerNote> {
        Vec::new()
    }
}

#[derive(Clone, Copy)]
pub struct FileAt<'a> {
    pub path: &'a Path,
    pub version: &'a Version,
    pub size: u64,
}

#[derive(Default)]
pub struct ListingPage {
    pub entries: Vec<(OsString, Entry)>,
    /// Keys that cannot be paths.
    pub skipped: Vec<String>,
    pub next: Option<Bookmark>,
}

/// Where the next page of a listing starts.
#[derive(Clone, PartialEq)]
pub enum Bookmark {
    Token(String),
    Names { done: usize, all: Arc<[OsString]> },
}

#[derive(Clone, Copy)]
pub struct Use {
    /// Only the node's own user can see the mount.
    pub private: bool,
    pub writable: bool,
}

pub fn reopen_directory(as_given: &Path, root: ResolvedRoot, usage: Use) -> Box<dyn Origin> {
    Box::new(directory::Directory::at(as_given, root, usage))
}

/// `layers` is the folder in which a registry's layers are unpacked, once their files are asked for.
pub async fn open(
    address: &Address,
    environment: &Environment,
    usage: Use,
    layers: &Path,
) -> Result<Box<dyn Origin>> {
    Ok(match address {
        Address::Directory(root) => Box::new(directory::Directory::open(root, usage).await),
        Address::Bucket { cloud, bucket, prefix } => {
            Box::new(bucket::Bucket::open(*cloud, bucket, prefix, environment, usage)?)
        }
        Address::Http(url) => Box::new(http_file::HttpFile::open(url)?),
        Address::Hub(repository) => {
            Box::new(hub::Hub::new(hub::HubClient::new(environment)?, repository))
        }
        Address::HubBucket { id, prefix } => {
            Box::new(hub::HubBucket::new(hub::HubClient::new(environment)?, id, prefix))
        }
        Address::ModelScope { id, revision } => {
            Box::new(modelscope::ModelScope::new(id, revision.as_deref(), environment)?)
        }
        Address::Oci(artifact) => {
            Box::new(oci::Registry::new(artifact, environment, layers.into())?)
        }
        Address::HubCache => Box::new(hub::CacheLayout::new(hub::HubClient::new(environment)?)),
    })
}
