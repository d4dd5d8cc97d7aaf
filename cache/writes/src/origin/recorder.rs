//! Keeps the journal's records as a mount's queue has the changes.
//!
//! A working copy has one record, for the earliest of its uploads. While the copy changes, the
//! record is *open* and has no checksums, so that a sync costs only the sync of the data.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use tierio_io::checksum::checksum;
use tierio_link::Link;
use tierio_staging::{OWED, STAGED, StagingArea, WorkingCopy, blocking};

use super::journal::{OriginJournal, StoredChange};
use super::pending::{PendingAction, PendingChange, Serial, UploadOrder, UploadProgress};
use super::record::{self, JournalRecord, RECORD, Recorded};
use super::tree::Tree;

pub struct Recorder {
    pub account: Arc<OriginJournal>,
    pub staging: Arc<StagingArea>,
    pub link: Arc<Link>,
    pub tree: Arc<Mutex<Tree>>,
    /// Held while the record of a removal, rename or directory is written.
    pub other_records: tokio::sync::Mutex<()>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Sealing {
    AsItIs,
    /// The caller keeps writers out, and has synced the data.
    IfNew,
    /// As `IfNew`, and no more writes will come, so the record is always sealed.
    Always,
    /// The caller is about to write.
    Open,
}

/// What has a record, which may have to change or go.
#[derive(Clone)]
pub enum RecordSubject {
    Copy(Arc<WorkingCopy>),
    Other { serial: Serial, id: u64 },
}

impl RecordSubject {
    pub fn of(serial: Serial, change: &PendingChange) -> Self {
        change.copy().map_or(Self::Other { serial, id: change.id }, |copy| Self::Copy(copy.clone()))
    }
}

fn is_owed(change: &PendingChange) -> bool {
    change.is_promised && change.progress != UploadProgress::Done
}

impl Recorder {
    fn describe(&self, serial: Serial, change: &PendingChange) -> JournalRecord {
        let remote = change.predecessor().state.lock().remote.clone();
        let replaces = change.replaces.as_ref().filter(|_| change.target().is_some());
        let replaces =
            replaces.map(|it| (it.shape.clone(), it.state.lock().remote.expected.clone()));
        let own = change.inode.stat();
        JournalRecord {
            destination: self.account.destination(&change.path),
            serial,
            size: change.size(),
            attributes: change.upload().map_or(own.attributes, |upload| upload.attributes),
            expected: remote.expected,
            sums: Vec::new(),
            action: match &change.action {
                PendingAction::Upload(_) => Recorded::Upload,
                PendingAction::Remove => Recorded::Remove,
                PendingAction::Rename { to } => Recorded::Rename { to: to.clone(), replaces },
                PendingAction::Mark { is_only_if_empty: false } => Recorded::Mark,
                PendingAction::Mark { is_only_if_empty: true } => Recorded::MarkIfEmpty,
            },
            shape: own.shape,
            is_open: false,
            is_ordered: change.order == UploadOrder::AfterAll,
            is_heavy: change.is_heavy,
            is_copied: change.is_copied,
            is_same_file: remote.is_same_file && change.replaces.is_none(),
            links: remote.linked_as.zip(Some(own.links)),
            xattrs: change.upload().and_then(|upload| upload.xattrs.clone()),
            mounting: self.link.origin.sink().map_or(0, |sink| sink.mounting()),
        }
    }

    /// The record of a working copy. It has the queue position of the copy's earliest upload, but
    /// the attributes of its latest, as it has the latest bytes.
    fn describe_copy(&self, copy: &WorkingCopy) -> Option<JournalRecord> {
        let tree = self.tree.lock();
        let mut owed = tree.queue.of_copy(copy.id).filter(|(_, change)| is_owed(change));
        let first = owed.next().map(|(serial, change)| self.describe(serial, change))?;
        let Some(last) = owed.last().and_then(|(_, change)| change.upload()) else {
            return Some(first);
        };
        Some(JournalRecord { attributes: last.attributes, xattrs: last.xattrs.clone(), ..first })
    }

    /// Writes or removes the subject's record, and returns once a power cut cannot undo that.
    pub async fn update(&self, subject: &RecordSubject) -> io::Result<()> {
        let (serial, id) = match subject {
            RecordSubject::Copy(copy) => {
                return self.update_copy(copy, Sealing::AsItIs).await.map(drop);
            }
            RecordSubject::Other { serial, id } => (*serial, *id),
        };
        let _turn = self.other_records.lock().await;
        let record = {
            let tree = self.tree.lock();
            let owed = tree.queue.get(serial).filter(|change| is_owed(change));
            owed.map(|change| self.describe(serial, change))
        };
        blocking(|| {
            match record {
                Some(record) => record::write(&self.staging, id, RECORD, &record)?,
                None if !record::remove(&self.staging, id, RECORD) => return Ok(()),
                None => {}
            }
            record::sync_names(&self.staging)
        })
        .await
    }

    /// Updates records and only warns of failures: a stale record at worst makes a needless
    /// conflict copy after a crash.
    pub async fn update_all(&self, subjects: impl IntoIterator<Item = RecordSubject>) {
        for subject in subjects.into_iter().collect::<Vec<_>>() {
            if let Err(error) = self.update(&subject).await {
                tracing::warn!(origin = ?self.account.origin, "cannot write the journal: {error}");
            }
        }
    }

    /// Updates the copy's record, and returns it if the copy has a pending upload.
    pub async fn update_copy(
        &self,
        copy: &WorkingCopy,
        sealing: Sealing,
    ) -> io::Result<Option<JournalRecord>> {
        let mut recorded = copy.recorded.lock().await;
        let Some(mut record) = self.describe_copy(copy) else {
            if recorded.is_some() {
                let mut stage = copy.stage.write().await;
                blocking(|| stage.mark(STAGED)).await?;
                drop(stage);
                *recorded = None;
                copy.is_sealed.store(false, Ordering::Relaxed);
                record::remove(&self.staging, copy.id, RECORD);
                blocking(|| record::sync_names(&self.staging)).await?;
            }
            return Ok(None);
        };
        record.is_open = match sealing {
            Sealing::IfNew if recorded.is_none() => false,
            Sealing::AsItIs | Sealing::IfNew => !copy.is_sealed.load(Ordering::Relaxed),
            Sealing::Always => false,
            Sealing::Open => true,
        };
        if !record.is_open {
            let mut stage = copy.stage.write().await;
            (record.size, record.sums) = (stage.size(), stage.sums().await?);
        }
        let hash = hash_of(&record)?;
        if *recorded != Some(hash) {
            if recorded.is_none() && matches!(sealing, Sealing::AsItIs | Sealing::Open) {
                sync_data(copy).await?;
            }
            blocking(|| record::write(&self.staging, copy.id, RECORD, &record)).await?;
            let mut stage = copy.stage.write().await;
            blocking(|| stage.mark(OWED)).await?;
            drop(stage);
            // If the sync below fails, the record is there all the same.
            *recorded = Some(0);
            copy.is_sealed.store(!record.is_open, Ordering::Relaxed);
            blocking(|| record::sync_names(&self.staging)).await?;
            *recorded = Some(hash);
        }
        Ok(Some(record))
    }

    /// For a mount that has ended: returns its pending changes, with the journal up to date.
    pub async fn store_all(&self) -> Vec<StoredChange> {
        let subjects = {
            let queue = &mut self.tree.lock().queue;
            let serials: Vec<_> = queue.iter().map(|one| one.0).collect();
            let promise = |serial| {
                queue.update(serial, |change| {
                    change.is_promised = true;
                    RecordSubject::of(serial, change)
                })
            };
            serials.into_iter().filter_map(promise).collect::<Vec<_>>()
        };
        let mut stored = std::collections::BTreeMap::new();
        for subject in subjects {
            let (id, record, copy) = match subject {
                RecordSubject::Copy(copy) if stored.contains_key(&copy.id) => continue,
                RecordSubject::Copy(copy) => {
                    let sealing = async {
                        sync_data(&copy).await?;
                        self.update_copy(&copy, Sealing::Always).await
                    };
                    let record = sealing.await.unwrap_or_else(|error| {
                        tracing::error!(origin = ?self.account.origin, "a file that is owed may be lost with the node, since the journal cannot take it: {error}");
                        self.describe_copy(&copy)
                    });
                    copy.stage.write().await.rest();
                    (copy.id, record, Some(copy))
                }
                RecordSubject::Other { serial, id } => {
                    let is_held = |change: &PendingChange| change.progress == UploadProgress::Held;
                    if self.tree.lock().queue.get(serial).is_some_and(is_held) {
                        self.update_all([RecordSubject::Other { serial, id }]).await;
                    }
                    let tree = self.tree.lock();
                    let owed = tree.queue.get(serial).filter(|change| is_owed(change));
                    (id, owed.map(|change| self.describe(serial, change)), None)
                }
            };
            stored.extend(record.map(|record| (id, StoredChange { id, record, copy })));
        }
        stored.into_values().collect()
    }
}

pub async fn sync_data(copy: &WorkingCopy) -> io::Result<()> {
    let mut stage = copy.stage.write().await;
    let (file, _) = blocking(|| stage.file()).await?;
    drop(stage);
    blocking(|| file.sync_data()).await
}

/// Hashes a record to see if it needs rewriting. It leaves out what changes with each sync of an
/// open file, which a restart can do without.
fn hash_of(record: &JournalRecord) -> io::Result<u64> {
    let mut lasting = JournalRecord { serial: 0, ..record.clone() };
    if record.is_open {
        lasting.size = 0;
        lasting.attributes =
            tierio_types::attributes::Attributes::at(Default::default(), record.attributes.access);
    }
    Ok(checksum(&[&serde_json::to_vec(&lasting)?]))
}
