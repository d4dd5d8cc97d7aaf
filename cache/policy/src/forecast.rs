//! Learns how the rate of reuse varies with class and age, and from it what an entry is worth.
//!
//! A rate is reuses divided by exposure, the ticks that keys spent at that class and age. Both
//! count remembered keys as well as live ones, so evicting a class early does not hide its reuse.

use super::Tick;
use super::entry::{CLASSES, ReuseClass};

/// Two bands for each doubling of age. Greater ages than they cover fall in the last.
const BANDS: usize = 80;
/// Evidence loses half its weight while this many cachefuls are inserted.
const HALF_LIFE_IN_CACHEFULS: f64 = 4.0;
const REVISIONS_PER_CACHEFUL: Tick = 8;
/// A smaller cache learns at the pace of one this large, or it would learn from noise.
const MIN_CACHEFUL: Tick = 1024;
/// A class needs about this many reuses in a band to be told from the other classes there.
const PRIOR_REUSES: f64 = 2.0;
/// A reused key gets the benefit of the doubt, or a hot set would have to be lost to a scan once
/// before there was evidence for keeping it. The chance is small enough to yield to any evidence.
const DOUBT_CHANCE: f64 = 0.01;
/// The doubt ends at about the age where the history would stop showing the mistake.
const DOUBT_IN_LRU_LIFETIMES: Tick = 4;

#[derive(Clone, Copy, Default)]
struct Evidence {
    reuses: f64,
    exposure: f64,
}

#[derive(Clone, Default)]
struct Band {
    evidence: [Evidence; CLASSES],
    worth: [f64; CLASSES],
}

#[derive(Default)]
pub struct Forecast {
    /// The age bands, up to the greatest age seen so far.
    bands: Vec<Band>,
    revised_at: Tick,
}

impl Forecast {
    pub fn record_reuse(&mut self, class: ReuseClass, age: Tick) {
        self.evidence(class, age).reuses += 1.0;
    }

    pub fn record_exposure(&mut self, class: ReuseClass, age: Tick, ticks: f64) {
        self.evidence(class, age).exposure += ticks;
    }

    /// The hits to expect for each tick that such an entry is kept.
    pub fn worth(&self, class: ReuseClass, age: Tick, lru_lifetime: Tick) -> f64 {
        let learnt =
            self.bands.get(band_of(age)).map_or(0.0, |band| band.worth[usize::from(class)]);
        if age >= DOUBT_IN_LRU_LIFETIMES * lru_lifetime {
            return learnt;
        }
        learnt.max(DOUBT_CHANCE * f64::from(class) / (age + 1) as f64)
    }

    pub fn revise_if_due(&mut self, now: Tick, live: usize) {
        let cacheful = MIN_CACHEFUL.max(live as Tick);
        let elapsed = now - self.revised_at;
        // A new cache revises sooner: each insert adds more to what it knows.
        if elapsed < cacheful.min(now) / REVISIONS_PER_CACHEFUL {
            return;
        }
        self.revised_at = now;
        for class in 0..CLASSES {
            self.revise_class(class);
        }
        let half_life = HALF_LIFE_IN_CACHEFULS * cacheful as f64;
        let kept = half_life / (half_life + std::f64::consts::LN_2 * elapsed as f64);
        for evidence in self.bands.iter_mut().flat_map(|band| &mut band.evidence) {
            evidence.reuses = faded(evidence.reuses, kept);
            evidence.exposure = faded(evidence.exposure, kept);
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.bands.capacity() * size_of::<Band>()
    }

    /// Worth is the best ratio of hits to time held over every age at which one could give up, not
    /// the present rate: a chat's blocks are rarely reused until its user has had time to reply.
    fn revise_class(&mut self, class: usize) {
        // For a key that enters each band: its chance of reuse there, and its expected stay.
        let mut outlooks = [(0.0, 0.0); BANDS];
        let outlooks = &mut outlooks[..self.bands.len()];
        for (index, band) in self.bands.iter().enumerate() {
            let width = (band_start(index + 1) - band_start(index)) as f64;
            let rate = band.rate(class, band_start(index + 1) as f64);
            let stay = width / (1.0 + rate * width);
            outlooks[index] = (rate * stay, stay);
        }
        for (index, band) in self.bands.iter_mut().enumerate() {
            let (mut waiting, mut hits, mut held, mut best) = (1.0, 0.0, 0.0, 0.0_f64);
            for (chance, stay) in &outlooks[index..] {
                hits += waiting * chance;
                held += waiting * stay;
                waiting *= 1.0 - chance;
                best = best.max(hits / held);
            }
            band.worth[class] = best;
        }
    }

    fn evidence(&mut self, class: ReuseClass, age: Tick) -> &mut Evidence {
        let band = band_of(age);
        if band >= self.bands.len() {
            self.bands.resize(band + 1, Band::default());
        }
        &mut self.bands[band].evidence[usize::from(class)]
    }
}

impl Band {
    /// Leans towards the rate of all classes together, so that without evidence age alone decides.
    fn rate(&self, class: usize, age: f64) -> f64 {
        let reuses: f64 = self.evidence.iter().map(|evidence| evidence.reuses).sum();
        let exposure: f64 = self.evidence.iter().map(|evidence| evidence.exposure).sum();
        // As if a few more keys had waited this long in vain: one early reuse is not a high rate.
        let pooled = reuses / (exposure + PRIOR_REUSES * age);
        let own = self.evidence[class];
        pooled * (own.reuses + PRIOR_REUSES) / (pooled * own.exposure + PRIOR_REUSES)
    }
}

/// Rounds to zero what would otherwise decay into subnormal numbers, which are slow.
fn faded(value: f64, kept: f64) -> f64 {
    if value < 1e-6 { 0.0 } else { value * kept }
}

fn band_of(age: Tick) -> usize {
    let shifted = age + 2;
    let doublings = shifted.ilog2() - 1;
    (2 * doublings as usize + usize::from(shifted >> doublings == 3)).min(BANDS - 1)
}

fn band_start(band: usize) -> Tick {
    ((2 + band as Tick % 2) << (band / 2)) - 2
}
