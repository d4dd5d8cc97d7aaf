//! An io_uring and the thread that drives it.
//!
//! The kernel cancels a thread's requests when that thread ends, so one long-lived thread submits
//! them all.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::sync::{Arc, LazyLock};

use io_uring::{IoUring, Probe, opcode, types};
use rustix::event::{EventfdFlags, PollFlags};
use rustix::io::Errno;

use super::operation::Operation;

const DOORBELL_TAG: u64 = 0;

/// A pipe that nothing is written to. This process and each of its rings keep the writing end open.
static LIFELINE: LazyLock<Option<(PipeReader, PipeWriter)>> = LazyLock::new(|| io::pipe().ok());

/// A descriptor that becomes readable once this process has exited and the kernel has finished all
/// its disk operations. Those on a ring can outlast the process, and the ring lasts until they end.
pub fn end_of_operations() -> Option<OwnedFd> {
    Some(LIFELINE.as_ref()?.0.try_clone().ok()?.into())
}

pub struct DiskRing {
    // The queue is dropped first, so that the thread finds it closed when the doorbell's drop wakes
    // it.
    queue: Sender<Operation>,
    doorbell: Doorbell,
}

struct Doorbell(Arc<OwnedFd>);

impl Doorbell {
    fn ring(&self) -> io::Result<()> {
        rustix::io::write(&self.0, &1u64.to_ne_bytes())?;
        Ok(())
    }
}

impl Drop for Doorbell {
    fn drop(&mut self) {
        let _ = self.ring();
    }
}

/// Fails where io_uring is missing or forbidden.
pub fn open(entries: u32) -> io::Result<IoUring> {
    let ring = IoUring::new(entries)?;
    let mut probe = Probe::new();
    ring.submitter().register_probe(&mut probe)?;
    if !probe.is_supported(opcode::Readv::CODE) || !probe.is_supported(opcode::Writev::CODE) {
        return Err(io::ErrorKind::Unsupported.into());
    }
    // A seccomp filter may allow making a ring and still forbid entering it.
    ring.submit()?;
    Ok(ring)
}

/// Whether entering a ring is worth another try.
pub fn is_transient(error: &io::Error) -> bool {
    let errno = Errno::from_io_error(error);
    matches!(errno, Some(Errno::INTR | Errno::AGAIN | Errno::BUSY | Errno::NOMEM))
}

/// A completion's result: the bytes moved, or an error's number negated.
pub fn step_of(result: i32) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))
}

impl DiskRing {
    /// The caller keeps at most `depth` operations in flight.
    pub fn start(depth: u32) -> io::Result<Self> {
        let ring = open(depth + 1)?;
        if let Some((_, lifeline)) = &*LIFELINE {
            ring.submitter().register_files(&[lifeline.as_raw_fd()])?;
        }
        let doorbell =
            Arc::new(rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (queue, arrivals) = channel();
        let driver = RingDriver {
            ring,
            doorbell: doorbell.clone(),
            in_flight: HashMap::new(),
            last_tag: DOORBELL_TAG,
        };
        std::thread::Builder::new().name("ring".into()).spawn(move || driver.run(&arrivals))?;
        Ok(Self { queue, doorbell: Doorbell(doorbell) })
    }

    pub fn submit(&self, operation: Operation) -> io::Result<()> {
        self.queue.send(operation).map_err(|_| io::Error::other("the ring has stopped"))?;
        self.doorbell.ring()
    }
}

struct RingDriver {
    ring: IoUring,
    doorbell: Arc<OwnedFd>,
    in_flight: HashMap<u64, Operation>,
    last_tag: u64,
}

impl RingDriver {
    fn run(mut self, arrivals: &Receiver<Operation>) {
        let mut completions = Vec::new();
        let mut open = true;
        self.watch_doorbell();
        while open || !self.in_flight.is_empty() {
            if self.ring.submit_and_wait(1).is_err_and(|error| !is_transient(&error)) {
                // The kernel may still use the buffers in flight, so they are never given back.
                return std::mem::forget(self.in_flight);
            }
            completions.extend(self.ring.completion().map(|c| (c.user_data(), c.result())));
            for (tag, result) in completions.drain(..) {
                if tag == DOORBELL_TAG {
                    open = self.take_arrivals(arrivals);
                } else if let Some(operation) = self.in_flight.remove(&tag)
                    && let Some(unfinished) = operation.advance(step_of(result))
                {
                    self.push(unfinished);
                }
            }
        }
    }

    /// Returns whether more can arrive.
    fn take_arrivals(&mut self, arrivals: &Receiver<Operation>) -> bool {
        let _ = rustix::io::read(&self.doorbell, &mut [0; 8]);
        loop {
            match arrivals.try_recv() {
                Ok(operation) => self.push(operation),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return false,
            }
        }
        self.watch_doorbell();
        true
    }

    fn watch_doorbell(&mut self) {
        let fd = types::Fd(self.doorbell.as_raw_fd());
        let entry = opcode::PollAdd::new(fd, PollFlags::IN.bits().into()).build();
        // SAFETY: a poll refers to no memory.
        unsafe { self.ring.submission().push(&entry.user_data(DOORBELL_TAG)) }
            .expect("the ring has a place for the doorbell");
    }

    fn push(&mut self, operation: Operation) {
        self.last_tag += 1;
        let entry = operation.next_entry().user_data(self.last_tag);
        self.in_flight.insert(self.last_tag, operation);
        // SAFETY: `in_flight` keeps the file and the buffer until the completion has arrived.
        unsafe { self.ring.submission().push(&entry) }
            .expect("the ring has a place for every operation in flight");
    }
}
