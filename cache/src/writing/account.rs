//! What is owed to one origin, as it is in memory.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use tierio_transports::report::OwedTo;

use super::by_path;
use super::record::{Destination, Trace};
use crate::attributes::Attributes;
use crate::link::Expected;
use crate::staging::Finished;
use crate::store::{Shape, Stat};

#[derive(Clone)]
pub struct Debt {
    pub file: Arc<Finished>,
    pub attributes: Attributes,
    pub expected: Expected,
    /// Its upload has got as far as its last step, so the origin may have it already.
    pub may_have_landed: bool,
    pub attempts: Attempts,
}

/// How the uploads to a path have gone. A file that replaces another there takes these over.
#[derive(Clone, Default)]
pub struct Attempts {
    /// When and why the latest one failed.
    pub failure: Option<(Instant, String)>,
    /// What was owed at this time has been uploaded.
    pub paid_as_of: Option<Instant>,
}

impl Attempts {
    pub fn failure_since(&self, time: Instant) -> Option<&str> {
        self.failure.as_ref().filter(|(at, _)| *at > time).map(|(_, cause)| cause.as_str())
    }
}

impl Debt {
    pub fn stat(&self) -> Stat {
        let stat = Stat::new(Shape::File, self.file.size, self.attributes, self.file.id);
        Stat { digest: Some(self.file.digest), ..stat }
    }

    pub fn may_be_at_origin(&self) -> bool {
        self.may_have_landed || self.expected != Expected::default()
    }

    /// What a file that takes this one's place may find at the origin.
    pub fn expected_after(&self) -> Expected {
        let mut expected = self.expected.clone();
        expected.earlier.extend(self.may_have_landed.then(|| (self.file.size, self.file.digest)));
        expected
    }
}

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
        let failures =
            debts.iter().filter_map(|(path, debt)| Some((path, debt.attempts.failure.as_ref()?)));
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
