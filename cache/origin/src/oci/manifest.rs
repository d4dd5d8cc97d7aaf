//! An artifact's manifest, and what each layout of models means by its layers.

use std::collections::HashMap;

use chrono::{DateTime, Utc};
use serde::Deserialize;
use tierio_types::error::{Error, Result};

use crate::digest::Digest;
use crate::web;

pub const ACCEPTED_TYPES: &str = "application/vnd.oci.image.manifest.v1+json, \
    application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, \
    application/vnd.docker.distribution.manifest.list.v2+json";

/// The files that Ollama's and Docker's layers stand for, by the end of their media types.
const NAMES_BY_TYPE: [(&str, &str); 13] = [
    ("ollama.image.model", "model.gguf"),
    ("ollama.image.projector", "mmproj.gguf"),
    ("ollama.image.adapter", "adapter.gguf"),
    ("ollama.image.template", "template"),
    ("ollama.image.system", "system"),
    ("ollama.image.params", "params"),
    ("ollama.image.messages", "messages"),
    ("ollama.image.license", "LICENSE"),
    ("docker.ai.gguf.v3", "model.gguf"),
    ("docker.ai.safetensors", "model.safetensors"),
    ("docker.ai.mmproj", "mmproj.gguf"),
    ("docker.ai.chat.template.jinja", "template.jinja"),
    ("docker.ai.license", "LICENSE"),
];

/// A manifest, or an index of several.
#[derive(Deserialize)]
pub struct Manifest {
    layers: Option<Vec<Descriptor>>,
    manifests: Option<Vec<Descriptor>>,
    #[serde(default)]
    annotations: HashMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    #[serde(default)]
    media_type: String,
    digest: Digest,
    size: u64,
    #[serde(default)]
    annotations: HashMap<String, String>,
    platform: Option<Platform>,
    /// Ollama names its layers of tensors and of settings so.
    name: Option<String>,
}

#[derive(Deserialize)]
struct Platform {
    #[serde(default)]
    architecture: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Compression {
    Gzip,
    Zstd,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Packing {
    /// The layer is the file of this name.
    Raw(String),
    Tar,
    /// `only_file` is the archive's one file, where the layout says that it has just one.
    Compressed {
        compression: Compression,
        only_file: Option<String>,
    },
}

pub struct LayerSpec {
    pub digest: Digest,
    pub size: u64,
    pub packing: Packing,
}

impl Descriptor {
    fn annotation(&self, name: &str) -> Option<String> {
        self.annotations.get(name).cloned()
    }

    /// `None` for a raw layer that has no name of its own.
    fn packing(&self) -> Option<Packing> {
        let path = self
            .annotation("org.cncf.model.filepath")
            .or(self.annotation("org.cnai.model.filepath"));
        let title = self.annotation("org.opencontainers.image.title");
        let is_of_model = self.media_type.contains(".model") || self.media_type.contains(".ai.");
        // ORAS calls every file a tar, and marks those that are.
        let is_unpacked = self.annotation("io.deis.oras.content.unpack").as_deref() == Some("true");
        if title.is_some() && path.is_none() && !is_of_model && !is_unpacked {
            return title.map(Packing::Raw);
        }
        let compressed =
            |compression| Some(Packing::Compressed { compression, only_file: path.clone() });
        let ends = |ending| self.media_type.ends_with(ending);
        match () {
            () if ends(".tar") => Some(Packing::Tar),
            () if ends("tar+zstd") => compressed(Compression::Zstd),
            () if ends("tar+gzip") || ends("tar.gzip") || is_unpacked => {
                compressed(Compression::Gzip)
            }
            () => path.or(title).or(self.name.clone()).map(Packing::Raw),
        }
    }

    fn name_by_type(&self) -> String {
        let known = NAMES_BY_TYPE.iter().find(|(ending, _)| self.media_type.ends_with(ending));
        known.map_or_else(|| self.digest.to_string().replace(':', "-"), |(_, name)| (*name).into())
    }
}

/// Numbers one of several files of a name as the shards of a model are.
fn numbered(name: &str, number: usize, count: usize) -> String {
    let (stem, extension) = name.split_at(name.rfind('.').unwrap_or(name.len()));
    if count == 1 { name.into() } else { format!("{stem}-{number:05}-of-{count:05}{extension}") }
}

impl Manifest {
    pub fn parse(document: &[u8]) -> Result<Self> {
        serde_json::from_slice(document).map_err(|error| {
            Error::Invalid(format!(
                "the answer is no OCI manifest ({error}); check the registry's address"
            ))
        })
    }

    /// For an index, the manifest that is meant for this machine.
    pub fn choose(&self) -> Result<Option<&Digest>> {
        let Some(all) = &self.manifests else { return Ok(None) };
        let own = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
        let is_for =
            |it: &Descriptor, name| it.platform.as_ref().is_some_and(|it| it.architecture == name);
        // Attestations are listed as manifests for an unknown platform.
        let others = Vec::from_iter(all.iter().filter(|it| !is_for(it, "unknown")));
        let for_this = Vec::from_iter(all.iter().filter(|it| is_for(it, own)));
        match (&for_this[..], &others[..]) {
            ([chosen], _) | (_, [chosen]) => Ok(Some(&chosen.digest)),
            _ => Err(Error::Invalid(format!(
                "it is an index of {} manifests, and none stands out for {own}; give one's digest",
                others.len()
            ))),
        }
    }

    pub fn created(&self) -> Option<DateTime<Utc>> {
        web::parse_time(self.annotations.get("org.opencontainers.image.created")?)
    }

    pub fn layers(&self) -> Result<Vec<LayerSpec>> {
        let layers =
            self.layers.as_ref().ok_or(Error::Invalid("its manifest has no layers".into()))?;
        let (mut counts, mut numbers) = (HashMap::<_, usize>::new(), HashMap::<_, usize>::new());
        for layer in layers.iter().filter(|it| it.packing().is_none()) {
            *counts.entry(layer.name_by_type()).or_default() += 1;
        }
        let describe = |layer: &Descriptor| {
            let packing = layer.packing().unwrap_or_else(|| {
                let name = layer.name_by_type();
                let number = numbers.entry(name.clone()).and_modify(|it| *it += 1).or_insert(1);
                Packing::Raw(numbered(&name, *number, counts[&name]))
            });
            LayerSpec { digest: layer.digest.clone(), size: layer.size, packing }
        };
        Ok(layers.iter().map(describe).collect())
    }
}
