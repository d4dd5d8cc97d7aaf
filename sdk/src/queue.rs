//! Calls that run in the background, for callers that must not block.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::EventfdFlags;
use tierio_io::lock;

use crate::{Error, ErrorKind, Result};

const MAX_THREADS: usize = 256;

/// Names a submitted call. The first is 1.
pub type Ticket = u64;

type QueuedCall<T> = Box<dyn FnOnce() -> T + Send>;

struct QueuedCalls<T> {
    last_ticket: Ticket,
    /// The calls that have not started, each with whether it must wait for all before it.
    waiting: VecDeque<(Ticket, bool, QueuedCall<T>)>,
    unfinished: BTreeSet<Ticket>,
    finished: VecDeque<(Ticket, std::thread::Result<T>)>,
    is_closed: bool,
}

struct QueueState<T> {
    calls: Mutex<QueuedCalls<T>>,
    submitted: Condvar,
    finished: Condvar,
    /// This is readable exactly while there are finished calls. It is only touched under their
    /// lock.
    eventfd: OwnedFd,
}

/// Runs calls on its own threads, starting them in order, and signals an eventfd as they finish.
///
/// Dropping it waits for every call. It belongs to the process that made it.
///
/// ```no_run
/// # let kv = tierio_sdk::Node::connect(Default::default())?.kv("llama-8b")?;
/// let queue = tierio_sdk::Queue::new(4)?;
/// let ticket = queue.submit(move || kv.get("block-0"))?;
/// for (ticket, value) in queue.poll(usize::MAX, None)? {}
/// # Ok::<(), tierio_sdk::Error>(())
/// ```
pub struct Queue<T> {
    shared: Arc<QueueState<T>>,
    threads: Vec<JoinHandle<()>>,
    made_by_pid: u32,
}

impl<T: Send + 'static> Queue<T> {
    /// Makes a queue that runs `threads` calls at once, from 1 to 256.
    pub fn new(threads: usize) -> Result<Self> {
        if !(1..=MAX_THREADS).contains(&threads) {
            let message = format!("a queue has 1 to {MAX_THREADS} threads, not {threads}");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        Self::start(threads)
            .map_err(|error| Error::unavailable(format!("cannot make a queue: {error}")))
    }

    fn start(threads: usize) -> io::Result<Self> {
        let (waiting, unfinished, finished) = Default::default();
        let shared = Arc::new(QueueState {
            calls: Mutex::new(QueuedCalls {
                last_ticket: 0,
                waiting,
                unfinished,
                finished,
                is_closed: false,
            }),
            submitted: Condvar::new(),
            finished: Condvar::new(),
            eventfd: rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        });
        let mut queue = Self { shared, threads: Vec::new(), made_by_pid: std::process::id() };
        for _ in 0..threads {
            let shared = queue.shared.clone();
            let thread = std::thread::Builder::new().name("tierio-queue".into());
            queue.threads.push(thread.spawn(move || shared.work())?);
        }
        Ok(queue)
    }

    /// Queues a call, and returns its ticket at once.
    pub fn submit(&self, call: impl FnOnce() -> T + Send + 'static) -> Result<Ticket> {
        self.push(false, Box::new(call))
    }

    /// As [`Self::submit`], but the call starts only once all before it have finished. A flush
    /// that is submitted this way covers them.
    pub fn submit_after_all(&self, call: impl FnOnce() -> T + Send + 'static) -> Result<Ticket> {
        self.push(true, Box::new(call))
    }

    fn push(&self, is_after_all: bool, call: QueuedCall<T>) -> Result<Ticket> {
        self.require_own_process()?;
        let mut calls = lock(&self.shared.calls);
        calls.last_ticket += 1;
        let ticket = calls.last_ticket;
        calls.unfinished.insert(ticket);
        calls.waiting.push_back((ticket, is_after_all, call));
        self.shared.submitted.notify_one();
        Ok(ticket)
    }

    /// Takes up to `most` finished calls, waiting up to `timeout` for the first. `None` waits for
    /// ever. If a call panicked, so does this.
    pub fn poll(&self, most: usize, timeout: Option<Duration>) -> Result<Vec<(Ticket, T)>> {
        self.require_own_process()?;
        let QueueState { calls, finished, eventfd, .. } = &*self.shared;
        let timeout = timeout.unwrap_or(Duration::MAX);
        let (mut calls, _) = finished
            .wait_timeout_while(lock(calls), timeout, |calls| calls.finished.is_empty())
            .unwrap_or_else(PoisonError::into_inner);
        let count = most.min(calls.finished.len());
        let taken: Vec<_> = calls.finished.drain(..count).collect();
        // The caller may have read the eventfd itself, so it is set anew either way.
        let _ = rustix::io::read(eventfd, &mut [0; 8]);
        if !calls.finished.is_empty() {
            self.shared.signal();
        }
        drop(calls);
        let resume = |panic| std::panic::resume_unwind(panic);
        Ok(taken
            .into_iter()
            .map(|(ticket, result)| (ticket, result.unwrap_or_else(resume)))
            .collect())
    }

    fn require_own_process(&self) -> Result<()> {
        match self.made_by_pid == std::process::id() {
            true => Ok(()),
            false => {
                Err(Error::new(ErrorKind::Invalid, "a queue does not survive a fork; make another"))
            }
        }
    }
}

impl<T> QueueState<T> {
    fn work(&self) {
        loop {
            let idle = |calls: &mut QueuedCalls<T>| calls.waiting.is_empty() && !calls.is_closed;
            let calls = self.submitted.wait_while(lock(&self.calls), idle);
            let next = calls.unwrap_or_else(PoisonError::into_inner).waiting.pop_front();
            let Some((ticket, is_after_all, call)) = next else { return };
            if is_after_all {
                let is_early =
                    |calls: &mut QueuedCalls<T>| calls.unfinished.first() != Some(&ticket);
                drop(self.finished.wait_while(lock(&self.calls), is_early));
            }
            let result = catch_unwind(AssertUnwindSafe(call));
            let mut calls = lock(&self.calls);
            calls.unfinished.remove(&ticket);
            calls.finished.push_back((ticket, result));
            self.signal();
            self.finished.notify_all();
        }
    }

    fn signal(&self) {
        let _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
    }
}

impl<T> AsFd for Queue<T> {
    /// An eventfd that is readable while calls wait for [`Queue::poll`].
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.eventfd.as_fd()
    }
}

impl<T> Drop for Queue<T> {
    fn drop(&mut self) {
        let threads = std::mem::take(&mut self.threads);
        if self.made_by_pid != std::process::id() {
            return std::mem::forget(threads);
        }
        lock(&self.shared.calls).is_closed = true;
        self.shared.submitted.notify_all();
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}
