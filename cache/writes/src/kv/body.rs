//! The bytes of a KV file that is open: a value for its readers, or a draft for its writers.

use std::sync::Arc;

use parking_lot::Mutex;
use rustix::io::Errno;
use tierio_files::Piece;
use tierio_io::stash::{Stash, StashEntry};
use tierio_staging::{Content, Stage, StagingArea};
use tierio_types::error::{Error, Result};
use tierio_types::stashed::StashedAttributes;
use tokio::sync::RwLock;

use super::inodes::Dentry;
use super::stashed::{StashedBody, WRITTEN_AT};
use super::value::OpenValue;
use crate::store::Stat;

pub enum Data {
    /// There are no bytes, since the file's writer has yet to publish it.
    Absent,
    Value(Arc<OpenValue>),
    Staged(Stage),
}

pub struct BodyStatus {
    pub stat: Stat,
    /// The file differs from what the namespace has.
    pub is_dirty: bool,
    /// Why the file will never be published.
    pub failure: Option<Error>,
    pub handles: usize,
    pub writers: usize,
    /// The handles that have made changes which are not published.
    pub changers: Vec<u64>,
    /// The threads that have opened it for writing, and so see it by its name.
    pub threads: Vec<u32>,
    /// The kernel's inodes that have led to it.
    pub inodes: usize,
    /// The body as the stash has it, where the other fields come from this status.
    stashed: StashedBody,
    entry: StashEntry,
}

pub struct FileBody {
    pub id: u64,
    pub dentry: Arc<Dentry>,
    /// The body was opened for writing, so no reader who wants the published value gets it.
    pub is_written: bool,
    /// This is locked after the inode table.
    pub status: Mutex<BodyStatus>,
    /// This is locked after the file's path.
    pub data: RwLock<Data>,
}

impl BodyStatus {
    pub fn is_draft(&self) -> bool {
        self.writers > 0 && self.failure.is_none()
    }

    pub fn note_change(&mut self, handle: u64, size: u64) {
        let is_news = !self.is_dirty || !self.changers.contains(&handle);
        if !self.changers.contains(&handle) {
            self.changers.push(handle);
        }
        (self.is_dirty, self.stat.size) = (true, size);
        self.stat.attributes.note_modified();
        if is_news {
            return self.stash();
        }
        self.entry.set_word(WRITTEN_AT, StashedAttributes::word_of_write(&self.stat.attributes));
    }

    /// Call this after each change that a program may be told of.
    pub fn stash(&mut self) {
        let stashed = &mut self.stashed;
        (stashed.attributes, stashed.is_dirty) = (self.stat.attributes.into(), self.is_dirty);
        stashed.failure = self.failure.as_ref().map(ToString::to_string);
        stashed.changers.clone_from(&self.changers);
        stashed.threads.clone_from(&self.threads);
        self.entry.set(stashed);
        self.entry.set_word(WRITTEN_AT, 0);
    }
}

impl Data {
    /// The id under which the stash has the bytes.
    fn id(&self) -> Option<u64> {
        match self {
            Self::Absent => None,
            Self::Value(value) => Some(value.id()),
            Self::Staged(stage) => Some(stage.id()),
        }
    }
}

impl FileBody {
    pub fn new(
        stash: &Stash,
        dentry: Arc<Dentry>,
        stat: Stat,
        data: Data,
        is_written: bool,
    ) -> Arc<Self> {
        let stashed =
            StashedBody::new(dentry.paths.key(stash), stat.attributes, is_written, data.id());
        Self::resume(stash.add(&stashed), stashed, dentry, stat, data)
    }

    /// Makes the body that `entry` describes. `data` may be a copy of what it names.
    pub fn resume(
        entry: StashEntry,
        stashed: StashedBody,
        dentry: Arc<Dentry>,
        stat: Stat,
        data: Data,
    ) -> Arc<Self> {
        let (id, is_written) = (entry.id(), stashed.is_written);
        let status = BodyStatus {
            stat,
            is_dirty: stashed.is_dirty,
            failure: stashed.failure.clone().map(Error::Invalid),
            handles: 0,
            writers: 0,
            changers: stashed.changers.clone(),
            threads: stashed.threads.clone(),
            inodes: 0,
            stashed: StashedBody { bytes: data.id(), ..stashed },
            entry,
        };
        Arc::new(Self { id, dentry, is_written, status: status.into(), data: data.into() })
    }

    /// Replaces `data`, which is this body's, and frees the old bytes once the stash has the new.
    pub fn replace_data(&self, data: &mut Data, new: Data, change: impl FnOnce(&mut BodyStatus)) {
        let mut status = self.status.lock();
        status.stashed.bytes = new.id();
        change(&mut status);
        status.stash();
        drop(status);
        *data = new;
    }

    /// A value's first change copies it, as far as `kept_bytes`. `data` is this body's.
    pub async fn staged<'a>(
        &self,
        data: &'a mut Data,
        staging: &Arc<StagingArea>,
        kept_bytes: u64,
    ) -> Result<&'a mut Stage> {
        if !matches!(data, Data::Staged(_)) {
            let mut stage = Stage::in_memory(staging);
            if let Data::Value(value) = data {
                stage.fill_from(&**value, kept_bytes).await?;
            }
            self.replace_data(data, Data::Staged(stage), |_| ());
        }
        let Data::Staged(stage) = data else { unreachable!("it has just been staged") };
        Ok(stage)
    }

    pub fn stat(&self) -> Stat {
        let status = self.status.lock();
        Stat { is_volatile: self.is_written, ..status.stat.clone() }
    }

    pub async fn read(&self, offset: u64, len: usize) -> Result<Vec<Piece>> {
        let value = match &*self.data.read().await {
            Data::Absent => return Err(Errno::NOENT.into()),
            Data::Staged(stage) => return stage.read(offset, len).await,
            Data::Value(value) => value.clone(),
        };
        value.read(offset, len).await
    }
}
