//! The caller's buffers on a GPU.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::thread::{ThreadId, current};

use super::driver::{CudaDriver, Gpu, call};
use super::sys::cuda::{CU_EVENT_DISABLE_TIMING, CUevent, CUstream};

/// The handle by which each thread means its own default stream.
const CU_STREAM_PER_THREAD: usize = 2;

struct DevicePart {
    address: u64,
    /// The part's offsets within its buffer.
    range: Range<usize>,
}

/// Buffers on one NVIDIA GPU, each in any number of parts.
pub struct CudaMemory {
    /// The GPU that holds the buffers, or `None` if they have no bytes.
    pub(super) gpu: Option<&'static Gpu>,
    stream: CUstream,
    /// The thread that named the stream.
    thread: ThreadId,
    /// The event that stands in for the stream, once that has been [marked](Self::mark_stream).
    pub(super) mark: Option<CUevent>,
    buffers: Vec<Vec<DevicePart>>,
}

// SAFETY: `stream` gives a handle that is right on any thread.
unsafe impl Send for CudaMemory {}
// SAFETY: as for `Send`, and the driver's calls are thread-safe.
unsafe impl Sync for CudaMemory {}

impl Drop for CudaMemory {
    fn drop(&mut self) {
        if let Some((gpu, mark)) = self.gpu.zip(self.mark) {
            // SAFETY: the event is ours, and is released once.
            unsafe { (gpu.driver.library.cuEventDestroy_v2)(mark) };
        }
    }
}

fn invalid(message: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, message)
}

impl CudaMemory {
    /// Each buffer is a list of parts, as addresses and lengths. A call on them comes after all
    /// that was queued on `stream` before it, and its copies are complete when it returns.
    ///
    /// # Safety
    ///
    /// `stream` is null, for the default stream, or a `cudaStream_t` of the GPU's primary context,
    /// which is the one that the CUDA runtime uses. It and the parts outlive the result.
    pub unsafe fn from_raw(
        buffers: impl IntoIterator<Item = impl IntoIterator<Item = (u64, usize)>>,
        stream: *mut c_void,
    ) -> io::Result<Self> {
        let mut memory =
            Self { gpu: None, stream, thread: current().id(), mark: None, buffers: Vec::new() };
        let (driver, mut ordinal) = (CudaDriver::get()?, None);
        for buffer in buffers {
            let (mut parts, mut start) = (Vec::new(), 0usize);
            for (address, len) in buffer.into_iter().filter(|&(_, len)| len > 0) {
                for byte in [address, address.saturating_add(len as u64 - 1)] {
                    let outside = || format!("the {len} bytes at {address:#x} are not on a GPU");
                    let owner = driver.owner(byte)?.ok_or_else(|| invalid(outside()))?;
                    let first = *ordinal.get_or_insert(owner);
                    if owner != first {
                        let both = format!("GPU {first} and GPU {owner}");
                        return Err(invalid(format!("one call has buffers on {both}")));
                    }
                }
                parts.push(DevicePart { address, range: start..start + len });
                start += len;
            }
            memory.buffers.push(parts);
        }
        memory.gpu = ordinal.map(|ordinal| driver.gpu(ordinal)).transpose()?;
        Ok(memory)
    }

    /// The stream that a call must wait for. One thread cannot name another's default stream, but
    /// the legacy default stream waits for those of all threads.
    pub(super) fn stream(&self) -> CUstream {
        let is_foreign =
            self.stream.addr() == CU_STREAM_PER_THREAD && self.thread != current().id();
        if is_foreign { std::ptr::null_mut() } else { self.stream }
    }

    /// Has calls wait only for what is on the stream now. The stream may be destroyed after this.
    #[doc(hidden)]
    pub fn mark_stream(&mut self) -> io::Result<()> {
        let Some(gpu) = self.gpu.filter(|_| self.mark.is_none()) else { return Ok(()) };
        let (_entered, mut event) = (gpu.enter()?, std::ptr::null_mut());
        // SAFETY: it writes one handle, and the caller has vouched for the stream.
        unsafe {
            call!(gpu.driver, cuEventCreate(&raw mut event, CU_EVENT_DISABLE_TIMING))?;
            self.mark = Some(event);
            call!(gpu.driver, cuEventRecord(event, self.stream()))
        }
    }

    #[doc(hidden)]
    pub fn buffer_lengths(&self) -> Vec<usize> {
        self.buffers.iter().map(|parts| parts.last().map_or(0, |part| part.range.end)).collect()
    }

    /// The address of each piece of `range`, and where in the buffer that piece lies.
    pub(super) fn pieces(
        &self,
        buffer: usize,
        range: Range<usize>,
    ) -> impl Iterator<Item = (u64, Range<usize>)> {
        let parts = &self.buffers[buffer];
        let first = parts.partition_point(|part| part.range.end <= range.start);
        parts[first..].iter().map_while(move |part| {
            let (start, end) = (range.start.max(part.range.start), range.end.min(part.range.end));
            (start < end).then(|| (part.address + (start - part.range.start) as u64, start..end))
        })
    }
}
