//! The KV calls that can run at once or on a queue. Each holds all the Python objects it needs.

use pyo3::prelude::*;
use tierio_sdk::{Kv, Put, PutOptions};

use crate::arguments::{Any, KeyBatch, size};
use crate::buffers::BufferAccess;
use crate::device::CallBuffers;

pub enum PyKvCall {
    Put(KeyBatch, CallBuffers, PutOptions),
    Get { keys: KeyBatch, buffers: CallBuffers, offsets: Option<Vec<usize>>, is_direct: bool },
    Exists(KeyBatch),
    LongestPrefix(KeyBatch),
    Delete(KeyBatch),
    Flush,
}

#[derive(IntoPyObject)]
pub enum CallResult {
    Flags(Vec<bool>),
    Lengths(Vec<Option<usize>>),
    Counts(Vec<usize>),
    /// A count, or `None` for a call without a result.
    Count(Option<usize>),
}

impl PyKvCall {
    pub fn put(keys: &Any<'_>, buffers: &Any<'_>, options: PutOptions) -> PyResult<Self> {
        Ok(Self::Put(
            KeyBatch::many(keys)?,
            CallBuffers::many(buffers, BufferAccess::Read)?,
            options,
        ))
    }

    pub fn get(
        keys: &Any<'_>,
        buffers: &Any<'_>,
        offsets: Option<Vec<i64>>,
        is_direct: bool,
    ) -> PyResult<Self> {
        let sizes =
            |offsets: Vec<i64>| offsets.into_iter().map(|at| size("an offset", at)).collect();
        let offsets = offsets.map(sizes).transpose()?;
        let (keys, buffers) =
            (KeyBatch::many(keys)?, CallBuffers::many(buffers, BufferAccess::Write)?);
        Ok(Self::Get { keys, buffers, offsets, is_direct })
    }

    pub fn prepare_for_queue(&mut self) -> PyResult<()> {
        match self {
            Self::Put(_, buffers, _) | Self::Get { buffers, .. } => buffers.prepare_for_queue(),
            _ => Ok(()),
        }
    }

    /// Runs the call. This needs no GIL, but dropping the call does.
    pub fn run(&mut self, kv: &Kv) -> tierio_sdk::Result<CallResult> {
        match self {
            Self::Put(keys, values, options) => {
                let puts = match values {
                    CallBuffers::Host(values) => kv.put_many(&keys.slices(), values, options)?,
                    CallBuffers::Device(on) => {
                        kv.put_from_device(&keys.slices(), on.memory(), options)?
                    }
                };
                Ok(CallResult::Flags(puts.iter().map(|&put| put == Put::Stored).collect()))
            }
            Self::Get { keys, buffers, offsets, is_direct } => {
                let keys = &keys.slices();
                let lengths = match (buffers, offsets.as_deref(), is_direct) {
                    (CallBuffers::Host(into), offsets, true) => {
                        kv.get_direct_into(keys, offsets, into)
                    }
                    (CallBuffers::Host(into), None, _) => kv.get_many_into(keys, into),
                    (CallBuffers::Host(into), Some(offsets), _) => {
                        kv.get_ranges_into(keys, offsets, into)
                    }
                    (CallBuffers::Device(on), offsets, true) => {
                        kv.get_direct_into_device(keys, offsets, on.memory())
                    }
                    (CallBuffers::Device(on), offsets, _) => {
                        kv.get_into_device(keys, offsets, on.memory())
                    }
                };
                lengths.map(CallResult::Lengths)
            }
            Self::Exists(keys) => kv.exists_many(&keys.slices()).map(CallResult::Flags),
            Self::LongestPrefix(keys) => {
                kv.longest_prefix(&keys.slices()).map(Some).map(CallResult::Count)
            }
            Self::Delete(keys) => kv.delete_many(&keys.slices()).map(CallResult::Flags),
            Self::Flush => kv.flush().map(|()| CallResult::Count(None)),
        }
    }
}
