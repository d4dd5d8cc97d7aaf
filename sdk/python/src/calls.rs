//! The calls that can run either at once or on a queue, with all that they need of Python.

use pyo3::prelude::*;
use tierio_sdk::{Kv, Put, PutOptions};

use crate::arguments::{Any, Keys, size};
use crate::buffers::{Access, Buffer};

pub enum Call {
    Put(Keys, Vec<Buffer>, PutOptions),
    Get { keys: Keys, buffers: Vec<Buffer>, offsets: Option<Vec<usize>>, is_direct: bool },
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
        Ok(Self::Put(Keys::many(keys)?, Buffer::many(buffers, Access::Read)?, options))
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
        let (keys, buffers) = (Keys::many(keys)?, Buffer::many(buffers, Access::Write)?);
        Ok(Self::Get { keys, buffers, offsets, is_direct })
    }

    /// Needs no GIL, but dropping the call does.
    pub fn run(&mut self, kv: &Kv) -> tierio_sdk::Result<Answer> {
        match self {
            Self::Put(keys, values, options) => {
                let puts = kv.put_many(&keys.slices(), values, options)?;
                Ok(Answer::Flags(puts.iter().map(|&put| put == Put::Stored).collect()))
            }
            Self::Get { keys, buffers, offsets, is_direct: true } => {
                kv.get_direct_into(&keys.slices(), offsets.as_deref(), buffers).map(Answer::Lengths)
            }
            Self::Get { keys, buffers, offsets: None, .. } => {
                kv.get_many_into(&keys.slices(), buffers).map(Answer::Lengths)
            }
            Self::Get { keys, buffers, offsets: Some(offsets), .. } => {
                kv.get_ranges_into(&keys.slices(), offsets, buffers).map(Answer::Lengths)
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
