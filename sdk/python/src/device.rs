//! Buffers on an accelerator. `tierio/_devices.py` describes them, and `_staging.py` drives torch.
#![allow(unsafe_code)]

use std::io;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tierio_sdk::{CudaMemory, DeviceCopy, DeviceMemory, Sink, Staging};

use crate::arguments::Any;
use crate::buffers::{BufferAccess, HostBuffer};
use crate::errors::{InvalidArgument, exception};

/// All the buffers of one call.
pub enum CallBuffers {
    Host(Vec<HostBuffer>),
    Device(DeviceBuffers),
}

impl CallBuffers {
    pub fn one(object: &Any<'_>, access: BufferAccess) -> PyResult<Self> {
        Self::new(object.py(), std::slice::from_ref(object), access)
    }

    pub fn many(objects: &Any<'_>, access: BufferAccess) -> PyResult<Self> {
        Self::new(objects.py(), &objects.try_iter()?.collect::<PyResult<Vec<_>>>()?, access)
    }

    fn new(py: Python<'_>, objects: &[Any<'_>], access: BufferAccess) -> PyResult<Self> {
        match objects.iter().map(|object| HostBuffer::one(object, access)).collect() {
            Ok(buffers) => Ok(Self::Host(buffers)),
            Err(error) => DeviceBuffers::find(py, objects, access)?.map(Self::Device).ok_or(error),
        }
    }

    /// Refuses buffers that torch copies, since that needs the GIL and a queue's threads never take
    /// it. Nothing keeps a CUDA array's stream until its turn, so that is marked now.
    pub fn prepare_for_queue(&mut self) -> PyResult<()> {
        match self {
            Self::Device(DeviceBuffers::Cuda(memory, _)) => {
                memory.mark_stream().map_err(|error| exception(tierio_sdk::Error::of_device(error)))
            }
            Self::Device(DeviceBuffers::Torch(_)) => Err(InvalidArgument::new_err(
                "a queue takes buffers on the CPU or on CUDA; make the blocking call on a thread",
            )),
            _ => Ok(()),
        }
    }
}

pub enum DeviceBuffers {
    Cuda(CudaMemory, #[expect(dead_code, reason = "held for its memory")] Py<PyAny>),
    Torch(TorchMemory),
}

impl DeviceBuffers {
    /// Describes the buffers, or returns `None` if no part of any is on an accelerator.
    fn find(py: Python<'_>, buffers: &[Any<'_>], access: BufferAccess) -> PyResult<Option<Self>> {
        let devices = py.import("tierio._devices")?;
        let described =
            devices.call_method1("describe", (buffers, access == BufferAccess::Write))?;
        (!described.is_none()).then(|| Self::new(described)).transpose()
    }

    fn new(described: Any<'_>) -> PyResult<Self> {
        if !described.is_instance_of::<PyTuple>() {
            let lengths = described.getattr("lengths")?.extract()?;
            return Ok(Self::Torch(TorchMemory { object: described.unbind(), lengths }));
        }
        let (parts, stream, owners): (Vec<Vec<(u64, usize)>>, usize, _) = described.extract()?;
        // SAFETY: the owners keep the parts. The stream lasts until the call returns or is queued.
        let memory =
            unsafe { CudaMemory::from_raw(parts, std::ptr::without_provenance_mut(stream)) };
        Ok(Self::Cuda(
            memory.map_err(|error| exception(tierio_sdk::Error::of_device(error)))?,
            owners,
        ))
    }

    pub fn memory(&mut self) -> &mut dyn DeviceMemory {
        match self {
            Self::Cuda(memory, _) => memory,
            Self::Torch(memory) => memory,
        }
    }
}

pub struct TorchMemory {
    object: Py<PyAny>,
    lengths: Vec<usize>,
}

impl DeviceMemory for TorchMemory {
    fn lengths(&self) -> Vec<usize> {
        self.lengths.clone()
    }

    fn staging(&self) -> io::Result<Box<dyn Staging + '_>> {
        let object = &self.object;
        let mut staging =
            TorchStaging { object, halves: Vec::new(), is_copying: [false; 2], interrupt: None };
        staging.halves = staging
            .call(|object| HostBuffer::many(&object.call_method0("begin")?, BufferAccess::Write))?;
        Ok(Box::new(staging))
    }
}

/// A double buffer that torch copies through. It takes the GIL only to start or wait for copies.
struct TorchStaging<'a> {
    object: &'a Py<PyAny>,
    halves: Vec<HostBuffer>,
    is_copying: [bool; 2],
    /// An exception such as `KeyboardInterrupt`, to be raised unchanged once the copies have ended.
    interrupt: Option<PyErr>,
}

impl TorchStaging<'_> {
    fn call<T>(&mut self, call: impl FnOnce(&Any<'_>) -> PyResult<T>) -> io::Result<T> {
        Python::attach(|py| {
            call(self.object.bind(py)).map_err(|error| {
                let failure = io::Error::other(format!("the device's copy failed: {error}"));
                if !error.is_instance_of::<PyException>(py) {
                    self.interrupt = Some(error);
                }
                failure
            })
        })
    }

    fn start(&mut self, half: usize, is_upload: bool, copies: &[DeviceCopy]) -> io::Result<()> {
        let plain =
            |copy: &DeviceCopy| (copy.buffer, copy.offset, copy.staged.start, copy.staged.end);
        let copies: Vec<_> = copies.iter().map(plain).collect();
        self.is_copying[half] = true;
        self.call(|object| object.call_method1("start", (half, is_upload, copies)).map(drop))
    }
}

impl Staging for TorchStaging<'_> {
    fn wait(&mut self, half: usize) -> io::Result<&mut [u8]> {
        if self.is_copying[half] {
            self.call(|object| object.call_method1("wait", (half,)).map(drop))?;
            self.is_copying[half] = false;
        }
        Ok(self.halves[half].parts_mut().next().unwrap_or_default())
    }

    fn upload(&mut self, half: usize, copies: &[DeviceCopy]) -> io::Result<()> {
        self.start(half, true, copies)
    }

    fn download(&mut self, half: usize, copies: &[DeviceCopy]) -> io::Result<()> {
        self.start(half, false, copies)
    }
}

impl Drop for TorchStaging<'_> {
    fn drop(&mut self) {
        Python::attach(|py| {
            // A signal's handler may have left its exception for the caller to find.
            let pending = PyErr::take(py);
            // If this fails, so has a copy, and the call has that error.
            let _ = self.call(|object| object.call_method0("end").map(drop));
            if let Some(error) = pending.or(self.interrupt.take()) {
                error.restore(py);
            }
        });
    }
}
