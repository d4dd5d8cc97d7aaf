//! Reads and writes between files and arena buffers, on io_uring or on threads.
//!
//! An operation owns its file and buffer until the kernel has let go of them, even if its caller
//! has stopped waiting. Whole pages are moved, so files may be opened with `O_DIRECT`.
//!
//! Start with [`DiskIo`], which the node uses. [`Medium`] claims a device or file for it, [`Pages`]
//! holds the memory of a write, and [`ReadBuffers`] that of reads. [`scatter`] is separate: clients
//! use it to read files into their own memory, without an async runtime.

mod medium;
mod operation;
mod page_lock;
mod pages;
mod read_buffers;
mod ring;
pub mod scatter;
mod sysfs;
pub mod timestamps;

use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Once};

use tokio::sync::{Semaphore, oneshot};

use crate::arena::Buffer;
pub use medium::{Lifetime, Medium, devices_of_size, peek};
use operation::{Direction, Operation};
pub use page_lock::PageLock;
pub use pages::{PageRange, Pages};
pub use read_buffers::{ReadBuffers, ReadTarget};
use ring::DiskRing;
pub use ring::end_of_operations;
pub use sysfs::Traits;

const QUEUE_DEPTH: u32 = 64;
const CORES_PER_RING: usize = 16;

/// Opens a file with `O_DIRECT`, or without it on a file system that does not support that.
pub fn open_direct(options: &OpenOptions, path: &Path) -> io::Result<File> {
    match options.clone().custom_flags(libc::O_DIRECT).open(path) {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => options.open(path),
        other => other,
    }
}

/// Opens the same file again read-only, for a client that must not write to it.
pub fn reopen_read_only(file: &File) -> io::Result<File> {
    open_direct(File::options().read(true), &crate::anchor::path_of(file))
}

/// Closes a file and returns the error that some file systems give only then, which a drop would
/// lose.
#[allow(unsafe_code)]
pub fn close(file: File) -> io::Result<()> {
    // SAFETY: the descriptor is ours, and is gone whatever the result.
    match unsafe { libc::close(file.into_raw_fd()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Has the disk start on the range's dirty pages. Errors are left for the file's next sync.
#[allow(unsafe_code)]
pub fn start_writeback(file: &File, range: Range<u64>) {
    let [offset, len] = [range.start, range.end - range.start].map(u64::cast_signed);
    // SAFETY: it takes only numbers, and the descriptor is open.
    unsafe { libc::sync_file_range(file.as_raw_fd(), offset, len, libc::SYNC_FILE_RANGE_WRITE) };
}

/// A ring with its thread, or else the blocking threads, and the operations that it may have.
struct IoQueue {
    ring: Option<DiskRing>,
    depth: Arc<Semaphore>,
}

pub struct DiskIo(Vec<IoQueue>);

impl DiskIo {
    fn on(ring: Option<DiskRing>) -> Self {
        Self(vec![IoQueue { ring, depth: Arc::new(Semaphore::new(QUEUE_DEPTH as usize)) }])
    }

    /// Fails where io_uring is missing or forbidden, as it is in many containers.
    pub fn on_ring() -> io::Result<Self> {
        DiskRing::start(QUEUE_DEPTH).map(Some).map(Self::on)
    }

    pub fn on_ring_or_threads() -> Self {
        static TOLD: Once = Once::new();
        Self::on_ring().unwrap_or_else(|error| {
            TOLD.call_once(|| {
                tracing::info!("io_uring is not available, so disk I/O runs on threads: {error}");
            });
            Self::on_threads()
        })
    }

    /// For a file system, which on a large machine may lie on more disks than one thread can feed.
    pub fn for_many_disks() -> Self {
        let count = crate::cores().div_ceil(CORES_PER_RING);
        Self((0..count).flat_map(|_| Self::on_ring_or_threads().0).collect())
    }

    pub fn on_threads() -> Self {
        Self::on(None)
    }

    pub fn engine(&self) -> &'static str {
        if self.has_streams() { "io_uring" } else { "threads" }
    }

    /// Fills `buffer` from `offset`. A file that ends sooner gives `UnexpectedEof`.
    pub async fn read(&self, file: Arc<File>, offset: u64, buffer: Buffer) -> io::Result<Buffer> {
        let buffer = Arc::new(buffer);
        let direction = Direction::Read { needed_bytes: buffer.len() };
        self.run(file, offset, buffer.clone().into(), direction).await?;
        Ok(Arc::into_inner(buffer).expect("a finished operation has let go"))
    }

    pub async fn fill(&self, file: Arc<File>, offset: u64, target: ReadTarget) -> io::Result<()> {
        let direction = Direction::Read { needed_bytes: target.bytes() };
        self.run(file, offset, target.0, direction).await
    }

    pub async fn write(&self, file: Arc<File>, offset: u64, pages: Pages) -> io::Result<()> {
        self.write_in_stream(file, offset, pages, 0).await
    }

    /// A device numbers its write streams from 1, and 0 is none. Only io_uring can name one.
    pub async fn write_in_stream(
        &self,
        file: Arc<File>,
        offset: u64,
        pages: Pages,
        stream: u8,
    ) -> io::Result<()> {
        self.run(file, offset, pages, Direction::Write { stream }).await
    }

    pub fn has_streams(&self) -> bool {
        self.0.iter().all(|queue| queue.ring.is_some())
    }

    async fn run(
        &self,
        file: Arc<File>,
        offset: u64,
        pages: Pages,
        direction: Direction,
    ) -> io::Result<()> {
        let idlest = self.0.iter().max_by_key(|queue| queue.depth.available_permits());
        let IoQueue { ring, depth } = idlest.expect("there is a queue");
        let place = depth.clone().acquire_owned().await.map_err(io::Error::other)?;
        let (done, result) = oneshot::channel();
        let operation = Operation::new(file, offset, pages, direction, done, place);
        match ring {
            Some(ring) => ring.submit(operation)?,
            None => drop(tokio::task::spawn_blocking(|| operation.run_blocking())),
        }
        result.await.map_err(io::Error::other)?
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::arena::{Arena, MAX_BUFFER_BYTES};

    fn engines() -> [DiskIo; 2] {
        [DiskIo::on_ring().expect("these tests need io_uring"), DiskIo::on_threads()]
    }

    #[tokio::test]
    async fn bytes_come_back_and_padding_is_blank() {
        for io in engines() {
            let arena = Arena::new(2 * MAX_BUFFER_BYTES).unwrap();
            arena.try_allocate(8192).unwrap().fill(0xff);
            let file = Arc::new(tempfile::tempfile().unwrap());
            let mut buffer = arena.try_allocate(5000).unwrap();
            buffer.fill(7);
            buffer.clear_padding();
            io.write(file.clone(), 4096, Arc::new(buffer).into()).await.unwrap();

            let back = io.read(file, 4096, arena.try_allocate(8192).unwrap()).await.unwrap();
            assert!(back[..5000].iter().all(|&byte| byte == 7));
            assert!(back[5000..].iter().all(|&byte| byte == 0));
        }
    }

    #[tokio::test]
    async fn a_short_file_is_an_error_unless_only_padding_is_missing() {
        for io in engines() {
            let arena = Arena::new(MAX_BUFFER_BYTES).unwrap();
            let file = Arc::new(tempfile::tempfile().unwrap());
            file.set_len(5000).unwrap();
            assert!(io.read(file.clone(), 0, arena.try_allocate(5000).unwrap()).await.is_ok());
            let error = io.read(file, 0, arena.try_allocate(5001).unwrap()).await.err().unwrap();
            assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
        }
    }

    #[tokio::test]
    async fn an_abandoned_read_keeps_its_buffer_until_the_kernel_is_done() {
        let io = DiskIo::on_ring().unwrap();
        let arena = Arena::new(MAX_BUFFER_BYTES).unwrap();
        let (reader, mut writer) = io::pipe().unwrap();
        let file = Arc::new(File::from(std::os::fd::OwnedFd::from(reader)));
        let read = io.read(file, 0, arena.try_allocate(4096).unwrap());
        assert!(tokio::time::timeout(Duration::from_millis(50), read).await.is_err());
        assert_eq!(arena.used_bytes(), 4096);

        let released = arena.released().notified();
        io::Write::write_all(&mut writer, &[1; 4096]).unwrap();
        released.await;
        assert_eq!(arena.used_bytes(), 0);
    }
}
