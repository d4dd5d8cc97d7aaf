//! `tierio._native`. Its types and their documentation are in `tierio/_native.pyi`.

mod arguments;
mod buffers;
mod calls;
mod device;
mod file;
mod kv;
mod queue;
mod shared_buffer;
mod stopping;

use std::path::PathBuf;

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use tierio_sdk::{ErrorKind, Options};

use arguments::Any;
use buffers::Access;
use file::Transfer;
use stopping::{detached, should_stop};

mod errors {
    pyo3::import_exception!(tierio._errors, Error);
    pyo3::import_exception!(tierio._errors, InvalidArgument);
    pyo3::import_exception!(tierio._errors, TooLarge);
    pyo3::import_exception!(tierio._errors, BufferTooSmall);
    pyo3::import_exception!(tierio._errors, Unavailable);
    pyo3::import_exception!(tierio._errors, DiskError);
    pyo3::import_exception!(tierio._errors, DeviceError);
}

fn exception(error: tierio_sdk::Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Invalid => errors::InvalidArgument::new_err(message),
        ErrorKind::TooLarge => errors::TooLarge::new_err(message),
        ErrorKind::BufferTooSmall => errors::BufferTooSmall::new_err(message),
        ErrorKind::Unavailable => errors::Unavailable::new_err(message),
        ErrorKind::Disk => errors::DiskError::new_err(message),
        ErrorKind::Device => errors::DeviceError::new_err(message),
        // Python makes it the subclass for that number, as `open` would raise.
        ErrorKind::File => PyOSError::new_err((error.os_error(), message)),
        _ => errors::Error::new_err(message),
    }
}

#[pyclass(frozen, module = "tierio")]
struct Node(tierio_sdk::Node);

#[pymethods]
impl Node {
    #[getter]
    fn cache_dir(&self) -> PathBuf {
        self.0.cache_dir().into()
    }

    fn kv(&self, namespace: &str) -> PyResult<kv::Kv> {
        self.0.kv(namespace).map(kv::Kv).map_err(exception)
    }

    #[pyo3(signature = (path, buffer, offset=0))]
    fn read_into(&self, path: PathBuf, buffer: &Any<'_>, offset: i64) -> PyResult<usize> {
        let mut transfer = Transfer::one(buffer, offset, Access::Write)?;
        Ok(detached(buffer.py(), || self.0.with_file(&path, false, |file| transfer.read(file)))?[0])
    }

    fn write_from(&self, path: PathBuf, buffer: &Any<'_>) -> PyResult<()> {
        let mut transfer = Transfer::one(buffer, 0, Access::Read)?;
        detached(buffer.py(), || self.0.with_file(&path, true, |file| transfer.write(file)))
    }

    fn __repr__(&self) -> String {
        format!("<tierio.Node {:?}>", self.0.cache_dir())
    }
}

#[pyfunction]
fn connect(
    py: Python<'_>,
    cache_dir: Option<PathBuf>,
    config: Option<PathBuf>,
    start: bool,
    timeout: f64,
    program: Option<PathBuf>,
) -> PyResult<Node> {
    let mut options = Options::default();
    (options.cache_dir, options.config, options.program) = (cache_dir, config, program);
    (options.start, options.timeout) = (start, arguments::seconds("timeout", timeout)?);
    options.should_stop = Some(should_stop);
    detached(py, || tierio_sdk::Node::connect(options)).map(Node)
}

#[pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use super::{Node, connect, kv::Kv, queue::Completion, queue::Queue};

    #[pymodule_export]
    use super::file::{File, open};

    #[pymodule_export]
    use super::shared_buffer::{SharedBuffer, allocate, import_buffer};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
