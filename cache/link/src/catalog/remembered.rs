//! The origin's last answers, kept on disk so that cached files stay readable while it is down.
//!
//! There is a folder for each origin and user. It holds a [`DirectoryRecord`] for each directory of
//! each commit, and the name of the commit that was last mounted. Updates are written in batches.
//! Losing a record only makes that directory unavailable during an outage, so one that lacks the
//! mount's own change is *withheld*: it has another name until its batch is written.
//!
//! A renamed directory gets a new *generation*, which is part of the name of its record and of each
//! beneath it. One small file thus outdates a whole tree, whose records pruning removes in time.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tierio_types::entry::{Entry, Kind, Listing};
use tierio_types::notes::{self, Format};
use tierio_types::object::ObjectId;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::record::{DirectoryEntries, DirectoryRecord, ROOT_NAME, RecordUpdate};

const FORMAT: Format = Format { magic: b"TIONAME\x02", max_bytes: MAX_STORED_BYTES };
const FORMAT_1: Format = Format { magic: b"TIONAME\x01", ..FORMAT };
const COMMIT_FILE: &str = "commit";
const MAX_STORED_BYTES: u64 = 256 << 20;
const PRUNE_EVERY_BYTES: usize = 32 << 20;
const MAX_PENDING_UPDATES: usize = 65_536;
const BATCH_TIME: Duration = Duration::from_millis(100);
/// A cache disk that hangs must not stop writes to the origin.
const WITHHOLD_WITHIN: Duration = Duration::from_secs(1);

fn split(path: &Path) -> (&Path, &OsStr) {
    (path.parent().unwrap_or(path), path.file_name().unwrap_or(ROOT_NAME.as_ref()))
}

#[derive(Default)]
struct PendingUpdates {
    notes: HashMap<PathBuf, Vec<RecordUpdate>>,
    count: usize,
    /// The directories that the mount has changed.
    changed: HashSet<PathBuf>,
    /// The record read last. During an outage one directory is asked about again and again.
    last_recalled: Option<(PathBuf, Arc<DirectoryRecord>)>,
}

struct RecordFiles {
    /// The bytes written since the last pruning.
    written_bytes: usize,
    withheld: HashSet<PathBuf>,
}

#[derive(Clone)]
pub struct NamesFolder(PathBuf);

impl NamesFolder {
    pub fn of(names_dir: &Path, identity: &str) -> Self {
        Self(names_dir.join(ObjectId::of(&[identity.as_bytes()]).to_string()))
    }

    pub async fn last_commit(&self) -> Option<String> {
        let this = self.clone();
        spawn_blocking(move || this.read::<_, String>(COMMIT_FILE)).await.ok()?
    }

    pub async fn is_empty(&self) -> bool {
        !tokio::fs::try_exists(&self.0).await.unwrap_or(false)
    }

    pub async fn copy_from(&self, other: Self) {
        let own = self.0.clone();
        let copy = move || {
            for file in other.0.read_dir()?.flatten() {
                std::fs::create_dir_all(&own)?;
                std::fs::copy(file.path(), own.join(file.file_name()))?;
            }
            std::io::Result::Ok(())
        };
        let _ = spawn_blocking(copy).await;
    }

    pub async fn erase(self) {
        let _ = spawn_blocking(|| std::fs::remove_dir_all(self.0)).await;
    }

    /// Reads a file in either format. `Old` is the type that it held in format 1.
    fn read<T: DeserializeOwned, Old: DeserializeOwned + Into<T>>(&self, name: &str) -> Option<T> {
        let path = self.0.join(name);
        FORMAT.read(&path).or_else(|| FORMAT_1.read::<Old>(&path).map(Into::into))
    }

    /// Writes a file, and returns the disk space that it takes.
    fn write(&self, name: &str, value: &impl Serialize) -> usize {
        FORMAT.write(&self.0.join(name), value)
    }
}

pub struct Remembered {
    folder: NamesFolder,
    commit: Option<String>,
    pending: Mutex<PendingUpdates>,
    noted: Notify,
    /// Held while the files are read or written.
    files: Mutex<RecordFiles>,
}

impl Remembered {
    pub fn start(
        folder: NamesFolder,
        commit: Option<String>,
        stop: CancellationToken,
    ) -> Arc<Self> {
        let this = Arc::new(Self {
            folder,
            commit,
            pending: Mutex::default(),
            noted: Notify::new(),
            files: Mutex::new(RecordFiles {
                written_bytes: PRUNE_EVERY_BYTES,
                withheld: HashSet::new(),
            }),
        });
        tokio::spawn(stop.run_until_cancelled_owned(this.clone().keep_saving()));
        this
    }

    pub fn note_entry(&self, path: &Path, entry: Option<Entry>) {
        let (directory, name) = split(path);
        self.note(directory, RecordUpdate::Entry(name.into(), entry));
    }

    /// Notes the mount's own change. Unlike an answer, it must not be dropped for the older entry.
    pub fn note_change(&self, path: &Path, entry: Option<Entry>) {
        let (directory, name) = split(path);
        if !self.note(directory, RecordUpdate::Entry(name.into(), entry)) {
            self.forget(directory);
        }
    }

    /// Keeps the directory's record from a successor until it has the updates noted so far.
    pub async fn withhold(self: &Arc<Self>, directory: &Path) {
        {
            // If the updates are saved already, the next batch must not count as withheld.
            let mut pending = self.pending.lock();
            if !pending.notes.contains_key(directory) || !pending.changed.insert(directory.into()) {
                return;
            }
        }
        let (this, directory) = (self.clone(), directory.to_owned());
        let renaming = spawn_blocking(move || {
            let mut files = this.files.lock();
            let [usual, withheld] =
                [false, true].map(|it| this.folder.0.join(this.file_of(&directory, it)));
            let is_outdated = this.pending.lock().notes.contains_key(&directory);
            if is_outdated && std::fs::rename(usual, withheld).is_ok() {
                files.withheld.insert(directory);
            }
        });
        let _ = tokio::time::timeout(WITHHOLD_WITHIN, renaming).await;
    }

    /// Remembers which version of `path` may be read. `None` means that the origin refused.
    pub fn note_readable(&self, path: &Path, object: Option<ObjectId>) {
        let (directory, name) = split(path);
        self.note(directory, RecordUpdate::Readable(name.into(), object));
    }

    pub fn note_listing(&self, directory: &Path, listing: Arc<Listing>) {
        self.note(directory, RecordUpdate::Listing(listing));
    }

    pub fn forget(&self, directory: &Path) {
        self.note(directory, RecordUpdate::Forget);
    }

    /// Forgets the directory and all beneath it, for a successor too.
    pub async fn forget_tree(self: &Arc<Self>, directory: &Path) {
        let (this, directory) = (self.clone(), directory.to_owned());
        let forgetting = spawn_blocking(move || {
            let mut files = this.files.lock();
            let is_outside = |other: &PathBuf| !other.starts_with(&directory);
            files.withheld.retain(is_outside);
            let mut pending = this.pending.lock();
            pending.notes.retain(|other, _| is_outside(other));
            pending.changed.retain(is_outside);
            pending.last_recalled = None;
            drop(pending);
            match this.folder.write(&generation_file(&directory), &fastrand::u64(..)) {
                // A full disk can still remove the outdated records.
                0 => {
                    tracing::warn!(
                        "cannot write to the cache disk, so the names that were saved for an outage are erased"
                    );
                    let _ = std::fs::remove_dir_all(&this.folder.0);
                }
                bytes => files.written_bytes += bytes,
            }
        });
        let _ = tokio::time::timeout(WITHHOLD_WITHIN, forgetting).await;
    }

    /// `Some(None)` is a name remembered as absent.
    pub async fn entry(self: &Arc<Self>, path: &Path) -> Option<Option<Entry>> {
        let (directory, name) = split(path);
        self.recall(directory).await?.entry(name)
    }

    pub async fn is_readable(self: &Arc<Self>, path: &Path, object: ObjectId) -> bool {
        let (directory, name) = split(path);
        self.recall(directory).await.is_some_and(|record| record.is_readable(name, object))
    }

    pub async fn listing(self: &Arc<Self>, directory: &Path) -> Option<Listing> {
        let record = self.recall(directory).await.filter(|record| record.is_listed())?;
        Some(record.present().collect())
    }

    /// The subdirectories that lookups have found, whether or not `directory` was ever listed.
    pub async fn directories_in(self: &Arc<Self>, directory: &Path) -> Listing {
        let Some(record) = self.recall(directory).await else { return Listing::new() };
        record.present().filter(|(_, entry)| entry.kind == Kind::Directory).collect()
    }

    pub async fn save(self: &Arc<Self>) {
        let this = self.clone();
        let _ = spawn_blocking(move || this.write_pending()).await;
    }

    /// Returns false if too many are pending.
    fn note(&self, directory: &Path, note: RecordUpdate) -> bool {
        let mut pending = self.pending.lock();
        pending.last_recalled = None;
        let is_taken = pending.count < MAX_PENDING_UPDATES
            || matches!(note, RecordUpdate::Forget | RecordUpdate::Readable(_, None));
        if is_taken {
            pending.count += 1;
            let notes = pending.notes.entry(directory.into()).or_default();
            match note {
                RecordUpdate::Entry(..) | RecordUpdate::Readable(..) => {}
                RecordUpdate::Listing(_) => {
                    notes.retain(|older| !matches!(older, RecordUpdate::Listing(_)))
                }
                RecordUpdate::Forget => notes.clear(),
            }
            notes.push(note);
            self.noted.notify_one();
        }
        is_taken
    }

    async fn recall(self: &Arc<Self>, directory: &Path) -> Option<Arc<DirectoryRecord>> {
        if let Some((last, record)) = &self.pending.lock().last_recalled
            && last == directory
        {
            return Some(record.clone());
        }
        let (this, directory) = (self.clone(), directory.to_owned());
        let reading = spawn_blocking(move || {
            let files = this.files.lock();
            let mut record = this.read(&directory, files.withheld.contains(&directory));
            let mut pending = this.pending.lock();
            pending.notes.get(&directory).into_iter().flatten().for_each(|note| record.apply(note));
            pending.last_recalled.insert((directory, Arc::new(record))).1.clone()
        });
        reading.await.ok()
    }

    async fn keep_saving(self: Arc<Self>) {
        let mut pause = BATCH_TIME;
        loop {
            self.noted.notified().await;
            tokio::time::sleep(pause).await;
            let began = Instant::now();
            self.save().await;
            // A huge directory is rewritten whole, so that must not happen all the time.
            pause = BATCH_TIME.max(began.elapsed() * 4);
        }
    }

    fn write_pending(&self) {
        let RecordFiles { written_bytes, withheld } = &mut *self.files.lock();
        let batch = std::mem::take(&mut *self.pending.lock());
        for (directory, notes) in batch.notes {
            let is_withheld = withheld.remove(&directory);
            let mut record = self.read(&directory, is_withheld);
            notes.iter().for_each(|note| record.apply(note));
            *written_bytes += self.folder.write(&self.file_of(&directory, false), &record);
            if is_withheld {
                let _ = std::fs::remove_file(self.folder.0.join(self.file_of(&directory, true)));
            }
        }
        // The commit is written after the records, so that it never names one without any.
        if let Some(commit) = self.commit.as_ref().filter(|_| batch.count > 0) {
            self.folder.write(COMMIT_FILE, commit);
        }
        if *written_bytes >= PRUNE_EVERY_BYTES {
            *written_bytes = 0;
            let _ = self.folder.0.parent().map(prune);
        }
    }

    fn file_of(&self, directory: &Path, is_withheld: bool) -> String {
        let commit = self.commit.as_deref().unwrap_or_default();
        let generation = |level| match std::fs::read(self.folder.0.join(generation_file(level))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            // One that cannot be read must not lead to the records that it has outdated.
            read => Some(read.unwrap_or_else(|_| fastrand::u64(..).to_le_bytes().into())),
        };
        let generations: Vec<_> = directory.ancestors().filter_map(generation).collect();
        let mut parts = vec![commit.as_bytes(), directory.as_os_str().as_bytes()];
        parts.extend(generations.iter().map(Vec::as_slice));
        let id = ObjectId::of(&parts);
        format!("{id}{}", if is_withheld { ".withheld" } else { "" })
    }

    fn read(&self, directory: &Path, is_withheld: bool) -> DirectoryRecord {
        let file = self.file_of(directory, is_withheld);
        self.folder.read::<_, DirectoryEntries>(&file).unwrap_or_default()
    }
}

fn generation_file(directory: &Path) -> String {
    format!("{}.generation", ObjectId::of(&[directory.as_os_str().as_bytes()]))
}

/// Keeps the most recently confirmed records of all origins. A generation's file is younger than
/// the records that it has outdated, so it outlasts them.
fn prune(names_dir: &Path) -> io::Result<()> {
    notes::prune(names_dir.read_dir()?.flatten().map(|folder| folder.path()), MAX_STORED_BYTES)
}
