//! One call's copies between a pinned double buffer and the caller's buffers.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::ops::Range;

use super::CudaMemory;
use super::driver::{ContextGuard, CudaDriver, Gpu, call};
use super::pinned::{DoubleBuffer, HALF_BYTES};
use super::sys::cuda::CUstream;

pub struct Transfer<'a> {
    memory: &'a CudaMemory,
    gpu: &'static Gpu,
    /// This is `None` only during `drop`.
    pinned: Option<DoubleBuffer>,
    is_copying: [bool; 2],
    _entered: ContextGuard,
}

/// A buffer, a range of it, and where in a half that range is staged.
type Staged = (usize, Range<usize>, usize);

impl<'a> Transfer<'a> {
    /// Begins a transfer. Its copies wait for the work that the caller has queued, but this thread
    /// does not.
    pub fn begin(memory: &'a CudaMemory) -> io::Result<Self> {
        let gpu = memory.gpu.ok_or_else(|| io::Error::other("the buffers have no bytes"))?;
        let (driver, _entered) = (gpu.driver, gpu.enter()?);
        let pinned = Some(gpu.pinned.take(driver)?);
        let transfer = Self { memory, gpu, pinned, is_copying: [false; 2], _entered };
        let DoubleBuffer { stream, caller_done, .. } = *transfer.pinned();
        // SAFETY: the handles are ours, but for the stream that the caller has vouched for.
        unsafe {
            if memory.mark.is_none() {
                call!(driver, cuEventRecord(caller_done, memory.stream()))?;
            }
            call!(driver, cuStreamWaitEvent(stream, memory.mark.unwrap_or(caller_done), 0))?;
        }
        Ok(transfer)
    }

    fn pinned(&self) -> &DoubleBuffer {
        self.pinned.as_ref().expect("it is there until the drop")
    }

    /// Waits for the copies of half 0 or 1, and returns its bytes.
    pub fn wait(&mut self, half: usize) -> io::Result<&mut [u8]> {
        if self.is_copying[half] {
            // SAFETY: the event is ours.
            unsafe { call!(self.gpu.driver, cuEventSynchronize(self.pinned().copied[half]))? };
            self.is_copying[half] = false;
        }
        let start = self.pinned().start.wrapping_add(half * HALF_BYTES);
        // SAFETY: the half is mapped, and no copy uses it until this borrow has ended.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, HALF_BYTES) })
    }

    pub fn upload(&mut self, half: usize, copies: impl Iterator<Item = Staged>) -> io::Result<()> {
        // SAFETY: `start` gives ranges of our pinned memory and of the caller's parts.
        self.start(half, copies, |driver, host, device, len, stream| unsafe {
            call!(driver, cuMemcpyHtoDAsync_v2(device, host, len, stream))
        })
    }

    pub fn download(
        &mut self,
        half: usize,
        copies: impl Iterator<Item = Staged>,
    ) -> io::Result<()> {
        // SAFETY: as for `upload`.
        self.start(half, copies, |driver, host, device, len, stream| unsafe {
            call!(driver, cuMemcpyDtoHAsync_v2(host, device, len, stream))
        })
    }

    fn start(
        &mut self,
        half: usize,
        mut copies: impl Iterator<Item = Staged>,
        copy: impl Fn(&CudaDriver, *mut c_void, u64, usize, CUstream) -> io::Result<()>,
    ) -> io::Result<()> {
        let (driver, &DoubleBuffer { start, stream, copied, .. }) =
            (self.gpu.driver, self.pinned());
        self.is_copying[half] = true;
        let started = copies.try_for_each(|(buffer, range, staged_at)| {
            assert!(staged_at.saturating_add(range.len()) <= HALF_BYTES, "a copy past its half");
            self.memory.pieces(buffer, range.clone()).try_for_each(|(address, piece)| {
                let at = half * HALF_BYTES + staged_at + (piece.start - range.start);
                copy(driver, start.wrapping_add(at).cast(), address, piece.len(), stream)
            })
        });
        // SAFETY: the handles are ours. Copies that started before a failure are covered too.
        started.and(unsafe { call!(driver, cuEventRecord(copied[half], stream)) })
    }
}

impl Drop for Transfer<'_> {
    fn drop(&mut self) {
        let is_busy = self.is_copying.contains(&true);
        let is_usable = |pinned: &DoubleBuffer| {
            // SAFETY: the stream is ours. After an error, no copy may outlive the caller's memory.
            !is_busy
                || unsafe { call!(self.gpu.driver, cuStreamSynchronize(pinned.stream)) }.is_ok()
        };
        self.gpu.pinned.give_back(self.pinned.take().filter(is_usable));
    }
}
