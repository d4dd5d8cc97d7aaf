//! `tierio.File`.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use pyo3::prelude::*;
use tierio_sdk::Options;

use crate::arguments::{Any, size};
use crate::buffers::Access;
use crate::calls::Answer;
use crate::device::Buffers;
use crate::errors::InvalidArgument;
use crate::stopping::{Switch, detached, should_stop};

fn offset(offset: i64) -> PyResult<u64> {
    size("an offset", offset).map(|offset| offset as u64)
}

/// A read or a write, with all that it needs of Python.
pub struct Transfer {
    pub buffers: Buffers,
    offsets: Vec<u64>,
    /// To the buffers.
    access: Access,
}

impl Transfer {
    pub fn new(buffers: &Any<'_>, offsets: Vec<i64>, access: Access) -> PyResult<Self> {
        let offsets = offsets.into_iter().map(offset).collect::<PyResult<_>>()?;
        Ok(Self { buffers: Buffers::many(buffers, access)?, offsets, access })
    }

    pub fn one(buffer: &Any<'_>, at: i64, access: Access) -> PyResult<Self> {
        Ok(Self { offsets: vec![offset(at)?], buffers: Buffers::one(buffer, access)?, access })
    }

    /// Needs no GIL, but dropping it does.
    pub fn run(&mut self, file: &tierio_sdk::File) -> tierio_sdk::Result<Answer> {
        match self.access {
            Access::Write => self.read(file).map(Answer::Counts),
            Access::Read => self.write(file).map(|()| Answer::Count(None)),
        }
    }

    pub fn read(&mut self, file: &tierio_sdk::File) -> tierio_sdk::Result<Vec<usize>> {
        match &mut self.buffers {
            Buffers::Host(buffers) => file.read_many_into(buffers, &self.offsets),
            Buffers::Device(on) => file.read_into_device(on.memory(), &self.offsets),
        }
    }

    pub fn write(&mut self, file: &tierio_sdk::File) -> tierio_sdk::Result<()> {
        match &mut self.buffers {
            Buffers::Host(buffers) => file.write_many_from(buffers, &self.offsets),
            Buffers::Device(on) => file.write_from_device(on.memory(), &self.offsets),
        }
    }
}

#[pyclass(frozen, module = "tierio")]
pub struct File {
    path: PathBuf,
    /// Locked only under the GIL, so no other thread can hold it across a fork.
    file: Mutex<Option<Arc<tierio_sdk::File>>>,
    switch: Switch,
}

#[pyfunction]
#[pyo3(signature = (path, mode="r"))]
pub fn open(py: Python<'_>, path: PathBuf, mode: &str) -> PyResult<File> {
    if !matches!(mode, "r" | "w") {
        return Err(InvalidArgument::new_err(format!(r#"the mode is "r" or "w", not {mode:?}"#)));
    }
    let mut options = Options::default();
    options.should_stop = Some(should_stop);
    let file = detached(py, || tierio_sdk::File::open_with(&path, mode == "w", None, &options))?;
    Ok(File { path, file: Mutex::new(Some(file.into())), switch: Switch::default() })
}

impl File {
    pub fn opened(&self) -> PyResult<Arc<tierio_sdk::File>> {
        let file = self.file.lock().unwrap_or_else(PoisonError::into_inner).clone();
        file.ok_or_else(|| InvalidArgument::new_err(format!("{:?} is closed", self.path)))
    }

    fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce() -> tierio_sdk::Result<T> + Send,
    ) -> PyResult<T> {
        detached(py, || self.switch.during(call))
    }

    fn transfer(&self, buffers: &Any<'_>, offsets: Vec<i64>, access: Access) -> PyResult<Answer> {
        let (file, mut transfer) = (self.opened()?, Transfer::new(buffers, offsets, access)?);
        self.call(buffers.py(), || transfer.run(&file))
    }

    fn end(
        &self,
        py: Python<'_>,
        how: fn(tierio_sdk::File) -> tierio_sdk::Result<()>,
    ) -> PyResult<()> {
        if self.switch.is_on_this_thread() {
            let cause = format!("{:?} cannot be closed from within its own call", self.path);
            return Err(InvalidArgument::new_err(cause));
        }
        let file = self.file.lock().unwrap_or_else(PoisonError::into_inner).take();
        detached(py, || file.and_then(tierio_sdk::File::when_idle).map_or(Ok(()), how))
    }
}

#[pymethods]
impl File {
    #[getter]
    fn size(&self) -> PyResult<u64> {
        Ok(self.opened()?.size())
    }

    #[pyo3(signature = (buffer, offset=0))]
    fn read_into(&self, buffer: &Any<'_>, offset: i64) -> PyResult<usize> {
        let (file, mut transfer) = (self.opened()?, Transfer::one(buffer, offset, Access::Write)?);
        Ok(self.call(buffer.py(), || transfer.read(&file))?[0])
    }

    fn read_many_into(&self, buffers: &Any<'_>, offsets: Vec<i64>) -> PyResult<Answer> {
        self.transfer(buffers, offsets, Access::Write)
    }

    #[pyo3(signature = (buffer, offset=0))]
    fn write_from(&self, buffer: &Any<'_>, offset: i64) -> PyResult<()> {
        let (file, mut transfer) = (self.opened()?, Transfer::one(buffer, offset, Access::Read)?);
        self.call(buffer.py(), || transfer.write(&file))
    }

    fn write_many_from(&self, buffers: &Any<'_>, offsets: Vec<i64>) -> PyResult<()> {
        self.transfer(buffers, offsets, Access::Read).map(drop)
    }

    fn sync(&self, py: Python<'_>) -> PyResult<()> {
        let file = self.opened()?;
        detached(py, || file.sync())
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.end(py, tierio_sdk::File::close)
    }

    fn discard(&self, py: Python<'_>) -> PyResult<()> {
        self.end(py, tierio_sdk::File::discard)
    }

    fn _interrupt(&self) {
        self.switch.throw();
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (kind, *_exception))]
    fn __exit__(&self, kind: &Any<'_>, _exception: &Any<'_>) -> PyResult<()> {
        if kind.is_none() { self.close(kind.py()) } else { self.discard(kind.py()) }
    }

    fn __repr__(&self) -> String {
        format!("<tierio.File {:?}>", self.path)
    }
}
