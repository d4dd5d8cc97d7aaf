//! Scores the policy against LRU, and moves it towards LRU while it is losing.
//!
//! The forecast can be wrong for a while after a workload changes, and for good in a namespace that
//! is unlike the others that it learns from.

use super::Tick;

/// A net loss of one hit for this many entries takes the policy all the way to LRU.
const ENTRIES_PER_LOSS: usize = 8;
/// However small the cache, one unlucky miss must not decide.
const MIN_LOSSES: usize = 16;
/// LRU neither wins nor loses against itself, so only fading gives the forecast another try.
const KEPT_PER_LAP: f64 = 15.0 / 16.0;

#[derive(Clone, Default)]
pub struct Caution {
    /// From 0, which trusts the forecast, to 1, which keeps whatever LRU would.
    level: f64,
    /// A lap ends once as many distinct keys have been used as the cache holds, so it lasts as long
    /// as LRU would keep a key.
    lap_start: Tick,
    keys_in_lap: usize,
    last_lap: Tick,
}

impl Caution {
    /// `last_used` is `None` for a key with no known past.
    pub fn record_use(&mut self, last_used: Option<Tick>, now: Tick, live: usize) {
        self.keys_in_lap += usize::from(last_used.is_none_or(|tick| tick < self.lap_start));
        if self.keys_in_lap >= live {
            self.last_lap = now - self.lap_start;
            self.lap_start = now;
            self.keys_in_lap = 0;
            self.level = if self.level < f64::EPSILON { 0.0 } else { self.level * KEPT_PER_LAP };
        }
    }

    pub fn record_hit(&mut self, age: Tick, now: Tick, live: usize) {
        if age > self.lru_lifetime(now) {
            self.level = (self.level - step(live)).max(0.0);
        }
    }

    pub fn record_miss(&mut self, age: Tick, now: Tick, live: usize) {
        if age < self.lru_lifetime(now) {
            self.level = (self.level + step(live)).min(1.0);
        }
    }

    pub fn protects(&self, age: Tick, now: Tick) -> bool {
        (age as f64) < self.level * self.lru_lifetime(now) as f64
    }

    pub fn lru_lifetime(&self, now: Tick) -> Tick {
        self.last_lap.max(now - self.lap_start)
    }
}

fn step(live: usize) -> f64 {
    1.0 / (live / ENTRIES_PER_LOSS).max(MIN_LOSSES) as f64
}
