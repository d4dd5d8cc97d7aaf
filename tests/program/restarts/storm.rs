//! Programs of all kinds work on while the node is killed and upgraded again and again.
//! `TIERIO_RESTART_ROUNDS` says how often.

use std::process::Stdio;

use super::disturb;
use crate::support::*;

#[test]
fn loaders_writers_and_find_see_no_error_and_no_wrong_byte() {
    let (world, bucket) = World::with_bucket();
    for number in 0..6 {
        let name = format!("model-0000{}-of-00006.safetensors", number + 1);
        write(
            &world.root.join("truth").join(&name),
            &bucket.put(&format!("models/{name}"), 12 * MIB + number),
        );
    }
    for name in (0..300).map(|number| format!("tree/{}/{number:0200}", number % 2)) {
        write(&world.root.join("truth").join(&name), &bucket.put(&format!("models/{name}"), 1));
    }
    ["through", "back"]
        .iter()
        .for_each(|name| std::fs::create_dir(world.root.join(format!("{name}.origin"))).unwrap());
    bucket.put("written/.keep", 0);
    // Half of the disk is four segments, the fewest in which pinned values can always be moved.
    world.mount("s3://b/models", &["--memory", "64M", "--disk", "80M", "--ttl", "1s"]);
    world.run(&["mount", "through.origin", "through", "--write", "through"]);
    world.run(&["mount", "back.origin", "back", "--write", "back"]);
    world.run(&["mount", "s3://b/written", "bucket", "--write", "back"]);
    world.run(&["mount", "kv://files", "kv", "--no-evict"]);

    let mut programs = std::process::Command::new("python3");
    programs.arg(repository().join("tests/program/restarts/storm.py")).current_dir(&world.root);
    let mut programs = Process::start(programs.stdin(Stdio::piped()));
    let wanted = std::env::var("TIERIO_RESTART_ROUNDS").map_or(25, |count| count.parse().unwrap());
    let rounds = disturb(&world, |rounds| rounds < wanted && programs.is_running());
    drop(programs.0.stdin.take());
    assert!(programs.finish().success() && rounds == wanted);

    eventually("nothing is owed", || world.stat("/owed/files") == 0);
    for name in ["through", "back"] {
        succeed(world.command("diff").args(["-r", name, &format!("{name}.origin")]));
    }
    let keys =
        bucket.keys().into_iter().filter(|key| key.starts_with("written/") && !key.ends_with('/'));
    let stored = keys.inspect(|key| {
        assert_holds(&world.root.join(key.replace("written", "bucket")), &bucket.get(key).unwrap())
    });
    assert_eq!(stored.count(), files_under(&world.root.join("bucket")).len());
    assert!(!world.log_so_far().contains("conflict"));
}
