//! Keeps the checked pages of passthrough files locked, whichever process serves.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::io::Errno;
use tierio_io::disk::PageLock;
use tierio_io::{cores, to_usize};
use tokio::runtime::{Builder, Handle};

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

pub struct LockedFiles {
    by_id: Mutex<BTreeMap<u64, Arc<LockedFile>>>,
    /// Locking, unlocking and closing may wait for a disk, which the supervisor must never do.
    workers: Handle,
}

impl LockedFiles {
    pub fn new() -> io::Result<Self> {
        // Threads stay, and the first is made now, so that there is one whatever the limits allow.
        let mut pool = Builder::new_current_thread();
        pool.thread_name("pages").max_blocking_threads(cores()).thread_keep_alive(Duration::MAX);
        // Dropping the runtime would wait for them.
        let workers = ManuallyDrop::new(pool.build()?).handle().clone();
        workers.spawn_blocking(|| ());
        Ok(Self { by_id: Mutex::default(), workers })
    }

    /// Answers on `channel`, also if the descriptor has not arrived.
    pub fn lock(&self, id: u64, file: Option<OwnedFd>, channel: Arc<SupervisorChannel>) {
        let file = file.map(|it| Arc::new(LockedFile { file: it.into(), pages: OnceLock::new() }));
        self.by_id.lock().extend(file.clone().map(|file| (id, file)));
        self.workers.spawn_blocking(move || {
            let outcome = file.ok_or(Errno::MFILE.into()).and_then(|file| file.lock_if_cached());
            let outcome = outcome.map_err(|error| error.to_string());
            channel.tell(&Order::PagesLocked { id, outcome }, None);
        });
    }

    pub fn unlock(&self, id: u64) {
        let file = self.by_id.lock().remove(&id);
        self.workers.spawn_blocking(|| drop(file));
    }

    pub fn pass_on(&self, successor: &SupervisorChannel) {
        for (id, locked) in &*self.by_id.lock() {
            successor.tell(&Order::Inherit(Held::Pages(*id)), Some(locked.file.as_fd()));
        }
    }
}
