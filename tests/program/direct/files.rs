//! Reading files by each path.

use tierio_sdk::ErrorKind;

use super::*;

#[test]
fn a_cached_file_goes_from_the_disk_into_the_callers_pages() {
    let (world, _bucket, bytes) = on_disk(40 * MIB + 5000, &["--verify", "always"]);
    assert_reads_whole(&File::open(world.mnt.join("f")).unwrap(), &bytes);
    await_direct(&world, "disk_bytes", bytes.len());
    await_direct(&world, "bounced_bytes", 5000 % PAGE);
    assert_eq!([world.stat("/direct/memory_bytes"), world.stat("/mounts/0/served_bytes")], [0, 0]);
    assert!(world.run(&["stats"]).contains("direct  40.0 MiB from disk (904 B bounced)"));
    assert_reads_any_range(&world.mnt.join("f"), &bytes);
}

#[test]
fn a_cold_file_is_fetched_once_over_many_connections_through_little_memory() {
    let (world, bucket) = World::with_bucket();
    let bytes = bucket.put("f", 100 * MIB + 1);
    bucket.server.always(Fault::Delay(std::time::Duration::from_millis(30)));
    world.mount("s3://b", &["--memory", "32M"]);
    let mut room = vec![0; bytes.len()];
    let node = crate::kv::connect(&world);
    assert_eq!(node.read_into(world.mnt.join("f"), &mut room, 0).unwrap(), bytes.len());
    assert!(room == *bytes);
    assert_eq!(
        (bucket.server.sent_bytes(), world.stat("/mounts/0/served_bytes")),
        (bytes.len(), 0)
    );
    assert!(bucket.server.most_reads_at_once() >= 8, "{}", bucket.server.most_reads_at_once());
}

#[test]
fn any_range_is_read_from_every_kind_of_mount_and_from_outside_one() {
    let world = World::new();
    let bytes = random_bytes(1, 7 * MIB + 123);
    write(&world.root.join("origin/f"), &bytes);
    write(&world.root.join("origin/empty"), b"");
    assert_reads_any_range(&world.root.join("origin/f"), &bytes);
    for (origin, options) in [
        ("origin", &["--disk", "0"][..]),
        ("origin", &[]),
        ("origin", &["--write", "through"]),
        ("kv://files", &[]),
    ] {
        world.mount(origin, options);
        if origin.starts_with("kv:") {
            write_and_sync(&world.mnt.join("f"), &bytes);
            write_and_sync(&world.mnt.join("empty"), b"");
        }
        assert_reads_any_range(&world.mnt.join("f"), &bytes);
        assert_reads_whole(&File::open(world.mnt.join("empty")).unwrap(), b"");
        assert_eq!(
            [world.stat("/direct/kernel_bytes"), world.stat("/mounts/0/served_bytes")],
            [0, 0]
        );
        world.unmount();
        eventually("the node has ended", || !world.has_node());
    }
}

#[test]
fn it_works_where_io_uring_is_forbidden() {
    let (world, _bucket, bytes) = on_disk(9 * MIB + 1, &[]);
    forbid_io_uring();
    assert_reads_any_range(&world.mnt.join("f"), &bytes);
    assert!(world.stat("/direct/disk_bytes") > 0 && world.stat("/direct/retried_bytes") == 0);
}

#[test]
fn a_file_is_found_through_links_and_bind_mounts_and_by_its_own_node() {
    let (world, _bucket, bytes) = on_disk(2 * MIB, &[]);
    let other = World::another();
    other.serve(&[]);
    std::fs::create_dir(other.root.join("bound")).unwrap();
    rustix::mount::mount_bind(&world.mnt, other.root.join("bound")).unwrap();
    std::os::unix::fs::symlink("bound/f", other.root.join("link")).unwrap();
    let mut room = vec![0; bytes.len()];
    crate::kv::connect(&other).read_into(other.root.join("link"), &mut room, 0).unwrap();
    assert!(room == *bytes);
    await_direct(&world, "disk_bytes", bytes.len());
}

#[test]
fn open_files_share_a_connection_that_ends_with_the_last_of_them() {
    let (world, _bucket, bytes) = on_disk(10, &[]);
    let files: Vec<_> = (0..50).map(|_| File::open(world.mnt.join("f")).unwrap()).collect();
    files.iter().for_each(|file| assert_reads_whole(file, &bytes));
    assert_eq!(world.stat("/kv/connections"), 1);
    drop(files);
    world.unmount();
    eventually("the node has ended", || !world.has_node());
}

#[test]
fn bad_arguments_are_refused_by_name() {
    let (world, _bucket, _) = on_disk(10, &[]);
    rustix::fs::mkfifoat(rustix::fs::CWD, world.root.join("pipe"), 0o600.into()).unwrap();
    for (name, errno, cause) in [
        ("mnt/absent", 2, "No such file"),
        ("mnt", 21, "Is a directory"),
        ("pipe", 22, "not a regular file"),
    ] {
        let error = File::open(world.root.join(name)).err().unwrap();
        assert_eq!((error.kind(), error.os_error()), (ErrorKind::File, Some(errno)));
        assert!(error.to_string().contains(name) && error.to_string().contains(cause), "{error}");
    }
    assert!(File::create(world.mnt.join("f")).err().unwrap().to_string().contains("Read-only"));
    let file = File::open(world.mnt.join("f")).unwrap();
    let error = file.read_many_into(&mut [[0; 1]], &[0, 1]).unwrap_err();
    assert_eq!(error.to_string(), "there are 1 buffers but 2 offsets");
    assert!(file.write_from(b"x", 0).unwrap_err().to_string().contains("not open for writing"));
    assert_eq!(file.read_into(&mut [0; 8], u64::MAX).unwrap(), 0);
}

#[test]
fn a_c_program_uses_every_function_of_direct_storage() {
    let world = World::new();
    world.mount("kv://files", &[]);
    succeed(&mut crate::kv::c_program(&world, "direct/files.c"));
    assert_holds(&world.mnt.join("kept"), b"hello, world");
    assert_eq!(names_in(&world.mnt), ["kept"]);
}
