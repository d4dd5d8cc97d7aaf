//! How many entries a group or the whole cache holds, and which of them are too new to go.

use super::Tick;
use super::caution::Caution;

/// The newest entries get the time to be read at all, whatever the odds against them.
const PROTECTED_ONE_IN: usize = 8;
/// The protected window moves in this many steps, so it is up to one step too long.
const STEPS: usize = 4;

#[derive(Clone, Default)]
pub struct Population {
    len: usize,
    inserts_left_in_step: usize,
    /// When each of the last steps began, oldest first. A group counts its own inserts, since its
    /// share of the clock is unknown.
    step_starts: [Tick; STEPS + 1],
    caution: Caution,
}

impl Population {
    pub fn len(&self) -> usize {
        self.len
    }

    /// `last_used` is known if the key was evicted and is still remembered.
    pub fn add(&mut self, last_used: Option<Tick>, now: Tick) {
        self.len += 1;
        if let Some(last_used) = last_used {
            self.caution.record_miss(now - last_used, now, self.len);
        }
        self.record_use(last_used, now);
        let step = self.len.div_ceil(PROTECTED_ONE_IN * STEPS);
        if self.inserts_left_in_step == 0 {
            self.step_starts.rotate_left(1);
            self.step_starts[STEPS] = now;
            self.inserts_left_in_step = step;
        }
        self.inserts_left_in_step = self.inserts_left_in_step.min(step) - 1;
    }

    pub fn subtract(&mut self) {
        self.len -= 1;
    }

    pub fn record_hit(&mut self, last_used: Tick, now: Tick) {
        self.caution.record_hit(now - last_used, now, self.len);
    }

    pub fn record_use(&mut self, last_used: Option<Tick>, now: Tick) {
        self.caution.record_use(last_used, now, self.len);
    }

    pub fn lru_lifetime(&self, now: Tick) -> Tick {
        self.caution.lru_lifetime(now)
    }

    pub fn protects(&self, last_used: Tick, now: Tick) -> bool {
        // Among a few entries a step is one insert, and fewer steps make up the share.
        let first_step = (STEPS + 1).saturating_sub(self.len.div_ceil(PROTECTED_ONE_IN).max(1));
        last_used >= self.step_starts[first_step] || self.caution.protects(now - last_used, now)
    }
}
