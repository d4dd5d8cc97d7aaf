//! A directory as an origin, usually on a network file system, where any call may hang for ever.
//!
//! So every call blocks on a thread from a bounded set (`threads`), and the caller can give up on
//! it. Paths are walked a level at a time by descriptor, so that a symlink cannot lead past a
//! permission check or into one of tierio's own mounts (`links`). A file's version comes from its
//! inode number, size and times (`versions`), and is checked again after each read.
//!
//! [`Directory`] is the async side. Start with [`DirectoryTree`], which makes the blocking calls.

mod acls;
mod changes;
mod draft;
mod links;
mod sink;
mod threads;
mod tree;
mod versions;
mod xattrs;

use std::ffi::OsString;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use serde::{Deserialize, Serialize};
use tierio_io::anchor::path_of;
use tierio_io::to_usize;
use tierio_types::entry::Entry;
use tierio_types::error::Result;

use super::sink::OriginSink;
use super::{Body, Bookmark, FileAt, ListingPage, Origin, Use};
use threads::Threads;
use tree::{DirectoryTree, classify, read_chunk};

const CHUNK_BYTES: u64 = 512 << 10;
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Directory {
    as_given: Arc<Path>,
    tree: Arc<DirectoryTree>,
    threads: Arc<Threads>,
}

/// What a mount has found out about its directory, which holds for as long as the mount lasts.
#[derive(Clone, Serialize, Deserialize)]
pub struct ResolvedRoot {
    path: OsString,
    nonce: u64,
    mounting: usize,
}

impl Directory {
    pub async fn open(root: &Path, usage: Use) -> Self {
        let threads = Threads::default();
        let given = root.to_owned();
        let resolving =
            threads.run(root, move || links::follow_to_root(&std::path::absolute(given)?));
        let canonical = match tokio::time::timeout(RESOLVE_TIMEOUT, resolving).await {
            Ok(Ok(Ok(reached))) => reached.path,
            _ => root.to_owned(),
        };
        let resolved =
            ResolvedRoot { path: canonical.into(), nonce: fastrand::u64(..), mounting: 0 };
        Self { threads: threads.into(), ..Self::at(root, resolved, usage) }
    }

    /// Follows no link, since one on the way may have been pointed elsewhere since the mount began.
    pub fn at(as_given: &Path, root: ResolvedRoot, Use { private, writable }: Use) -> Self {
        let tree = DirectoryTree {
            root: root.path.into(),
            is_private: private,
            verbatim: writable,
            nonce: root.nonce,
            mounting: root.mounting.into(),
        };
        Self { as_given: as_given.into(), tree: Arc::new(tree), threads: Arc::default() }
    }

    async fn run<T: Send + 'static>(
        &self,
        path: &Path,
        call: impl FnOnce(&DirectoryTree, &Path) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (tree, owned) = (self.tree.clone(), path.to_owned());
        self.threads.run(path, move || call(&tree, &owned)).await?
    }
}

#[async_trait]
impl Origin for Directory {
    fn name_of(&self, path: &Path) -> String {
        self.tree.root.join(path).display().to_string()
    }

    fn identity(&self) -> String {
        // A private mount does not look at ACLs, so its answers must serve no other.
        let usage = match (self.tree.verbatim, self.tree.is_private) {
            (false, _) => "",
            (true, true) => " writable, private",
            (true, false) => " writable, shared",
        };
        format!("{:?} {}{usage}", self.as_given, self.tree.follows_links_out())
    }

    fn home(&self) -> String {
        format!("{:?}", self.tree.root)
    }

    fn resolved_root(&self) -> Option<ResolvedRoot> {
        let (path, nonce) = (self.tree.root.clone().into(), self.tree.nonce);
        Some(ResolvedRoot { path, nonce, mounting: self.mounting() })
    }

    fn sink(&self) -> Option<&dyn OriginSink> {
        Some(self)
    }

    async fn check(&self) -> Result<()> {
        let open = |tree: &DirectoryTree, _: &Path| {
            let root = links::follow_to_root(&tree.root);
            root.and_then(|root| path_of(&root.node).read_dir()).map(drop).map_err(classify)
        };
        self.run(Path::new(""), open).await.map_err(|error| {
            error.when_denied(|cause| format!("{cause}; mount it as a user who may read it"))
        })
    }

    async fn stat(&self, path: &Path) -> Result<Option<Entry>> {
        self.run(path, DirectoryTree::stat).await
    }

    async fn list(&self, directory: &Path, from: Option<Bookmark>) -> Result<ListingPage> {
        self.run(directory, |tree, directory| tree.list(directory, from)).await
    }

    async fn check_readable(&self, file: FileAt<'_>) -> Result<()> {
        self.run(file.path, |tree, path| tree.open(path).map(drop)).await
    }

    async fn read(&self, file: FileAt<'_>, range: Range<u64>) -> Result<Body> {
        let tag: Arc<str> = file.version.tag.as_str().into();
        let expected = tag.clone();
        let opened = self.run(file.path, move |tree, path| tree.open_version(path, &expected));
        let opened = Arc::new(opened.await?);
        let (this, path): (_, Arc<Path>) = (self.clone(), file.path.into());
        let starts = futures::stream::iter(range.clone().step_by(to_usize(CHUNK_BYTES)));
        let chunks = starts.then(move |start| {
            let (this, path, opened, tag) =
                (this.clone(), path.clone(), opened.clone(), tag.clone());
            let chunk = start..range.end.min(start + CHUNK_BYTES);
            async move { this.run(&path, move |_, _| read_chunk(&opened, &tag, chunk)).await }
        });
        Ok(chunks.boxed())
    }
}
