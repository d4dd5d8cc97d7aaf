//! What the node owes to origins. Credentials are not stored, so a debt waits for a mount to pay it.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use tierio_transports::report::{OwedStats, OwedTo};

use super::by_path;
use super::record::{self, Destination, RECORD, Record, TRACE, Trace};
use crate::attributes::Attributes;
use crate::link::Expected;
use crate::object::block_count;
use crate::staging::{DataFile, Finished, OWED, STAGED, Staging};
use crate::store::{Shape, Stat};

#[derive(Clone)]
pub struct Debt {
    pub file: Arc<Finished>,
    pub attributes: Attributes,
    pub expected: Expected,
    /// Its upload has got as far as its last step, so the origin may have it already.
    pub may_have_landed: bool,
    pub failure: Option<(Instant, String)>,
}

impl Debt {
    pub fn stat(&self) -> Stat {
        let stat = Stat::new(Shape::File, self.file.size, self.attributes, self.file.id);
        Stat { digest: Some(self.file.digest), ..stat }
    }
}

/// One origin's debts.
pub struct Account {
    pub home: String,
    pub origin: String,
    pub debts: Mutex<BTreeMap<PathBuf, Debt>>,
    /// What an earlier node's uploads have left at the origin, each with its id.
    pub traces: Mutex<Vec<(u64, Trace)>>,
    is_claimed: AtomicBool,
}

impl Account {
    pub fn new(home: &str, origin: &str) -> Arc<Self> {
        let (debts, traces, is_claimed) = Default::default();
        Arc::new(Self { home: home.into(), origin: origin.into(), debts, traces, is_claimed })
    }

    pub fn debt(&self, path: &Path) -> Option<Debt> {
        self.debts.lock().get(path).cloned()
    }

    pub fn paths_under(&self, directory: &Path) -> Vec<PathBuf> {
        by_path::under(&self.debts.lock(), directory).map(|(path, _)| path.clone()).collect()
    }

    pub fn names_in(&self, directory: &Path) -> Vec<OsString> {
        by_path::names_in(&self.debts.lock(), directory).map(OsString::from).collect()
    }

    pub fn destination(&self, path: &Path) -> Destination {
        Destination { home: self.home.clone(), origin: self.origin.clone(), path: path.into() }
    }

    /// Returns whether no other mount is paying it.
    pub fn claim(&self) -> bool {
        !self.is_claimed.swap(true, Ordering::Relaxed)
    }

    pub fn release(&self) {
        self.is_claimed.store(false, Ordering::Relaxed);
    }

    pub fn stats(&self) -> OwedTo {
        let debts = self.debts.lock();
        let failures = debts.iter().filter_map(|(path, debt)| Some((path, debt.failure.as_ref()?)));
        let latest = failures.max_by_key(|(_, (at, _))| *at);
        OwedTo {
            name: self.origin.clone(),
            files: debts.len() as u64,
            bytes: debts.values().map(|debt| debt.file.size).sum(),
            uploading: self.is_claimed.load(Ordering::Relaxed),
            error: latest.map(|(path, (_, cause))| format!("{}: {cause}", path.display())),
        }
    }
}

pub struct Journal {
    staging: Arc<Staging>,
    accounts: Mutex<BTreeMap<String, Arc<Account>>>,
    last_serial: AtomicU64,
}

impl Journal {
    /// Blocks. It fails only for a newer format.
    pub fn recover(staging: Arc<Staging>) -> io::Result<Self> {
        let journal = Self { staging, accounts: Mutex::default(), last_serial: 0.into() };
        let mut records = HashMap::new();
        let files = journal.staging.folder().read_dir().into_iter().flatten().flatten();
        for path in files.map(|file| file.path()).collect::<Vec<_>>() {
            let stem = path.file_stem().and_then(|stem| stem.to_str());
            let Some(id) = stem.and_then(|stem| u64::from_str_radix(stem, 16).ok()) else {
                continue;
            };
            let is_missing =
                |extension| matches!(path.with_extension(extension).try_exists(), Ok(false));
            match path.extension().and_then(|extension| extension.to_str()) {
                Some(OWED) => match record::read::<Record>(&path.with_extension(RECORD)) {
                    Ok(record) => drop(records.insert(id, record)),
                    Err(error) if error.kind() == io::ErrorKind::Unsupported => return Err(error),
                    Err(error) => tracing::error!(
                        "writes/{id:016x}.{OWED} was written back, but its record cannot be read ({error}), so it stays there until you move it"
                    ),
                },
                Some(TRACE) => match record::read::<Trace>(&path) {
                    Ok(trace) => {
                        journal.account_of(&trace.destination).traces.lock().push((id, trace))
                    }
                    Err(_) => drop(std::fs::remove_file(&path)),
                },
                Some(RECORD) if is_missing(OWED) => drop(std::fs::remove_file(&path)),
                Some(STAGED) => drop(std::fs::remove_file(&path)),
                _ => {}
            }
        }
        let mut records: Vec<_> = records.into_iter().collect();
        records.sort_by_key(|(_, record)| record.serial);
        records.into_iter().for_each(|(id, record)| journal.restore(id, record));
        Ok(journal)
    }

    fn restore(&self, id: u64, record: Record) {
        let Record { destination, serial, size, attributes, expected, mut sums } = record;
        sums.resize(block_count(size), 0);
        let charge = self.staging.budget.as_ref().map(|budget| budget.charge_found(size));
        let file = Finished::on_disk(DataFile::owed(self.staging.clone(), id), size, sums, charge);
        let debt =
            Debt { file: file.into(), attributes, expected, may_have_landed: true, failure: None };
        self.last_serial.store(serial, Ordering::Relaxed);
        let older = self.account_of(&destination).debts.lock().insert(destination.path, debt);
        older.iter().for_each(|older| self.strike(&older.file));
    }

    fn account_of(&self, destination: &Destination) -> Arc<Account> {
        self.account(&destination.home, &destination.origin)
    }

    pub fn account(&self, home: &str, origin: &str) -> Arc<Account> {
        self.accounts
            .lock()
            .entry(home.into())
            .or_insert_with(|| Account::new(home, origin))
            .clone()
    }

    /// Blocks until the debt is safe on the disk, in place of any older record of its file.
    pub fn enter(&self, account: &Account, path: &Path, debt: &Debt) -> io::Result<()> {
        let Debt { file, attributes, expected, .. } = debt;
        let record = Record {
            destination: account.destination(path),
            serial: self.last_serial.fetch_add(1, Ordering::Relaxed) + 1,
            size: file.size,
            attributes: *attributes,
            expected: expected.clone(),
            sums: file.sums.clone(),
        };
        file.sync()?;
        record::write(&self.staging, file.id, RECORD, &record)?;
        file.mark(OWED)?;
        record::sync_names(&self.staging)
    }

    /// Blocks. The file's bytes go with its last holder.
    pub fn strike(&self, file: &Finished) {
        if file.mark(STAGED).is_ok() {
            record::remove(&self.staging, file.id, RECORD);
        }
    }

    pub fn strike_for_good(&self, file: &Finished) -> io::Result<()> {
        self.strike(file);
        record::sync_names(&self.staging)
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
