//! What the node owes to origins. Credentials are not stored, so a debt waits for a mount to pay it.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use tierio_transports::report::OwedStats;

use super::account::{Account, Attempts, Debt};
use super::record::{self, Destination, RECORD, Record, TRACE, Trace};
use crate::object::block_count;
use crate::staging::{DataFile, Finished, OWED, STAGED, Staging};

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
        let debt = Debt {
            file: file.into(),
            attributes,
            expected,
            may_have_landed: true,
            attempts: Attempts::default(),
        };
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
