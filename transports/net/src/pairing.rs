//! Which NIC of ours talks to which NIC of a peer.

use super::fabric::NicReport;

/// An index into our list of devices, and one into the peer's.
pub type NicPair = (usize, usize);

/// Netmasks are not known, so this assumes /24 for IPv4 and /64 for IPv6.
fn share_subnet(a: &NicReport, b: &NicReport) -> bool {
    let bits = if a.address.to_ipv4_mapped().is_some() { 120 } else { 64 };
    (a.address.to_bits() ^ b.address.to_bits()).leading_zeros() >= bits
}

/// The pair for the `turn`th connection. Turns go round the best pairs that are up and `usable`:
/// those in one mode and subnet, and of them those nearest to memory.
pub fn choose(
    own: &[NicReport],
    theirs: &[NicReport],
    turn: usize,
    usable: impl Fn(NicPair) -> bool,
) -> Option<NicPair> {
    let pairs = (0..own.len()).flat_map(|a| (0..theirs.len()).map(move |b| (a, b)));
    let mut pairs: Vec<_> =
        pairs.filter(|&(a, b)| own[a].up && theirs[b].up && usable((a, b))).collect();
    let cost = |&(a, b): &NicPair| {
        let far = usize::from(!own[a].near) + usize::from(!theirs[b].near);
        (own[a].mode != theirs[b].mode, !share_subnet(&own[a], &theirs[b]), far)
    };
    let least = pairs.iter().map(cost).min()?;
    pairs.retain(|pair| cost(pair) == least);
    // Each pair shares as few NICs as can be with those before it, and a round ends once it has
    // used them all. So any run of turns as long as a round covers every NIC.
    let (mut own_uses, mut their_uses) = (vec![0; own.len()], vec![0; theirs.len()]);
    let mut round = Vec::new();
    while let Some(&(a, b)) = (pairs.iter())
        .filter(|&&(a, b)| own_uses[a] == 0 || their_uses[b] == 0)
        .min_by_key(|&&(a, b)| own_uses[a] + their_uses[b])
    {
        own_uses[a] += 1;
        their_uses[b] += 1;
        round.push((a, b));
    }
    Some(round[turn % round.len()])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Fabric;

    fn devices(all: &[(&str, bool)]) -> Vec<NicReport> {
        let device = |&(address, near): &(&str, bool)| NicReport {
            name: String::new(),
            fabric: Fabric::Rdma,
            port: 1,
            address: format!("::ffff:{address}").parse().unwrap(),
            address_index: None,
            mode: None,
            mtu_bytes: 1024,
            numa_node: None,
            near,
            up: true,
        };
        all.iter().map(device).collect()
    }

    fn turns(
        own: &[NicReport],
        theirs: &[NicReport],
        usable: fn(NicPair) -> bool,
    ) -> [Option<NicPair>; 2] {
        [0, 1].map(|turn| choose(own, theirs, turn, usable))
    }

    #[test]
    fn turns_stripe_over_near_nics_and_fail_over_to_far_ones() {
        let mut own = devices(&[("10.0.0.1", false), ("10.0.0.2", true), ("10.0.0.3", true)]);
        let theirs = devices(&[("10.0.0.4", true), ("10.0.0.5", true)]);
        assert_eq!(turns(&own, &theirs, |_| true), [Some((1, 0)), Some((2, 1))]);
        own[1].up = false;
        assert_eq!(turns(&own, &theirs, |pair| pair.0 != 2), [Some((0, 0)), Some((0, 1))]);
        assert_eq!(turns(&own, &theirs, |_| false), [None; 2]);
    }

    #[test]
    fn turns_cover_every_nic_wherever_they_start() {
        let nics = devices(&[("10.0.0.1", true), ("10.0.0.2", true), ("10.0.0.3", true)]);
        for first in 0..9 {
            let mut pairs = [0, 1, 2].map(|turn| choose(&nics, &nics, first + turn, |_| true));
            pairs.sort();
            assert_eq!(pairs, [Some((0, 0)), Some((1, 1)), Some((2, 2))]);
        }
    }

    #[test]
    fn nics_of_one_mode_are_paired() {
        let mut own = devices(&[("10.0.0.1", true), ("10.0.0.2", true)]);
        let mut theirs = own.clone();
        (own[0].mode, theirs[1].mode) = (Some("rm".into()), Some("rm".into()));
        assert_eq!(turns(&own, &theirs, |_| true), [Some((0, 1)), Some((1, 0))]);
    }

    #[test]
    fn nics_of_one_subnet_are_paired() {
        let own = devices(&[("10.0.1.1", true), ("10.0.2.1", true)]);
        let theirs = devices(&[("10.0.2.2", true), ("10.0.1.2", true)]);
        assert_eq!(turns(&own, &theirs, |_| true), [Some((0, 1)), Some((1, 0))]);
    }
}
