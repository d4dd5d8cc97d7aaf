//! Which members hold an item, by weighted rendezvous hashing.
//!
//! Each member draws a waiting time for the item, exponential at the rate of its weight, and the
//! earliest wins. The answers are part of the protocol: nodes of every release and processor must
//! agree. So this uses only operations that IEEE 754 rounds exactly, and no library's logarithm.

use std::f64::consts::{LN_2, SQRT_2};

use smallvec::SmallVec;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MemberWeight {
    /// The node's own random number, which outlasts restarts and changes of address.
    pub id: u64,
    /// The node's capacity in bytes. Zero counts as one.
    pub weight: u64,
}

/// x86-64 converts a signed number to a float in one instruction, and an unsigned one in several.
const MAX_WEIGHT: u64 = i64::MAX.cast_unsigned();
const FRACTION_BITS: u64 = 52;
const ONE_BITS: u64 = 1f64.to_bits();
/// Far more than rounding can move a time, so that skipping a member never changes an answer.
const SKIP_MARGIN: f64 = 1.001;

/// Indexes of the best `count` members for an item's hash, best first. The order of
/// `weights` does not affect which they are.
pub fn ranked(weights: &[MemberWeight], item: u64, count: usize) -> SmallVec<[usize; 4]> {
    let item = mix(item);
    let mut best = SmallVec::<[(f64, u64, usize); 4]>::new();
    let mut too_late = f64::INFINITY;
    for (index, member_weight) in weights.iter().enumerate() {
        let draw = fraction(mix(item ^ member_weight.id));
        let weight = member_weight.weight.clamp(1, MAX_WEIGHT).cast_signed() as f64;
        // -ln(1 - x) is at least x, which spares nearly every member its logarithm.
        if draw > too_late * weight {
            continue;
        }
        let entry = (-ln(1.0 - draw) / weight, member_weight.id, index);
        let place = best.partition_point(|other| *other < entry);
        if place < count {
            best.truncate(count - 1);
            best.insert(place, entry);
            too_late = best.get(count - 1).map_or(too_late, |last| last.0 * SKIP_MARGIN);
        }
    }
    best.iter().map(|&(_, _, index)| index).collect()
}

/// The finalizer of SplitMix64.
pub(crate) fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// Maps random bits to a number in `[0, 1)`.
fn fraction(bits: u64) -> f64 {
    f64::from_bits(ONE_BITS | (bits >> (64 - FRACTION_BITS))) - 1.0
}

/// The natural logarithm of a positive, normal number, to ten digits.
fn ln(number: f64) -> f64 {
    let bits = number.to_bits();
    let mut exponent = (bits >> FRACTION_BITS) as f64 - 1023.0;
    let mut mantissa = f64::from_bits(ONE_BITS | (bits & ((1 << FRACTION_BITS) - 1)));
    if mantissa > SQRT_2 {
        mantissa *= 0.5;
        exponent += 1.0;
    }
    // ln m = 2 atanh z, whose series is short since |z| < 0.18.
    let z = (mantissa - 1.0) / (mantissa + 1.0);
    let terms = [2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0];
    exponent * LN_2 + z * terms.into_iter().fold(0.0, |sum, term| sum * (z * z) + term)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMBERS: usize = 1000;
    const TIB: u64 = 1 << 40;

    fn weights(count: usize, weight: impl Fn(usize) -> u64) -> Vec<MemberWeight> {
        let mut random = fastrand::Rng::with_seed(1);
        (0..count).map(|index| MemberWeight { id: random.u64(..), weight: weight(index) }).collect()
    }

    fn unequal(index: usize) -> u64 {
        match index % 20 {
            0 => 8 * TIB,
            1..=3 => 2 * TIB,
            _ => TIB,
        }
    }

    fn ids(weights: &[MemberWeight], item: u64, count: usize) -> Vec<u64> {
        ranked(weights, item, count).iter().map(|&index| weights[index].id).collect()
    }

    /// With 1,800 items for the lightest member, a tenth is over four standard deviations.
    fn assert_balanced(weights: &[MemberWeight]) {
        let share = |member_weight: &MemberWeight| member_weight.weight / TIB * 1800;
        let mut held = vec![0u64; weights.len()];
        for item in 0..weights.iter().map(share).sum() {
            held[ranked(weights, item, 1)[0]] += 1;
        }
        for (member_weight, held) in weights.iter().zip(held) {
            assert!(
                held.abs_diff(share(member_weight)) <= share(member_weight) / 10,
                "{member_weight:?} holds {held}"
            );
        }
    }

    #[test]
    fn a_thousand_equal_members_are_within_a_tenth_of_their_share() {
        assert_balanced(&weights(MEMBERS, |_| TIB));
    }

    #[test]
    fn a_thousand_unequal_members_are_within_a_tenth_of_their_share() {
        assert_balanced(&weights(MEMBERS, unequal));
    }

    #[test]
    fn a_newcomer_takes_its_share_and_nothing_else_moves() {
        let (weights, mut moved) = (weights(MEMBERS + 1, |_| TIB), 0);
        for item in 0..400 * weights.len() as u64 {
            let after = ranked(&weights, item, 1)[0];
            if after != ranked(&weights[..MEMBERS], item, 1)[0] {
                assert_eq!(after, MEMBERS);
                moved += 1;
            }
        }
        assert!((340..=460).contains(&moved), "{moved} moved, not about 400");
    }

    #[test]
    fn others_keep_their_order_when_members_are_shuffled_or_removed() {
        let (all, mut random) = (weights(50, unequal), fastrand::Rng::with_seed(2));
        for item in 0..2000 {
            let mut order = ids(&all, item, all.len());
            let gone = order.remove(random.usize(..4));
            let mut rest: Vec<_> =
                all.iter().copied().filter(|member_weight| member_weight.id != gone).collect();
            random.shuffle(&mut rest);
            for count in [1, 2, 3, 8, rest.len()] {
                assert_eq!(ids(&rest, item, count), order[..count]);
            }
        }
    }

    #[test]
    fn there_may_be_too_few_members_or_empty_ones() {
        let weights = [0, u64::MAX, TIB].map(|weight| MemberWeight { id: weight, weight });
        assert_eq!(ranked(&weights, 7, usize::MAX)[..], [1, 2, 0]);
        assert!(ranked(&weights, 7, 0).is_empty() && ranked(&[], 7, 2).is_empty());
    }

    #[test]
    fn the_logarithm_is_close_to_the_true_one() {
        let edges = [f64::EPSILON, 0.5, SQRT_2 / 2.0, 1.0 - f64::EPSILON, 1.0];
        for number in (0..10_000).map(|seed| 1.0 - fraction(mix(seed))).chain(edges) {
            assert!((ln(number) - number.ln()).abs() <= -number.ln() * 1e-10, "{number}");
        }
    }

    /// If these change, nodes of different releases look for an item in different places.
    #[test]
    fn answers_never_change() {
        let weights: Vec<_> = (0..MEMBERS)
            .map(|index| MemberWeight { id: index as u64, weight: unequal(index) })
            .collect();
        let answers = [0, 1, u64::MAX].map(|item| ids(&weights, item, 3));
        assert_eq!(answers, [[0, 601, 616], [849, 702, 113], [422, 428, 899]]);
        let digest = (0..10_000)
            .fold(0, |digest, seed| mix(digest ^ ln(1.0 - fraction(mix(seed))).to_bits()));
        assert_eq!(digest, 0x4a7d_cdbe_29ab_83d7);
    }
}
