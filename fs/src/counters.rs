//! A mount's counters, and the logging of its failures.

use std::io::IoSlice;
use std::time::Instant;

use fuser::{Errno, ReplyData};
use tierio_files::Piece;
use tierio_io::arena::PAGE_BYTES;
use tierio_types::counter::Counter;
use tierio_types::error::Error;
use tierio_types::timer::Timer;

use crate::errno::errno;

const ALWAYS_LOGGED_FAILURES: u64 = 100;

#[derive(Default)]
pub struct MountCounters {
    pub opens: Counter,
    pub passthrough_opens: Counter,
    pub served_bytes: Counter,
    pub failed_reads: Counter,
    pub reads: Timer,
    pub written_bytes: Counter,
    failures: Counter,
}

impl MountCounters {
    /// Returns the errno for `error`. An errno cannot give the cause, so the cause is logged.
    pub fn failed(&self, name: impl FnOnce() -> String, error: &Error) -> Errno {
        let errno = errno(error);
        let is_routine = [
            Errno::ENOENT,
            Errno::EEXIST,
            Errno::ENOTEMPTY,
            Errno::EXDEV,
            Errno::ENODATA,
            Errno::ENOSYS,
        ]
        .contains(&errno);
        if !(is_routine && matches!(error, Error::Refused { .. })) {
            match self.failures.add(1) + 1 {
                ..=ALWAYS_LOGGED_FAILURES => tracing::warn!(file = ?name(), "{error}"),
                failures if failures.is_power_of_two() => {
                    tracing::warn!(file = ?name(), failures, "{error}");
                }
                _ => tracing::debug!(file = ?name(), "{error}"),
            }
        }
        errno
    }

    pub async fn answer_read(
        &self,
        read: impl Future<Output = Result<Vec<Piece>, Errno>>,
        reply: ReplyData,
    ) {
        let asked = Instant::now();
        let pieces = match read.await {
            Ok(pieces) => pieces,
            Err(errno) => return reply.error(errno),
        };
        let slices: Vec<_> = pieces.iter().map(|piece| IoSlice::new(piece)).collect();
        // If the process is killed while the kernel faults in a reply's pages, the read fails with
        // `EIO` and is not sent again. Pages that a client or a predecessor wrote are not mapped yet.
        for slice in &slices {
            let pages = slice.iter().step_by(PAGE_BYTES).chain(slice.last());
            std::hint::black_box(pages.fold(0, |all, byte| all | byte));
        }
        self.served_bytes.add(slices.iter().map(|slice| slice.len()).sum());
        self.reads.note(asked.elapsed());
        reply.data_vectored(&slices);
    }
}
