//! The digests that registries and hubs publish for their files.
//!
//! A file is read by range and in any order, so only the cache can check it, once it has all of it.
//! The origin says what to check, as a [`DigestPlan`].

use std::path::PathBuf;

use aws_lc_rs::digest::{Context, SHA256, SHA512};
use bytes::Bytes;
use futures::StreamExt;
use tierio_types::entry::Entry;
use tierio_types::error::{Error, Result};

use crate::{Body, FileAt};

/// A digest as OCI writes it, such as `sha256:` and 64 hexadecimal digits.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

pub enum DigestPlan {
    /// Reading the file has checked it, or nothing can.
    Needless,
    /// Its digest also covers a file that is not cached.
    Later,
    Now(Digested),
}

/// Bytes with a published digest: one file, or an archive of several.
pub struct Digested {
    pub digest: Digest,
    pub parts: Vec<DigestedPart>,
}

pub enum DigestedPart {
    File(PathBuf, Entry),
    /// What an archive has between its files.
    Bytes(Bytes),
}

pub struct DigestCheck {
    expected: Digest,
    context: Context,
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let is_hex =
            |digits: &str| digits.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'));
        match text.split_once(':').map(|(name, digits)| (name, digits.len(), is_hex(digits))) {
            Some(("sha256", 64, true) | ("sha512", 128, true)) => Ok(Self(text)),
            _ => Err(Error::Invalid("a digest is sha256: and 64 hexadecimal digits".into())),
        }
    }
}

impl std::fmt::Display for Digest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(format!("sha256:{}", hex::encode(aws_lc_rs::digest::digest(&SHA256, bytes))))
    }

    pub fn begin_check(&self) -> DigestCheck {
        let algorithm = if self.0.starts_with("sha512") { &SHA512 } else { &SHA256 };
        DigestCheck { expected: self.clone(), context: Context::new(algorithm) }
    }

    pub fn check(&self, bytes: &[u8]) -> Result<()> {
        let mut check = self.begin_check();
        check.update(bytes);
        check.finish()
    }

    /// Checks all of a small file before any of it is used, and gives `range` of it.
    pub(crate) fn checked_part(&self, whole: Bytes, range: std::ops::Range<u64>) -> Result<Body> {
        self.check(&whole)?;
        let [start, end] = [range.start, range.end].map(tierio_io::to_usize);
        let short = || Error::Invalid(format!("{self} is shorter than the origin has listed"));
        let part = whole.slice_ref(whole.get(start..end).ok_or_else(short)?);
        Ok(futures::stream::iter([Ok(part)]).boxed())
    }
}

impl Digested {
    pub fn files(&self) -> impl Iterator<Item = FileAt<'_>> {
        self.parts.iter().filter_map(|part| match part {
            DigestedPart::File(path, entry) => {
                Some(FileAt { path, version: entry.version()?, size: entry.size })
            }
            DigestedPart::Bytes(_) => None,
        })
    }
}

impl DigestCheck {
    pub fn update(&mut self, bytes: &[u8]) {
        self.context.update(bytes);
    }

    pub fn finish(self) -> Result<()> {
        match self.expected.0.ends_with(&hex::encode(self.context.finish())) {
            true => Ok(()),
            false => Err(Error::Invalid(format!(
                "the origin's bytes do not match their digest {}; fix the file there, and renew any mount of it",
                self.expected
            ))),
        }
    }
}
