//! Takes up the inodes, drafts and open values that an earlier process served.
//!
//! A node without a disk has lost the namespace's values in a crash. Open files lose nothing even
//! then, since they have their own bytes.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use tierio_io::stash::StashEntry;
use tierio_staging::{InheritedBytes, Stage};
use tierio_types::attributes::Attributes;
use tierio_types::error::Result;

use super::body::{Data, FileBody};
use super::file::KvFile;
use super::inodes::{Dentry, KvInode};
use super::stashed::{
    MovingValue, StashedBody, StashedKvDirectory, StashedKvFile, StashedKvInode, WRITTEN_AT,
};
use super::store::KvFiles;
use super::text_of;
use super::value::OpenValue;
use crate::inherited_names::{InheritedNames, MoveUnderWay};
use crate::store::{OpenFiles, Shape, Stat};

pub struct KvResumption<'a> {
    files: &'a Arc<KvFiles>,
    names: InheritedNames,
    dentries: HashMap<u64, Arc<Dentry>>,
}

/// Versions start anew with each process, so an inherited one must match none of them.
fn stat_of(shape: Shape, size: u64, attributes: Attributes) -> Stat {
    Stat::new(shape, size, attributes, fastrand::u64(1 << 63..u64::MAX))
}

impl<'a> KvResumption<'a> {
    pub async fn run(
        files: &'a Arc<KvFiles>,
        bytes: &InheritedBytes,
        open_files: &HashSet<u64>,
    ) -> OpenFiles {
        let stash = &files.stash;
        let mut this = Self { files, names: InheritedNames::take(stash), dentries: HashMap::new() };
        let (moves, inodes) = (stash.take::<MoveUnderWay>(), stash.take::<StashedKvInode>());
        let mut handles = stash.take::<StashedKvFile>();
        handles.retain(|(_, file)| open_files.contains(&file.id));
        let open_bodies: HashSet<_> = handles.iter().map(|(_, file)| file.body).collect();
        let mut bodies = stash.take::<StashedBody>();
        bodies.retain(|(entry, _)| open_bodies.contains(&entry.id()));
        let moving = stash.take::<MovingValue>();
        for (_, under_way) in &moves {
            let value = moving.iter().map(|(_, value)| value).find(|it| *it.from == under_way.from);
            let has_happened = this.finish(under_way, value).await.unwrap_or(false);
            this.names.settle(under_way, has_happened);
        }

        let mut by_key = HashMap::new();
        for (entry, stashed) in inodes {
            let shape = if stashed.is_directory { Shape::Directory } else { Shape::File };
            let dentry = this.dentry(stashed.dentry, stashed.is_directory);
            let stat = stat_of(shape, stashed.size, stashed.attributes.into());
            by_key.insert(entry.id(), KvInode::resume(entry, dentry, stashed.path.as_ref(), stat));
        }
        files.table.lock().resume(&by_key);
        files.table.lock().resume_contention();
        for (entry, StashedKvDirectory { dentry }) in stash.take() {
            let dentry = this.dentry(dentry, true);
            if let Some(path) = dentry.paths.first() {
                let making = async { files.values.make_like_parent(text_of(&path)?).await };
                let _may_be_there = making.await;
                files.table.lock().note_made(dentry, entry);
            }
        }

        let mut by_id = HashMap::new();
        for (entry, stashed) in bodies {
            let (id, dentry) = (entry.id(), this.dentry(stashed.dentry, false));
            match this.body(entry, stashed, dentry.clone(), bytes).await {
                Ok(body) => drop(by_id.insert(id, body)),
                Err(error) => tracing::error!(
                    file = ?files.values.name_of(&dentry.paths.first().unwrap_or_default()),
                    "what was not published is lost, and its descriptors fail: {error}"
                ),
            }
        }
        let mut resumed = OpenFiles::new();
        for (entry, stashed) in handles {
            let inode = files.table.lock().inodes.get(stashed.inode);
            if let Some((inode, body)) = inode.ok().zip(by_id.get(&stashed.body)) {
                let file = KvFile::resume(files.clone(), &inode, body.clone(), entry, &stashed);
                resumed.insert(stashed.id, file.await as _);
            }
        }
        for body in by_id.values() {
            let mut status = body.status.lock();
            status.changers.retain(|id| resumed.contains_key(id));
            status.stash();
        }
        resumed
    }

    /// Returns whether the move has happened. `value` is what moved, if that was a published file.
    async fn finish(&self, under_way: &MoveUnderWay, value: Option<&MovingValue>) -> Result<bool> {
        let values = &self.files.values;
        if values.stat_anywhere(text_of(Path::new(&under_way.from))?).await.is_some() {
            return Ok(false);
        }
        // If the crash has lost the value, what it was to replace must not pass for it.
        if let Some((to, value)) = under_way.to.as_ref().zip(value) {
            let to = text_of(to.as_ref())?;
            let version = values.version_at(to, &values.query_versions(to).await);
            if !values.is_anothers(version, value.replaced)
                && values.stat_anywhere(to).await.is_some_and(|there| !value.is(&there))
            {
                values.remove_file(to).await?;
            }
        }
        Ok(true)
    }

    fn dentry(&mut self, key: u64, is_directory: bool) -> Arc<Dentry> {
        let restore = || {
            let dentry = Dentry::new(is_directory);
            self.names.restore(key, &dentry, &mut self.files.table.lock().names);
            dentry
        };
        self.dentries.entry(key).or_insert_with(restore).clone()
    }

    async fn body(
        &self,
        entry: StashEntry,
        stashed: StashedBody,
        dentry: Arc<Dentry>,
        bytes: &InheritedBytes,
    ) -> Result<Arc<FileBody>> {
        let stage = match stashed.bytes {
            Some(id) => Some(bytes.resume(id, Stage::in_memory(&self.files.values.staging)).await?),
            None => None,
        };
        let attributes = stashed.attributes.after_write(entry.word(WRITTEN_AT));
        let stat = stat_of(Shape::File, stage.as_ref().map_or(0, Stage::size), attributes);
        let data = match stage {
            Some(stage) if stashed.is_written => Data::Staged(stage),
            Some(stage) => Data::Value(OpenValue::resume(stage)),
            None => Data::Absent,
        };
        Ok(FileBody::resume(entry, stashed, dentry, stat, data))
    }
}
