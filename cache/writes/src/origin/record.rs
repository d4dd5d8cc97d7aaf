//! The journal's files in `writes`, format 2. Every call here blocks.
//!
//! | File | Holds |
//! |---|---|
//! | `ID.data` | The bytes of a file that an origin is owed |
//! | `ID.record` | Where they belong, or else a removal, a rename or a directory that is owed |
//! | `ID.trace` | What an unfinished upload has left at the origin |
//! | `ID.staged` | Anything unfinished, which a start removes unless a program still has it open |
//!
//! A record or trace is one line of JSON, so that a person can rescue the data, and then a line
//! with the checksum of the first. A file is owed from the moment that its data has its name.
//! Format 1 had only files, and lacks the fields that have a default.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tierio_io::checksum::checksum;
use tierio_link::Expected;
use tierio_staging::{STAGED, StagingArea};
use tierio_types::attributes::Attributes;
use tierio_types::error::newer_format;
use tierio_types::xattrs::Xattrs;

use crate::store::Shape;

const FORMAT: u32 = 2;
pub const RECORD: &str = "record";
pub const TRACE: &str = "trace";

#[derive(Clone, Serialize, Deserialize)]
pub struct Destination {
    /// The origin's identity, as `Origin::home` gives it.
    pub home: String,
    /// The origin's name, for people to read.
    pub origin: String,
    #[serde(with = "text_or_bytes")]
    pub path: PathBuf,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct JournalRecord {
    #[serde(flatten)]
    pub destination: Destination,
    /// The origin gets the changes in this order.
    pub serial: u64,
    pub size: u64,
    pub attributes: Attributes,
    pub expected: Expected,
    pub sums: Vec<u64>,
    #[serde(default)]
    pub action: Recorded,
    #[serde(default)]
    pub shape: Shape,
    /// The file was still being written, so it has no checksums, and the data gives its size.
    #[serde(default)]
    pub is_open: bool,
    /// The change waits for all earlier changes.
    #[serde(default)]
    pub is_ordered: bool,
    /// New files wait for this change.
    #[serde(default)]
    pub is_heavy: bool,
    /// The origin has all that is renamed under its new name. A bucket may still have the old keys.
    #[serde(default)]
    pub is_copied: bool,
    /// The expected file is an earlier version of this very file.
    #[serde(default)]
    pub is_same_file: bool,
    /// The file's device and inode number at the origin and its link count, if it has several.
    #[serde(default)]
    pub links: Option<((u64, u64), u32)>,
    #[serde(default)]
    pub xattrs: Option<Arc<Xattrs>>,
    /// What `OriginSink::mounting` gave when the record was written.
    #[serde(default)]
    pub mounting: usize,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Recorded {
    #[default]
    Upload,
    Remove,
    Rename {
        #[serde(with = "text_or_bytes")]
        to: PathBuf,
        /// The file that had the target's name, if any.
        replaces: Option<(Shape, Expected)>,
    },
    Mark,
    MarkIfEmpty,
}

#[derive(Serialize, Deserialize)]
pub struct Trace {
    #[serde(flatten)]
    pub destination: Destination,
    pub trace: String,
}

#[derive(Serialize, Deserialize)]
struct RecordVersion<T> {
    format: u32,
    #[serde(flatten)]
    value: T,
}

mod text_or_bytes {
    use super::*;

    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Spelt {
        Text(String),
        Bytes(Vec<u8>),
    }

    pub fn serialize<S: serde::Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
        let bytes = || Spelt::Bytes(path.as_os_str().as_bytes().into());
        path.to_str().map_or_else(bytes, |text| Spelt::Text(text.into())).serialize(to)
    }

    pub fn deserialize<'a, D: serde::Deserializer<'a>>(from: D) -> Result<PathBuf, D::Error> {
        Ok(match Spelt::deserialize(from)? {
            Spelt::Text(text) => text.into(),
            Spelt::Bytes(bytes) => OsString::from_vec(bytes).into(),
        })
    }
}

fn encode(value: &impl Serialize) -> io::Result<String> {
    let line = serde_json::to_string(&RecordVersion { format: FORMAT, value })?;
    Ok(format!("{line}\n{:016x}\n", checksum(&[line.as_bytes()])))
}

/// A newer format gives `Unsupported`.
fn decode<T: DeserializeOwned>(text: &str) -> io::Result<T> {
    let is_whole = |(line, sum): &(&str, &str)| {
        u64::from_str_radix(sum.trim_end(), 16) == Ok(checksum(&[line.as_bytes()]))
    };
    let whole = text.split_once('\n').filter(is_whole);
    let (line, _) = whole.ok_or_else(|| io::Error::other("it fails its checksum"))?;
    match serde_json::from_str::<RecordVersion<()>>(line)?.format {
        ..=FORMAT => Ok(serde_json::from_str(line)?),
        format => Err(newer_format("its journal of writes has", format, FORMAT)),
    }
}

pub fn read<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    decode(&std::fs::read_to_string(path)?)
}

/// The file is whole or absent after a power cut, and there for sure after [`sync_names`].
pub fn write(
    staging: &StagingArea,
    id: u64,
    extension: &str,
    value: &impl Serialize,
) -> io::Result<()> {
    let staged = staging.path_of(fastrand::u64(..), STAGED);
    let write = || {
        let mut file = File::create_new(&staged)?;
        file.write_all(encode(value)?.as_bytes())?;
        file.sync_data()?;
        std::fs::rename(&staged, staging.path_of(id, extension))
    };
    write().inspect_err(|_| drop(std::fs::remove_file(&staged)))
}

/// Returns whether it was there.
pub fn remove(staging: &StagingArea, id: u64, extension: &str) -> bool {
    std::fs::remove_file(staging.path_of(id, extension)).is_ok()
}

pub fn sync_names(staging: &StagingArea) -> io::Result<()> {
    File::open(staging.folder())?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trace(path: &[u8]) -> Trace {
        let path = OsString::from_vec(path.into()).into();
        Trace {
            destination: Destination { home: "h".into(), origin: "o".into(), path },
            trace: "t".into(),
        }
    }

    #[test]
    fn any_path_reads_back_and_no_flip_goes_unseen() {
        for path in [&b"a/b\n\"c"[..], b"\xff"] {
            let text = encode(&trace(path)).unwrap();
            assert_eq!(
                decode::<Trace>(&text).unwrap().destination.path.as_os_str().as_bytes(),
                path
            );
            assert!(decode::<Trace>(&text.replace("\"h\"", "\"i\"")).is_err());
        }
    }

    #[test]
    fn a_newer_journal_is_refused_by_name() {
        let line = r#"{"format":3}"#;
        let text = format!("{line}\n{:016x}\n", checksum(&[line.as_bytes()]));
        let error = decode::<Trace>(&text).err().unwrap();
        assert!(
            error.kind() == io::ErrorKind::Unsupported && error.to_string().contains("format 3")
        );
    }
}
