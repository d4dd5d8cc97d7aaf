//! What a namespace's keys do not say of its directories, in `kv/directories-HASH.jsonl`.
//!
//! The first line has the format's version, and each later one is a [`DirectoryChange`]. A
//! directory has an entry only if its owner or mode differs from its parent's. Every call here
//! blocks.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tierio_types::entry::Access;
use tierio_types::error::newer_format;

const VERSION: u32 = 1;
/// The log is rewritten once its outdated lines outnumber the live ones by this many.
const MIN_OUTDATED_LINES: usize = 1024;

#[derive(Serialize, Deserialize)]
struct LogHeader {
    version: u32,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DirectoryChange {
    /// A directory's owner and mode. `None` means that it is like its parent again, or has gone.
    Directory { path: String, access: Option<Access> },
    /// A directory rename that has begun, or with `to` as `None`, one that is complete.
    Rename { from: String, to: Option<String> },
}

#[derive(Default)]
pub struct DirectoryLog {
    path: PathBuf,
    pub directories: BTreeMap<String, Access>,
    pub renames: BTreeMap<String, String>,
    /// `None` if the file is not there, or may end in half a line.
    lines: Option<usize>,
}

fn text_of<'a>(entries: impl IntoIterator<Item = &'a DirectoryChange>) -> io::Result<String> {
    entries.into_iter().map(|entry| Ok(serde_json::to_string(entry)? + "\n")).collect()
}

impl DirectoryLog {
    /// A newer format gives `Unsupported`.
    pub fn read(folder: &Path, namespace: &str) -> io::Result<Self> {
        let hash = xxhash_rust::xxh3::xxh3_128(namespace.as_bytes());
        let mut log =
            Self { path: folder.join(format!("directories-{hash:032x}.jsonl")), ..Self::default() };
        let text = match std::fs::read(&log.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(log),
            text => text?,
        };
        let mut lines = text.split(|byte| *byte == b'\n');
        let LogHeader { version } = serde_json::from_slice(lines.next().unwrap_or_default())?;
        if version > VERSION {
            return Err(newer_format("its KV directories have", version, VERSION));
        }
        lines.flat_map(serde_json::from_slice).for_each(|entry| log.apply(entry));
        Ok(log)
    }

    fn apply(&mut self, entry: DirectoryChange) {
        match entry {
            DirectoryChange::Directory { path, access: Some(access) } => {
                _ = self.directories.insert(path, access)
            }
            DirectoryChange::Directory { path, access: None } => _ = self.directories.remove(&path),
            DirectoryChange::Rename { from, to: Some(to) } => _ = self.renames.insert(from, to),
            DirectoryChange::Rename { from, to: None } => _ = self.renames.remove(&from),
        }
    }

    /// Appends the entries, and returns once a power cut cannot undo them.
    pub fn append(&mut self, entries: &[DirectoryChange]) -> io::Result<()> {
        entries.iter().for_each(|entry| self.apply(entry.clone()));
        let live = self.directories.len() + self.renames.len();
        let lines = self.lines.take().filter(|lines| *lines < 2 * live + MIN_OUTDATED_LINES);
        let Some(lines) = lines else { return self.rewrite().map(|()| self.lines = Some(live)) };
        let mut file = File::options().append(true).open(&self.path)?;
        file.write_all(text_of(entries)?.as_bytes())?;
        file.sync_data().map(|()| self.lines = Some(lines + entries.len()))
    }

    fn rewrite(&self) -> io::Result<()> {
        let directories = self.directories.iter().map(|(path, access)| {
            DirectoryChange::Directory { path: path.clone(), access: Some(*access) }
        });
        let renames = self
            .renames
            .iter()
            .map(|(from, to)| DirectoryChange::Rename { from: from.clone(), to: Some(to.clone()) });
        let entries = text_of(&Vec::from_iter(directories.chain(renames)))?;
        let header = serde_json::to_string(&LogHeader { version: VERSION })?;
        tierio_types::durable::replace(&self.path, format!("{header}\n{entries}"))
    }
}
