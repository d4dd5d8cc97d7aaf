//! What a device has done, for `stats` and for its daily budget.

use std::time::Duration;

use parking_lot::Mutex;
use tierio_transports::report::Latency;

use crate::calendar::now_ms;
use crate::counter::Counter;

const DAY_MS: u64 = 24 * 3600 * 1000;
/// The last so many operations speak for a device's latency.
const SAMPLES: usize = 1024;

#[derive(Default)]
pub struct Traffic {
    pub bytes: Counter,
    operations: Counter,
    samples_us: Mutex<Vec<u32>>,
}

impl Traffic {
    pub fn note(&self, bytes: usize, took: Duration) {
        self.bytes.add(bytes);
        let place = tierio_transports::to_usize(self.operations.add(1)) % SAMPLES;
        let took_us = took.as_micros().try_into().unwrap_or(u32::MAX);
        let mut samples = self.samples_us.lock();
        match samples.get_mut(place) {
            Some(sample) => *sample = took_us,
            None => samples.push(took_us),
        }
    }

    pub fn operations(&self) -> u64 {
        self.operations.get()
    }

    pub fn latency(&self) -> Option<Latency> {
        let mut samples = self.samples_us.lock().clone();
        samples.sort_unstable();
        let at = |percent: usize| samples.get(samples.len() * percent / 100).map(|&us| us.into());
        Some(Latency { median_us: at(50)?, p99_us: at(99)? })
    }
}

#[derive(Default)]
pub struct Meter {
    pub reads: Traffic,
    pub writes: Traffic,
    /// The bytes of values and blocks that were new to the device's class.
    pub stored_bytes: Counter,
    pub rewritten_bytes: Counter,
    pub discarded_bytes: Counter,
    pub errors: Counter,
    pub damage_found: Counter,
    /// A day since 1970, and what was written on it.
    day: Mutex<(u64, u64)>,
}

impl Meter {
    pub fn resuming(day: (u64, u64)) -> Self {
        Self { day: day.into(), ..Self::default() }
    }

    pub fn note_write(&self, bytes: usize, took: Duration) {
        self.writes.note(bytes, took);
        self.add_on(now_ms() / DAY_MS, bytes as u64);
    }

    pub fn today(&self) -> (u64, u64) {
        self.add_on(now_ms() / DAY_MS, 0)
    }

    fn add_on(&self, today: u64, bytes: u64) -> (u64, u64) {
        let mut day = self.day.lock();
        *day = (today, bytes + if day.0 == today { day.1 } else { 0 });
        *day
    }

    pub fn write_amplification(&self) -> Option<f64> {
        let (written, stored) = (self.writes.bytes.get(), self.stored_bytes.get());
        (stored > 0).then(|| (written as f64 / stored as f64 * 1000.0).round() / 1000.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_day_starts_from_nothing() {
        let meter = Meter::resuming((7, 100));
        assert_eq!([meter.add_on(7, 5), meter.add_on(8, 5)], [(7, 105), (8, 5)]);
    }

    #[test]
    fn latency_is_that_of_the_last_operations() {
        let traffic = Traffic::default();
        assert_eq!(traffic.latency(), None);
        let took_us = std::iter::repeat_n(9999, 5000).chain(0..SAMPLES as u64);
        took_us.for_each(|us| traffic.note(1, Duration::from_micros(us)));
        assert_eq!(traffic.latency(), Some(Latency { median_us: 512, p99_us: 1013 }));
    }
}
