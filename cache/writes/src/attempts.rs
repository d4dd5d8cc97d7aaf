//! Tells a request that an earlier process has begun from one that nobody has.
//!
//! Most requests can simply be served again. One that makes or removes a name would trip over its
//! own result, so it is noted in the stash until it has been answered. The kernel keeps the name's
//! directory locked for all that time, so nobody else on the mount can have made the same change.
//! Another machine can, so a removal or rename also notes which file it is about.

use std::collections::HashMap;

use parking_lot::Mutex;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tierio_io::stash::{Stash, StashEntry, Stashed};
use tierio_types::error::{Error, Result};
use tierio_types::version::KvVersion;

#[derive(Serialize, Deserialize)]
struct BegunRequest {
    id: u64,
    subject: Option<Subject>,
}

/// The file that a removal or rename is about.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Subject {
    /// The key of its inode, and its version at the origin.
    Origin { key: u64, tag: Option<String> },
    /// Its version in the pool.
    Kv(Option<KvVersion>),
}

impl Stashed for BegunRequest {
    const KIND: [u8; 8] = *b"fs-begun";
}

pub struct Attempts {
    stash: Stash,
    inherited: Mutex<HashMap<u64, (StashEntry, BegunRequest)>>,
}

/// It must be held until the request has been answered.
pub struct Attempt {
    begun: Mutex<(StashEntry, BegunRequest)>,
    pub is_repeated: bool,
}

impl Attempts {
    pub fn inherit(stash: &Stash) -> Self {
        let begun = stash.take::<BegunRequest>().into_iter().map(|begun| (begun.1.id, begun));
        Self { stash: stash.clone(), inherited: Mutex::new(begun.collect()) }
    }

    /// `id` is the kernel's number for the request.
    pub fn begin(&self, id: u64) -> Attempt {
        let (earlier, request) =
            (self.inherited.lock().remove(&id), BegunRequest { id, subject: None });
        let is_repeated = earlier.is_some();
        let begun = earlier.unwrap_or_else(|| (self.stash.add(&request), request));
        Attempt { begun: begun.into(), is_repeated }
    }
}

impl Attempt {
    /// Notes the file that is about to lose its name. It fails if an earlier attempt was about
    /// another, since nobody can tell then whether that attempt was made.
    pub(crate) fn aim_at(
        &self,
        subject: Subject,
        is_other_than: impl FnOnce(&Subject) -> bool,
    ) -> Result<()> {
        let (entry, request) = &mut *self.begun.lock();
        if request.subject.as_ref().is_some_and(is_other_than) {
            let cause = "another machine has changed it while the node was restarting";
            return Err(Error::refused(Errno::IO, cause));
        }
        request.subject.get_or_insert(subject);
        entry.set(request);
        Ok(())
    }

    /// Whether an attempt has got as far as changing the file's name.
    pub fn has_subject(&self) -> bool {
        self.begun.lock().1.subject.is_some()
    }

    /// Whether `outcome` is the failure that an earlier attempt's success leads to.
    pub fn was_done<T>(&self, outcome: &Result<T>, errno: Errno) -> bool {
        self.is_repeated
            && matches!(outcome, Err(Error::Refused { errno: own, .. }) if *own == errno)
    }

    pub fn unless_done(&self, outcome: Result<()>, errno: Errno) -> Result<()> {
        if self.was_done(&outcome, errno) { Ok(()) } else { outcome }
    }
}
