//! Direct gets.

use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::Signal;
use tierio_sdk::{ErrorKind, Kv};

use super::*;
use crate::kv::{fill, keys, open, value};

/// The value of key `n` has the `n`th length, and is on the disk alone.
fn stored(lengths: &[usize]) -> (World, Kv) {
    let world = World::new();
    world.serve(&[]);
    let kv = open(&world);
    lengths.iter().enumerate().for_each(|(number, &len)| fill(&kv, number..number + 1, len));
    kv.flush().unwrap();
    world.restart(Signal::KILL, &[]);
    (world, kv)
}

#[test]
fn values_on_the_disk_do_not_pass_through_the_nodes_memory() {
    let lengths = [11 * MIB + 77, 64 << 10, 100, 0];
    let (world, kv) = stored(&lengths);
    let mut rooms: Vec<_> = (0..5).map(|_| Room::new(12 * MIB, 0)).collect();
    let mut sinks: Vec<_> = rooms.iter_mut().map(|room| &mut **room).collect();
    let got = kv.get_direct_into(&keys(0..5), None, &mut sinks).unwrap();
    assert_eq!(got, lengths.map(Some).into_iter().chain([None]).collect::<Vec<_>>());
    for (number, len) in lengths.into_iter().enumerate() {
        assert!(rooms[number][..len] == value(number, len) && rooms[number][len] == 0);
    }
    await_direct(&world, "disk_bytes", lengths[0] + lengths[1]);
    await_direct(&world, "bounced_bytes", 77);
    await_direct(&world, "memory_bytes", 100);
    assert!(world.stat("/kv/memory_bytes") < 64 << 10);
    assert_eq!([world.stat("/kv/disk_hits"), world.stat("/kv/misses")], [4, 1]);
}

#[test]
fn any_range_of_a_value_is_read_and_a_small_buffer_is_refused_unwritten() {
    let (len, mut rng) = (9 * MIB + 1, fastrand::Rng::with_seed(1));
    let ((_world, kv), bytes) = (stored(&[len]), value(0, len));
    for _ in 0..60 {
        let offset = [rng.usize(..len), rng.usize(..11) * MIB, usize::MAX][rng.usize(..7) / 3];
        let mut room = Room::new(rng.usize(..3) * rng.usize(..MIB), offset);
        let expected = &bytes[offset.min(len)..offset.saturating_add(room.len()).min(len)];
        let got = kv.get_direct_into(&keys(0..1), Some(&[offset]), &mut [&mut *room]).unwrap();
        assert!(got == [Some(expected.len())] && room[..expected.len()] == *expected);
    }
    let mut rooms = [vec![0; len], vec![0; len - 1]];
    let error = kv.get_direct_into(&["key-0"; 2], None, &mut rooms).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BufferTooSmall);
    assert!(rooms[0].iter().all(|&byte| byte == 0));
}

#[test]
fn a_damaged_value_is_a_miss_for_its_key_alone() {
    let (world, kv) = stored(&[2 * MIB, 2 * MIB]);
    let path = world.cache.join("kv/store");
    let (store, page) = (std::fs::read(&path).unwrap(), &value(0, 2 * MIB)[MIB..][..PAGE]);
    let at = store.chunks(PAGE).position(|other| other == page).unwrap() * PAGE;
    let store = std::fs::File::options().write(true).open(path).unwrap();
    store.write_all_at(&[!page[0]], at as u64).unwrap();
    let mut rooms = vec![vec![0; 2 * MIB]; 2];
    assert_eq!(kv.get_direct_into(&keys(0..2), None, &mut rooms).unwrap(), [None, Some(2 * MIB)]);
    assert!(rooms[1] == value(1, 2 * MIB));
    assert_eq!(world.stat("/disk/damage_found"), 1);
}

#[test]
fn values_are_whole_while_they_are_replaced_and_their_room_is_reused() {
    const LEN: usize = 3 * MIB;
    let world = World::new();
    world.serve(&["--memory", "32M", "--disk", "100M"]);
    let (kv, is_over) = (open(&world), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut rooms: Vec<_> = (0..20).map(|_| Room::new(LEN, 0)).collect();
            while !is_over.load(Ordering::Relaxed) {
                let mut sinks: Vec<_> = rooms.iter_mut().map(|room| &mut **room).collect();
                let got = kv.get_direct_into(&keys(0..20), None, &mut sinks).unwrap();
                for (number, room) in rooms.iter().enumerate().filter(|(at, _)| got[*at].is_some())
                {
                    assert!(usize::from(room[0]) % 20 == number && room[1..] == room[..LEN - 1]);
                }
            }
        });
        for round in 0..200u8 {
            kv.put(format!("key-{}", round % 20), vec![round; LEN]).unwrap();
        }
        eventually("the disk is read", || world.stat("/direct/disk_bytes") > 0);
        is_over.store(true, Ordering::Relaxed);
    });
    assert_eq!(world.stat("/disk/damage_found"), 0);
}
