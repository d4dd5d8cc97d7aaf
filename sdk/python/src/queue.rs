//! `tierio.PyQueue`.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tierio_sdk::{Kv, Ticket};

use crate::arguments::{Any, KeyBatch, put_options, seconds, size};
use crate::buffers::BufferAccess;
use crate::calls::{CallResult, PyKvCall};
use crate::errors::{InvalidArgument, exception};
use crate::file::{FileTransfer, PyFile};
use crate::stopping::{CancelFlag, detached};

const CHECK_SIGNALS_EVERY: Duration = Duration::from_millis(100);

/// The SDK's queue. Each call comes back with its result, so that the queue's threads never need
/// the GIL to drop it.
type CallQueue = tierio_sdk::Queue<Finished>;
type Finished = (Box<dyn Send>, tierio_sdk::Result<CallResult>);

#[pyclass(frozen, get_all, module = "tierio", name = "Completion")]
pub struct PyCompletion {
    ticket: Ticket,
    result: Py<PyAny>,
    error: Option<Py<PyAny>>,
}

#[pymethods]
impl PyCompletion {
    fn __repr__(&self, py: Python<'_>) -> String {
        let shown = self.error.as_ref().unwrap_or(&self.result).bind(py);
        format!("<tierio.Completion {}: {shown:?}>", self.ticket)
    }
}

#[pyclass(frozen, module = "tierio", name = "Queue")]
pub struct PyQueue {
    kv: Option<Kv>,
    /// The open queue. It is locked only under the GIL, so no other thread can hold it across a
    /// fork.
    calls: Mutex<Option<Arc<CallQueue>>>,
    /// Cancels the file transfers. Each holds a clone until it ends.
    cancel: CancelFlag,
}

impl PyQueue {
    pub fn start(kv: Option<Kv>, threads: i64) -> PyResult<Self> {
        let threads = size("threads", threads)?;
        let calls = Mutex::new(Some(CallQueue::new(threads).map_err(exception)?.into()));
        Ok(Self { kv, calls, cancel: CancelFlag::default() })
    }

    fn calls(&self) -> PyResult<Arc<CallQueue>> {
        let calls = self.calls.lock().unwrap_or_else(PoisonError::into_inner).clone();
        calls.ok_or_else(|| InvalidArgument::new_err("the queue is closed"))
    }

    fn submit(&self, mut call: PyKvCall) -> PyResult<Ticket> {
        call.prepare_for_queue()?;
        let lacking = || InvalidArgument::new_err("the queue has no namespace; use `kv.queue()`");
        let (kv, is_flush) =
            (self.kv.clone().ok_or_else(lacking)?, matches!(call, PyKvCall::Flush));
        let run = move || -> Finished {
            let answer = call.run(&kv);
            (Box::new(call), answer)
        };
        let calls = self.calls()?;
        if is_flush { calls.submit_after_all(run) } else { calls.submit(run) }.map_err(exception)
    }

    fn submit_transfer(&self, file: &PyFile, mut transfer: FileTransfer) -> PyResult<Ticket> {
        transfer.buffers.prepare_for_queue()?;
        let (file, cancel) = (file.opened()?, self.cancel.clone());
        let run = move || -> Finished {
            let answer = cancel.during(|| transfer.run(&file));
            (Box::new(transfer), answer)
        };
        self.calls()?.submit(run).map_err(exception)
    }
}

#[pymethods]
impl PyQueue {
    #[new]
    #[pyo3(signature = (threads=4))]
    fn new(threads: i64) -> PyResult<Self> {
        Self::start(None, threads)
    }

    fn submit_read(&self, file: &PyFile, buffers: &Any<'_>, offsets: Vec<i64>) -> PyResult<Ticket> {
        self.submit_transfer(file, FileTransfer::new(buffers, offsets, BufferAccess::Write)?)
    }

    fn submit_write(
        &self,
        file: &PyFile,
        buffers: &Any<'_>,
        offsets: Vec<i64>,
    ) -> PyResult<Ticket> {
        self.submit_transfer(file, FileTransfer::new(buffers, offsets, BufferAccess::Read)?)
    }

    fn fileno(&self) -> PyResult<RawFd> {
        Ok(self.calls()?.as_fd().as_raw_fd())
    }

    #[pyo3(signature = (keys, buffers, after=None, chain=true, ttl=None, if_absent=false))]
    fn submit_put(
        &self,
        keys: &Any<'_>,
        buffers: &Any<'_>,
        after: Option<&Any<'_>>,
        chain: bool,
        ttl: Option<f64>,
        if_absent: bool,
    ) -> PyResult<Ticket> {
        self.submit(PyKvCall::put(keys, buffers, put_options(after, chain, ttl, if_absent)?)?)
    }

    #[pyo3(signature = (keys, buffers, offsets=None, *, direct=false))]
    fn submit_get(
        &self,
        keys: &Any<'_>,
        buffers: &Any<'_>,
        offsets: Option<Vec<i64>>,
        direct: bool,
    ) -> PyResult<Ticket> {
        self.submit(PyKvCall::get(keys, buffers, offsets, direct)?)
    }

    fn submit_exists(&self, keys: &Any<'_>) -> PyResult<Ticket> {
        self.submit(PyKvCall::Exists(KeyBatch::many(keys)?))
    }

    fn submit_longest_prefix(&self, keys: &Any<'_>) -> PyResult<Ticket> {
        self.submit(PyKvCall::LongestPrefix(KeyBatch::many(keys)?))
    }

    fn submit_delete(&self, keys: &Any<'_>) -> PyResult<Ticket> {
        self.submit(PyKvCall::Delete(KeyBatch::many(keys)?))
    }

    fn submit_flush(&self) -> PyResult<Ticket> {
        self.submit(PyKvCall::Flush)
    }

    #[pyo3(signature = (timeout=Some(0.0)), text_signature = "($self, timeout=0.0)")]
    fn poll(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<PyCompletion>> {
        let timeout = timeout.map_or(Ok(Duration::MAX), |timeout| seconds("timeout", timeout))?;
        let began = Instant::now();
        let finished = loop {
            let (calls, left) = (self.calls()?, timeout.saturating_sub(began.elapsed()));
            let wait = Some(left.min(CHECK_SIGNALS_EVERY));
            let finished = detached(py, move || calls.poll(usize::MAX, wait))?;
            if !finished.is_empty() || left.is_zero() {
                break finished;
            }
            py.check_signals()?;
        };
        let complete = |(ticket, (_, answer)): (Ticket, Finished)| {
            let (result, error) = match answer {
                Ok(answer) => (answer.into_py_any(py)?, None),
                Err(error) => (py.None(), Some(exception(error).into_py_any(py)?)),
            };
            Ok(PyCompletion { ticket, result, error })
        };
        finished.into_iter().map(complete).collect()
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Some(mut calls) = self.calls.lock().unwrap_or_else(PoisonError::into_inner).take()
        else {
            return Ok(());
        };
        // A read may wait for its origin for minutes, so let a signal cancel it. A forked child,
        // which may not poll, has no reads.
        let mut outcome = Ok(());
        while outcome.is_ok()
            && self.cancel.has_clones()
            && calls.poll(0, Some(Duration::ZERO)).is_ok()
        {
            py.detach(|| std::thread::sleep(Duration::from_millis(1)));
            outcome = py.check_signals().inspect_err(|_| self.cancel.set());
        }
        // A thread that is polling drops its reference shortly. The buffers are the caller's again
        // on return, so this thread must be the one that waits for the calls.
        py.detach(move || {
            while let Err(shared) = Arc::try_unwrap(calls) {
                // In a forked child, which may not poll, that thread is not there.
                if shared.poll(0, Some(Duration::ZERO)).is_err() {
                    return;
                }
                calls = shared;
                std::thread::sleep(CHECK_SIGNALS_EVERY / 10);
            }
        });
        outcome
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (kind, *_exception))]
    fn __exit__(&self, kind: &Any<'_>, _exception: &Any<'_>) -> PyResult<()> {
        if !kind.is_none() {
            self.cancel.set();
        }
        self.close(kind.py())
    }
}
