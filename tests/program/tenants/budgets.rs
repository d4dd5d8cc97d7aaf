//! Tenants that are greedy or have stopped.

use tierio_local::wire::kv::KvRequest;
use tierio_sdk::{ErrorKind, Put};

use super::*;
use crate::kv::options;
use crate::kv::stepper::put_request;

#[test]
fn a_tenant_evicts_only_its_own_values_and_stays_within_its_budgets() {
    for node_disk in ["512M", "0"] {
        std::thread::spawn(move || {
            let world = World::new();
            world.serve(&["--memory", "64M", "--disk", node_disk]);
            let (own, quiet) = (crate::kv::open(&world), add(&world, "quiet", &["--disk", "0"]));
            let greedy =
                add(&world, "greedy", &["--disk", if node_disk == "0" { "0" } else { "64M" }]);
            [&own, &quiet].into_iter().for_each(|kv| fill(kv, 0..20, MIB));
            let second = connect(&world, "greedy").unwrap().kv("second").unwrap();
            for start in (0..300).step_by(10) {
                [&greedy, &second].into_iter().for_each(|kv| fill(kv, start..start + 10, MIB));
            }
            let held = hits(&greedy, 0..300, MIB) + hits(&second, 0..300, MIB);
            assert_eq!(held, if node_disk == "0" { 32 } else { 64 });
            assert_eq!([&own, &quiet].map(|kv| hits(kv, 0..20, MIB)), [20; 2]);
            assert_eq!(world.stat("/kv/disk_hits") > 0, node_disk != "0");

            // Nor does the owner take a tenant's memory, or push it off the disk.
            (100..700).step_by(20).for_each(|start| fill(&own, start..start + 20, MIB));
            assert_eq!(hits(&quiet, 0..20, MIB), 20);
            assert_eq!(hits(&greedy, 0..300, MIB) + hits(&second, 0..300, MIB), held);
        })
        .join()
        .unwrap();
    }
}

#[test]
fn a_full_budget_makes_room_while_the_client_copies_but_not_for_a_value_that_replaces_one() {
    let world = served();
    let kv = add(&world, "a", &["--disk", "64M"]);
    fill(&kv, 0..64, MIB);
    let mut client = Stepper::connect_as_tenant(&socket_of(&world, "a"));
    for (key, evictions) in [("key-63", 0), ("new", 1)] {
        client.begin_put(key, MIB);
        eventually("room has been made", || world.stat("/kv/evictions") == evictions);
        client.ask(&KvRequest::Next);
        assert_eq!((world.stat("/kv/keys"), world.stat("/kv/evictions")), (64, evictions));
    }
}

#[test]
fn a_namespace_at_its_quota_takes_no_room_from_another_in_a_full_budget() {
    let world = served();
    let capped = add(&world, "a", &["--disk", "64M"]);
    let other = connect(&world, "a").unwrap().kv("other").unwrap();
    capped.set_quota(Some(4 << 20)).unwrap();
    fill(&other, 0..60, MIB);
    fill(&capped, 0..20, MIB);
    assert_eq!((hits(&other, 0..60, MIB), hits(&capped, 0..20, MIB)), (60, 4));
}

#[test]
fn a_smaller_budget_evicts_at_once_and_one_with_a_disk_saves_what_memory_has() {
    let world = served();
    let kv = add(&world, "a", &["--memory", "64M", "--disk", "0"]);
    fill(&kv, 0..60, MIB);
    kv.flush().unwrap();
    assert_eq!(world.stat("/kv/written_bytes"), 0);
    add(&world, "a", &["--disk", "100M"]);
    add(&world, "a", &["--memory", "32M"]);
    assert_eq!(hits(&kv, 0..60, MIB), 60);
    add(&world, "a", &["--disk", "40M"]);
    assert_eq!(hits(&kv, 0..60, MIB), 40);
    let error = kv.put("large", vec![0; 33 * MIB]).unwrap_err();
    assert!(error.kind() == ErrorKind::TooLarge && error.to_string().contains("tenant's --memory"));
    add(&world, "a", &["--disk", "2M"]);
    let error = kv.put("large", vec![0; 3 * MIB]).unwrap_err();
    assert!(error.kind() == ErrorKind::TooLarge && error.to_string().contains("tenant's --disk"));
}

#[test]
fn pins_take_half_of_a_tenants_room_at_most() {
    let world = served();
    let kv = add(&world, "a", &["--disk", "0"]);
    fill(&kv, 0..30, MIB);
    assert_eq!(kv.pin_many(&keys(0..30)).unwrap().into_iter().filter(|&it| it).count(), 16);
    assert_eq!(kv.put("key-0", vec![0; 8 * MIB]).unwrap(), Put::NoRoom);
    fill(&kv, 100..200, MIB);
    assert_eq!(hits(&kv, 0..16, MIB), 16);
}

#[test]
fn stopped_clients_lock_nobody_out_of_a_tenant() {
    let world = served();
    let (kv, socket) = (add(&world, "a", &[]), socket_of(&world, "a"));
    let mut stopped = Vec::from_iter((0..7).map(|_| Stepper::connect_as_tenant(&socket)));
    stopped.iter_mut().for_each(|client| _ = client.ask(&put_request("never", vec![8 * MIB])));
    fill(&kv, 0..8, 8 * MIB);
    assert_eq!(hits(&kv, 0..8, 8 * MIB), 8);
    assert_eq!(world.stat("/kv/lent_bytes"), 0);
}

#[test]
fn namespaces_calls_and_connections_are_limited_for_each_tenant() {
    let world = served();
    let (kv, other) = (add(&world, "a", &[]), add(&world, "b", &[]));
    let node = connect(&world, "a").unwrap();
    let put = |number: usize| node.kv(&number.to_string()).unwrap().put("k", b"v");
    (0..256).for_each(|number| _ = put(number).unwrap());
    assert!(put(256).unwrap_err().to_string().contains("the tenant has 256 namespaces"));
    node.kv("0").unwrap().clear().unwrap();

    let long = Vec::from_iter((0..5000).map(|number| format!("{number:04096}")));
    let unrelated = options(|o| o.chain = false);
    let error = kv.put_many(&long, &vec![b"v"; 5000], &unrelated).unwrap_err();
    assert!(error.kind() == ErrorKind::TooLarge && error.to_string().contains("tenant's limit"));
    assert_eq!(kv.put_many(&long[..3000], &vec![b"v"; 3000], &unrelated).unwrap().len(), 3000);

    let mut connections = Vec::new();
    let refusal = loop {
        match connect(&world, "a") {
            Ok(node) => connections.push(node),
            Err(error) => break error,
        }
    };
    assert!(refusal.to_string().contains("connections, its limit"), "{refusal}");
    assert!(connections.len() <= 512 && connect(&world, "b").is_ok());
    fill(&other, 0..1, KIB);
    drop(connections);
    eventually("it has room again", || connect(&world, "a").is_ok());
}

#[test]
fn a_client_that_still_has_the_old_memory_mapped_uses_the_new() {
    let world = served();
    let kv = add(&world, "a", &["--disk", "0"]);
    fill(&kv, 0..20, MIB);
    // It keeps a session of its own.
    let mut watch = kv.watch();
    watch.losses().unwrap();
    add(&world, "a", &["--memory", "48M", "--disk", "100M"]);
    fill(&kv, 20..30, MIB);
    let fresh = connect(&world, "a").unwrap().kv("model").unwrap();
    assert_eq!([&kv, &fresh].map(|kv| hits(kv, 0..30, MIB)), [30; 2]);
}

#[test]
fn a_trickle_does_not_keep_a_tenants_memory() {
    let world = served();
    let kv = add(&world, "a", &[]);
    let mut greedy = Stepper::connect_as_tenant(&socket_of(&world, "a"));
    greedy.ask(&put_request("never", vec![32 * MIB]));
    std::thread::scope(|scope| {
        let other = scope.spawn(|| kv.put("key", vec![1; 8 * MIB]).unwrap());
        while !other.is_finished() {
            greedy.client.send(&KvRequest::Part(vec![0])).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        assert_eq!(other.join().unwrap(), Put::Stored);
    });
}

#[test]
fn pins_are_limited_by_the_room_that_they_take() {
    let world = served();
    let kv = add(&world, "a", &["--disk", "8M"]);
    let count = |flags: Vec<bool>| flags.into_iter().filter(|&it| it).count();
    fill(&kv, 0..2048, 2049);
    assert_eq!(count(kv.pin_many(&keys(0..2048)).unwrap()), 4 * MIB / 4096);

    // Pins of empty values take room only in each client's list.
    let long = Vec::from_iter((0..3000).map(|number| format!("{number:04096}")));
    kv.put_many(&long, &vec![b""; 3000], &options(|o| o.chain = false)).unwrap();
    let clients =
        Vec::from_iter((0..12).map(|_| connect(&world, "a").unwrap().kv("model").unwrap()));
    let pinned: usize = clients.iter().map(|kv| count(kv.pin_many(&long).unwrap())).sum();
    assert!((30_000..128 * MIB / 4096).contains(&pinned), "{pinned}");
}
