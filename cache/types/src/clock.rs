//! The time, as tests can drive it.
//!
//! Everything here follows tokio's clock, as sleeps and timeouts do. A test that starts with that
//! clock paused therefore moves the TTLs of values and names, holds and the rests of a failing disk
//! by hours in an instant.

use std::time::{Duration, SystemTime};

pub use tokio::time::Instant;

/// The clock's time, for code that keeps the standard library's instants.
pub fn now() -> std::time::Instant {
    Instant::now().into_std()
}

/// The calendar's time, which outlasts a node and so is what the disk's formats keep.
pub fn since_1970() -> Duration {
    let calendar = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    if !cfg!(feature = "test-clock") {
        return calendar;
    }
    // The calendar is moved as far as a test has moved tokio's clock from the real one.
    let (real, driven) = (std::time::Instant::now(), now());
    (calendar + driven.saturating_duration_since(real))
        .saturating_sub(real.saturating_duration_since(driven))
}

/// The calendar's time in milliseconds since 1970.
pub fn now_ms() -> u64 {
    u64::try_from(since_1970().as_millis()).unwrap_or(u64::MAX)
}
