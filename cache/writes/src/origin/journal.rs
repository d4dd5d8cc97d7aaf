//! The journal of the node's pending uploads and other changes. Credentials are not stored, so what
//! an earlier node left waits for a mount of its origin.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tierio_local::report::{OwedStats, OwedTo};
use tierio_staging::{OWED, STAGED, Stage, StagingArea, WorkingCopy, inherited_sizes};

use super::pending::Serial;
use super::record::{self, Destination, JournalRecord, RECORD, Recorded, TRACE, Trace};
use super::uploader::Uploader;

pub struct WriteJournal {
    accounts: Mutex<BTreeMap<String, Arc<OriginJournal>>>,
    last_serial: AtomicU64,
}

/// A change that no mount is working on.
pub struct StoredChange {
    pub id: u64,
    pub record: JournalRecord,
    pub copy: Option<Arc<WorkingCopy>>,
}

/// The pending changes for one origin.
pub struct OriginJournal {
    pub home: String,
    pub origin: String,
    pub stored: Mutex<Vec<StoredChange>>,
    /// What an earlier node's uploads have left at the origin, each with its id.
    pub traces: Mutex<Vec<(u64, Trace)>>,
    /// The uploaders of the origin's mounts. At most one writes back or has taken up `stored`.
    pub uploaders: Mutex<Vec<Weak<Uploader>>>,
}

impl OriginJournal {
    pub fn destination(&self, path: &Path) -> Destination {
        Destination { home: self.home.clone(), origin: self.origin.clone(), path: path.into() }
    }

    pub fn active_uploaders(&self) -> Vec<Arc<Uploader>> {
        self.uploaders
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|one| !one.is_closed())
            .collect()
    }

    pub fn stats(&self) -> OwedTo {
        let (files, bytes) = {
            let stored = self.stored.lock();
            (stored.len() as u64, stored.iter().map(|one| one.record.size).sum())
        };
        let mut owed =
            OwedTo { name: self.origin.clone(), files, bytes, uploading: false, error: None };
        for own in self.active_uploaders().iter().map(|uploader| uploader.owed()) {
            (owed.files, owed.bytes) = (owed.files + own.files, owed.bytes + own.bytes);
            (owed.uploading, owed.error) = (files == 0, own.error.or(owed.error));
        }
        owed
    }
}

impl WriteJournal {
    /// Blocks. It fails only for a newer format.
    pub fn recover(staging: &Arc<StagingArea>) -> io::Result<Self> {
        let journal = Self { accounts: Mutex::default(), last_serial: 0.into() };
        let open_sizes = inherited_sizes(&staging.stash);
        let files = staging.folder().read_dir().into_iter().flatten().flatten();
        for path in files.map(|file| file.path()).collect::<Vec<_>>() {
            let stem = path.file_stem().and_then(|stem| stem.to_str());
            let Some(id) = stem.and_then(|stem| u64::from_str_radix(stem, 16).ok()) else {
                continue;
            };
            let is_missing =
                |extension| matches!(path.with_extension(extension).try_exists(), Ok(false));
            let read = || record::read::<JournalRecord>(&path.with_extension(RECORD));
            let open_size = open_sizes.get(&id).copied();
            match path.extension().and_then(|extension| extension.to_str()) {
                Some(OWED) => match read()
                    .and_then(|record| restore(staging, id, record, open_size))
                {
                    Ok(stored) => journal.store(stored),
                    Err(error) if error.kind() == io::ErrorKind::Unsupported => return Err(error),
                    Err(error) => tracing::error!(
                        "writes/{id:016x}.{OWED} was written back, but its record cannot be read ({error}), so it stays there until you move it"
                    ),
                },
                Some(RECORD) if is_missing(OWED) => match read() {
                    Ok(record) if record.action != Recorded::Upload => {
                        journal.store(StoredChange { id, record, copy: None });
                    }
                    Err(error) if error.kind() == io::ErrorKind::Unsupported => return Err(error),
                    _ => drop(std::fs::remove_file(&path)),
                },
                Some(TRACE) => match record::read::<Trace>(&path) {
                    Ok(trace) => {
                        journal.account_of(&trace.destination).traces.lock().push((id, trace))
                    }
                    Err(_) => drop(std::fs::remove_file(&path)),
                },
                Some(STAGED) if open_size.is_none() => drop(std::fs::remove_file(&path)),
                _ => {}
            }
        }
        Ok(journal)
    }

    fn store(&self, stored: StoredChange) {
        self.last_serial.fetch_max(stored.record.serial, Ordering::Relaxed);
        self.account_of(&stored.record.destination).stored.lock().push(stored);
    }

    fn account_of(&self, destination: &Destination) -> Arc<OriginJournal> {
        self.account(&destination.home, &destination.origin)
    }

    pub fn account(&self, home: &str, origin: &str) -> Arc<OriginJournal> {
        let new = || {
            let (stored, traces, uploaders) = Default::default();
            Arc::new(OriginJournal {
                home: home.into(),
                origin: origin.into(),
                stored,
                traces,
                uploaders,
            })
        };
        self.accounts.lock().entry(home.into()).or_insert_with(new).clone()
    }

    pub fn next_serial(&self) -> Serial {
        self.last_serial.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub fn stats(&self) -> OwedStats {
        let accounts: Vec<_> = self.accounts.lock().values().cloned().collect();
        let origins = accounts.iter().map(|account| account.stats());
        let origins: Vec<_> = origins.filter(|owed| owed.files > 0).collect();
        OwedStats {
            files: origins.iter().map(|owed| owed.files).sum(),
            bytes: origins.iter().map(|owed| owed.bytes).sum(),
            origins,
        }
    }
}

/// `open_size` is the file's size by the stash, if that has it.
fn restore(
    staging: &Arc<StagingArea>,
    id: u64,
    mut record: JournalRecord,
    open_size: Option<u64>,
) -> io::Result<StoredChange> {
    if record.is_open {
        let path = staging.path_of(id, OWED);
        let data = path.metadata()?;
        (record.size, record.attributes.modified) =
            (open_size.unwrap_or(data.len()), data.modified()?.into());
        if record.size != data.len() {
            std::fs::File::options().write(true).open(path)?.set_len(record.size)?;
        }
    }
    let sums = (!record.is_open).then_some(&record.sums[..]);
    let copy = WorkingCopy::new(Stage::found(staging, id, OWED, record.size, sums));
    copy.is_sealed.store(!record.is_open, Ordering::Relaxed);
    *copy.recorded.try_lock().expect("nobody else has it yet") = Some(0);
    Ok(StoredChange { id, record, copy: Some(copy) })
}
