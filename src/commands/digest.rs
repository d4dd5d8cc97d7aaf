//! `tierio digest`, for programs that name no model in the KV that they save.

use std::path::PathBuf;

use anyhow::{Context, Result};
use tierio_reports::text;
use tierio_sdk::{FileVersion, Options};

/// The digest's length: short enough for a directory's name, long enough that no two models share
/// one.
const SHOWN_BYTES: usize = 16;

pub fn run(cache_dir: PathBuf, files: &[PathBuf]) -> Result<()> {
    let mut options = Options::default();
    options.cache_dir = Some(cache_dir);
    let mut hasher = blake3::Hasher::new();
    for path in files {
        let digest = FileVersion::of(path)?.digest(&options)?;
        hasher.update(&digest.with_context(|| format!("{path:?} changed while it was read"))?);
    }
    let shown = hex::encode(&hasher.finalize().as_bytes()[..SHOWN_BYTES]);
    text::print_bytes(format!("{shown}\n").as_bytes())
}
