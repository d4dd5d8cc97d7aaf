//! Tenants through crashes, upgrades and restarts.

use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;
use tierio_local::wire::kv::KvResponse;

use super::*;
use crate::kv::stepper::get_request;

#[test]
fn a_tenant_keeps_its_socket_budgets_and_values() {
    let world = served();
    let kv = add(&world, "a", &["--user", "61234", "--memory", "40M", "--disk", "100M"]);
    fill(&kv, 0..60, MIB);
    kv.flush().unwrap();
    let socket = socket_of(&world, "a");
    let (listed, inode) = (world.run(&["tenant", "ls"]), socket.metadata().unwrap().ino());
    world.crash();
    assert_eq!((hits(&kv, 0..60, MIB), socket.metadata().unwrap().ino()), (60, inode));

    // As /run is after a reboot.
    world.signal_node(Signal::TERM);
    std::fs::remove_dir_all(world.root.join("sockets")).unwrap();
    world.serve(&NODE);
    assert_eq!((hits(&kv, 0..60, MIB), world.run(&["tenant", "ls"])), (60, listed));
    as_user(USER, USER, || connect_at(socket)).unwrap();
}

#[test]
fn a_crash_keeps_each_tenants_unwritten_values_in_memory_of_its_own() {
    let world = served();
    let all = [add(&world, "a", &[]), add(&world, "b", &[]), crate::kv::open(&world)];
    for round in 0..4 {
        // The writer lingers for values this small.
        let lengths = [100, 200, 300].map(|len| len + round);
        all.iter().zip(lengths).for_each(|(kv, len)| fill(kv, 0..20, len));
        world.crash();
        for (kv, len) in all.iter().zip(lengths) {
            assert_eq!(hits(kv, 0..20, len), 20);
            kv.flush().unwrap();
        }
    }
    let supervisor = world.stat("/node/supervisor_pid");
    eventually("it holds only the new heaps, and the node's for open files too", || {
        let held = std::fs::read_dir(format!("/proc/{supervisor}/fd")).unwrap();
        let names = held.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok());
        names.filter(|name| name.to_string_lossy().contains("tierio-arena")).count() == 4
    });
}

#[test]
fn an_upgrade_keeps_a_tenants_memory_and_what_its_clients_have_borrowed() {
    let world = served();
    let (kv, other) = (add(&world, "a", &["--disk", "0"]), add(&world, "b", &[]));
    let own = crate::kv::open(&world);
    [(&kv, MIB), (&other, 100), (&own, 5000)]
        .into_iter()
        .for_each(|(kv, len)| fill(kv, 0..20, len));
    let mut reader = Stepper::connect_as_tenant(&socket_of(&world, "a"));
    let KvResponse::Values(values) = reader.ask(&get_request(&["key-0"])) else { panic!() };
    for _ in 0..2 {
        world.upgrade();
        assert_eq!(
            [hits(&kv, 0..20, MIB), hits(&other, 0..20, 100), hits(&own, 0..20, 5000)],
            [20; 3]
        );
    }
    assert_eq!(world.stat("/kv/disk_hits"), 0);
    kv.clear().unwrap();
    fill(&kv, 100..200, MIB);
    let lent = values[0].iter().flatten().flat_map(|&run| reader.arena.read(run));
    assert!(lent.copied().eq(value(0, MIB)));
}

#[test]
fn a_node_with_tenants_outlasts_its_last_mount() {
    let (world, _bucket) = World::with_bucket();
    world.mount("s3://b", &NODE);
    let kv = add(&world, "a", &[]);
    world.unmount();
    fill(&kv, 0..1, KIB);
    world.run(&["tenant", "rm", "a"]);
    eventually("the node ends", || !world.has_node());
}

#[test]
fn a_socket_that_cannot_be_made_again_is_reported_and_stops_nobody_else() {
    let world = served();
    let kv = add(&world, "a", &[]);
    fill(&kv, 0..1, KIB);
    add(&world, "b", &[]);
    world.signal_node(Signal::TERM);
    let socket = socket_of(&world, "a");
    std::fs::remove_file(&socket).unwrap();
    write(&socket, b"mine");
    world.serve(&NODE);
    assert!(world.run(&["tenant", "ls"]).contains("not a socket") && connect(&world, "b").is_ok());
    let doctor = world.tierio(&["doctor"]).output().unwrap();
    assert!(String::from_utf8_lossy(&doctor.stdout).contains("the tenant a is not served"));
    std::fs::remove_file(&socket).unwrap();
    assert_eq!(hits(&add(&world, "a", &[]), 0..1, KIB), 1);

    world.signal_node(Signal::TERM);
    write(&world.cache.join("kv/tenants.json"), br#"{"version": 2, "tenants": []}"#);
    world.refused(&["serve"], &["tenants", "format 2"]);
}
