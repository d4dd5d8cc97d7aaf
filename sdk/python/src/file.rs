//! `tierio.File`.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use pyo3::prelude::*;
use tierio_sdk::Options;

use crate::arguments::{Any, size};
use crate::buffers::{Access, Buffer};
use crate::calls::Answer;
use crate::errors::InvalidArgument;
use crate::{detached, has_raised};

pub fn offset(offset: i64) -> PyResult<u64> {
    size("an offset", offset).map(|offset| offset as u64)
}

/// A read or a write, with all that it needs of Python.
pub struct Transfer {
    buffers: Vec<Buffer>,
    offsets: Vec<u64>,
    /// To the buffers.
    access: Access,
}

impl Transfer {
    pub fn new(buffers: &Any<'_>, offsets: Vec<i64>, access: Access) -> PyResult<Self> {
        let offsets = offsets.into_iter().map(offset).collect::<PyResult<_>>()?;
        Ok(Self { buffers: Buffer::many(buffers, access)?, offsets, access })
    }

    /// Needs no GIL, but dropping it does.
    pub fn run(&mut self, file: &tierio_sdk::File) -> tierio_sdk::Result<Answer> {
        match self.access {
            Access::Write => {
                file.read_many_into(&mut self.buffers, &self.offsets).map(Answer::Counts)
            }
            Access::Read => {
                file.write_many_from(&self.buffers, &self.offsets).map(|()| Answer::Count(None))
            }
        }
    }
}

#[pyclass(frozen, module = "tierio")]
pub struct File {
    path: PathBuf,
    /// Locked only under the GIL, so no other thread can hold it across a fork.
    file: Mutex<Option<Arc<tierio_sdk::File>>>,
}

#[pyfunction]
#[pyo3(signature = (path, mode="r"))]
pub fn open(py: Python<'_>, path: PathBuf, mode: &str) -> PyResult<File> {
    if !matches!(mode, "r" | "w") {
        return Err(InvalidArgument::new_err(format!(r#"the mode is "r" or "w", not {mode:?}"#)));
    }
    let mut options = Options::default();
    options.should_stop = Some(has_raised);
    let file = detached(py, || tierio_sdk::File::open_with(&path, mode == "w", None, &options))?;
    Ok(File { path, file: Mutex::new(Some(file.into())) })
}

impl File {
    pub fn opened(&self) -> PyResult<Arc<tierio_sdk::File>> {
        let file = self.file.lock().unwrap_or_else(PoisonError::into_inner).clone();
        file.ok_or_else(|| InvalidArgument::new_err(format!("{:?} is closed", self.path)))
    }

    fn transfer(&self, buffers: &Any<'_>, offsets: Vec<i64>, access: Access) -> PyResult<Answer> {
        let (file, mut transfer) = (self.opened()?, Transfer::new(buffers, offsets, access)?);
        detached(buffers.py(), || transfer.run(&file))
    }

    fn end(
        &self,
        py: Python<'_>,
        how: fn(tierio_sdk::File) -> tierio_sdk::Result<()>,
    ) -> PyResult<()> {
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
        let (file, offset) = (self.opened()?, self::offset(offset)?);
        let mut room = Buffer::one(buffer, Access::Write)?;
        detached(buffer.py(), || file.read_into(&mut room, offset))
    }

    fn read_many_into(&self, buffers: &Any<'_>, offsets: Vec<i64>) -> PyResult<Answer> {
        self.transfer(buffers, offsets, Access::Write)
    }

    #[pyo3(signature = (buffer, offset=0))]
    fn write_from(&self, buffer: &Any<'_>, offset: i64) -> PyResult<()> {
        let (file, offset) = (self.opened()?, self::offset(offset)?);
        let bytes = Buffer::one(buffer, Access::Read)?;
        detached(buffer.py(), || file.write_from(&bytes, offset))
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
