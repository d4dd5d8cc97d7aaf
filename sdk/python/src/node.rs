//! `tierio.PyNode`.

use std::path::PathBuf;

use pyo3::prelude::*;
use tierio_sdk::Options;

use crate::arguments::{self, Any};
use crate::buffers::BufferAccess;
use crate::errors::exception;
use crate::file::FileTransfer;
use crate::kv::PyKv;
use crate::stopping::{detached, should_stop};

#[pyclass(frozen, module = "tierio", name = "Node")]
pub struct PyNode(tierio_sdk::Node);

#[pymethods]
impl PyNode {
    #[getter]
    fn cache_dir(&self) -> PathBuf {
        self.0.cache_dir().into()
    }

    #[pyo3(signature = (namespace, *, immutable=false))]
    fn kv(&self, namespace: &str, immutable: bool) -> PyResult<PyKv> {
        let kv = self.0.kv(namespace).map_err(exception)?;
        Ok(PyKv(if immutable { kv.immutable() } else { kv }))
    }

    fn namespaces(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        Ok(detached(py, || self.0.namespaces())?.into_iter().map(|info| info.name).collect())
    }

    #[pyo3(signature = (path, buffer, offset=0))]
    fn read_into(&self, path: PathBuf, buffer: &Any<'_>, offset: i64) -> PyResult<usize> {
        let mut transfer = FileTransfer::one(buffer, offset, BufferAccess::Write)?;
        Ok(detached(buffer.py(), || self.0.with_file(&path, false, |file| transfer.read(file)))?[0])
    }

    fn write_from(&self, path: PathBuf, buffer: &Any<'_>) -> PyResult<()> {
        let mut transfer = FileTransfer::one(buffer, 0, BufferAccess::Read)?;
        detached(buffer.py(), || self.0.with_file(&path, true, |file| transfer.write(file)))
    }

    fn __repr__(&self) -> String {
        format!("<tierio.Node {:?}>", self.0.cache_dir())
    }
}

#[pyfunction]
pub fn connect(
    py: Python<'_>,
    cache_dir: Option<PathBuf>,
    socket: Option<PathBuf>,
    config: Option<PathBuf>,
    start: bool,
    timeout: f64,
    program: Option<PathBuf>,
) -> PyResult<PyNode> {
    let mut options = Options::default();
    (options.cache_dir, options.config, options.program) = (cache_dir, config, program);
    (options.start, options.timeout) = (start, arguments::seconds("timeout", timeout)?);
    options.socket = socket;
    options.should_stop = Some(should_stop);
    detached(py, || tierio_sdk::Node::connect(options)).map(PyNode)
}
