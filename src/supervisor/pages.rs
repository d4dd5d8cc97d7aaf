//! Keeps the checked pages of passthrough files locked, whichever process serves.
//!
//! Locking, unlocking and closing may wait for a disk, so each gets a thread of its own.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::thread;

use parking_lot::Mutex;
use rustix::io::Errno;
use tierio_io::disk::PageLock;
use tierio_io::to_usize;

use super::channel::{Held, Order, SupervisorChannel};

struct LockedFile {
    file: File,
    pages: OnceLock<PageLock>,
}

impl LockedFile {
    fn lock_if_cached(&self) -> io::Result<bool> {
        let pages = PageLock::new(self.file.try_clone()?, to_usize(self.file.metadata()?.len()))?;
        self.pages.get_or_init(|| pages).lock_if_cached()
    }
}

#[derive(Default)]
pub struct LockedFiles(Mutex<BTreeMap<u64, Arc<LockedFile>>>);

impl LockedFiles {
    /// Answers on `channel`, also if the descriptor has not arrived.
    pub fn lock(&self, id: u64, file: Option<OwnedFd>, channel: &Arc<SupervisorChannel>) {
        let channel = channel.clone();
        let answer = move |outcome: io::Result<bool>| {
            let outcome = outcome.map_err(|error| error.to_string());
            channel.tell(&Order::PagesLocked { id, outcome }, None);
        };
        let Some(file) = file else { return answer(Err(Errno::MFILE.into())) };
        let file = Arc::new(LockedFile { file: file.into(), pages: OnceLock::new() });
        self.0.lock().insert(id, file.clone());
        let answer_later = answer.clone();
        let locking = move || answer_later(file.lock_if_cached());
        if let Err(error) = thread::Builder::new().spawn(locking) {
            answer(Err(error));
        }
    }

    pub fn unlock(&self, id: u64) {
        let file = self.0.lock().remove(&id);
        let _dropped_here_without_a_thread = thread::Builder::new().spawn(|| drop(file));
    }

    pub fn pass_on(&self, successor: &SupervisorChannel) {
        for (id, locked) in &*self.0.lock() {
            successor.tell(&Order::Inherit(Held::Pages(*id)), Some(locked.file.as_fd()));
        }
    }
}
