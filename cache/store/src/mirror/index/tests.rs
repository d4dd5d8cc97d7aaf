use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const LIMIT: u64 = 7 << 20;

fn object(number: u8) -> Object {
    Object { id: ObjectId([number; 16]), size: (2 << 20) + 5000, name: "x".into() }
}

fn write(index: &mut MirrorIndex, number: u8, block: usize, load: u64, sum: Option<u64>) -> bool {
    match index.reserve(&object(number), block, LoadId(load), LIMIT, &mut Vec::new()) {
        Reservation::Granted(mirror) => drop(index.settle(&mirror, block, sum)),
        Reservation::NoRoom => return false,
        _ => {}
    }
    true
}

#[test]
fn a_model_too_large_keeps_its_first_shards() {
    let mut index = MirrorIndex::default();
    for shard in 0..6 {
        (0..3).for_each(|block| _ = write(&mut index, shard, block, 1, Some(1)));
    }
    assert!((0..3).all(|shard| index.get(object(shard).id).unwrap().is_whole()));
    assert!(write(&mut index, 9, 0, 2, Some(1)));
}

#[test]
fn a_pinned_mirror_is_out_of_the_way_of_eviction_until_it_is_unpinned() {
    let (mut index, id) = (MirrorIndex::default(), object(0).id);
    write(&mut index, 0, 0, 0, Some(1));
    index.set_pinned(id, true);
    index.touch(id, LoadId(1));
    assert!(index.by_age.is_empty());
    index.set_pinned(id, false);
    assert!(index.shrink_to(0, None, &mut Vec::new()) && index.get(id).is_none());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn the_budget_holds_and_pinned_or_open_mirrors_stay(
        steps in prop::collection::vec((0..8u8, 0..3usize, 0..4u64, 0..8u8), 0..200),
    ) {
        let mut index = MirrorIndex::default();
        for number in [0, 1] {
            write(&mut index, number, 0, 0, Some(1));
        }
        index.set_pinned(object(0).id, true);
        index.open.add_reader(object(1).id);
        for (number, block, load, action) in steps {
            match (action, index.get(object(number).id).map(|r| r.mirror.clone())) {
                (0, Some(mirror)) => index.drop_block(&mirror, block),
                (1, _) => drop(write(&mut index, number, block, load, None)),
                _ => drop(write(&mut index, number, block, load, Some(1))),
            }
            let held = |r: &MirrorState| map_cost(&r.mirror.object) + in_pages(r.cached_bytes);
            prop_assert_eq!(index.used_bytes, index.records().map(held).sum::<u64>());
            prop_assert!(index.used_bytes <= LIMIT);
            prop_assert!(index.get(object(0).id).is_some() && index.get(object(1).id).is_some());
        }
    }
}
