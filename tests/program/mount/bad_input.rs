//! One line that names the cause and the cure, and nothing left behind.

use std::os::unix::fs::symlink;

use crate::support::*;

#[test]
fn a_mistyped_origin() {
    let (mut world, bucket) = World::with_bucket();
    bucket.put("d/f", 1);
    write(&world.root.join("file"), b"");
    world.mount_refused("s4://b", &[], &["s4://", "s3://"]);
    world.mount_refused("s3:/b", &[], &["two slashes"]);
    world.mount_refused("hf://gpt2", &[], &["hf://OWNER/NAME"]);
    world.mount_refused(
        "s3://bukket",
        &[],
        &["s3://bukket", "NoSuchBucket", "check the bucket's name"],
    );
    world.mount_refused("s3://b/e", &[], &["no key starts with \"e/\""]);
    world.mount_refused("s3://b/d/f", &[], &["name a directory"]);
    world.mount_refused("no/such", &[], &["no/such", "No such file"]);
    world.mount_refused("file", &[], &["Not a directory", "give a directory"]);
    world.mount_refused("az://c", &[], &["AZURE_STORAGE_ACCOUNT_NAME"]);
    world.mount_refused("s3://b/e", &["--foreground"], &["no key starts with"]);

    bucket.server.always(Fault::Stall);
    world.mount_refused("s3://b", &[], &["sent nothing for 5 s", "check its address"]);
    world.set("AWS_ENDPOINT_URL", "localhost:9000");
    world.mount_refused("s3://b", &[], &["AWS_ENDPOINT_URL must be a URL"]);
}

#[test]
fn a_busy_or_unfit_mountpoint() {
    let (world, _bucket) = World::with_bucket();
    write(&world.mnt, b"");
    world.mount_refused("s3://b", &[], &["Not a directory"]);
    std::fs::remove_file(&world.mnt).unwrap();
    write(&world.mnt.join("mine"), b"kept");
    world.mount_refused("s3://b", &[], &["not empty", "choose an empty directory"]);
    std::fs::remove_file(world.mnt.join("mine")).unwrap();

    world.mount("s3://b", &[]);
    world.refused(&["mount", "s3://b", "mnt"], &["mounted already", "unmount"]);
    world.refused(&["mount", "s3://b", "two", "--cache-dir", "mnt/c"], &["inside the mount"]);
    assert_eq!(world.mounts().len(), 1);
}

#[test]
fn directories_inside_one_another() {
    let (world, _bucket) = World::with_bucket();
    symlink("mnt", world.root.join("alias")).unwrap();
    for cache in ["mnt", "mnt/cache", "alias/cache", "x/../mnt/c"] {
        world.mount_refused(
            "s3://b",
            &["--cache-dir", cache],
            &["inside the mountpoint", "--cache-dir"],
        );
    }
    world.mount_refused("s3://b", &["--cache-dir", "."], &["inside the cache directory"]);
    world.mount_refused(".", &[], &["overlap"]);
}

#[test]
fn a_value_that_is_none() {
    let (mut world, _bucket) = World::with_bucket();
    for (flag, value, word) in [
        ("--memory", "lots", "not a size"),
        ("--memory", "-1G", "not a size"),
        ("--memory", "512", "at least 32M"),
        ("--memory", "900T", "more than"),
        ("--disk", "100", "or 0 for none"),
        ("--ttl", "soon", "not a time"),
        ("--timeout", "0", "at least 1s"),
        ("--connections", "0", "from 1 to"),
        ("--verify", "never", "always"),
    ] {
        world.mount_refused("s3://b", &[flag, value], &[flag, word]);
    }
    for (text, word) in
        [("memroy = 1", "memroy"), ("\nmemory = 8G", "line 2"), ("disk = true", "disk in t.toml")]
    {
        write(&world.root.join("t.toml"), text.as_bytes());
        world.mount_refused("s3://b", &["--config", "t.toml"], &["t.toml", word]);
    }
    world.set("TIERIO_DISK", "big");
    world.mount_refused("s3://b", &[], &["TIERIO_DISK", "not a size"]);
}

#[test]
fn a_cache_directory_that_is_newer_or_not_ours_is_left_untouched() {
    let (world, _bucket) = World::with_bucket();
    for (file, text, word) in
        [("format", "tierio cache 2\n", "format 2"), ("names/a/b", "mine", "not tierio's")]
    {
        write(&world.cache.join(file), text.as_bytes());
        world.mount_refused("s3://b", &[], &[word, "--cache-dir"]);
        assert_eq!(files_under(&world.cache), [world.cache.join(file)]);
        std::fs::remove_dir_all(&world.cache).unwrap();
    }
}

#[test]
fn paths_that_cannot_be_managed() {
    let (world, bucket) = World::with_bucket();
    bucket.put("big", 40 * MIB);
    world.mount("s3://b", &["--disk", "0", "--memory", "32M"]);
    world.refused(&["warm", "mnt/absent"], &["mnt/absent", "no such file"]);
    world.refused(&["warm", "."], &["not in a mount"]);
    world.refused(&["evict", "s3://b/other"], &["tierio ls"]);
    world.refused(&["warm", "mnt/big"], &["--memory"]);
    world.refused(&["pin", "mnt/big"], &["--disk 0"]);
    assert_eq!(bucket.server.sent_bytes(), 0);
}
