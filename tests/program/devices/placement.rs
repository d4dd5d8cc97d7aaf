//! Where data goes among the devices and on each, and what that costs in writes.

use super::*;

const FIRST_SEGMENT_AT: usize = MIB;
const SEGMENT_BYTES: usize = 8 * MIB;

#[test]
fn idle_devices_fill_by_their_capacity_and_large_values_are_striped() {
    let (world, _devices, kv) = served([130, 390]);
    for number in 0..64 {
        fill(&kv, number..number + 1, 2 * MIB);
        kv.flush().unwrap();
    }
    let before = of_each(&world, "used_bytes");
    assert!((24 * MIB..=40 * MIB).contains(&before[0]) && before[1] > 85 * MIB, "{before:?}");

    fill(&kv, 100..101, 16 * MIB);
    flush_and_crash(&world, &kv);
    assert_eq!(hits(&kv, 100..101, 16 * MIB), 1);
    let read = of_each(&world, "read_bytes");
    assert!(read.iter().all(|bytes| (6 * MIB..11 * MIB).contains(bytes)), "{read:?}");

    let mut buffer = [vec![0; 9 * MIB]];
    world.restart(Signal::KILL, &ONLY_DEVICES);
    kv.get_direct_into(&["key-100"], Some(&[3 * MIB + 5]), &mut buffer).unwrap();
    assert!(buffer[0] == value(100, 16 * MIB)[3 * MIB + 5..12 * MIB + 5]);
    assert!(world.stat("/direct/disk_bytes") >= 9 * MIB && world.stat("/kv/memory_bytes") == 0);
}

#[test]
fn cold_data_moves_down_and_what_is_read_again_moves_up() {
    let world = World::new();
    let [fast, big] =
        [("fast", 98), ("big", 400)].map(|(name, n)| Loop::new(&world, name, n * MIB));
    world.serve(&only(&[&fast.as_class("fast"), &big.as_class("capacity")]));
    let kv = open(&world);
    fill(&kv, 0..40, MIB);
    kv.flush().unwrap();
    assert_eq!(of_each(&world, "used_bytes")[1], 0);
    for start in (40..200).step_by(8) {
        fill(&kv, start..start + 8, MIB);
        kv.flush().unwrap();
        eventually("there is room again", || of_each(&world, "used_bytes")[0] < 70 * MIB);
    }
    flush_and_crash(&world, &kv);
    assert!(of_each(&world, "used_bytes")[1] > 100 * MIB);

    // Reads by the client leave nothing in the node's memory.
    let read_from = || {
        let (before, mut buffers) = (of_each(&world, "read_bytes"), vec![vec![0; MIB]; 8]);
        kv.get_direct_into(&keys(0..8), None, &mut buffers).unwrap();
        assert!((0..8).all(|number| buffers[number] == value(number, MIB)));
        let after = of_each(&world, "read_bytes");
        [0, 1].map(|device| (after[device] - before[device]) / MIB)
    };
    assert!(read_from()[1] >= 8);
    eventually("they are read from the fast device", || read_from() == [8, 0]);
    flush_and_crash(&world, &kv);
    assert_eq!(hits(&kv, 0..200, MIB), 200);
}

/// For each segment, which of the marks some page there is full of.
fn marks_by_segment(device: &Loop, marks: &[u8]) -> Vec<Vec<u8>> {
    let has = |segment: &[u8], mark: u8| segment.chunks(4096).any(|page| page == [mark; 4096]);
    let marks_in = |segment| marks.iter().copied().filter(|&mark| has(segment, mark)).collect();
    device.bytes()[FIRST_SEGMENT_AT..].chunks(SEGMENT_BYTES).map(marks_in).collect()
}

fn lifetime_hint(device: &Loop) -> String {
    let script =
        "import fcntl, sys; print(fcntl.fcntl(open(sys.argv[1]), 1035, bytes(8))[0], end='')";
    succeed(python(script).arg(&device.path))
}

#[test]
fn values_weights_and_survivors_have_segments_and_hints_of_their_own() {
    let (world, [device], kv) = served([200]);
    (0..6).for_each(|n| write(&world.root.join(format!("origin/{n}")), &vec![b'w'; MIB]));
    world.mount("origin", &[]);
    for number in 0..6 {
        kv.put(format!("kept-{number}"), vec![b'k'; MIB / 8]).unwrap();
        kv.flush().unwrap();
        assert_eq!(lifetime_hint(&device), "2");
        world.run(&["warm", &format!("mnt/{number}")]);
        assert_eq!(lifetime_hint(&device), "5");
    }
    let seen = marks_by_segment(&device, b"kw");
    assert!(
        seen.contains(&b"k".into()) && seen.contains(&b"w".into()) && !seen.contains(&b"kw".into())
    );

    // One lasting value in each segment, so that none empties by itself.
    for round in 0..40 {
        kv.put(format!("lasting-{round}"), vec![b'l'; MIB / 8]).unwrap();
        (0..7).for_each(|n| _ = kv.put(format!("brief-{n}"), vec![b'b'; MIB]).unwrap());
        kv.flush().unwrap();
    }
    assert!(of_each(&world, "rewritten_bytes")[0] > 0 && world.stat("/kv/evictions") == 0);
    let bytes = device.bytes();
    let count =
        |segment: &[u8], mark| segment.chunks(4096).filter(|page| *page == [mark; 4096]).count();
    let of_survivors =
        |segment: &[u8]| count(segment, b'l') + count(segment, b'k') > 8 * MIB / 8 / 4096;
    assert!(bytes[FIRST_SEGMENT_AT..].chunks(SEGMENT_BYTES).any(of_survivors));
}

#[test]
fn freed_segments_are_discarded() {
    let (world, [device], kv) = served([130]);
    fill(&kv, 0..70, MIB);
    kv.flush().unwrap();
    assert!(device.allocated_bytes() >= 70 * MIB);
    kv.delete_many(&keys(0..69)).unwrap();
    eventually("the room is given back", || device.allocated_bytes() < 20 * MIB);
    assert!(of_each(&world, "discarded_bytes")[0] >= 56 * MIB);
    fill(&kv, 0..69, MIB);
    flush_and_crash(&world, &kv);
    assert_eq!(hits(&kv, 0..70, MIB), 70);
}

#[test]
fn full_devices_keep_the_newest_and_write_little_more_than_is_put() {
    let (world, _devices, kv) = served([130, 130]);
    (0..12).for_each(|batch| fill(&kv, batch * 200..batch * 200 + 200, 256 * KIB));
    kv.flush().unwrap();
    for device in listed(&world) {
        let [amplification, median, p99] =
            ["/write_amplification", "/write_latency/median_us", "/write_latency/p99_us"]
                .map(|field| device.pointer(field).unwrap().as_f64().unwrap());
        assert!((1.0..1.3).contains(&amplification) && 0.0 < median && median <= p99, "{device}");
    }
    world.restart(Signal::KILL, &ONLY_DEVICES);
    assert_eq!((hits(&kv, 0..200, 256 * KIB), hits(&kv, 1900..2400, 256 * KIB)), (0, 500));
}

#[test]
fn on_a_full_device_what_is_read_stays_and_dead_room_is_rare() {
    let (world, _devices, kv) = served([260]);
    let (mut random, mut lasting) = (fastrand::Rng::with_seed(1), Vec::new());
    for start in (0..2400).step_by(20) {
        fill(&kv, start..start + 20, 256 * KIB);
        lasting.push(format!("key-{}", start + random.usize(..20)));
        assert!(kv.exists_many(&lasting).unwrap().iter().all(|&is_there| is_there));
    }
    kv.flush().unwrap();
    let device = &listed(&world)[0];
    assert!(device["write_amplification"].as_f64().unwrap() < 1.3, "{device}");
    let kept = hits(&kv, 0..1200, 256 * KIB) + hits(&kv, 1200..2400, 256 * KIB);
    assert!(kept * 256 * KIB > 205 * MIB && kept == world.stat("/kv/keys"), "{kept}");
    kv.set_quota(Some(10 << 20)).unwrap();
    assert_eq!(world.stat("/kv/keys"), 40);
}

#[test]
fn a_device_that_has_had_its_daily_writes_rests_also_after_a_restart() {
    let world = World::new();
    let device = Loop::new(&world, "a", 200 * MIB);
    let options = [&only(&[&device.path])[..], &["--device-daily-writes", "20M"]].concat();
    world.serve(&options);
    let kv = open(&world);
    fill(&kv, 0..10, MIB);
    kv.flush().unwrap();
    fill(&kv, 10..100, MIB);
    assert!(kv.flush().unwrap_err().to_string().contains("--device-daily-writes"));
    assert_eq!((hits(&kv, 95..100, MIB), hits(&kv, 0..10, MIB)), (5, 10));
    let written = of_each(&world, "written_today_bytes")[0];
    assert!((20 * MIB..30 * MIB).contains(&written), "{written}");

    world.restart(Signal::TERM, &options);
    assert_eq!(
        (states(&world), of_each(&world, "written_today_bytes")),
        (vec!["resting".into()], vec![written])
    );
    world.restart(Signal::TERM, &ONLY_DEVICES);
    fill(&kv, 100..110, MIB);
    kv.flush().unwrap();
}
