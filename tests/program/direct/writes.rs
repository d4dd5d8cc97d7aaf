//! Writing files from the caller's memory.

use super::*;

#[test]
fn a_file_is_published_at_its_close_and_not_if_it_is_discarded() {
    let (world, bucket) = World::with_bucket();
    world.mount("s3://b", &["--write", "through"]);
    let (path, bytes) = (world.mnt.join("f"), random_bytes(1, 3 * MIB + 1));
    let file = File::create(&path).unwrap();
    let pieces: Vec<_> = bytes[MIB..].chunks(1000).map(std::io::IoSlice::new).collect();
    let buffers = [&pieces[..], &[std::io::IoSlice::new(&bytes[..MIB])]];
    file.write_many_from(&buffers, &[MIB as u64, 0]).unwrap();
    assert_eq!((file.size(), bucket.get("f")), (bytes.len() as u64, None));
    file.close().unwrap();
    assert!(*bucket.get("f").unwrap() == bytes);
    await_direct(&world, "kernel_bytes", bytes.len());

    let file = File::create(&path).unwrap();
    file.write_from(b"half", 0).unwrap();
    file.discard().unwrap();
    eventually("the draft is gone", || std::fs::read(&path).is_ok_and(|read| read == bytes));
    assert!(*bucket.get("f").unwrap() == bytes);
}

#[test]
fn a_write_that_fails_says_why_and_leaves_the_old_file() {
    let (world, bucket) = World::with_bucket();
    let old = bucket.put("f", 10);
    world.mount("s3://b", &["--write", "through", "--disk", "20M"]);
    let (node, path) = (crate::kv::connect(&world), world.mnt.join("f"));
    let error = node.write_from(&path, vec![1; 30 * MIB]).unwrap_err().to_string();
    assert!(error.contains("cannot write") && error.contains("mnt/f"), "{error}");
    eventually("the draft is gone", || std::fs::read(&path).is_ok_and(|read| read == *old));

    bucket.refuse_writes(403);
    let error = node.write_from(&path, b"new").unwrap_err().to_string();
    assert!(error.contains("cannot close") && error.contains("Permission denied"), "{error}");
    assert_eq!(bucket.get("f"), Some(old));
}
