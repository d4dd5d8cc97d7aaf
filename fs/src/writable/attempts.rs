//! Tells a request that an earlier process has begun from one that nobody has.
//!
//! Most requests can simply be served again. One that makes or removes a name would trip over its
//! own result, so it is noted in the stash until it has been answered. The kernel keeps the name's
//! directory locked for all that time, so nobody else on the mount can have made the same change.

use std::collections::HashMap;

use parking_lot::Mutex;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tierio_io::stash::{Stash, StashEntry, Stashed};
use tierio_types::error::{Error, Result};

use crate::callers::Caller;

#[derive(Serialize, Deserialize)]
struct BegunRequest(u64);

impl Stashed for BegunRequest {
    const KIND: [u8; 8] = *b"fs-begun";
}

pub struct Attempts {
    stash: Stash,
    inherited: Mutex<HashMap<u64, StashEntry>>,
}

/// It must be held until the request has been answered.
pub struct Attempt {
    _entry: StashEntry,
    pub is_repeated: bool,
}

impl Attempts {
    pub fn inherit(stash: &Stash) -> Self {
        let begun = stash.take().into_iter().map(|(entry, BegunRequest(id))| (id, entry));
        Self { stash: stash.clone(), inherited: Mutex::new(begun.collect()) }
    }

    pub fn begin(&self, caller: Caller) -> Attempt {
        let earlier = self.inherited.lock().remove(&caller.request_id());
        let is_repeated = earlier.is_some();
        let _entry = earlier.unwrap_or_else(|| self.stash.add(&BegunRequest(caller.request_id())));
        Attempt { _entry, is_repeated }
    }
}

impl Attempt {
    /// Whether `outcome` is the failure that an earlier attempt's success leads to.
    pub fn was_done<T>(&self, outcome: &Result<T>, errno: Errno) -> bool {
        self.is_repeated
            && matches!(outcome, Err(Error::Refused { errno: own, .. }) if *own == errno)
    }

    pub fn unless_done(&self, outcome: Result<()>, errno: Errno) -> Result<()> {
        if self.was_done(&outcome, errno) { Ok(()) } else { outcome }
    }
}
