use serde_json::Value;

use super::doctor::doctor;
use crate::pool::cluster::Cluster;
use crate::support::*;

fn last_load(world: &World) -> Value {
    world.json("loads").as_array().unwrap().last().cloned().unwrap_or_default()
}

#[test]
fn a_load_says_which_tier_gave_its_bytes_and_is_logged_once() {
    let cluster = Cluster::on_loopback(2);
    let files = [("m/a", 20 * MIB), ("m/b", 5 * MIB), ("m/config\x1b.json", 9)];
    let files = files.map(|(key, len)| (key, cluster.bucket.put(key, len)));
    cluster.bucket.put("slight", 9);
    cluster.start_members(0..1, &[]);
    cluster.start_user(1, 0..1, &[]);
    let load = |node: &World, tier: &str| {
        files.iter().for_each(|(key, bytes)| assert_holds(&node.mnt.join(key), bytes));
        let load = last_load(node);
        assert_eq!((&load["name"], &load["files"]), (&"s3://b/m".into(), &3.into()));
        assert_eq!(load["bytes"][tier], 25 * MIB + 9, "{load:#}");
        assert!(load["waited_seconds"][tier].as_f64() > Some(0.0), "{load:#}");
    };
    for (node, tier) in cluster.iter().zip(["origin", "pool"]) {
        node.mount("s3://b", &[]);
        assert_eq!(node.run(&["loads"]), "no loads since the serving process started\n");
        std::fs::read(node.mnt.join("slight")).unwrap();
        load(node, tier);
    }
    let node = &cluster[0];
    node.await_logged_once("25.0 MiB from the origin");
    eventually("it has ended", || last_load(node)["ended"] == true);
    assert_eq!(node.json("loads").as_array().unwrap().len(), 1);
    assert!(node.run(&["loads"]).contains("  from     origin 25.0 MiB\n"));
    node.run(&["warm", "mnt"]);
    node.restart();
    node.mount("s3://b", &[]);
    load(node, "disk");
}

#[test]
fn doctor_says_why_readers_are_waiting_while_they_do() {
    let (world, bucket) = World::with_bucket();
    let bytes = bucket.put("model", 2 * MIB);
    world.mount("s3://b", &[]);
    bucket.server.misbehave(|request| request.is_read().then_some(Fault::Status(503)));
    let path = world.mnt.join("model");
    let reader = std::thread::spawn(move || assert_holds(&path, &bytes));
    eventually("it has waited", || {
        last_load(&world)["waited_seconds"]["origin"].as_f64() > Some(5.0)
    });
    doctor(&world, &[]).says("loads", "warning", "s3://b/model").says(
        "loads",
        "warning",
        "had to be made again",
    );
    bucket.server.behave();
    reader.join().unwrap();
}
