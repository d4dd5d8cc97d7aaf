//! `warm`, `pin`, `unpin` and `evict` on every member.

use super::Cluster;
use crate::support::*;

fn pinned(node: &World) -> usize {
    node.json("ls").as_array().unwrap().iter().filter(|file| file["pinned"] == true).count()
}

#[test]
fn every_member_gets_the_model_and_its_origin_is_read_once() {
    let cluster = Cluster::on_loopback(5);
    let model = cluster.bucket.put_shards(2, 37 * MIB + 123);
    (0..300).for_each(|number| {
        drop(cluster.bucket.put(&format!("{}/{number}", "d".repeat(250)), number % 2))
    });
    cluster.bucket.put("model.bin", MIB);
    cluster.start_members(0..4, &[]);
    let said = cluster[0].run(&["pin", "s3://b", "--all-members", "--exclude", "*.bin"]);
    assert_eq!(said, "pinned 1208 files, 296.0 MiB in all, on 4 members\n");
    assert_eq!(cluster.bucket.server.sent_bytes() >> 20, 74);
    for node in &cluster[..4] {
        assert_eq!(pinned(node), pinned(&cluster[0]));
        assert!(model.iter().all(|(name, _)| node.complete().contains(name)));
    }
    let hits = cluster[3].stat("/pool/block_hits");
    cluster[3].mount("s3://b", &[]);
    model.iter().for_each(|(name, bytes)| assert_holds(&cluster[3].mnt.join(name), bytes));
    assert_eq!(cluster[3].stat("/mounts/0/origin/fetched_bytes"), 0);
    assert_eq!(cluster[3].stat("/pool/block_hits"), hits);

    cluster[1].refused(&["evict", "s3://b", "--all-members"], &["pinned"]);
    cluster[3].run(&["unpin", "mnt", "--all-members"]);
    cluster[1].run(&["evict", "s3://b"]);
    cluster[1].run(&["evict", "s3://b", "--all-members"]);
    cluster[..3].iter().for_each(|node| assert_eq!(node.json("ls"), serde_json::json!([])));
    cluster[1].refused(&["evict", "s3://b/typo", "--all-members"], &["s3://b/typo"]);
    cluster.start_user(4, 0..4, &[]).refused(&["warm", "s3://b", "--all-members"], &["no member"]);
}

#[test]
fn members_that_are_away_or_too_small_are_named_and_the_others_go_on() {
    let cluster = Cluster::on_loopback(4);
    cluster.bucket.put("model", 80 * MIB);
    let list = cluster.list(0..4);
    for (node, disk) in cluster.iter().zip(["1G", "1G", "64M", "1G"]) {
        node.start(&["--listen", &node.url(), "--pool", &list, "--disk", disk]);
    }
    cluster.iter().for_each(|node| node.await_members(4));
    cluster[3].kill();
    let output = cluster[0].tierio(&["warm", "s3://b", "--all-members"]).output().unwrap();
    let [said, complaints] =
        [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert_eq!(
        (output.status.code(), &*said),
        (Some(2), "warmed 2 files, 160.0 MiB in all, on 2 members\n")
    );
    for words in [
        format!("{} was away", cluster[3].url()),
        format!("{} failed: that needs", cluster[2].url()),
    ] {
        assert!(complaints.contains(&words), "{complaints}");
    }
    assert_eq!(cluster[1].complete(), ["model"]);
}
