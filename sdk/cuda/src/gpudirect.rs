//! Reads from a disk to a GPU with cuFile, but only where that really bypasses host memory.
//!
//! In its compatibility mode cuFile quietly reads through the host instead, without checksums or
//! overlap, and does not tell which reads it served so. So it is used only with that mode off.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use tierio_io::dynamic::Handle;

use super::CudaMemory;
use super::driver::{Gpu, call};
use super::sys::cufile::{
    CU_FILE_ALLOW_COMPAT_MODE, CU_FILE_HANDLE_TYPE_OPAQUE_FD, CU_FILE_POSIX_IO_MODE,
    CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE, CUfileDescr, CUfileDrvProps, CUfileHandle, Library,
    SetParameterBool,
};

/// A read blocks its thread, so several threads are needed to keep the disk's queue full.
const THREADS: usize = 8;
const MAX_READ_BYTES: usize = 4 << 20;
/// Below this mean size, reads are faster when gathered in pinned memory.
const MIN_MEAN_READ_BYTES: usize = 256 << 10;

/// Opening cuFile takes long and leaves a log in the working directory, so it is not tried blindly.
fn may_work() -> bool {
    let is_on = |name| std::env::var(name).is_ok_and(|value| value.eq_ignore_ascii_case("true"));
    let has_path = Path::new("/proc/driver/nvidia-fs").exists() || is_on("CUFILE_USE_PCIP2PDMA");
    has_path && !is_on("CUFILE_FORCE_COMPAT_MODE")
}

fn open() -> Option<Library> {
    let handle = Handle::open(c"libcufile.so.0").ok()?;
    let library = Library::resolve(handle).ok()?;
    let mut properties = CUfileDrvProps::default();
    // SAFETY: the symbol is null or has this type, and the properties have room to spare.
    let has_opened = unsafe {
        let set = handle.symbol(c"cuFileSetParameterBool");
        let set = std::mem::transmute::<*mut c_void, Option<SetParameterBool>>(set);
        // The setting is refused if the program has opened cuFile itself, whose choice then stands.
        let allow_compatibility = |allow| {
            set.is_some_and(|set| set(CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE, allow).err == 0)
        };
        let is_changed = allow_compatibility(false);
        let has_opened = (library.cuFileDriverOpen)().err == 0;
        if is_changed && !has_opened {
            allow_compatibility(true);
        }
        has_opened && (library.cuFileDriverGetProperties)(&raw mut properties).err == 0
    };
    let through_host = 1 << CU_FILE_ALLOW_COMPAT_MODE | 1 << CU_FILE_POSIX_IO_MODE;
    (has_opened && properties.dcontrolflags & through_host == 0).then_some(library)
}

struct CuFileRead {
    address: u64,
    len: usize,
    offset: u64,
}

/// A file that cuFile has accepted.
struct CuFileHandle<'a> {
    library: &'static Library,
    handle: CUfileHandle,
    _file: &'a File,
}

// SAFETY: cuFile's calls are thread-safe.
unsafe impl Sync for CuFileHandle<'_> {}

impl<'a> CuFileHandle<'a> {
    fn new(library: &'static Library, file: &'a File) -> Option<Self> {
        let (kind, fd) = (CU_FILE_HANDLE_TYPE_OPAQUE_FD, file.as_raw_fd());
        let mut description = CUfileDescr { kind, fd, ..CUfileDescr::default() };
        let mut handle = std::ptr::null_mut();
        // SAFETY: it writes one handle, and the file stays open for as long as that lasts.
        let status =
            unsafe { (library.cuFileHandleRegister)(&raw mut handle, &raw mut description) };
        (status.err == 0).then(|| Self { library, handle, _file: file })
    }

    fn fills(&self, &CuFileRead { address, len, offset }: &CuFileRead) -> bool {
        let into = std::ptr::without_provenance_mut(tierio_io::to_usize(address));
        // SAFETY: the range is within a part of the caller's.
        let got =
            unsafe { (self.library.cuFileRead)(self.handle, into, len, offset.cast_signed(), 0) };
        got == len.cast_signed()
    }
}

impl Drop for CuFileHandle<'_> {
    fn drop(&mut self) {
        // SAFETY: it is released once, and no read is in progress.
        unsafe { (self.library.cuFileHandleDeregister)(self.handle) };
    }
}

/// Reads that are worth making by cuFile.
pub struct GpuDirect<'a> {
    library: &'static Library,
    memory: &'a CudaMemory,
    gpu: &'static Gpu,
    reads: Vec<CuFileRead>,
}

impl<'a> GpuDirect<'a> {
    /// Plans to fill each buffer with its length of bytes from its offset. Returns `None` if cuFile
    /// is unavailable or the reads are too small.
    pub fn plan(memory: &'a CudaMemory, offsets: &[u64], lengths: &[usize]) -> Option<Self> {
        static MAY_WORK: OnceLock<bool> = OnceLock::new();
        static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
        let gpu = memory.gpu.filter(|_| *MAY_WORK.get_or_init(may_work))?;
        let mut reads = Vec::new();
        for (buffer, (&offset, &len)) in offsets.iter().zip(lengths).enumerate() {
            for (address, piece) in memory.pieces(buffer, 0..len) {
                reads.extend((0..piece.len()).step_by(MAX_READ_BYTES).map(|at| CuFileRead {
                    address: address + at as u64,
                    len: MAX_READ_BYTES.min(piece.len() - at),
                    offset: offset + (piece.start + at) as u64,
                }));
            }
        }
        if lengths.iter().sum::<usize>().checked_div(reads.len())? < MIN_MEAN_READ_BYTES {
            return None;
        }
        let _entered = gpu.enter().ok()?;
        Some(Self { library: LIBRARY.get_or_init(open).as_ref()?, memory, gpu, reads })
    }

    /// Returns whether all reads succeeded. If not, the buffers may hold anything, and the caller
    /// must read another way.
    pub fn read(&self, file: &File) -> bool {
        let Ok(_entered) = self.gpu.enter() else { return false };
        let Some(file) = CuFileHandle::new(self.library, file) else { return false };
        // SAFETY: the caller has vouched for the stream. cuFile's reads are in no stream's order.
        let waited = unsafe {
            match self.memory.mark {
                Some(mark) => call!(self.gpu.driver, cuEventSynchronize(mark)),
                None => call!(self.gpu.driver, cuStreamSynchronize(self.memory.stream())),
            }
        };
        if waited.is_err() {
            return false;
        }
        let (next, has_failed) = (AtomicUsize::new(0), AtomicBool::new(false));
        let work = || {
            let entered = self.gpu.enter();
            while let Some(read) = self.reads.get(next.fetch_add(1, Relaxed)) {
                if has_failed.load(Relaxed) || entered.is_err() || !file.fills(read) {
                    return has_failed.store(true, Relaxed);
                }
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..THREADS.min(self.reads.len()) {
                // Without more threads, this one makes all the reads.
                let _ = std::thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
        !has_failed.into_inner()
    }
}
