//! Finds how many requests at once fill a link. No I/O happens here, and no clock is read.
//!
//! What one request gets of a link differs a hundredfold between origins, so no fixed number will
//! do. While prefetch uses all that it may, the limit is doubled as a probe. It stays so, and is
//! doubled again, only if throughput has risen. After a probe that gains nothing the next waits twice
//! as long, and a limit that has been raised is probed downwards too, since links change. An origin
//! that fails many of its requests gets fewer at once.
//!
//! Time goes in *rounds*, each long enough for a new request to get its first bytes. Requests that
//! begin together also pause together, so the bytes of one round say little. Throughput is therefore
//! worked out from what one request gets: its rate while it flows, its latency and its size. A request
//! that gets much less than one lately did shows that the link is full, and spares the probe.

use std::time::{Duration, Instant};

/// The limit at first. Most links are full at this, so only failures lead below it.
pub const USUAL_LIMIT: usize = 24;
const MIN_LIMIT: usize = 2;
const SHORTEST_ROUND: Duration = Duration::from_millis(50);
/// Twice the requests are worth having if they bring this many times the throughput.
const WORTHWHILE_GAIN: f64 = 1.15;
/// A quarter fewer will do if they keep this share of it.
const HARMLESS_SHARE: f64 = 0.95;
/// The link counts as full while a request flows at less than this share of the best rate.
const CROWDED_SHARE: f64 = 0.6;
/// What is left of the best rate after a round, since links change.
const BEST_RATE_DECAY: f64 = 0.99;
/// Fewer bytes may have lain in a socket's buffer, and so say nothing of a rate.
const MIN_RATED_BYTES: u64 = 3 << 20;
const FIRST_REST_ROUNDS: u32 = 4;
const LONGEST_REST_ROUNDS: u32 = 256;
/// A round with fewer failures than one in so many requests shows only a flaky origin.
const REQUESTS_PER_FAILURE: u32 = 4;

#[derive(Default)]
struct Round {
    bytes: u64,
    /// How long those bytes took, summed over the requests.
    flowing: Duration,
    /// The longest that a request has waited for its next bytes.
    longest_gap: Duration,
    answers: u32,
    failures: u32,
    /// Prefetch had to wait for the limit, so throughput says something about that.
    was_limited: bool,
    /// Requests from before the limit was lowered were still running.
    was_over_limit: bool,
}

/// The limit before a probe, and the bytes a second that it gave.
struct Probe {
    limit: usize,
    throughput: f64,
    began: Instant,
}

pub struct Concurrency {
    limit: usize,
    ceiling: usize,
    round: Round,
    round_began: Option<Instant>,
    /// The time to the first byte, as a moving average.
    latency: Option<Duration>,
    /// The least such time. It creeps up with each answer, since an origin can become slower.
    least_latency: Option<Duration>,
    /// The size of a request, as a moving average.
    request_bytes: Option<u64>,
    /// The most bytes a second that requests have lately flowed at.
    best_rate: f64,
    probe: Option<Probe>,
    /// The rounds that are left before the next is judged.
    resting_rounds: u32,
    next_rest_rounds: u32,
    probes_down_next: bool,
}

impl Concurrency {
    pub fn new(ceiling: usize) -> Self {
        Self {
            limit: USUAL_LIMIT.min(ceiling),
            ceiling,
            round: Round::default(),
            round_began: None,
            latency: None,
            least_latency: None,
            request_bytes: None,
            best_rate: 0.0,
            probe: None,
            resting_rounds: 0,
            next_rest_rounds: FIRST_REST_ROUNDS,
            probes_down_next: false,
        }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    /// The time to the first byte of a request that has a connection and meets no queue.
    pub fn least_latency(&self) -> Duration {
        self.least_latency.unwrap_or_default()
    }

    /// A request has had to wait, with so many `running`.
    pub fn note_limited(&mut self, running: usize) {
        self.round.was_limited = true;
        self.round.was_over_limit |= running > self.limit;
    }

    pub fn note_answer(&mut self, latency: Duration, bytes: u64) {
        self.round.answers += 1;
        let least = self.least_latency.map_or(latency, |least| least + least / 256);
        self.least_latency = Some(least.min(latency));
        self.latency = Some(self.latency.map_or(latency, |average| (average * 7 + latency) / 8));
        self.request_bytes =
            Some(self.request_bytes.map_or(bytes, |average| (average * 7 + bytes) / 8));
    }

    /// For a request that was throttled or has stalled.
    pub fn note_failure(&mut self, now: Instant) {
        self.round.failures += 1;
        self.advance(now);
    }

    /// One request has got `bytes` in the time `took`. Returns whether a new round has begun.
    pub fn note_bytes(&mut self, bytes: usize, took: Duration, now: Instant) -> bool {
        self.round.bytes += bytes as u64;
        self.round.flowing += took;
        self.round.longest_gap = self.round.longest_gap.max(took);
        self.advance(now)
    }

    fn advance(&mut self, now: Instant) -> bool {
        let length = now.saturating_duration_since(*self.round_began.get_or_insert(now));
        let wanted = SHORTEST_ROUND.max(self.least_latency() * 3 / 2);
        if length < wanted {
            return false;
        }
        self.round_began = Some(now);
        let Round { bytes, flowing, longest_gap, answers, failures, was_limited, was_over_limit } =
            std::mem::take(&mut self.round);
        let rate = bytes as f64 / flowing.max(Duration::from_micros(1)).as_secs_f64();
        self.best_rate *= BEST_RATE_DECAY;
        if bytes >= MIN_RATED_BYTES {
            self.best_rate = self.best_rate.max(rate);
        }
        // Until a probe's new requests have had bytes, the others know nothing of them.
        let settling = length + self.least_latency() + longest_gap;
        let is_settled = self.probe.as_ref().is_none_or(|probe| probe.began + settling <= now);
        if failures > 1 && failures * REQUESTS_PER_FAILURE > answers + failures {
            self.limit = (self.limit * 2 / 3).max(MIN_LIMIT).min(self.limit);
            (self.probe, self.probes_down_next) = (None, false);
            (self.resting_rounds, self.next_rest_rounds) = (FIRST_REST_ROUNDS, FIRST_REST_ROUNDS);
        } else if self.resting_rounds > 0 {
            self.resting_rounds -= 1;
        } else if was_limited && !was_over_limit && is_settled && bytes > 0 {
            let waiting = self.latency.unwrap_or_default().as_secs_f64()
                / self.request_bytes.unwrap_or(bytes) as f64;
            let is_crowded = rate < self.best_rate * CROWDED_SHARE;
            self.judge(self.limit as f64 / (1.0 / rate + waiting), is_crowded, now);
        }
        true
    }

    fn judge(&mut self, throughput: f64, is_crowded: bool, now: Instant) {
        let is_worse = |probe: &Probe| match self.limit > probe.limit {
            true => throughput < probe.throughput * WORTHWHILE_GAIN,
            false => throughput < probe.throughput * HARMLESS_SHARE,
        };
        if let Some(probe) = self.probe.as_ref().filter(|probe| is_worse(probe)) {
            self.limit = probe.limit;
            return self.rest();
        }
        if self.probe.is_some() {
            self.next_rest_rounds = FIRST_REST_ROUNDS;
        }
        let goes_down = self.probes_down_next && self.limit > USUAL_LIMIT;
        let next = match goes_down {
            true => (self.limit * 3 / 4).max(USUAL_LIMIT),
            false if is_crowded => self.limit,
            false => (self.limit * 2).min(self.ceiling),
        };
        if next == self.limit || (self.probes_down_next && !goes_down && self.probe.is_some()) {
            return self.rest();
        }
        self.probes_down_next = goes_down;
        let limit = std::mem::replace(&mut self.limit, next);
        self.probe = Some(Probe { limit, throughput, began: now });
    }

    fn rest(&mut self) {
        (self.probe, self.probes_down_next) = (None, !self.probes_down_next);
        self.resting_rounds = self.next_rest_rounds;
        self.next_rest_rounds = LONGEST_REST_ROUNDS.min(2 * self.next_rest_rounds);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const STEP: Duration = Duration::from_millis(10);

    /// An origin whose link is full at `streams` requests, and which fails those beyond `admitted`.
    struct Origin {
        streams: usize,
        admitted: usize,
        latency_ms: u64,
    }

    /// Keeps the link busy for so many seconds. Gives the share of it that was used, and the mean limit.
    fn run(
        concurrency: &mut Concurrency,
        origin: &Origin,
        now: &mut Instant,
        seconds: usize,
    ) -> (f64, usize) {
        let (mut random, mut flowed, mut limits) = (fastrand::Rng::with_seed(1), 0, 0);
        for _ in 0..seconds * 100 {
            *now += STEP;
            let (limit, latency) = (concurrency.limit(), Duration::from_millis(origin.latency_ms));
            let flowing = limit.min(origin.admitted).min(origin.streams);
            let admitted = limit.min(origin.admitted);
            concurrency.note_limited(limit);
            (0..admitted).for_each(|_| concurrency.note_answer(latency, 1 << 30));
            (origin.admitted..limit).for_each(|_| concurrency.note_failure(*now));
            let bytes = flowing * random.usize(90_000..110_000) / admitted;
            (0..admitted).for_each(|_| _ = concurrency.note_bytes(bytes, STEP, *now));
            (flowed, limits) = (flowed + flowing, limits + limit);
        }
        let steps = seconds * 100;
        (flowed as f64 / (steps * origin.streams.min(origin.admitted)) as f64, limits / steps)
    }

    #[test]
    fn any_link_is_filled_by_no_more_than_a_few_times_the_requests_that_it_needs() {
        for streams in [1, 8, 24, 40, 60, 100, 250] {
            for latency_ms in [1, 30, 200] {
                let origin = Origin { streams, admitted: usize::MAX, latency_ms };
                let (share, limit) =
                    run(&mut Concurrency::new(256), &origin, &mut Instant::now(), 60);
                let is_modest = limit <= 2 * streams.max(USUAL_LIMIT);
                assert!(share > 0.8 && is_modest, "{streams}, {latency_ms} ms: {share} by {limit}");
            }
        }
    }

    #[test]
    fn the_limit_comes_down_again_when_requests_have_become_faster() {
        let (mut concurrency, mut now) = (Concurrency::new(256), Instant::now());
        let origin = |streams| Origin { streams, admitted: usize::MAX, latency_ms: 30 };
        assert!(run(&mut concurrency, &origin(200), &mut now, 10).1 > 150);
        run(&mut concurrency, &origin(8), &mut now, 30);
        assert!(run(&mut concurrency, &origin(8), &mut now, 30).1 < 30);
    }

    #[test]
    fn an_origin_that_throttles_gets_fewer_requests_until_it_stops() {
        let (mut concurrency, mut now) = (Concurrency::new(256), Instant::now());
        let origin = |admitted| Origin { streams: 24, admitted, latency_ms: 30 };
        let (share, limit) = run(&mut concurrency, &origin(6), &mut now, 30);
        assert!(share > 0.8 && limit <= 10, "{share} by {limit}");
        run(&mut concurrency, &origin(usize::MAX), &mut now, 30);
        assert!(run(&mut concurrency, &origin(usize::MAX), &mut now, 10).0 > 0.8);
    }

    #[test]
    fn requests_that_pause_together_do_not_unsettle_the_limit() {
        let (mut concurrency, mut now) = (Concurrency::new(256), Instant::now());
        let (streams, latency, mut lowest) = (60, 6 * STEP, usize::MAX);
        for step in 0..3000 {
            now += STEP;
            let limit = concurrency.limit();
            concurrency.note_limited(limit);
            // All requests wait for 60 ms, and then flow for 300.
            match step % 36 {
                0..5 => {}
                5 => (0..limit).for_each(|_| concurrency.note_answer(latency, 3_000_000)),
                _ => {
                    let bytes = limit.min(streams) * 100_000 / limit;
                    (0..limit).for_each(|_| _ = concurrency.note_bytes(bytes, STEP, now));
                }
            }
            lowest = if step > 200 { lowest.min(limit) } else { lowest };
        }
        assert!(lowest >= streams * 2 / 3, "{lowest}");
    }

    #[test]
    fn a_full_link_that_delivers_in_bursts_is_not_taken_for_one_with_room() {
        let (mut concurrency, mut now) = (Concurrency::new(256), Instant::now());
        let (mut waiting, mut highest) = (VecDeque::new(), 0);
        // The link sends a block to each request in turn.
        for _ in 0..10_000 {
            now += STEP / 4;
            let limit = concurrency.limit();
            while waiting.len() < limit {
                concurrency.note_answer(3 * STEP, 8 << 20);
                waiting.push_back(now);
            }
            concurrency.note_limited(waiting.len());
            concurrency.note_bytes(1 << 20, now - waiting.pop_front().unwrap(), now);
            highest = highest.max(limit);
        }
        assert!(highest <= 2 * USUAL_LIMIT, "{highest}");
    }

    #[test]
    fn the_ceiling_holds() {
        let origin = Origin { streams: 250, admitted: usize::MAX, latency_ms: 30 };
        for ceiling in [1, 24, 50] {
            assert!(
                run(&mut Concurrency::new(ceiling), &origin, &mut Instant::now(), 10).1 <= ceiling
            );
        }
    }
}
