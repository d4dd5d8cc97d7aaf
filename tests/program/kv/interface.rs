//! What each call does, and its limits.

use std::io::{IoSlice, IoSliceMut};
use std::time::Duration;

use tierio_sdk::{ErrorKind, MAX_BATCH_KEYS, MAX_KEY_BYTES, Queue};

use super::*;

#[test]
fn values_of_every_size_come_back_from_memory_and_from_disk() {
    let (world, kv) = served(&["--memory", "128M"]);
    let sizes =
        [0, 1, 16, 17, 2048, 2049, 4096, 4097, 576 * KIB, MIB, MIB + 1, 8 * MIB, 33 * MIB + 5];
    for (number, len) in sizes.into_iter().enumerate() {
        fill(&kv, number..number + 1, len);
    }
    for source in ["/kv/memory_hits", "/kv/disk_hits"] {
        for (number, len) in sizes.into_iter().enumerate() {
            assert_eq!(hits(&kv, number..number + 1, len), 1, "{len} bytes");
        }
        assert_eq!(world.stat(source), sizes.len());
        world.restart(Signal::TERM, &["--memory", "128M"]);
    }
}

#[test]
fn a_hit_on_disk_is_promoted_and_concurrent_ones_share_the_read() {
    let (world, kv) = served(&["--memory", "128M"]);
    fill(&kv, 0..8, 4 * MIB);
    world.restart(Signal::TERM, &["--memory", "128M"]);
    std::thread::scope(|threads| {
        for _ in 0..8 {
            threads.spawn(|| assert_eq!(hits(&kv, 0..8, 4 * MIB), 8));
        }
    });
    let disk_hits = world.stat("/kv/disk_hits");
    assert_eq!(hits(&kv, 0..8, 4 * MIB), 8);
    assert_eq!((world.stat("/kv/read_bytes"), world.stat("/kv/disk_hits")), (32 * MIB, disk_hits));
}

#[test]
fn a_value_is_gathered_scattered_and_read_in_ranges() {
    let (_world, kv) = served(&[]);
    let whole = value(1, 3 * MIB + 7);
    let (a, b) = whole.split_at(MIB + 3);
    kv.put("k", [a, &[], b].map(IoSlice::new)).unwrap();

    let mut layers = [5, 0, 2 * MIB, 2 * MIB].map(|len| vec![9; len]);
    let parts = layers.each_mut().map(|layer| IoSliceMut::new(layer));
    assert_eq!(kv.get_many_into(&["k"], &mut [parts]).unwrap(), [Some(whole.len())]);
    let back = layers.concat();
    assert!(back[..whole.len()] == whole && back[whole.len()..].iter().all(|&byte| byte == 9));

    let offsets = [MIB - 2, whole.len() - 3, whole.len(), usize::MAX, 0];
    let mut buffers = [[0; 8]; 5];
    let lengths = kv.get_ranges_into(&["k", "k", "k", "k", "none"], &offsets, &mut buffers);
    assert_eq!(lengths.unwrap(), [Some(8), Some(3), Some(0), Some(0), None]);
    assert_eq!((&buffers[0][..], &buffers[1][..3]), (&whole[MIB - 2..][..8], &whole[offsets[1]..]));
}

#[test]
fn a_put_replaces_unless_it_is_if_absent() {
    let (_world, kv) = served(&[]);
    kv.put("a", b"first").unwrap();
    kv.put("a", b"2nd").unwrap();
    let puts = kv.put_many(&["a", "b", "b"], &[b"3", b"4", b"5"], &options(|o| o.if_absent = true));
    assert_eq!(puts.unwrap(), [Put::Present, Put::Stored, Put::Present]);
    assert_eq!([kv.get("a").unwrap().unwrap(), kv.get("b").unwrap().unwrap()].concat(), b"2nd4");

    assert_eq!(kv.lengths(&["b", "c", "a"]).unwrap(), [Some(1), None, Some(3)]);
    assert_eq!(kv.longest_prefix(&["a", "b", "c", "a"]).unwrap(), 2);
    assert_eq!(kv.delete_many(&["a", "a", "c"]).unwrap(), [true, false, false]);
    assert_eq!(kv.exists_many(&["a", "b"]).unwrap(), [false, true]);
    assert_eq!(kv.longest_prefix(&keys(0..0)).unwrap() + hits(&kv, 0..0, 1), 0);
}

#[test]
fn the_same_key_under_another_model_or_rank_is_another_key() {
    let (world, _) = served(&[]);
    let node = connect(&world);
    let pairs: [(&str, &[u8]); 6] = [
        ("llama/bf16/0", b"k"),
        ("llama/bf16/1", b"k"),
        ("llama/bf16/", b"0k"),
        ("Llama/bf16/0", b"k"),
        ("模型", b"\0\xff/"),
        ("模型", b"\0\xff/\0"),
    ];
    for (number, (namespace, key)) in pairs.into_iter().enumerate() {
        node.kv(namespace).unwrap().put(key, value(number, 9)).unwrap();
    }
    world.restart(Signal::TERM, &[]);
    for (number, (namespace, key)) in pairs.into_iter().enumerate() {
        assert_eq!(node.kv(namespace).unwrap().get(key).unwrap(), Some(value(number, 9)));
    }
    let listed = node.kv("模型").unwrap().list(b"\0\xff/\0").unwrap();
    assert_eq!(listed.iter().map(|info| (info.key.len(), info.len)).collect::<Vec<_>>(), [(4, 9)]);
}

#[test]
fn a_ttl_frees_the_value_and_runs_on_while_the_node_is_down() {
    let (world, kv) = served(&[]);
    let lasting = |ms| options(|o| o.ttl = Some(Duration::from_millis(ms)));
    kv.put_many(&["brief", "renewed"], &[[0; 5000]; 2], &lasting(300)).unwrap();
    kv.put("renewed", b"for good").unwrap();
    kv.put_many(&["long"], &[b"x"], &lasting(u64::MAX)).unwrap();
    eventually("the value is swept", || world.stat("/kv/keys") == 2);
    assert_eq!(kv.exists_many(&["brief", "renewed", "long"]).unwrap(), [false, true, true]);

    kv.put_many(&["renewed"], &[b"y"], &lasting(1000)).unwrap();
    world.signal_node(Signal::TERM);
    std::thread::sleep(Duration::from_secs(1));
    world.serve(&[]);
    assert_eq!(kv.exists_many(&["brief", "renewed", "long"]).unwrap(), [false, false, true]);
}

#[test]
fn past_a_limit_the_error_names_it_and_nothing_changes() {
    let (world, kv) = served(&["--memory", "32M"]);
    let longest = vec![b'k'; MAX_KEY_BYTES];
    kv.put(&longest, b"old").unwrap();
    let (too_long, huge) = (vec![b'k'; MAX_KEY_BYTES + 1], vec![0; 24 * MIB + 1]);
    let put = |keys: &[&[u8]], values: &[&[u8]], how| kv.put_many(keys, values, &how).unwrap_err();
    let plain = PutOptions::default;
    let mut buffers = [vec![7; 3], vec![7; 2]];
    for (error, kind, words) in [
        (
            put(&[&longest, &too_long], &[b"a", b"b"], plain()),
            ErrorKind::TooLarge,
            "key 1 has 4097",
        ),
        (put(&[&longest, b""], &[b"a", b"b"], plain()), ErrorKind::Invalid, "key 1 is empty"),
        (
            put(&[&longest, b"b"], &[b"a", &huge], plain()),
            ErrorKind::TooLarge,
            "--memory is 25165824",
        ),
        (put(&[&longest, b"b"], &[b"a"], plain()), ErrorKind::Invalid, "2 keys but 1 values"),
        (
            put(&[&longest], &[b"a"], options(|o| o.ttl = Some(Duration::ZERO))),
            ErrorKind::Invalid,
            "TTL",
        ),
        (kv.delete_many(&keys(0..MAX_BATCH_KEYS + 1)).unwrap_err(), ErrorKind::TooLarge, "262144"),
        (
            kv.get_many_into(&[&longest; 2], &mut buffers).unwrap_err(),
            ErrorKind::BufferTooSmall,
            "key 1",
        ),
        (connect(&world).kv("").err().unwrap(), ErrorKind::Invalid, "empty"),
        (connect(&world).kv("a\nb").err().unwrap(), ErrorKind::Invalid, r#""a\nb""#),
    ] {
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    }
    assert_eq!(buffers.concat(), [7; 5]);
    assert_eq!((kv.get(&longest).unwrap().unwrap(), world.stat("/kv/keys")), (b"old".into(), 1));
}

#[test]
fn a_value_as_large_as_memory_can_be_stored_and_replaced() {
    for disk in ["0", "1G"] {
        let (_world, kv) = served(&["--memory", "32M", "--disk", disk]);
        for len in [24 * MIB, 20 * MIB] {
            fill(&kv, 0..1, len);
            assert_eq!(hits(&kv, 0..1, len), 1);
        }
    }
}

#[test]
fn the_largest_batch_of_small_values_costs_little_memory_and_disk() {
    let (world, kv) = served(&[]);
    fill(&kv, 0..MAX_BATCH_KEYS, 30);
    kv.flush().unwrap();
    assert!(world.stat("/kv/memory_bytes") <= MAX_BATCH_KEYS * 32);
    assert!(world.stat("/kv/written_bytes") <= MAX_BATCH_KEYS * 80);
    world.restart(Signal::KILL, &[]);
    assert_eq!(kv.longest_prefix(&keys(0..MAX_BATCH_KEYS)).unwrap(), MAX_BATCH_KEYS);
    assert_eq!(kv.list("key-2").unwrap().len(), 11_111 + 62_144);
    assert_eq!(hits(&kv, 61_000..62_000, 30), 1000);
}

#[test]
fn one_batch_may_be_larger_than_memory() {
    let (world, kv) = served(&["--memory", "32M"]);
    fill(&kv, 0..60, 2 * MIB + 1);
    assert_eq!(hits(&kv, 0..60, 2 * MIB + 1), 60);
    assert!(world.node_status("VmHWM:") < 80 * KIB);
}

#[test]
fn a_queue_signals_its_eventfd_while_completions_wait() {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    let (_world, kv) = served(&[]);
    let queue = Queue::new(1).unwrap();
    let is_readable = |tv_sec| {
        poll(&mut [PollFd::new(&queue, PollFlags::IN)], Some(&Timespec { tv_sec, tv_nsec: 0 }))
            == Ok(1)
    };
    assert!(!is_readable(0));
    let tickets = [b"1", b"2"].map(|bytes| {
        let kv = kv.clone();
        queue.submit(move || kv.put("k", bytes).unwrap()).unwrap()
    });
    for ticket in tickets {
        assert!(is_readable(60));
        assert_eq!(queue.poll(1, Some(Duration::ZERO)).unwrap(), [(ticket, Put::Stored)]);
    }
    assert!(!is_readable(0));
    assert_eq!(kv.get("k").unwrap().unwrap(), b"2");
}

#[test]
fn a_call_submitted_after_all_waits_for_those_before_it() {
    let (queue, (go, waiting)) = (Queue::new(2).unwrap(), std::sync::mpsc::channel());
    queue.submit(move || waiting.recv().unwrap()).unwrap();
    queue.submit_after_all(|| "second").unwrap();
    assert_eq!(queue.poll(2, Some(Duration::from_millis(100))).unwrap(), []);
    go.send("first").unwrap();
    assert_eq!([(); 2].map(|()| queue.poll(1, None).unwrap()[0].1), ["first", "second"]);
}
