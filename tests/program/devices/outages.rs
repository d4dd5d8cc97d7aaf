//! A device that fails, hangs or vanishes costs its own hits until it is back, and revives nothing.

use std::time::Duration;

use rustix::fs::{Mode, OFlags};

use super::*;
use crate::support::disk::Disk;

const STRIPED: Range<usize> = 100..104;

fn fill_both(kv: &Kv) {
    for start in (0..60).step_by(4) {
        fill(kv, start..start + 4, MIB);
        kv.flush().unwrap();
    }
    fill_striped(kv, STRIPED, 6 * MIB);
}

/// Deletes a third of what `fill_both` put, and replaces a third.
fn change(kv: &Kv) {
    kv.delete_many(&[keys(0..20), keys(100..101)].concat()).unwrap();
    fill(kv, 20..40, 100);
    fill(kv, 101..102, 100);
}

#[track_caller]
fn assert_changed_and_otherwise_whole(kv: &Kv) {
    assert_eq!(hits(kv, 0..20, MIB) + hits(kv, 100..101, 6 * MIB), 0);
    assert_eq!(hits(kv, 20..40, 100) + hits(kv, 101..102, 100), 21);
    assert_eq!((hits(kv, 40..60, MIB), hits(kv, 102..104, 6 * MIB)), (20, 2));
}

#[test]
fn a_device_that_vanishes_is_set_aside_and_taken_back_under_another_name() {
    let (world, [lost, _other], kv) = served([200, 200]);
    fill_both(&kv);
    flush_and_crash(&world, &kv);
    lost.unplug();
    assert_eq!(hits(&kv, STRIPED, 6 * MIB), 0);
    await_states(&world, &["away", "up"]);
    let promised = kv.exists_many(&keys(0..60)).unwrap().iter().filter(|&&is| is).count();
    assert!((20..40).contains(&promised) && hits(&kv, 0..60, MIB) == promised, "{promised}");
    change(&kv);
    kv.flush().unwrap();
    assert!(world.run(&["stats"]).contains("AWAY"));
    world.await_logged_once("WARN");

    let back = lost.plug_in_elsewhere();
    await_states(&world, &["up", "up"]);
    assert_eq!(listed(&world)[0]["path"], *back.path);
    assert_changed_and_otherwise_whole(&kv);
    eventually("nothing is owed to it", || {
        world.cache.join("kv/missed").metadata().unwrap().len() == 0
    });
    world.restart(Signal::KILL, &ONLY_DEVICES);
    assert_changed_and_otherwise_whole(&kv);
}

#[test]
fn changes_while_a_device_is_absent_at_start_hold_through_crashes() {
    let (world, [lost, _other], kv) = served([200, 200]);
    fill_both(&kv);
    kv.flush().unwrap();
    world.signal_node(Signal::KILL);
    lost.unplug();
    world.serve(&only(&[&lost.path]));
    assert_eq!(states(&world), ["away", "up"]);
    change(&kv);
    flush_and_crash(&world, &kv);
    // Without a flush, and with nothing to show that the keys have ever been there.
    kv.delete_many(&keys(40..50)).unwrap();
    world.signal_node(Signal::KILL);

    lost.plug_in();
    world.serve(&ONLY_DEVICES);
    assert_eq!(hits(&kv, 40..50, MIB), 0);
    fill(&kv, 40..50, MIB);
    assert_changed_and_otherwise_whole(&kv);
}

#[test]
fn a_clear_reaches_a_device_that_is_away() {
    let (world, [lost, _other], kv) = served([200, 200]);
    let other = crate::kv::connect(&world).kv("other").unwrap();
    [&kv, &other].iter().for_each(|kv| fill_striped(kv, 0..20, MIB));
    kv.flush().unwrap();
    world.signal_node(Signal::KILL);
    lost.unplug();
    world.serve(&ONLY_DEVICES);
    assert!(hits(&other, 0..20, MIB) < 20);
    kv.clear().unwrap();
    world.signal_node(Signal::KILL);

    lost.plug_in();
    world.serve(&ONLY_DEVICES);
    assert_eq!([&kv, &other].map(|kv| hits(kv, 0..20, MIB)), [0, 20]);
}

#[test]
fn a_start_waits_for_a_device_that_the_last_node_has_not_let_go_of_yet() {
    let (world, [device], kv) = served([130]);
    fill(&kv, 0..10, MIB);
    kv.flush().unwrap();
    for options in [ONLY_DEVICES.to_vec(), only(&[&device.path])] {
        world.signal_node(Signal::KILL);
        let mut claim = None;
        eventually("it is free", || {
            claim =
                rustix::fs::open(&device.path, OFlags::EXCL | OFlags::CLOEXEC, Mode::empty()).ok();
            claim.is_some()
        });
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(Duration::from_millis(500));
                drop(claim);
            });
            world.serve(&options);
        });
        assert_eq!(hits(&kv, 0..10, MIB), 10);
    }
}

#[test]
fn if_the_list_of_missed_changes_is_damaged_nothing_comes_back() {
    let (world, [lost], kv) = served([100]);
    fill(&kv, 0..4, KIB);
    flush_and_crash(&world, &kv);
    lost.unplug();
    await_states(&world, &["away"]);
    kv.delete("key-0").unwrap();
    world.signal_node(Signal::KILL);
    let path = world.cache.join("kv/missed");
    let mut bytes = std::fs::read(&path).unwrap();
    bytes[16] ^= 1;
    write(&path, &bytes);
    lost.plug_in();
    world.serve(&ONLY_DEVICES);
    assert_eq!((states(&world), hits(&kv, 0..4, KIB)), (vec!["up".into()], 0));
}

#[test]
fn renames_and_unlinks_of_kv_files_hold_when_a_device_returns() {
    let (world, [lost], kv) = served([100]);
    world.mount("kv://model", &[]);
    ["renamed", "target", "kept"]
        .iter()
        .for_each(|name| write(&world.mnt.join(name), name.as_bytes()));
    kv.flush().unwrap();
    world.unmount();
    world.restart(Signal::KILL, &ONLY_DEVICES);
    world.mount("kv://model", &[]);
    assert_holds(&world.mnt.join("renamed"), b"renamed");
    lost.unplug();
    await_states(&world, &["away"]);
    std::fs::rename(world.mnt.join("renamed"), world.mnt.join("target")).unwrap();
    std::fs::remove_file(world.mnt.join("target")).unwrap();

    lost.plug_in();
    await_states(&world, &["up"]);
    assert_eq!(names_in(&world.mnt), ["kept"]);
    assert_holds(&world.mnt.join("kept"), b"kept");
}

#[test]
fn a_kv_file_whose_open_finds_its_device_gone_is_missing() {
    let (world, options) = (World::new(), ["--memory", "256M", "--disk", "0"]);
    let lost = Loop::new(&world, "lost", 200 * MIB);
    world.serve(&[&options[..], &["--device", &lost.path]].concat());
    let kv = open(&world);
    kv.put("file", b"bytes").unwrap();
    kv.flush().unwrap();
    // Newer keys leave the index first, so the file is still there when its read has failed.
    for start in (0..100_000).step_by(1000) {
        fill(&kv, start..start + 1000, 100);
    }
    kv.flush().unwrap();
    world.restart(Signal::KILL, &options);
    world.mount("kv://model", &[]);
    let file = world.mnt.join("file");
    assert_eq!(file.metadata().unwrap().len(), 5);
    lost.unplug();
    assert_eq!(std::fs::read(&file).unwrap_err().kind(), std::io::ErrorKind::NotFound);

    lost.plug_in();
    await_states(&world, &["up"]);
    eventually("it is back", || file.exists());
    assert_holds(&file, b"bytes");
}

#[test]
fn with_its_only_device_away_a_node_serves_from_memory_and_then_catches_up() {
    let (world, [lost], kv) = served([200]);
    fill(&kv, 0..60, MIB);
    flush_and_crash(&world, &kv);
    assert_eq!(hits(&kv, 0..5, MIB), 5);
    lost.unplug();
    fill(&kv, 100..110, MIB);
    assert!(kv.flush().unwrap_err().to_string().contains("only in memory"));
    assert_eq!(hits(&kv, 0..110, MIB), 15);
    lost.plug_in();
    await_states(&world, &["up"]);
    flush_and_crash(&world, &kv);
    assert_eq!(hits(&kv, 0..110, MIB), 70);
}

#[test]
fn a_device_that_hangs_holds_up_no_other_and_is_taken_back() {
    let mut world = World::new();
    let cache = world.cache.clone();
    let freezer = Disk::for_cache(&mut world, 400 * MIB);
    world.cache = cache;
    let hung = Loop::with_sectors(freezer.path.join("hung"), 200 * MIB, 512);
    let other = Loop::new(&world, "other", 400 * MIB);
    let named = [&hung, &other].map(|device| device.as_class("fast"));
    world.serve(&["--memory", "128M", "--disk", "0", "--device", &named.join(",")]);
    let kv = open(&world);
    fill_both(&kv);
    kv.flush().unwrap();
    let before = of_each(&world, "written_bytes");

    freezer.freeze();
    fill(&kv, 200..350, MIB);
    kv.flush().ok();
    await_states(&world, &["away", "up"]);
    assert_eq!(listed(&world)[0]["error"], "it is not answering");
    change(&kv);
    kv.flush().unwrap();
    assert!(of_each(&world, "written_bytes")[1] - before[1] >= 150 * MIB);

    freezer.thaw();
    await_states(&world, &["up", "up"]);
    flush_and_crash(&world, &kv);
    assert_changed_and_otherwise_whole(&kv);
    assert_eq!(hits(&kv, 200..350, MIB), 150);
}

#[test]
fn a_node_starts_without_a_named_device_that_hangs() {
    let world = World::new();
    let mut host = World::another();
    let freezer = Disk::for_cache(&mut host, 200 * MIB);
    let [hung, other] = [freezer.path.join("hung"), world.root.join("other")];
    [&hung, &other].iter().for_each(|path| blank_file(path, 64 * MIB));
    let options = only(&[hung.to_str().unwrap(), other.to_str().unwrap()]);
    world.serve(&options);
    world.signal_node(Signal::TERM);
    freezer.freeze();
    world.serve(&options);
    assert_eq!(states(&world), ["away", "up"]);
    freezer.thaw();
    await_states(&world, &["up", "up"]);
}

#[test]
fn damage_on_a_device_costs_only_what_it_hits() {
    let (world, [device], kv) = served([100]);
    fill(&kv, 0..20, MIB);
    flush_and_crash(&world, &kv);
    let wanted = value(7, MIB);
    let at = device.bytes().chunks(4096).position(|page| *page == wanted[..4096]).unwrap();
    device.write_at(&[!wanted[0]], at * 4096);
    assert_eq!((hits(&kv, 0..20, MIB), of_each(&world, "damage_found")), (19, vec![1]));
    assert_eq!(states(&world), ["up"]);
}

/// Each key's value names its version, so that any older one shows.
#[test]
fn seeded_outages_under_load_never_bring_an_old_value_back() {
    let seed = std::env::var("TIERIO_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let ((world, devices, kv), mut random) = (served([66, 66, 66]), fastrand::Rng::with_seed(seed));
    let (mut current, mut found) = (vec![None; 150], 0);
    let mut work = |random: &mut fastrand::Rng| {
        for _ in 0..150 {
            let number = random.usize(..current.len());
            let key = format!("key-{number}");
            if let Some(got) = kv.get(&key).unwrap() {
                assert!(
                    current[number].is_some_and(|(version, len)| got == value(version, len)),
                    "{key}"
                );
                found += 1;
            }
            let len = [100, 90 * KIB, 700 * KIB, 4 * MIB][random.usize(..10) / 3];
            current[number] = (random.usize(..5) > 0).then(|| (random.usize(..), len));
            match current[number] {
                Some((version, len)) => drop(kv.put(&key, value(version, len)).unwrap()),
                None => drop(kv.delete(&key).unwrap()),
            }
        }
    };
    for _ in 0..4 {
        let (first, second) = (random.usize(..3), random.usize(1..3));
        let lost = [&devices[first], &devices[(first + second) % 3]];
        for step in 0..4 {
            work(&mut random);
            if step < 2 {
                lost[step].unplug()
            } else {
                lost[step - 2].plug_in()
            }
            if random.usize(..3) == 0 {
                world.restart(Signal::KILL, &ONLY_DEVICES);
            }
        }
        // It takes them back at once, however often they have failed.
        eventually("all are back", || {
            let add =
                |device: &Loop| world.tierio(&["device", "add", &device.path]).output().unwrap();
            devices.iter().all(|device| add(device).status.success())
        });
    }
    work(&mut random);
    assert!(found > 500, "{found}");
}
