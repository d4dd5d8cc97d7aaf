//! Storing values.

use std::time::Duration;

use tierio_io::arena::{Run, Runs, SharedArena};
use tierio_io::copy::Copier;
use tierio_local::wire::kv::{KvRequest, KvResponse, PutOutcome, PutRequest};

use crate::session::{NodeSession, SessionResult, protocol_error};
use crate::{Error, Kv, Result, Source, Value};

/// How to store a batch. Start from `PutOptions::default()`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PutOptions {
    /// Whether the keys are a prefix chain in order, each useless without the one before. On by
    /// default. A chain is evicted from its end.
    pub chain: bool,
    /// The key that the chain continues from.
    pub after: Option<Vec<u8>>,
    /// How long the values last at most.
    pub ttl: Option<Duration>,
    /// Whether a key that has a value keeps it, with nothing copied.
    pub if_absent: bool,
}

impl Default for PutOptions {
    fn default() -> Self {
        Self { chain: true, after: None, ttl: None, if_absent: false }
    }
}

/// What became of one key of a put.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Put {
    /// The key has the new value.
    Stored,
    /// The put was `if_absent`, and the key had a value.
    Present,
    /// Only pinned values, values in use, or the key's own chain could have made room.
    NoRoom,
}

impl Kv {
    /// Stores one value, in place of any that the key has.
    pub fn put(&self, key: impl AsRef<[u8]>, value: impl Source) -> Result<Put> {
        Ok(self.put_many(&[key], &[value], &PutOptions::default())?[0])
    }

    /// Stores a value for each key. Each is atomic, and visible to all by the time this returns.
    pub fn put_many(
        &self,
        keys: &[impl AsRef<[u8]>],
        values: &[impl Source],
        options: &PutOptions,
    ) -> Result<Vec<Put>> {
        let lengths = values.iter().map(|value| value.parts().map(<[u8]>::len).sum()).collect();
        let (mut puts, doubtful) =
            self.put_with(keys, lengths, options, |arena, first, room| {
                for (value, runs) in values[first..].iter().zip(room) {
                    runs.iter().for_each(|runs| gather(arena, runs, value));
                }
                Ok(())
            })?;
        for index in doubtful {
            let is_own = |found: &Value<'_>| {
                found.chunks(0..found.len()).flatten().eq(values[index].parts().flatten())
            };
            if self.read(&keys[index], is_own)? == Some(true) {
                puts[index] = Put::Stored;
            }
        }
        Ok(puts)
    }

    /// Runs a put. `fill` is given the index of a value, and the room for it and for some that
    /// follow. Also gives the indices of the present values that an attempt which broke off may
    /// have stored.
    pub(crate) fn put_with(
        &self,
        keys: &[impl AsRef<[u8]>],
        lengths: Vec<usize>,
        options: &PutOptions,
        mut fill: impl FnMut(&SharedArena, usize, &[Option<Runs>]) -> SessionResult<()>,
    ) -> Result<(Vec<Put>, Vec<usize>)> {
        let PutOptions { chain, after, ttl, if_absent } = options.clone();
        let batch = self.unchecked_batch(keys);
        let request = PutRequest { batch, lengths: lengths.clone(), after, chain, ttl, if_absent };
        request.check().map_err(Error::refused)?;
        let request = KvRequest::Put(request);
        let (mut copied, mut copied_earlier) = (Vec::new(), 0);
        let puts = self.node.call(|session| {
            copied_earlier = copied.len();
            put(session, &request, &lengths, |arena, first, room| {
                let given = (first..).zip(room).filter(|(_, runs)| if_absent && runs.is_some());
                copied.extend(given.map(|(index, _)| index));
                fill(arena, first, room)
            })
        })?;
        copied.truncate(copied_earlier);
        copied.retain(|&index| puts[index] == Put::Present);
        Ok((puts, copied))
    }
}

fn put(
    session: &mut NodeSession,
    request: &KvRequest,
    lengths: &[usize],
    mut fill: impl FnMut(&SharedArena, usize, &[Option<Runs>]) -> SessionResult<()>,
) -> SessionResult<Vec<Put>> {
    let mut results = Vec::with_capacity(lengths.len());
    let mut response = session.ask(request)?;
    loop {
        let KvResponse::Room { outcomes, room } = response else { return Err(protocol_error()) };
        results.extend(outcomes.iter().map(|outcome| match outcome {
            PutOutcome::Stored => Put::Stored,
            PutOutcome::Present => Put::Present,
            PutOutcome::NoRoom => Put::NoRoom,
        }));
        if results.len() + room.len() > lengths.len() {
            return Err(protocol_error());
        }
        if results.len() == lengths.len() {
            return Ok(results);
        }
        for (index, runs) in (results.len()..).zip(&room) {
            let Some(runs) = runs else { continue };
            if session.measure(runs)? != lengths[index] {
                return Err(protocol_error());
            }
        }
        fill(session.memory(), results.len(), &room)?;
        response = session.ask(&KvRequest::Next)?;
    }
}

fn gather(arena: &SharedArena, runs: &[Run], value: &impl Source) {
    let (mut parts, mut part) = (value.parts(), &[][..]);
    let mut copier = Copier::for_value(runs.iter().map(|run| run.len).sum());
    for mut run in runs.iter().copied() {
        while run.len > 0 {
            if part.is_empty() {
                part = parts.next().expect("a source keeps its length");
            }
            let (bytes, rest) = part.split_at(run.len.min(part.len()));
            arena.write(Run { offset: run.offset, len: bytes.len() }, bytes, &mut copier);
            run = Run { offset: run.offset + bytes.len(), len: run.len - bytes.len() };
            part = rest;
        }
    }
}
