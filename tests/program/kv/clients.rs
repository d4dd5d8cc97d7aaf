//! Clients that stall, leave or send nonsense, and nodes that do.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use tierio_local::wire::kv::{Batch, KvRequest, KvResponse, PART_BYTES, PutOutcome};
use tierio_local::wire::{PROTOCOL_VERSION, Request};
use tierio_sdk::ErrorKind;

use super::stepper::{Stepper, get_request, put_request};
use super::*;

const NO_DISK: [&str; 4] = ["--memory", "32M", "--disk", "0"];

#[test]
fn a_writer_that_stops_half_way_leaves_the_old_value_and_no_leak() {
    let (world, kv) = served(&NO_DISK);
    fill(&kv, 0..1, MIB);
    for key in ["key-0", "key-1"] {
        let mut writer = Stepper::connect(&world);
        let room = writer.begin_put(key, 10 * MIB);
        writer.scribble(&room, 1);
        assert_eq!(hits(&kv, 0..2, MIB), 1);
        drop(writer);
        eventually("its room is back", || world.stat("/kv/memory_bytes") == MIB);
    }
    assert_eq!(hits(&kv, 0..2, MIB), 1);
}

#[test]
fn two_writers_of_one_key_leave_one_whole_value() {
    let (world, kv) = served(&NO_DISK);
    let mut writers = [Stepper::connect(&world), Stepper::connect(&world)];
    let rooms = [writers[0].begin_put("k", MIB), writers[1].begin_put("k", 2 * MIB)];
    for (index, byte) in [(1, 1), (0, 2)] {
        writers[index].scribble(&rooms[index], byte);
        writers[index].ask(&KvRequest::Next);
        assert!(kv.get("k").unwrap().unwrap() == vec![byte; (index + 1) * MIB]);
    }
}

#[test]
fn what_a_stalled_client_has_borrowed_is_never_reused() {
    let (world, kv) = served(&NO_DISK);
    fill(&kv, 0..1, MIB);
    let (mut reader, mut writer) = (Stepper::connect(&world), Stepper::connect(&world));
    let KvResponse::Values(values) = reader.ask(&get_request(&["key-0"])) else { panic!() };
    let room = writer.begin_put("late", 2 * MIB);
    // Even a request that ends the session must not free the room under the client.
    writer.client.send(&Request::AwaitUnmount { mountpoint: "?".into() }).unwrap();
    assert!(matches!(writer.client.receive().unwrap(), KvResponse::Failed(_)));

    kv.delete("key-0").unwrap();
    fill(&kv, 1..100, MIB);
    writer.scribble(&room, 0);
    assert_eq!(hits(&kv, 1..100, MIB), 21);
    let lent = values[0].iter().flatten().flat_map(|&run| reader.arena.read(run));
    assert!(lent.copied().eq(value(0, MIB)));

    drop((reader, writer));
    eventually("the loans end", || world.stat("/kv/lent_bytes") == 0);
}

#[test]
fn clients_that_stall_at_any_step_keep_half_of_memory_at_most() {
    let (world, kv) = served(&["--memory", "32M", "--disk", "256M"]);
    fill(&kv, 0..12, 4 * MIB);
    let stall = |request: KvRequest| {
        let mut client = Stepper::connect(&world);
        client.ask(&request);
        client
    };
    let mut stalled = Vec::new();
    for number in 0..3 {
        stalled.push(stall(get_request(&keys(4 * number..4 * number + 4))));
        stalled.push(stall(put_request("never", vec![4 * MIB])));
    }
    eventually("the rest is taken back", || world.stat("/kv/lent_bytes") == 12 * MIB);
    for len in [0, 1, 3000, MIB, 11 * MIB] {
        fill(&kv, 20..24, len);
        assert_eq!((hits(&kv, 20..24, len), hits(&kv, 0..12, 4 * MIB)), (4, 12));
    }
}

#[test]
fn a_streamed_step_that_was_taken_back_is_offered_again() {
    let (world, kv) = served(&NO_DISK);
    let (mut client, bytes) = (Stepper::connect(&world), value(0, 13 * MIB));
    let send = |client: &mut Stepper, bytes: &[u8]| {
        bytes
            .chunks(PART_BYTES)
            .for_each(|it| client.client.send(&KvRequest::Part(it.into())).unwrap());
    };
    let is_asked_for =
        |answer| matches!(answer, KvResponse::RoomToStream { outcomes, .. } if outcomes.is_empty());
    assert!(is_asked_for(client.ask(&put_request("key-0", vec![bytes.len()]))));
    send(&mut client, &bytes[..MIB]);
    eventually("its room is taken back", || world.stat("/kv/memory_bytes") == 0);
    send(&mut client, &bytes[MIB..]);
    assert!(is_asked_for(client.ask(&KvRequest::Next)));
    // Nor is a value published of which a part is missing.
    send(&mut client, &bytes[1..]);
    assert!(is_asked_for(client.ask(&KvRequest::Next)) && !kv.exists("key-0").unwrap());
    send(&mut client, &bytes);
    let done = client.ask(&KvRequest::Next);
    assert!(matches!(done, KvResponse::Room { outcomes, .. } if outcomes == [PutOutcome::Stored]));

    client.client.send(&get_request(&["key-0"])).unwrap();
    eventually("it is asked for", || world.stat("/kv/memory_hits") == 1);
    eventually("the value is taken back", || world.stat("/kv/lent_bytes") == 0);
    let (mut got, mut starts) = (Vec::new(), 0);
    while let KvResponse::Part { offset, bytes, .. } = client.client.receive().unwrap() {
        starts += usize::from(offset == 0);
        got.truncate(offset);
        got.extend(bytes);
    }
    assert!(starts == 2 && got == bytes);

    // A client that never gets a step done is not kept trying for ever.
    assert!(is_asked_for(client.ask(&put_request("key-1", vec![bytes.len()]))));
    assert!((1..5).all(|_| is_asked_for(client.ask(&KvRequest::Next))));
    let refused = client.ask(&KvRequest::Next);
    assert!(matches!(refused, KvResponse::Failed(it) if it.cause().contains("stalled too often")));
    assert!(is_asked_for(client.ask(&put_request("key-1", vec![bytes.len()]))));
}

#[test]
fn bad_requests_are_refused_and_change_nothing() {
    let (world, kv) = served(&NO_DISK);
    fill(&kv, 0..3, MIB);
    let mut client = Stepper::connect(&world);
    let batch = || Batch::new("model", &["key-0"]);
    for request in [
        KvRequest::Next,
        put_request("key-0", vec![]),
        put_request("key-0", vec![usize::MAX]),
        put_request("", vec![1]),
        KvRequest::Get { batch: batch(), capacities: vec![MIB; 2] },
        KvRequest::Delete(Batch::new("", &["key-0"])),
    ] {
        assert!(matches!(client.ask(&request), KvResponse::Failed(_)));
    }
    let list = KvRequest::List { namespace: "model".into(), prefix: Vec::new(), cursor: u64::MAX };
    assert!(matches!(client.ask(&list), KvResponse::Listed { next_cursor: None, .. }));

    // Lookups, which change nothing even where they still make sense, with bytes altered.
    let framed = |body: &[u8]| [&u32::try_from(body.len()).unwrap().to_le_bytes(), body].concat();
    let greeting = [*b"TIOL", PROTOCOL_VERSION.to_le_bytes()].concat();
    let session = framed(&postcard::to_stdvec(&Request::KvSession).unwrap());
    let batch = Batch::new("model", &["key-0", "key-1"]);
    let lookup = postcard::to_stdvec(&KvRequest::Lookup { batch, until_miss: false }).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let mut socket = UnixStream::connect(world.cache.join("node.sock")).unwrap();
        for (send, answer_bytes) in [(&greeting[..], 8), (&session, 64), (b"\0", 1), (b"", 1)] {
            socket.write_all(send).unwrap();
            assert!(socket.read(&mut vec![0; answer_bytes]).unwrap() > 0);
        }
        let mut body = lookup.clone();
        for _ in 0..rng.usize(1..4) {
            body[rng.usize(1..lookup.len())] = rng.u8(..);
        }
        socket.write_all(&framed(&body)).unwrap();
        assert!(socket.read(&mut [0; 64]).unwrap() > 0, "{body:?}");
    }
    assert_eq!(hits(&kv, 0..3, MIB), 3);
    eventually("the sessions end", || world.stat("/kv/connections") == 2);
}

#[test]
fn a_client_waits_for_a_restart_and_never_replaces_a_node_that_is_served() {
    let world = World::new();
    world.serve(&[]);
    let mut how = Options::default();
    (how.cache_dir, how.program) = (Some(world.cache.clone()), Some(world.program.clone()));
    let kv = Node::connect(how).unwrap().kv("model").unwrap();
    fill(&kv, 0..2, MIB);
    kv.flush().unwrap();

    world.signal_node(Signal::KILL);
    let error = kv.exists("key-0").unwrap_err();
    assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains("no node"));
    assert!(!world.has_node());
    world.serve(&[]);
    assert_eq!(hits(&kv, 0..2, MIB), 2);
}

#[test]
fn a_node_that_is_frozen_is_an_error_after_the_timeout() {
    let (world, _) = served(&[]);
    let kv = connect_impatiently(&world, 2).kv("model").unwrap();
    world.freeze_node();
    let error = kv.put("k", b"v").unwrap_err();
    assert!(error.to_string().contains("has not answered for 2s"), "{error}");
    assert!((0..20).all(|_| kv.exists("k").is_err()));
    world.send_node(Signal::CONT);
    eventually("the node answers", || kv.exists("k").is_ok());
    assert_eq!(kv.get("k").unwrap(), None);
    eventually("the put is given up", || world.stat("/kv/lent_bytes") == 0);
}
