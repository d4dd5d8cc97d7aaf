//! The calls that can run either at once or on a queue, with all that they need of Python.

use pyo3::prelude::*;
use tierio_sdk::{Kv, Put, PutOptions};

use crate::arguments::{Any, Keys, size};
use crate::buffers::Access;
use crate::device::Buffers;

pub enum Call {
    Put(Keys, Buffers, PutOptions),
    Get { keys: Keys, buffers: Buffers, offsets: Option<Vec<usize>>, is_direct: bool },
    Exists(Keys),
    LongestPrefix(Keys),
    Delete(Keys),
    Flush,
}

#[derive(IntoPyObject)]
pub enum Answer {
    Flags(Vec<bool>),
    Lengths(Vec<Option<usize>>),
    Counts(Vec<usize>),
    /// `None` for a call without a result.
    Count(Option<usize>),
}

impl Call {
    pub fn put(keys: &Any<'_>, buffers: &Any<'_>, options: PutOptions) -> PyResult<Self> {
        Ok(Self::Put(Keys::many(keys)?, Buffers::many(buffers, Access::Read)?, options))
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
        let (keys, buffers) = (Keys::many(keys)?, Buffers::many(buffers, Access::Write)?);
        Ok(Self::Get { keys, buffers, offsets, is_direct })
    }

    pub fn check_for_queue(&self) -> PyResult<()> {
        match self {
            Self::Put(_, buffers, _) | Self::Get { buffers, .. } => buffers.check_for_queue(),
            _ => Ok(()),
        }
    }

    /// Needs no GIL, but dropping the call does.
    pub fn run(&mut self, kv: &Kv) -> tierio_sdk::Result<Answer> {
        match self {
            Self::Put(keys, values, options) => {
                let puts = match values {
                    Buffers::Host(values) => kv.put_many(&keys.slices(), values, options)?,
                    Buffers::Device(on) => {
                        kv.put_from_device(&keys.slices(), on.memory(), options)?
                    }
                };
                Ok(Answer::Flags(puts.iter().map(|&put| put == Put::Stored).collect()))
            }
            Self::Get { keys, buffers, offsets, is_direct } => {
                let keys = &keys.slices();
                let lengths = match (buffers, offsets.as_deref(), is_direct) {
                    (Buffers::Host(into), offsets, true) => kv.get_direct_into(keys, offsets, into),
                    (Buffers::Host(into), None, _) => kv.get_many_into(keys, into),
                    (Buffers::Host(into), Some(offsets), _) => {
                        kv.get_ranges_into(keys, offsets, into)
                    }
                    (Buffers::Device(on), offsets, true) => {
                        kv.get_direct_into_device(keys, offsets, on.memory())
                    }
                    (Buffers::Device(on), offsets, _) => {
                        kv.get_into_device(keys, offsets, on.memory())
                    }
                };
                lengths.map(Answer::Lengths)
            }
            Self::Exists(keys) => kv.exists_many(&keys.slices()).map(Answer::Flags),
            Self::LongestPrefix(keys) => {
                kv.longest_prefix(&keys.slices()).map(Some).map(Answer::Count)
            }
            Self::Delete(keys) => kv.delete_many(&keys.slices()).map(Answer::Flags),
            Self::Flush => kv.flush().map(|()| Answer::Count(None)),
        }
    }
}
