//! `bench`: what this machine's disk and pool can do.

mod disk;
mod pool;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Serialize;
use tierio_local::report::Latency;
use tierio_reports::stats::tiers::percentiles;
use tierio_reports::text::{print, printable, rate, size};
use tierio_types::timer::Timer;

use super::running_settings;
use crate::cli::{BenchArgs, NodeArgs};
use crate::settings::{Sources, values};

const DEFAULT_BYTES: u64 = 1 << 30;
const PIECE_BYTES: usize = 1 << 20;
/// Small calls are timed one at a time, until this count or the time below is reached.
const SMALL_CALLS: usize = 1000;
const SMALL_CALLS_FOR: Duration = Duration::from_secs(2);

/// One result. The fields' names are public through `--json`.
#[derive(Serialize)]
struct Measurement {
    tier: &'static str,
    operation: &'static str,
    call_bytes: usize,
    bytes_per_second: u64,
    latency: Option<Latency>,
}

impl Measurement {
    fn new(name: [&'static str; 2], call_bytes: usize, moved_bytes: usize, took: Duration) -> Self {
        let rate = moved_bytes as u128 * 1_000_000 / took.as_micros().max(1);
        let ([tier, operation], bytes_per_second) = (name, rate.try_into().unwrap_or(u64::MAX));
        Self { tier, operation, call_bytes, bytes_per_second, latency: None }
    }

    fn one_at_a_time(
        name: [&'static str; 2],
        call_bytes: usize,
        mut call: impl FnMut() -> Result<()>,
    ) -> Result<Self> {
        let (timer, began, mut calls) = (Timer::default(), Instant::now(), 0);
        while calls < SMALL_CALLS && began.elapsed() < SMALL_CALLS_FOR {
            let asked = Instant::now();
            call()?;
            timer.note(asked.elapsed());
            calls += 1;
        }
        let all = Self::new(name, call_bytes, calls * call_bytes, began.elapsed());
        Ok(Self { latency: timer.latency(), ..all })
    }

    fn describe(&self) -> String {
        let (each, speed) = (size(self.call_bytes as u64), rate(self.bytes_per_second));
        let line = format!("{:8}{:6}{each:>8}{speed:>14}", "", self.operation);
        let [median, p99] = percentiles(self.latency);
        match self.latency {
            Some(_) => format!("{line}   one at a time: {median}, 99% within {p99}"),
            None => line,
        }
    }
}

/// Random bytes, so that nothing can compress them, with a piece's number in each of its pages.
struct Pattern(Vec<u8>);

impl Pattern {
    const PAGE_BYTES: usize = 4096;

    fn new() -> Self {
        let mut bytes = vec![0; PIECE_BYTES];
        fastrand::fill(&mut bytes);
        Self(bytes)
    }

    /// Writes the piece's number into each page. `piece` must already hold the pattern.
    fn stamp(piece: &mut [u8], number: usize) {
        for page in piece.chunks_mut(Self::PAGE_BYTES) {
            page[..8].copy_from_slice(&number.to_le_bytes());
        }
    }

    /// Checks a piece, or the first pages of one, against the pattern.
    fn verify(&self, piece: &[u8], number: usize, tier: &str) -> Result<()> {
        let mut pages = piece.chunks(Self::PAGE_BYTES).zip(self.0.chunks(Self::PAGE_BYTES));
        let is_right = |(ours, own): (&[u8], &[u8])| {
            ours[..8] == number.to_le_bytes() && ours[8..] == own[8..]
        };
        ensure!(pages.all(is_right), "the {tier} gave back other bytes than it was given");
        Ok(())
    }
}

pub fn run(sources: &Sources, cache_dir: PathBuf, args: &BenchArgs) -> Result<()> {
    let bytes = args.size.as_ref().map(|text| values::read("--size", text, values::memory));
    let pieces = tierio_io::to_usize(bytes.transpose()?.unwrap_or(DEFAULT_BYTES)) / PIECE_BYTES;
    let settings = match running_settings(&cache_dir)? {
        Some(settings) => settings,
        None => sources.node(cache_dir.clone(), &NodeArgs::default())?,
    };
    let mut all = Vec::new();
    let mut show = |tier: &str, (subject, measurements): (String, Vec<Measurement>)| {
        let lines = [format!("{tier:8}{}", printable(&subject))].into_iter();
        let lines = Vec::from_iter(lines.chain(measurements.iter().map(Measurement::describe)));
        all.extend(measurements);
        if args.format.json { Ok(()) } else { print(&lines.join("\n")) }
    };
    show("disk", disk::measure(&cache_dir, pieces)?)?;
    let outcome = pool::measure(&settings, pieces).and_then(|measured| show("pool", measured));
    if args.format.json {
        print(&format!("{:#}", serde_json::json!({ "measurements": all })))?;
    }
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_byte_or_another_piece_is_found() {
        let pattern = Pattern::new();
        let mut piece = pattern.0.clone();
        Pattern::stamp(&mut piece, 7);
        assert!(pattern.verify(&piece, 7, "disk").is_ok());
        assert!(pattern.verify(&piece, 8, "disk").is_err());
        piece[PIECE_BYTES - 1] ^= 1;
        assert!(pattern.verify(&piece, 7, "disk").is_err());
    }
}
