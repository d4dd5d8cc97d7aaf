//! Which cached files have matched their origin's digest.
//!
//! Each has an empty file that is named after its id, so a restart neither repeats a check nor skips
//! one. A block that arrives later takes that away, since no check has covered it.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};
use tierio_origin::digest::Digest;
use tierio_types::object::ObjectId;
use tokio::sync::OwnedMutexGuard;

use crate::FileCache;

type Turn = tokio::sync::Mutex<()>;

pub struct VerifiedFiles {
    marks: Arc<VerifiedMarks>,
    /// How many files were left when the evicted ones were last forgotten.
    count_at_pruning: Mutex<usize>,
    turns: Mutex<HashMap<Digest, Weak<Turn>>>,
}

struct VerifiedMarks {
    folder: PathBuf,
    ids: RwLock<HashSet<ObjectId>>,
}

impl VerifiedMarks {
    fn path_of(&self, id: ObjectId) -> PathBuf {
        self.folder.join(id.to_string())
    }

    /// A mark that cannot be written only makes the next process check again.
    fn add(&self, id: ObjectId) {
        let mut ids = self.ids.write();
        ids.insert(id);
        let _ = std::fs::File::create(self.path_of(id));
    }

    fn remove(&self, id: ObjectId) {
        let mut ids = self.ids.write();
        ids.remove(&id);
        let _ = std::fs::remove_file(self.path_of(id));
    }
}

impl VerifiedFiles {
    pub fn open(folder: PathBuf) -> Self {
        let names = folder.read_dir().into_iter().flatten().flatten().map(|it| it.file_name());
        let numbers = names.filter_map(|name| u128::from_str_radix(name.to_str()?, 16).ok());
        let ids = HashSet::from_iter(numbers.map(|it| ObjectId(it.to_be_bytes()))).into();
        Self {
            marks: Arc::new(VerifiedMarks { folder, ids }),
            count_at_pruning: 0.into(),
            turns: Mutex::default(),
        }
    }

    pub fn contains(&self, id: ObjectId) -> bool {
        self.marks.ids.read().contains(&id)
    }

    pub fn note_new_block(&self, id: ObjectId) {
        if self.contains(id) {
            self.marks.remove(id);
        }
    }

    /// Keeps the readers of a file, and the files of an archive, from all hashing the same bytes.
    pub async fn turn(&self, digest: &Digest) -> OwnedMutexGuard<()> {
        let turn = {
            let mut turns = self.turns.lock();
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(digest).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(digest.clone(), Arc::downgrade(&turn));
            turn
        };
        turn.lock_owned().await
    }

    pub async fn confirm(&self, cache: &FileCache, ids: Vec<ObjectId>) {
        let (marks, evicted) = (self.marks.clone(), self.evicted(cache));
        let marking = move || {
            evicted.into_iter().for_each(|id| marks.remove(id));
            ids.into_iter().for_each(|id| marks.add(id));
            Ok(())
        };
        let _ = tierio_io::on_thread(marking).await;
    }

    /// Looks only when the marks have doubled.
    fn evicted(&self, cache: &FileCache) -> Vec<ObjectId> {
        let mut count = self.count_at_pruning.lock();
        if self.marks.ids.read().len() <= 2 * *count {
            return Vec::new();
        }
        let all = self.marks.ids.read().clone();
        let (kept, evicted): (Vec<_>, _) = all.into_iter().partition(|&id| cache.has((id, 0)));
        *count = kept.len();
        evicted
    }
}
