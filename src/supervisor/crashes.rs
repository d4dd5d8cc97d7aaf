//! When to start a serving process again, and when to give the node up.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::process::Signal;

/// The node is given up after this many short lives in a row.
pub const MAX_TRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// A process that ends by its own fault must have served this long for the node to count as sound.
/// The request that ended it comes again, and may end the next one too.
const SOUND_AFTER: Duration = Duration::from_secs(60);
/// Being killed says nothing against a process, unless that leaves it no time to serve at all.
const SOUND_IF_KILLED_AFTER: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Crashes {
    pub total: u64,
    short_lives: u32,
}

impl Crashes {
    /// Returns how long to wait before the next start, or `None` if there is to be none.
    pub fn note(&mut self, status: ExitStatus, served_for: Duration) -> Option<Duration> {
        let was_killed = status.signal() == Some(Signal::KILL.as_raw());
        let was_sound = served_for >= if was_killed { SOUND_IF_KILLED_AFTER } else { SOUND_AFTER };
        self.total += 1;
        self.short_lives = if was_sound { 0 } else { self.short_lives + 1 };
        match self.short_lives {
            0 | 1 => Some(Duration::ZERO),
            MAX_TRIES.. => None,
            tries => Some(FIRST_PAUSE * (1 << (tries - 2))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn restarts(signal: Signal, served_for: impl Fn(usize) -> Duration) -> usize {
        let (mut crashes, status) = (Crashes::default(), ExitStatus::from_raw(signal.as_raw()));
        (0..100).map_while(|life| crashes.note(status, served_for(life))).count()
    }

    #[test]
    fn only_short_lives_in_a_row_end_the_node() {
        let second = Duration::from_secs(1);
        assert_eq!(restarts(Signal::ABORT, |_| second), 4);
        assert_eq!(restarts(Signal::KILL, |_| Duration::ZERO), 4);
        assert_eq!(restarts(Signal::KILL, |_| second), 100);
        assert_eq!(
            restarts(Signal::ABORT, |life| if life % 5 == 4 { SOUND_AFTER } else { second }),
            100
        );
    }
}
