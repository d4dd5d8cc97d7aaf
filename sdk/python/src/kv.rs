//! `tierio.KV`.

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arguments::{self, Any, KeyBatch, put_options, size};
use crate::buffers::{BufferAccess, to_bytes};
use crate::calls::{CallResult, PyKvCall};
use crate::device::CallBuffers;
use crate::queue::PyQueue;
use crate::stopping::detached;

#[pyclass(frozen, module = "tierio", name = "KV")]
pub struct PyKv(pub tierio_sdk::Kv);

impl PyKv {
    fn run(&self, py: Python<'_>, mut call: PyKvCall) -> PyResult<CallResult> {
        detached(py, || call.run(&self.0))
    }

    fn run_for_one<'py>(&self, py: Python<'py>, call: PyKvCall) -> PyResult<Any<'py>> {
        self.run(py, call)?.into_pyobject(py)?.get_item(0)
    }
}

#[pymethods]
impl PyKv {
    #[getter]
    fn namespace(&self) -> &str {
        self.0.namespace()
    }

    #[pyo3(signature = (key, buffer, after=None, ttl=None, if_absent=false))]
    fn put<'py>(
        &self,
        key: &Any<'py>,
        buffer: &Any<'py>,
        after: Option<&Any<'py>>,
        ttl: Option<f64>,
        if_absent: bool,
    ) -> PyResult<Any<'py>> {
        let (values, options) = (
            CallBuffers::one(buffer, BufferAccess::Read)?,
            put_options(after, true, ttl, if_absent)?,
        );
        self.run_for_one(key.py(), PyKvCall::Put(KeyBatch::one(key)?, values, options))
    }

    #[pyo3(signature = (keys, buffers, after=None, chain=true, ttl=None, if_absent=false))]
    fn put_many(
        &self,
        keys: &Any<'_>,
        buffers: &Any<'_>,
        after: Option<&Any<'_>>,
        chain: bool,
        ttl: Option<f64>,
        if_absent: bool,
    ) -> PyResult<CallResult> {
        self.run(
            keys.py(),
            PyKvCall::put(keys, buffers, put_options(after, chain, ttl, if_absent)?)?,
        )
    }

    #[pyo3(signature = (key, offset=0, length=None))]
    fn get(
        &self,
        key: &Any<'_>,
        offset: i64,
        length: Option<i64>,
    ) -> PyResult<Option<Py<PyBytes>>> {
        let (py, key, start) = (key.py(), arguments::key(key)?, size("offset", offset)?);
        let length = length.map_or(Ok(usize::MAX), |length| size("length", length))?;
        let range = start..start.saturating_add(length);
        detached(py, || self.0.read(key, |value| to_bytes(value, range.clone())))?.transpose()
    }

    #[pyo3(signature = (key, buffer, offset=None, *, direct=false))]
    fn get_into<'py>(
        &self,
        key: &Any<'py>,
        buffer: &Any<'py>,
        offset: Option<i64>,
        direct: bool,
    ) -> PyResult<Any<'py>> {
        let offsets = offset.map(|offset| size("offset", offset)).transpose()?.map(|at| vec![at]);
        let buffers = CallBuffers::one(buffer, BufferAccess::Write)?;
        let call = PyKvCall::Get { keys: KeyBatch::one(key)?, buffers, offsets, is_direct: direct };
        self.run_for_one(key.py(), call)
    }

    #[pyo3(signature = (keys, buffers, offsets=None, *, direct=false))]
    fn get_many_into(
        &self,
        keys: &Any<'_>,
        buffers: &Any<'_>,
        offsets: Option<Vec<i64>>,
        direct: bool,
    ) -> PyResult<CallResult> {
        self.run(keys.py(), PyKvCall::get(keys, buffers, offsets, direct)?)
    }

    fn exists<'py>(&self, key: &Any<'py>) -> PyResult<Any<'py>> {
        self.run_for_one(key.py(), PyKvCall::Exists(KeyBatch::one(key)?))
    }

    fn exists_many(&self, keys: &Any<'_>) -> PyResult<CallResult> {
        self.run(keys.py(), PyKvCall::Exists(KeyBatch::many(keys)?))
    }

    fn lengths(&self, py: Python<'_>, keys: &Any<'_>) -> PyResult<Vec<Option<usize>>> {
        let keys = KeyBatch::many(keys)?;
        detached(py, || self.0.lengths(&keys.slices()))
    }

    fn longest_prefix(&self, keys: &Any<'_>) -> PyResult<CallResult> {
        self.run(keys.py(), PyKvCall::LongestPrefix(KeyBatch::many(keys)?))
    }

    fn delete<'py>(&self, key: &Any<'py>) -> PyResult<Any<'py>> {
        self.run_for_one(key.py(), PyKvCall::Delete(KeyBatch::one(key)?))
    }

    fn delete_many(&self, keys: &Any<'_>) -> PyResult<CallResult> {
        self.run(keys.py(), PyKvCall::Delete(KeyBatch::many(keys)?))
    }

    fn clear(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.clear())
    }

    fn pin(&self, py: Python<'_>, key: &Any<'_>) -> PyResult<bool> {
        let key = arguments::key(key)?;
        Ok(detached(py, || self.0.pin_many(&[key]))? == [true])
    }

    fn pin_many(&self, py: Python<'_>, keys: &Any<'_>) -> PyResult<Vec<bool>> {
        let keys = KeyBatch::many(keys)?;
        detached(py, || self.0.pin_many(&keys.slices()))
    }

    fn unpin(&self, py: Python<'_>, key: &Any<'_>) -> PyResult<bool> {
        let key = arguments::key(key)?;
        Ok(detached(py, || self.0.unpin_many(&[key]))? == [true])
    }

    fn unpin_many(&self, py: Python<'_>, keys: &Any<'_>) -> PyResult<Vec<bool>> {
        let keys = KeyBatch::many(keys)?;
        detached(py, || self.0.unpin_many(&keys.slices()))
    }

    #[pyo3(signature = (prefix=None))]
    fn keys(&self, py: Python<'_>, prefix: Option<&Any<'_>>) -> PyResult<Vec<Vec<u8>>> {
        let prefix = prefix.map(arguments::key).transpose()?.unwrap_or_default();
        Ok(detached(py, || self.0.list(prefix))?.into_iter().map(|info| info.key).collect())
    }

    fn set_quota(&self, py: Python<'_>, size_bytes: Option<i64>) -> PyResult<()> {
        let bytes = size_bytes.map(|bytes| size("the quota", bytes)).transpose()?;
        detached(py, || self.0.set_quota(bytes.map(|bytes| bytes as u64)))
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.run(py, PyKvCall::Flush).map(drop)
    }

    #[pyo3(signature = (threads=4))]
    fn queue(&self, threads: i64) -> PyResult<PyQueue> {
        PyQueue::start(Some(self.0.clone()), threads)
    }

    fn __repr__(&self) -> String {
        format!("<tierio.KV {:?}>", self.0.namespace())
    }
}
