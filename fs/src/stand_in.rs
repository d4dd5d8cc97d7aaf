//! Lets programs be killed while a successor is slow to start, as when its disk hangs.
//!
//! The kernel frees most killed programs by itself, as long as their requests are queued. But it
//! waits for the parts of a direct read or write whatever happens, so somebody has to answer those.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::io::{Errno, ioctl_fionbio};
use tierio_io::allocator::FUSE_REQUEST_BYTES;
use tierio_io::fuse;

use crate::callers::is_told_to_stop;

const LOOK_EVERY: Duration = Duration::from_secs(1);
const OPCODES_OF_READ_AND_WRITE: [u32; 2] = [15, 16];

/// It must be dropped before the mounts are served.
pub struct StandIn(Option<(Sender<()>, JoinHandle<()>)>);

impl StandIn {
    pub fn start(mut devices: Vec<OwnedFd>) -> io::Result<Self> {
        // Requests that are read here could never be answered on a kernel that cannot resend.
        devices.retain(|device| fuse::resend(device).is_ok());
        if devices.is_empty() {
            return Ok(Self(None));
        }
        let (stop, stopped) = channel();
        let thread = std::thread::Builder::new().name("stand-in".into()).spawn(move || {
            while stopped.recv_timeout(LOOK_EVERY) == Err(RecvTimeoutError::Timeout) {
                devices.iter().for_each(|device| drop(free_stopped_callers(device)));
            }
        })?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// Reads all queued requests, fails those of stopped callers, and queues the others again.
fn free_stopped_callers(device: &OwnedFd) -> io::Result<()> {
    // Unlike zeros, ones make it resident. See `NodeAllocator` for why that matters.
    let mut request = vec![1; FUSE_REQUEST_BYTES];
    ioctl_fionbio(device, true)?;
    while rustix::io::read(device, &mut request).is_ok() {
        // These are the offsets in a `fuse_in_header`.
        let word = |at: usize| u32::from_ne_bytes(std::array::from_fn(|byte| request[at + byte]));
        let (opcode, id, thread) = (word(4), &request[8..16], word(32));
        if OPCODES_OF_READ_AND_WRITE.contains(&opcode) && is_told_to_stop(thread) {
            let error = -Errno::INTR.raw_os_error();
            let _ = rustix::io::write(
                device,
                &[&16u32.to_ne_bytes(), &error.to_ne_bytes(), id].concat(),
            );
        }
    }
    fuse::resend(device).and(Ok(ioctl_fionbio(device, false)?))
}
