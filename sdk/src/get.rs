//! Loading values.

use std::ops::Range;

use tierio_io::arena::{Run, SharedArena, slice_runs};
use tierio_io::copy::Copier;
use tierio_local::wire::kv::{Batch, KvRequest, KvResponse};

use crate::parts::capacity;
use crate::session::protocol_error;
use crate::{Error, Kv, Result, Sink};

/// A value where it lies, in the node's memory.
pub struct Value<'a> {
    arena: &'a SharedArena,
    runs: &'a [Run],
    len: usize,
}

impl Value<'_> {
    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes of `range` in order, as far as the value goes.
    pub fn chunks(&self, range: Range<usize>) -> impl Iterator<Item = &[u8]> {
        slice_runs(self.runs, range).map(|run| self.arena.read(run))
    }

    /// Copies from `offset` until the value or the sink ends, and returns how many bytes that was.
    pub fn copy_to(&self, offset: usize, sink: &mut (impl Sink + ?Sized)) -> usize {
        let mut copier = Copier::for_value(capacity(sink).min(self.len.saturating_sub(offset)));
        let (mut parts, mut part) = (sink.parts_mut(), &mut [][..]);
        let mut copied_bytes = 0;
        for mut run in slice_runs(self.runs, offset..self.len) {
            while run.len > 0 {
                if part.is_empty() {
                    let Some(next) = parts.next() else { return copied_bytes };
                    part = next;
                }
                let len = run.len.min(part.len());
                let (into, rest) = std::mem::take(&mut part).split_at_mut(len);
                copier.copy(into, self.arena.read(Run { offset: run.offset, len }));
                run = Run { offset: run.offset + len, len: run.len - len };
                part = rest;
                copied_bytes += len;
            }
        }
        copied_bytes
    }
}

impl Kv {
    /// The key's value, or `None` for a miss.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        self.read(key, |value| value.chunks(0..value.len()).collect::<Vec<_>>().concat())
    }

    /// Shows the key's value to `reader` without a copy. The node keeps it in memory meanwhile.
    pub fn read<T>(
        &self,
        key: impl AsRef<[u8]>,
        mut reader: impl FnMut(&Value<'_>) -> T,
    ) -> Result<Option<T>> {
        let results = self.read_each(self.batch(&[key])?, Vec::new(), |_, value| reader(value))?;
        Ok(results.into_iter().next().flatten())
    }

    /// Copies each value to the start of its buffer, and returns its length or `None` for a miss.
    /// If any buffer is too small, none is written.
    pub fn get_many_into(
        &self,
        keys: &[impl AsRef<[u8]>],
        buffers: &mut [impl Sink],
    ) -> Result<Vec<Option<usize>>> {
        let batch = self.batch_to_get(keys, buffers.len(), None)?;
        let capacities = buffers.iter_mut().map(capacity).collect();
        self.read_each(batch, capacities, |index, value| value.copy_to(0, &mut buffers[index]))
    }

    /// Fills each buffer from its offset in the value on, as far as the value goes. Returns the
    /// bytes copied, or `None` for a miss.
    pub fn get_ranges_into(
        &self,
        keys: &[impl AsRef<[u8]>],
        offsets: &[usize],
        buffers: &mut [impl Sink],
    ) -> Result<Vec<Option<usize>>> {
        let batch = self.batch_to_get(keys, buffers.len(), Some(offsets))?;
        let copy =
            |index: usize, value: &Value<'_>| value.copy_to(offsets[index], &mut buffers[index]);
        self.read_each(batch, Vec::new(), copy)
    }

    /// Gets ranges if there are offsets, and otherwise whole values.
    pub(crate) fn get_into(
        &self,
        keys: &[impl AsRef<[u8]>],
        offsets: Option<&[usize]>,
        buffers: &mut [impl Sink],
    ) -> Result<Vec<Option<usize>>> {
        match offsets {
            Some(offsets) => self.get_ranges_into(keys, offsets, buffers),
            None => self.get_many_into(keys, buffers),
        }
    }

    /// Builds the batch for a get. Each key must have a buffer, and an offset if any are given.
    pub(crate) fn batch_to_get(
        &self,
        keys: &[impl AsRef<[u8]>],
        buffers: usize,
        offsets: Option<&[usize]>,
    ) -> Result<Batch> {
        let batch = self.batch(keys)?;
        batch.check_one_each(buffers, "buffers").map_err(Error::refused)?;
        if let Some(offsets) = offsets {
            batch.check_one_each(offsets.len(), "offsets").map_err(Error::refused)?;
        }
        Ok(batch)
    }

    pub(crate) fn read_each<T>(
        &self,
        batch: Batch,
        capacities: Vec<usize>,
        mut reader: impl FnMut(usize, &Value<'_>) -> T,
    ) -> Result<Vec<Option<T>>> {
        let count = batch.count();
        let request = KvRequest::Get { batch, capacities };
        self.node.call(|session| {
            let mut results = Vec::with_capacity(count);
            let mut response = session.ask(&request)?;
            loop {
                let KvResponse::Values(values) = response else { return Err(protocol_error()) };
                if results.len() + values.len() > count {
                    return Err(protocol_error());
                }
                for runs in values {
                    let Some(runs) = runs else {
                        results.push(None);
                        continue;
                    };
                    let len = session.measure(&runs)?;
                    let value = Value { arena: session.memory(), runs: &runs, len };
                    results.push(Some(reader(results.len(), &value)));
                }
                if results.len() == count {
                    // A failure is ignored, since the values are whole even if the node has just
                    // gone.
                    let _ = session.send(&KvRequest::Release);
                    return Ok(results);
                }
                response = session.ask(&KvRequest::Next)?;
            }
        })
    }
}
