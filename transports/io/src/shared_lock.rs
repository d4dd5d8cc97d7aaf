//! The locks that all of a node's work goes through, and how long each has been held.
//!
//! Only one core at a time can be under such a lock, so the time that a request spends there bounds
//! the node's rate on any number of cores. No byte of a value or block may be copied, checksummed or
//! waited for under one.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

/// Reading the clock costs as much as many a hold, so only one in so many is timed. A prime keeps
/// the samples from falling on the same step of a repeated request.
const HOLDS_PER_SAMPLE: u32 = 31;

#[derive(Clone, Copy)]
pub enum LockName {
    Arena,
    Heap,
    Keys,
    Log,
    Blocks,
    Fetches,
    Mirrors,
    Usage,
}

const NAMES: [&str; 8] = ["arena", "heap", "keys", "log", "blocks", "fetches", "mirrors", "usage"];
static HELD_NANOS: [AtomicU64; NAMES.len()] = [const { AtomicU64::new(0) }; NAMES.len()];

/// Each lock's name, and an estimate of how long this process has held it.
pub fn held_times() -> impl Iterator<Item = (&'static str, Duration)> {
    let time = |nanos: &AtomicU64| Duration::from_nanos(nanos.load(Ordering::Relaxed));
    NAMES.into_iter().zip(HELD_NANOS.iter().map(time))
}

/// Counts the time until it is dropped.
pub struct TimedHold {
    name: LockName,
    since: Instant,
    weight: u32,
}

impl TimedHold {
    pub fn from_now(name: LockName) -> Self {
        Self { name, since: Instant::now(), weight: 1 }
    }
}

impl Drop for TimedHold {
    fn drop(&mut self) {
        let nanos = (self.since.elapsed() * self.weight).as_nanos().try_into().unwrap_or(u64::MAX);
        HELD_NANOS[self.name as usize].fetch_add(nanos, Ordering::Relaxed);
    }
}

pub struct SharedLock<T> {
    name: LockName,
    /// The value, and the holds since the last that was timed.
    inner: Mutex<(T, u32)>,
}

pub struct SharedGuard<'a, T> {
    _sample: Option<TimedHold>,
    inner: MutexGuard<'a, (T, u32)>,
}

impl<T> SharedLock<T> {
    pub fn new(name: LockName, value: T) -> Self {
        Self { name, inner: Mutex::new((value, 0)) }
    }

    pub fn lock(&self) -> SharedGuard<'_, T> {
        let mut inner = self.inner.lock();
        inner.1 = (inner.1 + 1) % HOLDS_PER_SAMPLE;
        let sample =
            || TimedHold { name: self.name, since: Instant::now(), weight: HOLDS_PER_SAMPLE };
        SharedGuard { _sample: (inner.1 == 0).then(sample), inner }
    }
}

impl<T> Deref for SharedGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner.0
    }
}

impl<T> DerefMut for SharedGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner.0
    }
}
