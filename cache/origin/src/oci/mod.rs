//! An artifact or image in an OCI registry, pinned to its manifest's digest for the life of the mount.
//!
//! A manifest lists *layers*. A raw layer is one file, and a tar layer has several, whose headers are
//! read by range. Both are then read in place. A compressed layer cannot be, so it is unpacked once
//! into the cache directory. A file's version is its layer's digest and its offset there, so a new
//! tag fetches only the layers that have changed.
//!
//! Start with `manifest.rs`, which knows the layouts of models, and then `layer.rs`.

mod archive;
mod background;
mod blob;
mod blob_readers;
mod docker_config;
mod flatten;
mod layer;
mod manifest;
mod member_lists;
mod reference;
mod sign_in;

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use chrono::{DateTime, Utc};
use futures::{StreamExt, TryStreamExt};
use http::header;
use reqwest::{Method, Url};
use tierio_types::entry::{Entry, Kind};
use tierio_types::error::{Error, Result};
use tokio::sync::OnceCell;

use crate::authorized::AuthorizedClient;
use crate::digest::{Digest, DigestPlan, Digested, DigestedPart};
use crate::file_tree::FileTree;
use crate::redirects::Redirects;
use crate::{Body, Bookmark, Environment, FileAt, ListingPage, Origin, web};
use archive::Allowance;
use background::{Background, Job};
use blob::Blob;
use flatten::{Flattened, TreeNode};
use layer::Layer;
use manifest::{LayerSpec, Manifest};
pub use member_lists::LayerNote;
pub use reference::Artifact;

/// The most that is fetched only to check a layer's digest: its headers, and files that later layers
/// have replaced.
const MAX_UNSHOWN_BYTES: u64 = 64 << 20;
const GAPS_AT_ONCE: usize = 16;
const LAYERS_AT_ONCE: usize = 16;

pub struct Registry {
    client: AuthorizedClient,
    artifact: Artifact,
    /// Where layers are unpacked, and their members are kept.
    folder: PathBuf,
    background: Arc<Background>,
    pinned: OnceCell<Arc<ResolvedImage>>,
    files: Job<ImageFiles>,
}

struct ResolvedImage {
    digest: Digest,
    layers: Vec<Layer>,
    created: Option<DateTime<Utc>>,
}

struct ImageFiles {
    tree: FileTree,
    /// For each layer, the paths of its files by their offsets.
    shown: Vec<BTreeMap<u64, PathBuf>>,
}

fn url_of(endpoint: &Url, artifact: &Artifact, kind: &str, name: &str) -> Result<Url> {
    web::endpoint("the registry", &format!("{endpoint}v2/{}/{kind}/{name}", artifact.name))
}

impl ResolvedImage {
    async fn list_files(self: Arc<Self>) -> Result<ImageFiles> {
        let (mut flattened, mut allowance) = (Flattened::default(), Allowance::default());
        let listings = Vec::from_iter(self.layers.iter().map(Layer::members));
        let mut listings = futures::stream::iter(listings).buffered(LAYERS_AT_ONCE).enumerate();
        while let Some((layer, members)) = listings.next().await {
            let members = members?;
            let counted = members.iter().try_for_each(|member| allowance.count(member));
            counted.map_err(|error| Error::Invalid(error.to_string()))?;
            flattened.add(layer, &members);
        }
        let mut files = ImageFiles {
            tree: FileTree::default(),
            shown: vec![BTreeMap::new(); self.layers.len()],
        };
        for (path, node) in flattened.nodes() {
            let directory = Entry { modified: self.created, ..Entry::directory() };
            let entry = match node {
                TreeNode::Directory => directory,
                TreeNode::Symlink(target) => Entry {
                    size: target.as_os_str().len() as u64,
                    kind: Kind::Symlink(target.into()),
                    ..directory
                },
                TreeNode::File { layer, offset, size } => {
                    let blob = &self.layers[layer].blob;
                    files.shown[layer].extend((size > 0).then(|| (offset, path.into())));
                    let tag = format!("{} {offset}", blob.digest);
                    Entry::file(&[b"oci", &blob.id().0], tag, size, self.created)
                }
            };
            files.tree.insert(path, entry);
        }
        Ok(files)
    }

    /// The layer's index and the file's offset in it. A version that is remembered from an earlier
    /// mount may not be in this manifest.
    fn place_of(&self, file: FileAt<'_>) -> Result<(usize, u64)> {
        let (digest, offset) = file.version.tag.split_once(' ').ok_or(Error::Changed)?;
        let layer = self.layers.iter().position(|it| it.blob.digest.to_string() == digest);
        layer.zip(offset.parse().ok()).ok_or(Error::Changed)
    }
}

impl Registry {
    pub fn new(artifact: &Artifact, environment: &Environment, folder: PathBuf) -> Result<Self> {
        let endpoint = artifact.endpoint(environment)?;
        let manifest = url_of(&endpoint, artifact, "manifests", &artifact.version)?;
        let credentials = sign_in::credentials(artifact, manifest, environment)?;
        let client = AuthorizedClient::new(endpoint, credentials, |path| path.starts_with("/v2/"))?;
        let (background, pinned, files) = Default::default();
        Ok(Self { client, artifact: artifact.clone(), folder, background, pinned, files })
    }

    async fn manifest(&self, version: &str) -> Result<(Manifest, Digest)> {
        let url = url_of(&self.client.endpoint, &self.artifact, "manifests", version)?;
        let request =
            self.client.following.get(url.clone()).header(header::ACCEPT, manifest::ACCEPTED_TYPES);
        let document =
            web::document(self.client.send(request, web::label(&Method::GET, &url)).await?).await?;
        let digest = Digest::try_from(version.to_owned()).unwrap_or_else(|_| Digest::of(&document));
        digest.check(&document)?;
        Ok((Manifest::parse(&document)?, digest))
    }

    async fn pinned(&self) -> Result<&Arc<ResolvedImage>> {
        let resolve = || async {
            let (mut manifest, digest) = self.manifest(&self.artifact.version).await?;
            if let Some(chosen) = manifest.choose()? {
                manifest = self.manifest(&chosen.to_string()).await?.0;
            }
            let redirects = Arc::<Redirects>::default();
            let open = |LayerSpec { digest, size, packing }| {
                let url =
                    url_of(&self.client.endpoint, &self.artifact, "blobs", &digest.to_string())?;
                let blob = Blob::new(self.client.clone(), redirects.clone(), url, digest, size);
                Ok(Layer::new(blob, packing, self.background.clone(), &self.folder))
            };
            let layers = manifest.layers()?.into_iter().map(open).collect::<Result<_>>()?;
            Ok(Arc::new(ResolvedImage { digest, layers, created: manifest.created() }))
        };
        self.pinned.get_or_try_init(resolve).await
    }

    async fn files(&self) -> Result<Arc<ImageFiles>> {
        let listing = self.pinned().await?.clone().list_files();
        self.background.await_briefly(self.files.run(&self.background, listing)).await
    }
}

#[async_trait]
impl Origin for Registry {
    fn name_of(&self, path: &Path) -> String {
        format!("oci://{}/{}/{}", self.artifact.registry, self.artifact.name, path.display())
    }

    fn identity(&self) -> String {
        let AuthorizedClient { endpoint, credentials, .. } = &self.client;
        format!("{endpoint} {} {}", self.artifact, credentials.principal())
    }

    fn has_universal_versions(&self) -> bool {
        true
    }

    async fn check(&self) -> Result<()> {
        self.pinned().await.map(drop).map_err(|error| match error {
            Error::NotFound(cause) => {
                Error::NotFound(format!("{cause}; check the name and its tag"))
            }
            // Registries refuse a name that does not exist as they do a private one.
            other => other.when_denied(|cause| {
                format!("{cause}; check the name, and `docker login {}`", self.artifact.registry)
            }),
        })
    }

    fn commit(&self) -> Option<String> {
        self.pinned.get().map(|pinned| pinned.digest.to_string())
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
        let pinned = self.pinned().await?;
        pinned.layers[pinned.place_of(file)?.0].check_readable().await
    }

    async fn read(&self, file: FileAt<'_>, range: Range<u64>) -> Result<Body> {
        let pinned = self.pinned().await?;
        let (layer, offset) = pinned.place_of(file)?;
        pinned.layers[layer].read(offset + range.start..offset + range.end).await
    }

    fn signed_at(&self, file: FileAt<'_>) -> Option<Instant> {
        let pinned = self.pinned.get()?;
        pinned.layers[pinned.place_of(file).ok()?.0].signed_at()
    }

    fn publishes_digests(&self) -> bool {
        true
    }

    async fn digest_plan(
        &self,
        file: FileAt<'_>,
        is_cached: &(dyn for<'a> Fn(&'a Entry) -> bool + Sync),
    ) -> Result<DigestPlan> {
        let (pinned, files) = (self.pinned().await?, self.files().await?);
        // A layer that is listed twice shows its files as the later one.
        let digest = &pinned.layers[pinned.place_of(file)?.0].blob.digest;
        let index =
            pinned.layers.iter().rposition(|it| it.blob.digest == *digest).ok_or(Error::Changed)?;
        let (layer, mut end, mut gaps, mut shown) =
            (&pinned.layers[index], 0, Vec::new(), Vec::new());
        if layer.is_checked_first() {
            return Ok(DigestPlan::Needless);
        }
        for (&offset, path) in &files.shown[index] {
            let Some(entry) = files.tree.get(path).filter(is_cached) else {
                return Ok(DigestPlan::Later);
            };
            gaps.push(std::mem::replace(&mut end, offset + entry.size)..offset);
            shown.push(DigestedPart::File(path.clone(), entry));
        }
        gaps.push(end..layer.blob.size);
        if gaps.iter().map(|gap| gap.end - gap.start).sum::<u64>() > MAX_UNSHOWN_BYTES {
            return Ok(DigestPlan::Needless);
        }
        let fetch = |gap: Range<u64>| async {
            if gap.is_empty() {
                Ok(Default::default())
            } else {
                layer.blob.collect(gap, || ()).await
            }
        };
        let gaps: Vec<_> =
            futures::stream::iter(gaps).map(fetch).buffered(GAPS_AT_ONCE).try_collect().await?;
        let mut shown = shown.into_iter();
        let parts = gaps.into_iter().flat_map(|gap| [Some(DigestedPart::Bytes(gap)), shown.next()]);
        Ok(DigestPlan::Now(Digested { digest: digest.clone(), parts: parts.flatten().collect() }))
    }

    async fn layer_notes(&self) -> Vec<LayerNote> {
        let (pinned, folder) = (self.pinned.get().cloned(), self.folder.clone());
        let reading = move || {
            let layers = pinned.iter().flat_map(|pinned| &pinned.layers);
            let ids = HashSet::<_>::from_iter(layers.map(|layer| layer.blob.id()));
            Ok(ids.into_iter().filter_map(|id| LayerNote::find(&folder, id)).collect())
        };
        tierio_io::on_thread(reading).await.unwrap_or_default()
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.background.stop.cancel();
    }
}
