//! Measures the pool, as KV clients on this machine see it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tierio_io::to_usize;
use tierio_reports::text::{count, size};
use tierio_sdk::{Kv, PutOptions};

use super::{Measurement, PIECE_BYTES, Pattern};
use crate::commands::temp_node::TempNode;
use crate::settings::NodeSettings;

const BATCH: usize = 32;
/// The test uses at most this fraction of the pool, since its puts evict users' data from a full
/// one.
const POOL_SHARE: u64 = 16;
const SMALL_BYTES: usize = 4096;
/// The values' TTL, in case the command is killed before it deletes them.
const VALUE_TTL: Duration = Duration::from_secs(600);

struct PoolBench {
    kv: Kv,
    keys: Vec<String>,
    pattern: Pattern,
    options: PutOptions,
}

impl PoolBench {
    fn put(&self) -> Result<Measurement> {
        let (mut values, began) = (vec![self.pattern.0.clone(); BATCH], Instant::now());
        for (batch, keys) in self.keys.chunks(BATCH).enumerate() {
            (batch * BATCH..).zip(&mut values).for_each(|(at, value)| Pattern::stamp(value, at));
            self.kv.put_many(keys, &values[..keys.len()], &self.options)?;
        }
        self.kv.flush()?;
        let bytes = self.keys.len() * PIECE_BYTES;
        Ok(Measurement::new(["pool", "put"], PIECE_BYTES, bytes, began.elapsed()))
    }

    /// Times gets of all keys. Values that a small pool has evicted are not counted.
    fn get(&self) -> Result<Measurement> {
        let mut buffers = vec![self.pattern.0.clone(); BATCH];
        let (mut took, mut kept) = (Duration::ZERO, 0);
        for (batch, keys) in self.keys.chunks(BATCH).enumerate() {
            let asked = Instant::now();
            let lengths = self.kv.get_many_into(keys, &mut buffers[..keys.len()])?;
            took += asked.elapsed();
            for ((number, buffer), len) in (batch * BATCH..).zip(&buffers).zip(lengths) {
                if len.is_some() {
                    self.pattern.verify(buffer, number, "pool")?;
                    kept += 1;
                }
            }
        }
        ensure!(kept > 0, "the members kept none of the values; are they full of pins?");
        Ok(Measurement::new(["pool", "get"], PIECE_BYTES, kept * PIECE_BYTES, took))
    }

    /// The values are put by one node and fetched by another, which cannot have kept a copy.
    fn run(mut self, reader: &TempNode) -> Result<Vec<Measurement>> {
        let puts = self.put()?;
        let small_keys = self.small_keys();
        let mut small = self.pattern.0[..SMALL_BYTES].to_vec();
        for (number, key) in small_keys.iter().enumerate() {
            Pattern::stamp(&mut small, number);
            self.kv.put_many(&[key], &[&small], &self.options)?;
        }
        self.kv.flush()?;
        self.kv = reader.client().kv(self.kv.namespace())?;
        let gets = self.get()?;
        let small_get = || {
            let number = fastrand::usize(..small_keys.len());
            let value = self.kv.get(&small_keys[number])?.context("a member has lost a value")?;
            self.pattern.verify(&value, number, "pool")
        };
        Ok(vec![puts, gets, Measurement::one_at_a_time(["pool", "get"], SMALL_BYTES, small_get)?])
    }

    fn small_keys(&self) -> Vec<String> {
        self.keys.iter().take(BATCH).map(|key| format!("{key}-small")).collect()
    }
}

pub fn measure(settings: &NodeSettings, pieces: usize) -> Result<(String, Vec<Measurement>)> {
    let (Some(writer), Some(reader)) = (TempNode::start(settings)?, TempNode::start(settings)?)
    else {
        return Ok(("none; a running node's --pool, or TIERIO_POOL, names one".into(), Vec::new()));
    };
    writer.stats()?;
    let members = reader.stats()?.pool.map(|pool| pool.members).unwrap_or_default();
    let up = Vec::from_iter(members.iter().filter(|member| member.up));
    if up.is_empty() {
        bail!("no member of the pool answers; `tierio doctor` says why");
    }
    let capacity_bytes: u64 = up.iter().filter_map(|member| member.capacity_bytes).sum();
    let pieces = pieces.min(to_usize(capacity_bytes / POOL_SHARE) / PIECE_BYTES).max(1);
    let fabrics = BTreeSet::from_iter(up.iter().map(|member| member.fabric.to_string()));
    let subject = format!(
        "{} of KV on {}, over {}",
        size((pieces * PIECE_BYTES) as u64),
        count(up.len() as u64, "member"),
        Vec::from_iter(fabrics).join(" and ")
    );

    let (kv, run) = (writer.client().kv("tierio-bench")?, fastrand::u64(..));
    let keys = Vec::from_iter((0..pieces).map(|number| format!("{run:x}-{number}")));
    let mut options = PutOptions::default();
    (options.chain, options.ttl) = (false, Some(VALUE_TTL));
    let bench = PoolBench { kv: kv.clone(), keys, pattern: Pattern::new(), options };
    let all_keys = [bench.keys.clone(), bench.small_keys()].concat();
    let measurements = bench.run(&reader).context("cannot measure the pool");
    let deleted = all_keys.chunks(1024).try_for_each(|keys| kv.delete_many(keys).map(drop));
    let measurements = measurements?;
    deleted?;
    Ok((subject, measurements))
}
