//! The node, between `Init` and `Exit`. When it fails, keys are misses and puts are errors.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use tierio_io::lock;
use tierio_sdk::{ErrorKind, Kv, Node, Put, PutOptions};

use crate::arguments::is_c_key;
use crate::config;
use crate::events::{EventListener, Reporter};
use crate::known::KnownKeys;
use crate::scan::{Scan, ScanItem, ScanPage};
use crate::status::{ERROR, NO_SPACE, NOT_FOUND, OK, UbsResult, UbsStatus, log_error};

const NAMESPACE: &str = "ubsio";

pub struct UbsStore {
    kv: Kv,
    /// The keys that the listener knows of, for as long as a reporter runs.
    known: Mutex<Weak<KnownKeys>>,
    is_failing: AtomicBool,
    scan: Scan,
}

struct LibraryState {
    store: Option<Arc<UbsStore>>,
    listener: Option<EventListener>,
    /// The reporter runs while there is both a store and a listener.
    reporter: Option<Reporter>,
    changes: u64,
}

/// This lock is never held while a listener is called or waited for, since that may call us.
static PROCESS: Mutex<LibraryState> =
    Mutex::new(LibraryState { store: None, listener: None, reporter: None, changes: 0 });

/// Restarts the reporter after a change of the store or the listener. On return the old listener
/// has had its last call, and a new one has been told the existing keys.
fn restart_reporter(mut process: MutexGuard<'_, LibraryState>) {
    process.changes += 1;
    let (change, old, known) = (process.changes, process.reporter.take(), Arc::default());
    let wanted = process.store.clone().zip(process.listener);
    wanted.iter().for_each(|(store, _)| *lock(&store.known) = Arc::downgrade(&known));
    drop(process);
    drop(old);
    let mut reporter = wanted.map(|(store, listener)| Reporter::start(&store.kv, known, listener));
    let mut process = lock(&PROCESS);
    if process.changes == change {
        process.reporter = reporter.take();
    }
    // Unlock first: a reporter that a later change has overtaken is stopped when this function
    // returns.
    drop(process);
}

impl UbsStore {
    pub fn open() -> UbsResult {
        // Callers have a thread for each device, and the others wait for the first.
        let mut process = lock(&PROCESS);
        if process.store.is_none() {
            let connect = |options| Node::connect(options)?.kv(NAMESPACE).map(Kv::immutable);
            let kv = config::options().and_then(|it| connect(it).map_err(|e| e.to_string()));
            let kv = kv.inspect_err(|cause| log_error(cause)).map_err(|_| ERROR)?;
            let (known, is_failing, scan) = Default::default();
            process.store = Some(Arc::new(Self { kv, known, is_failing, scan }));
            restart_reporter(process);
        }
        Ok(())
    }

    pub fn close() {
        let mut process = lock(&PROCESS);
        process.store = None;
        restart_reporter(process);
    }

    pub fn set_listener(listener: Option<EventListener>) {
        let mut process = lock(&PROCESS);
        process.listener = listener;
        restart_reporter(process);
    }

    pub fn get() -> UbsResult<Arc<Self>> {
        let store = lock(&PROCESS).store.clone();
        store.ok_or(ERROR).inspect_err(|_| log_error("UbsioKvCacheInit has not succeeded"))
    }

    /// Turns a failure into `None`, and logs the first of a run of failures.
    fn unless_failed<T>(&self, outcome: tierio_sdk::Result<T>) -> Option<T> {
        let was_failing = self.is_failing.swap(outcome.is_err(), Ordering::Relaxed);
        outcome.inspect_err(|error| _ = (!was_failing).then(|| log_error(error))).ok()
    }

    pub fn put(&self, keys: &[&[u8]], values: &[&[u8]]) -> Vec<UbsStatus> {
        let known = lock(&self.known).upgrade();
        known.iter().for_each(|known| known.begin_put(keys));
        let results = self.put_each(keys, values);
        known.iter().for_each(|known| known.end_put(keys, results.iter().map(|&one| one == OK)));
        results
    }

    fn put_each(&self, keys: &[&[u8]], values: &[&[u8]]) -> Vec<UbsStatus> {
        let mut options = PutOptions::default();
        (options.chain, options.if_absent) = (false, true);
        let outcome = self.kv.put_many(keys, values, &options);
        let is_too_large = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::TooLarge);
        let status = |put: &Put| if *put == Put::NoRoom { NO_SPACE } else { OK };
        match self.unless_failed(outcome) {
            Some(puts) => puts.iter().map(status).collect(),
            // One value that could never fit must not cost the others their places.
            None if is_too_large && keys.len() > 1 => {
                let alone = |(&key, &value): (&&[u8], &&[u8])| self.put_each(&[key], &[value]);
                keys.iter().zip(values).flat_map(alone).collect()
            }
            None => vec![if is_too_large { NO_SPACE } else { ERROR }; keys.len()],
        }
    }

    /// Fills each place with as much of its value as fits.
    pub fn read(&self, keys: &[&[u8]], places: &mut [&mut [u8]]) -> Vec<UbsStatus> {
        let copied =
            self.unless_failed(self.kv.get_ranges_into(keys, &vec![0; keys.len()], places));
        let copied = copied.unwrap_or_else(|| vec![None; keys.len()]);
        copied.iter().map(|len| len.map_or(NOT_FOUND, |_| OK)).collect()
    }

    pub fn lengths(&self, keys: &[&[u8]]) -> Vec<Option<usize>> {
        self.unless_failed(self.kv.lengths(keys)).unwrap_or_else(|| vec![None; keys.len()])
    }

    pub fn scan(&self) -> UbsResult<ScanPage> {
        self.scan.next_page(|| {
            let mut listed = self.unless_failed(self.kv.list("")).ok_or(ERROR)?;
            listed.retain(|one| is_c_key(&one.key));
            // The caller now counts on these keys, so it has to hear when they go.
            if let Some(known) = lock(&self.known).upgrade() {
                known.add(listed.iter().map(|one| one.key.clone()));
            }
            Ok(listed)
        })
    }

    pub fn free_page(&self, items: *const ScanItem) {
        self.scan.take_back(items);
    }

    pub fn delete(&self, keys: &[&[u8]]) -> UbsStatus {
        // A caller is not told of what it has done itself.
        lock(&self.known).upgrade().iter().for_each(|known| known.forget(keys));
        self.unless_failed(self.kv.delete_many(keys)).map_or(ERROR, |_| OK)
    }
}
