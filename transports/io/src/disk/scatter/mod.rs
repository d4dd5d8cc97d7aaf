//! A client's reads from files into its own memory, at any offset, length and alignment.
//!
//! They run on the calling thread's own io_uring, or on threads where that is forbidden.
//! Whole pages are read, so files may be opened with `O_DIRECT`.
//!
//! A page goes straight into the caller's memory when that has the same alignment as the file.
//! Other pages are read into a bounce buffer and copied. Start with [`Scatter::run`].
#![allow(unsafe_code)]

mod layout;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::sync::Arc;

use io_uring::IoUring;
use rustix::io::Errno;

use crate::arena::Arena;
use layout::Layout;

const MAX_READS: u32 = 64;
const MAX_BYTES_IN_FLIGHT: usize = 32 << 20;
/// Reads are submitted in batches, since the kernel then merges neighbours, and a disk has less to
/// do for one large request.
const BATCH_BYTES: usize = 4 << 20;
const BATCH_READS: usize = 16;
const BOUNCE_BYTES: usize = 16 << 20;
const THREADS_WITHOUT_RING: usize = 8;

/// Memory that takes a read's bytes from offset `at` on.
pub struct Part<'a> {
    pub at: usize,
    pub into: &'a mut [u8],
}

/// One range of a file. Counted from the start of its first page, it must be at most 1 MiB.
pub struct Read<'a> {
    pub file: Arc<File>,
    pub position: u64,
    pub len: usize,
    pub checksum: Option<u64>,
    pub parts: Vec<Part<'a>>,
    /// The caller's name for this read in [`ReadTally::failures`].
    pub tag: usize,
}

/// The outcome of a run's reads. The parts of a read that has failed may hold anything.
#[derive(Default)]
pub struct ReadTally {
    pub bytes: u64,
    pub bounced_bytes: u64,
    pub failures: Vec<(usize, io::Error)>,
}

thread_local! {
    /// The thread's ring is kept with the id of the process that made it, since a forked child must
    /// not share it.
    static RING: Cell<Option<(u32, Option<IoUring>)>> = const { Cell::new(None) };
}

/// Bounce buffers for one call at a time. It belongs to the process that made it.
pub struct Scatter {
    bounce: Arc<Arena>,
}

impl Scatter {
    pub fn new() -> io::Result<Self> {
        Ok(Self { bounce: Arena::private(BOUNCE_BYTES)? })
    }

    /// Returns once the kernel has let go of every read that `submit` pushes.
    pub fn run<'a, T>(&mut self, submit: impl FnOnce(&mut Reads<'_, 'a>) -> T) -> (T, ReadTally) {
        let pid = std::process::id();
        let kept = RING.try_with(Cell::take).ok().flatten().filter(|(owner, _)| *owner == pid);
        let ring = kept.map_or_else(|| super::ring::open(MAX_READS).ok(), |(_, ring)| ring);
        let (slots, batch, tally) = Default::default();
        let mut reads =
            Reads { ring, bounce: &self.bounce, slots, batch, count: 0, bytes: 0, tally };
        let outcome = submit(&mut reads);
        reads.drain();
        let _ = RING.try_with(|kept| kept.set(Some((pid, reads.ring.take()))));
        (outcome, std::mem::take(&mut reads.tally))
    }
}

pub struct Reads<'s, 'a> {
    ring: Option<IoUring>,
    bounce: &'s Arc<Arena>,
    slots: Vec<Option<Layout<'a>>>,
    /// The slots whose reads have not been submitted to the ring yet, and their total bytes.
    batch: (Vec<usize>, usize),
    count: usize,
    bytes: usize,
    tally: ReadTally,
}

impl<'a> Reads<'_, 'a> {
    /// Starts a read, after waiting if too many are in flight.
    pub fn push(&mut self, read: Read<'a>) {
        self.admit(Layout::new(read, true));
    }

    /// Records the failure of a read that could not even be started.
    pub fn fail(&mut self, tag: usize, error: io::Error) {
        self.tally.failures.push((tag, error));
    }

    pub fn has_failed(&self) -> bool {
        !self.tally.failures.is_empty()
    }

    fn admit(&mut self, mut layout: Layout<'a>) {
        let page_bytes = layout.page_bytes();
        while self.count == MAX_READS as usize || self.bytes + page_bytes > MAX_BYTES_IN_FLIGHT {
            self.wait();
        }
        while layout.direct_bytes() < page_bytes && layout.bounce.is_none() {
            layout.bounce = self.bounce.try_allocate(page_bytes);
            if layout.bounce.is_none() {
                assert!(self.count > 0, "a read is larger than a bounce buffer");
                self.wait();
            }
        }
        self.start(layout);
    }

    fn start(&mut self, layout: Layout<'a>) {
        (self.count, self.bytes) = (self.count + 1, self.bytes + layout.page_bytes());
        let slot = self.slots.iter().position(Option::is_none).unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.batch.0.push(slot);
        self.batch.1 += self.slots[slot].insert(layout).page_bytes();
        if self.batch.0.len() == BATCH_READS || self.batch.1 >= BATCH_BYTES {
            self.submit();
        }
    }

    fn submit(&mut self) {
        let (batch, _) = std::mem::take(&mut self.batch);
        let Some(ring) = self.ring.as_mut().filter(|_| !batch.is_empty()) else { return };
        for slot in batch {
            let layout = self.slots[slot].as_mut().expect("it has been started");
            let entry = layout.next_entry().user_data(slot as u64);
            // SAFETY: the slot keeps the file and the memory until the completion has arrived, and
            // `self` waits for that even as it is dropped.
            unsafe { ring.submission().push(&entry) }.expect("there is a place for every read");
        }
        // Entries that the kernel does not take now are submitted by the next wait.
        let _ = ring.submit();
    }

    fn take(&mut self, slot: usize) -> Layout<'a> {
        let layout = self.slots[slot].take().expect("a read completes once");
        (self.count, self.bytes) = (self.count - 1, self.bytes - layout.page_bytes());
        layout
    }

    /// Waits until at least one read has made progress.
    fn wait(&mut self) {
        if self.ring.is_none() || self.batch.0.len() == self.count {
            self.submit();
        }
        let Some(ring) = &mut self.ring else { return self.run_on_threads() };
        let completion = loop {
            if let Some(completion) = ring.completion().next() {
                break completion;
            }
            if ring.submit_and_wait(1).is_err_and(|error| !super::ring::is_transient(&error)) {
                // The kernel may still write to the caller's memory, so the call must never return.
                std::process::abort();
            }
        };
        let mut layout = self.take(crate::to_usize(completion.user_data()));
        match layout.advance(super::ring::step_of(completion.result())) {
            Some(outcome) => self.finish(layout, outcome),
            None => self.start(layout),
        }
    }

    fn run_on_threads(&mut self) {
        let waiting: Vec<_> = (0..self.slots.len()).filter(|&s| self.slots[s].is_some()).collect();
        let mut reads: Vec<_> = waiting.into_iter().map(|slot| (self.take(slot), None)).collect();
        let run = |reads: &mut [(Layout<'_>, Option<io::Result<()>>)]| {
            for (layout, outcome) in reads.iter_mut().filter(|(_, outcome)| outcome.is_none()) {
                *outcome = Some(layout.read_blocking());
            }
        };
        let share = reads.len().div_ceil(THREADS_WITHOUT_RING).max(1);
        std::thread::scope(|scope| {
            let mut shares = reads.chunks_mut(share);
            let own = shares.next();
            for reads in shares {
                let _left_to_us_if_it_fails =
                    std::thread::Builder::new().spawn_scoped(scope, move || run(reads));
            }
            own.map(run);
        });
        run(&mut reads);
        // All reads give up their bounce buffers before any is retried.
        let again: Vec<_> = (reads.into_iter())
            .filter_map(|(layout, outcome)| self.settle(layout, outcome.expect("it has run")))
            .collect();
        again.into_iter().for_each(|layout| self.admit(layout));
    }

    fn finish(&mut self, layout: Layout<'a>, outcome: io::Result<()>) {
        if let Some(again) = self.settle(layout, outcome) {
            self.admit(again);
        }
    }

    /// Records a read's outcome, or returns it if it is to be retried through a bounce buffer.
    fn settle(&mut self, mut layout: Layout<'a>, outcome: io::Result<()>) -> Option<Layout<'a>> {
        match outcome.and_then(|()| layout.deliver(&mut self.tally)) {
            Ok(()) => {}
            // The kernel cannot pin a device's memory or a dma-buf's.
            Err(error)
                if Errno::from_io_error(&error) == Some(Errno::FAULT)
                    && layout.direct_bytes() > 0 =>
            {
                return Some(Layout::new(layout.read, false));
            }
            Err(error) => self.fail(layout.read.tag, error),
        }
        None
    }

    fn drain(&mut self) {
        while self.count > 0 {
            self.submit();
            self.wait();
        }
    }
}

impl Drop for Reads<'_, '_> {
    fn drop(&mut self) {
        self.drain();
    }
}
