//! Gets and puts KV values with buffers on a device.
//!
//! A value may be larger than the staging buffer. It is then moved in steps while the node holds
//! that one version of it, and never by several requests, between which it could be replaced.

use std::ops::Range;

use tierio_io::arena::{Run, Runs, SharedArena, slice_runs};
use tierio_io::copy::Copier;
use tierio_local::wire::kv::Refusal;

use super::pipeline::Pipeline;
use super::plan::{BufferSpan, carve, place, steps};
use super::{DeviceCopy, DeviceMemory};
use crate::session::SessionError;
use crate::{Error, Kv, Put, PutOptions, Result, Value};

/// Steps from memory are small so that overlap starts soon. No disk idles between them.
const MEMORY_STEP_BYTES: usize = 4 << 20;

/// Gathers values in the free half, and sends that on whenever it has a step's worth.
struct UploadBatcher<'a, 'b> {
    pipeline: &'a mut Pipeline<'b>,
    copies: Vec<DeviceCopy>,
}

impl UploadBatcher<'_, '_> {
    fn add(&mut self, buffer: usize, value: &Value<'_>, range: Range<usize>) -> Result<()> {
        let (step_bytes, mut offset) = (MEMORY_STEP_BYTES.min(self.pipeline.half_bytes), 0);
        while offset < range.len() {
            let start = self.copies.last().map_or(0, |copy| copy.staged.end);
            let end = step_bytes.min(start + range.len() - offset);
            value.copy_to(range.start + offset, &mut self.pipeline.free_half()?[start..end]);
            self.copies.push(DeviceCopy { buffer, offset, staged: start..end });
            offset += end - start;
            if end == step_bytes {
                self.pipeline.upload(std::mem::take(&mut self.copies))?;
            }
        }
        Ok(())
    }
}

/// The arguments of a get, each with an item for each key.
struct Get<'a, K> {
    kv: &'a Kv,
    keys: &'a [K],
    offsets: Option<&'a [usize]>,
    capacities: Vec<usize>,
}

impl<'a, K: AsRef<[u8]>> Get<'a, K> {
    fn new(
        kv: &'a Kv,
        keys: &'a [K],
        offsets: Option<&'a [usize]>,
        memory: &dyn DeviceMemory,
    ) -> Result<Self> {
        let capacities = memory.lengths();
        kv.batch_to_get(keys, capacities.len(), offsets)?;
        Ok(Self { kv, keys, offsets, capacities })
    }

    fn offset(&self, index: usize) -> usize {
        self.offsets.map_or(0, |offsets| offsets[index])
    }

    fn run(
        &self,
        memory: &dyn DeviceMemory,
        load: impl FnOnce(&mut Pipeline<'_>) -> Result<Vec<Option<usize>>>,
    ) -> Result<Vec<Option<usize>>> {
        if self.capacities.iter().all(|&len| len == 0) {
            let mut nothing = vec![[0u8; 0]; self.keys.len()];
            return self.kv.get_into(self.keys, self.offsets, &mut nothing);
        }
        let mut pipeline = Pipeline::begin(memory)?;
        let lengths = load(&mut pipeline)?;
        self.kv.node.report(pipeline.finish()?);
        Ok(lengths)
    }

    fn load_by_node(
        &self,
        pipeline: &mut Pipeline<'_>,
        which: Range<usize>,
    ) -> Result<Vec<Option<usize>>> {
        let batch = self.kv.unchecked_batch(&self.keys[which.clone()]);
        let whole = if self.offsets.is_some() { &[] } else { &self.capacities[which.clone()] };
        let (mut batcher, mut outcome) = (UploadBatcher { pipeline, copies: Vec::new() }, Ok(()));
        let lengths = self.kv.read_each(batch, whole.into(), |index, value| {
            let (buffer, start) = (which.start + index, self.offset(which.start + index));
            let len = value.len().saturating_sub(start).min(self.capacities[buffer]);
            if outcome.is_ok() {
                outcome = batcher.add(buffer, value, start..start + len);
            }
            len
        })?;
        outcome?;
        batcher.pipeline.upload(batcher.copies).map(|()| lengths)
    }

    /// Loads as many buffers from `first` on as fit in a half. One that is larger than a half is
    /// loaded alone, through the node.
    fn load_direct(&self, pipeline: &mut Pipeline<'_>, first: usize) -> Result<Vec<Option<usize>>> {
        let mut used = 0;
        let fit = |buffer: usize| {
            let len = self.capacities[buffer];
            let start = place(used, self.offset(buffer) as u64, len);
            used = start.saturating_add(len);
            (used <= pipeline.half_bytes).then_some(DeviceCopy {
                buffer,
                offset: 0,
                staged: start..used,
            })
        };
        let mut copies: Vec<_> = (first..self.keys.len()).map_while(fit).collect();
        if copies.is_empty() {
            return self.load_by_node(pipeline, first..first + 1);
        }
        let which = first..first + copies.len();
        let offsets = self.offsets.map(|offsets| &offsets[which.clone()]);
        let mut staged = carve(pipeline.free_half()?, &copies);
        let lengths = self.kv.get_direct_into(&self.keys[which], offsets, &mut staged)?;
        for (copy, len) in copies.iter_mut().zip(&lengths) {
            copy.staged.end = copy.staged.start + len.unwrap_or(0);
        }
        pipeline.upload(copies).map(|()| lengths)
    }

    /// Checks sizes first. A get that takes several requests would otherwise find a buffer too
    /// small only after it had written others.
    fn check_that_values_fit(&self) -> Result<()> {
        let lengths = self.kv.lengths(self.keys)?.into_iter().map(|len| len.unwrap_or(0));
        match lengths.zip(&self.capacities).enumerate().find(|(_, (len, room))| len > room) {
            None => Ok(()),
            Some((index, (len, &room))) => {
                Err(Error::refused(Refusal::buffer_too_small(index, len, room)))
            }
        }
    }
}

impl Kv {
    /// As [`Self::get_many_into`] or, with offsets, [`Self::get_ranges_into`], to buffers on an
    /// accelerator. The bytes are there on return.
    pub fn get_into_device(
        &self,
        keys: &[impl AsRef<[u8]>],
        offsets: Option<&[usize]>,
        memory: &mut dyn DeviceMemory,
    ) -> Result<Vec<Option<usize>>> {
        let get = Get::new(self, keys, offsets, memory)?;
        get.run(memory, |pipeline| get.load_by_node(pipeline, 0..keys.len()))
    }

    /// As [`Self::get_direct_into`], to buffers on an accelerator. The value for a buffer that is
    /// larger than a half of the staging comes through the node's memory.
    pub fn get_direct_into_device(
        &self,
        keys: &[impl AsRef<[u8]>],
        offsets: Option<&[usize]>,
        memory: &mut dyn DeviceMemory,
    ) -> Result<Vec<Option<usize>>> {
        let get = Get::new(self, keys, offsets, memory)?;
        if offsets.is_none() {
            get.check_that_values_fit()?;
        }
        get.run(memory, |pipeline| {
            let mut lengths = Vec::with_capacity(keys.len());
            while lengths.len() < keys.len() {
                lengths.extend(get.load_direct(pipeline, lengths.len())?);
            }
            Ok(lengths)
        })
    }

    /// As [`Self::put_many`], from buffers on an accelerator. If the device fails, each key has its
    /// old value or the whole of its new one.
    pub fn put_from_device(
        &self,
        keys: &[impl AsRef<[u8]>],
        memory: &dyn DeviceMemory,
        options: &PutOptions,
    ) -> Result<Vec<Put>> {
        let lengths = memory.lengths();
        if lengths.iter().all(|&len| len == 0) {
            return self.put_many(keys, &vec![[0u8; 0]; lengths.len()], options);
        }
        let (mut pipeline, mut failure) = (Pipeline::begin(memory)?, None);
        let puts = self.put_with(keys, lengths, options, |arena, first, room| {
            fill(&mut pipeline, arena, first, room).map_err(|error| {
                failure = Some(error);
                // Hanging up is how a put is abandoned: the node drops the room that it lent.
                SessionError::Broken(std::io::ErrorKind::Other.into())
            })
        });
        let (puts, _doubtful) = failure.map_or(puts, Err)?;
        self.node.report(pipeline.finish()?);
        Ok(puts)
    }
}

fn fill(
    pipeline: &mut Pipeline<'_>,
    arena: &SharedArena,
    first: usize,
    room: &[Option<Runs>],
) -> Result<()> {
    let runs_of = |buffer: usize| room[buffer - first].as_deref().unwrap_or_default();
    let len_of = |buffer| runs_of(buffer).iter().map(|run| run.len).sum();
    let spans = (first..first + room.len()).map(|buffer| BufferSpan {
        buffer,
        len: len_of(buffer),
        position: 0,
    });
    pipeline.download(steps(spans, MEMORY_STEP_BYTES.min(pipeline.half_bytes)), |copies, half| {
        for DeviceCopy { buffer, offset, staged } in copies {
            let (mut copier, mut at) = (Copier::for_value(staged.len()), staged.start);
            for run @ Run { len, .. } in
                slice_runs(runs_of(*buffer), *offset..offset + staged.len())
            {
                arena.write(run, &half[at..at + len], &mut copier);
                at += len;
            }
        }
        Ok(())
    })
}
