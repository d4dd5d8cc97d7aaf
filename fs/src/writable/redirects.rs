//! Opens that need another inode than their lookup found.
//!
//! Such an open gets `ESTALE`, on which the kernel looks the name up and opens it once more, and
//! only once. The thread is remembered, so that this second lookup finds what it needs.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::time::{Duration, Instant};

use fuser::Errno;

/// By then the second try has failed on its way.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(600);
/// All threads that the node cannot see have the number 0. None of them can end another's redirect,
/// so it lasts this long.
const UNSEEN_LASTS: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Want {
    /// An inode that nobody has open.
    Own,
    /// That of the file's writers, or one for them all if there are none yet.
    Writers,
}

#[derive(Default)]
pub struct Redirects(HashMap<(u32, OsString), (Want, Instant)>);

impl Redirects {
    pub fn add(&mut self, thread: u32, name: &OsStr, want: Want) -> Errno {
        self.0.retain(|_, (_, at)| at.elapsed() < FORGOTTEN_AFTER);
        self.0.insert((thread, name.into()), (want, Instant::now()));
        Errno::ESTALE
    }

    pub fn want(&self, thread: u32, name: &OsStr) -> Option<Want> {
        let (want, at) = (!self.0.is_empty()).then(|| self.0.get(&(thread, name.into())))??;
        (thread != 0 || at.elapsed() < UNSEEN_LASTS).then_some(*want)
    }

    /// Returns whether there was one.
    pub fn end(&mut self, thread: u32, name: &OsStr) -> bool {
        thread != 0 && !self.0.is_empty() && self.0.remove(&(thread, name.into())).is_some()
    }
}
