//! A process that a test has caused to be started, and that is not its child.

use std::os::fd::OwnedFd;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal};

pub struct Watched {
    pub pid: u64,
    pidfd: OwnedFd,
    pub since: Instant,
}

impl Watched {
    pub fn new(pid: u64) -> Self {
        let process = Pid::from_raw(pid.try_into().unwrap()).unwrap();
        let pidfd = rustix::process::pidfd_open(process, PidfdFlags::empty()).unwrap();
        Self { pid, pidfd, since: Instant::now() }
    }

    /// Does nothing if the process has ended.
    pub fn signal(&self, signal: Signal) {
        let _ = rustix::process::pidfd_send_signal(&self.pidfd, signal);
    }

    pub fn await_exit(&self) {
        let limit = super::HANG.try_into().unwrap();
        let wait = || poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], Some(&limit));
        assert_eq!(rustix::io::retry_on_intr(wait), Ok(1), "process {} does not end", self.pid);
    }

    pub fn is_stopped(&self) -> bool {
        let mut threads = std::fs::read_dir(format!("/proc/{}/task", self.pid)).unwrap().flatten();
        threads.all(|thread| {
            let stat = std::fs::read_to_string(thread.path().join("stat")).unwrap_or_default();
            // io_uring's workers are threads too, and do not stop.
            stat.is_empty() || stat.contains(") T ") || stat.contains("(iou-")
        })
    }
}
