//! Adding and draining while the node serves.

use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

#[test]
fn a_drain_under_load_loses_nothing_and_leaves_the_device_free_for_another_node() {
    let (world, [first, second], kv) = served([200, 200]);
    let third = Loop::new(&world, "third", 200 * MIB);
    fill(&kv, 0..60, MIB);
    fill(&kv, 100..104, 6 * MIB);
    fill(&kv, 200..1200, 100);
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                fill(&kv, 50..60, MIB);
                assert_eq!(hits(&kv, 0..60, MIB) + hits(&kv, 100..104, 6 * MIB), 64);
            }
        });
        let said =
            [["add", &third.as_class("fast")], ["drain", &first.path], ["drain", &second.path]]
                .map(|words| world.tierio(&[&["device"], &words[..]].concat()).output().unwrap());
        is_over.store(true, Ordering::Relaxed);
        assert!(said[1..].iter().all(|one| one.stdout.ends_with(b", 0 B dropped\n")), "{said:?}");
    });
    flush_and_crash(&world, &kv);
    let found = hits(&kv, 0..60, MIB) + hits(&kv, 100..104, 6 * MIB) + hits(&kv, 200..1200, 100);
    assert_eq!((found, listed(&world).len()), (1064, 1));
    World::another().serve(&only(&[&first.path]));
}

#[test]
fn a_drain_drops_what_does_not_fit_but_nothing_pinned_or_unwritten() {
    let (world, [large], kv) = served([300]);
    let small = Loop::new(&world, "small", 100 * MIB);
    fill(&kv, 0..150, MIB);
    kv.flush().unwrap();
    assert_eq!(kv.pin_many(&keys(0..10)).unwrap(), [true; 10]);
    world.refused(&["device", "drain", &large.path], &["pinned", "stays in service"]);
    assert_eq!((states(&world), hits(&kv, 0..150, MIB)), (vec!["up".into()], 150));

    world.run(&["device", "add", &small.as_class("capacity")]);
    fill(&kv, 200..210, MIB);
    let said = world.run(&["device", "drain", &large.path]);
    assert!(said.contains("MiB moved") && said.contains("MiB dropped"), "{said}");
    flush_and_crash(&world, &kv);
    assert_eq!((hits(&kv, 0..10, MIB), hits(&kv, 200..210, MIB)), (10, 10));
    assert!((30..90).contains(&hits(&kv, 10..150, MIB)));
}

#[test]
fn values_follow_from_the_cache_directory_to_a_device_and_back() {
    let world = World::new();
    let (device, options) =
        (Loop::new(&world, "a", 200 * MIB), ["--memory", "32M", "--disk", "300M"]);
    world.serve(&options);
    let kv = open(&world);
    fill(&kv, 0..80, MIB);
    world.run(&["device", "add", &device.path]);
    eventually("the directory has none left", || world.stat("/kv/disk_bytes") == 0);
    kv.flush().unwrap();
    world.restart(Signal::KILL, &options);
    assert_eq!((hits(&kv, 0..80, MIB), of_each(&world, "used_bytes")[0] / MIB), (80, 80));

    assert!(world.run(&["device", "drain", &device.path]).ends_with(", 0 B dropped\n"));
    world.restart(Signal::KILL, &options);
    assert_eq!((hits(&kv, 0..80, MIB), listed(&world).len()), (80, 0));
}

#[test]
fn a_node_without_a_disk_gains_one_with_its_first_device_and_loses_it_with_its_last() {
    let world = World::new();
    let device = Loop::new(&world, "a", 100 * MIB);
    world.serve(&ONLY_DEVICES);
    let kv = open(&world);
    fill(&kv, 0..10, MIB);
    world.run(&["device", "add", &device.path]);
    flush_and_crash(&world, &kv);
    assert_eq!(hits(&kv, 0..5, MIB), 5);

    world.run(&["device", "drain", &device.path]);
    fill(&kv, 20..25, MIB);
    kv.flush().unwrap();
    assert_eq!(hits(&kv, 0..25, MIB), 10);
    kv.delete("key-0").unwrap();
    world.run(&["device", "add", &device.path]);
    flush_and_crash(&world, &kv);
    assert_eq!(hits(&kv, 0..25, MIB), 9);
}

#[test]
fn a_device_that_is_away_is_given_up_by_its_id() {
    let (world, [lost, other], kv) = served([100, 100]);
    fill(&kv, 0..40, MIB);
    flush_and_crash(&world, &kv);
    lost.unplug();
    await_states(&world, &["away", "up"]);
    world.refused(&["device", "drain", &other.path], &[&lost.path, "striped over both"]);
    world.run(&["device", "drain", listed(&world)[0]["id"].as_str().unwrap()]);
    let left = hits(&kv, 0..40, MIB);
    kv.delete_many(&keys(0..40)).unwrap();

    lost.plug_in();
    world.restart(Signal::KILL, &only(&[&lost.path]));
    assert_eq!((states(&world).len(), hits(&kv, 0..40, MIB)), (2, 0));
    assert!((1..40).contains(&left));
}
