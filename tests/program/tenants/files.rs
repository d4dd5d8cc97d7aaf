//! A tenant's direct reads.

use std::fs::File;

use tierio_local::socket::handle_token::HandleToken;
use tierio_local::wire::direct::{DirectRequest, DirectResponse, MountedFile, Place};
use tierio_local::wire::kv::{KvRequest, KvResponse};

use super::*;

fn locate(client: &mut Stepper, file: MountedFile, len: usize) -> Option<Vec<Place>> {
    let (size, blocks) = (len as u64, vec![0]);
    let request = DirectRequest::Locate { file, size, blocks, may_lend_disk: true };
    match client.ask(&KvRequest::Direct(request)) {
        KvResponse::Direct(DirectResponse::Blocks(places)) => Some(places),
        KvResponse::Direct(DirectResponse::UseKernel) => None,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_tenant_reads_a_file_directly_and_gets_its_descriptor_only_as_another_user() {
    let ((world, bucket), len) = (World::with_bucket(), 40 * MIB + 5);
    let (bytes, path, socket) = (bucket.put("f", len), world.mnt.join("f"), socket_of(&world, "a"));
    world.mount("s3://b", &[&NODE[..], &["--allow-other"]].concat());
    add(&world, "a", &["--user", "61234"]);
    let read = || {
        let mut buffer = vec![0; len];
        connect_at(socket.clone()).unwrap().read_into(&path, &mut buffer, 0).unwrap();
        assert!(buffer == *bytes);
    };
    let moved =
        || ["disk", "memory"].map(|via| world.stat(&format!("/tenants/0/direct/{via}_bytes")));
    as_user(USER, USER, read);
    eventually("it has reported", || moved().iter().sum::<usize>() == len);

    world.run(&["warm", "mnt/f"]);
    let [disk, memory] = moved();
    read();
    eventually("root has read through memory", || moved() == [disk, memory + len]);
    as_user(USER, USER, read);
    eventually("the user has read the disk", || moved()[0] > disk + len / 2);
    assert_eq!(world.stat("/direct/memory_bytes"), 0);
}

#[test]
fn a_tenant_cannot_read_by_another_handle_or_by_one_that_only_writes() {
    let world = served();
    world.mount("kv://files", &[]);
    add(&world, "a", &[]);
    let paths = ["mine", "secret"].map(|name| world.mnt.join(name));
    paths.iter().zip(0..).for_each(|(path, number)| write_and_sync(path, &value(number, MIB)));
    let files = paths.each_ref().map(|path| File::open(path).unwrap());
    let [mine, secret] = files.each_ref().map(|file| HandleToken::of(file).unwrap().file);
    let mut client = Stepper::connect_as_tenant(&socket_of(&world, "a"));
    assert!(locate(&mut client, MountedFile { proof: mine.proof, ..secret }, MIB).is_none());
    let writer = File::options().write(true).open(&paths[1]).unwrap();
    assert!(locate(&mut client, HandleToken::of(&writer).unwrap().file, MIB).is_none());
    assert!(locate(&mut client, mine, MIB).is_some());
    assert!(can_see(&client, &[value(0, MIB)]) && !can_see(&client, &[value(1, MIB)]));
}

#[test]
fn a_tenant_is_lent_no_device_and_not_the_log() {
    let (world, bucket) = World::with_bucket();
    bucket.put("f", 3 * MIB);
    File::create(world.root.join("device")).unwrap().set_len(256 << 20).unwrap();
    world.mount("s3://b", &["--memory", "64M", "--disk", "0", "--device", "device"]);
    let kv = add(&world, "a", &["--user", "61234", "--disk", "128M"]);
    world.run(&["warm", "mnt/f"]);
    fill(&kv, 0..60, MIB);
    let mut buffers = vec![vec![0; MIB]; 60];
    kv.get_direct_into(&keys(0..60), None, &mut buffers).unwrap();
    assert!(buffers.iter().zip(0..).all(|(buffer, number)| *buffer == value(number, MIB)));
    assert_eq!(world.stat("/tenants/0/direct/disk_bytes"), 0);

    let (file, socket) = (File::open(world.mnt.join("f")).unwrap(), socket_of(&world, "a"));
    let token = HandleToken::of(&file).unwrap();
    // The next process takes this one's tokens.
    world.crash();
    let mut client = as_user(USER, USER, || Stepper::connect_as_tenant(&socket));
    let places = locate(&mut client, token.file, 3 * MIB).unwrap();
    assert!(matches!(places[..], [Place::Memory(_)]));
    client.client.send(&KvRequest::Direct(DirectRequest::Descriptor(0))).unwrap();
    assert!(client.client.receive_descriptor().unwrap().is_none());
}
