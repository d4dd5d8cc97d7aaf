//! Renames a directory of a bucket: copies each key under it, and then deletes each.
//!
//! Either half can be repeated, so recovery from a crash is to start again.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use futures::{StreamExt, TryStreamExt, stream};
use rustix::io::Errno;
use tierio_origin::FileAt;
use tierio_origin::sink::Condition;
use tierio_types::entry::{Entry, Kind};
use tierio_types::error::{Error, Result};
use tierio_types::paths::moved;

use super::OriginWriter;

/// A file that has been copied, and is still under its old name too.
pub struct Copied {
    pub from: PathBuf,
    pub old: Entry,
    pub to: PathBuf,
    pub new: Entry,
}

pub struct CopiedTree {
    pub files: Vec<Copied>,
    /// The directories under their old names, parents before children.
    directories: Vec<PathBuf>,
}

impl OriginWriter {
    pub async fn copy_tree(&self, from: &Path, to: &Path) -> Result<CopiedTree> {
        let store = self.link.sink()?.object_store().ok_or(Errno::INVAL)?;
        let target = |path: &Path| moved(path, from, to).unwrap_or_default();
        let (mut directories, mut files, mut done) = (vec![from.to_owned()], Vec::new(), 0);
        let mut markers = Vec::new();
        while let Some(directory) = directories.get(done).cloned() {
            let entries = self.entries_of(&directory).await?;
            let mut earlier: HashMap<_, _> =
                self.entries_of(&target(&directory)).await?.into_iter().collect();
            // A directory needs a marker object if it has attributes or is empty.
            let marked = self.look(&directory).await?.map(|found| found.entry);
            markers.extend(
                marked
                    .filter(|it| it.access.is_some() || entries.is_empty())
                    .map(|it| (target(&directory), it)),
            );
            for (path, entry) in entries {
                match entry.kind {
                    Kind::Directory => directories.push(path),
                    _ => files.push((earlier.remove(&target(&path)), path, entry)),
                }
            }
            done += 1;
        }
        for (there, path, entry) in &files {
            self.link.check_name(&target(path))?;
            if let Some(there) = there
                && !self.is_copy(path, entry, &target(path), there).await?
            {
                return Err(Error::refused(
                    Errno::NOTEMPTY,
                    "somebody else has written under the new name",
                ));
            }
        }
        for (path, marked) in markers {
            self.make(&path, &Kind::Directory, marked.attributes(chrono::Utc::now())).await?;
        }
        let copy = |(replaced, from, old): (Option<Entry>, PathBuf, Entry)| async move {
            let (to, version) = (target(&from), old.version().ok_or(Errno::INVAL)?);
            let file = FileAt { path: &from, version, size: old.size };
            let new = match replaced {
                Some(earlier) => earlier,
                None => match self.copy(store, file, &to, Condition::Absent, None).await {
                    Err(Error::Changed) => self.refused_copy(file, &to, false).await?,
                    other => other?,
                },
            };
            Result::Ok(Copied { from, old, to, new })
        };
        let files = stream::iter(files).map(copy).buffer_unordered(self.link.slots.connections);
        Ok(CopiedTree { files: files.try_collect().await?, directories })
    }

    /// Whether `new` has the contents of `old`, so that an earlier attempt may have copied it. An
    /// unreadable file is no copy.
    pub(super) async fn is_copy(
        &self,
        from: &Path,
        old: &Entry,
        to: &Path,
        new: &Entry,
    ) -> Result<bool> {
        let Some((source, copy)) =
            old.version().zip(new.version()).filter(|_| old.size == new.size)
        else {
            return Ok(false);
        };
        let digest = |path, version| self.digest_of(FileAt { path, version, size: old.size });
        if source.tag == copy.tag {
            return Ok(true);
        }
        match tokio::try_join!(digest(from, source), digest(to, copy)) {
            Err(Error::Denied(_)) => Ok(false),
            digests => digests.map(|(of_source, of_copy)| of_source == of_copy),
        }
    }

    /// Deletes the old keys, except those that others have written since they were copied.
    pub async fn delete_originals(&self, tree: CopiedTree) -> Result<()> {
        let delete = |Copied { from, old, .. }| async move {
            // Check first, since some servers ignore conditions.
            let file =
                FileAt { path: &from, version: old.version().ok_or(Errno::INVAL)?, size: old.size };
            match self.still_there(file).await? {
                Some(found) => self.delete_original(&from, &found).await,
                None => Ok(()),
            }
        };
        stream::iter(tree.files)
            .map(Ok)
            .try_for_each_concurrent(self.link.slots.connections, delete)
            .await?;
        for directory in tree.directories.iter().rev() {
            match self.remove(directory, true).await {
                Ok(()) | Err(Error::Refused { errno: Errno::NOTEMPTY, .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    async fn entries_of(&self, directory: &Path) -> Result<Vec<(PathBuf, Entry)>> {
        let (mut entries, mut bookmark) = (Vec::new(), None);
        loop {
            let request = || self.link.origin.list(directory, bookmark.clone());
            let page = self.ask(directory, request).await?;
            entries.extend(
                page.entries.into_iter().map(|(name, entry)| (directory.join(name), entry)),
            );
            if page.next.is_none() || page.next == bookmark {
                // A directory is listed once for its keys, and once more for each kind of marker.
                let mut seen = HashSet::new();
                entries
                    .retain(|(path, it)| it.kind != Kind::Directory || seen.insert(path.clone()));
                return Ok(entries);
            }
            bookmark = page.next;
        }
    }
}
