//! The pace of tries at a cache directory that another command holds before its node answers.

use std::time::Duration;

const NODE_APPEARS_WITHIN: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(20);

/// Only the pauses count, since a try may itself wait long for a node that is ending.
#[derive(Default)]
pub struct Tries {
    paused_for: Duration,
}

impl Tries {
    /// Returns whether to try again.
    pub fn pause(&mut self) -> bool {
        std::thread::sleep(PAUSE);
        self.paused_for += PAUSE;
        self.paused_for < NODE_APPEARS_WITHIN
    }
}
