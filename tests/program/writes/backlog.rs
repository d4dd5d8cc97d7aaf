//! Names are reused while the bucket takes nothing, so that changes meet in a long queue.
//! `TIERIO_TEST_SEED` picks the calls.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::{Kind, Mounted};
use crate::support::*;

fn directories_under(root: &Path, directory: &Path) -> Vec<PathBuf> {
    let children = names_in(&root.join(directory)).into_iter().map(|name| directory.join(name));
    let children = children.filter(|child| root.join(child).is_dir());
    let mut all = vec![directory.to_owned()];
    all.extend(children.flat_map(|child| directories_under(root, &child)));
    all
}

/// Makes one random call in both directories, which must give the same outcome.
pub fn call_on_both(rng: &mut fastrand::Rng, disk: &Path, mnt: &Path) {
    let mut directories = directories_under(disk, Path::new(""));
    directories.retain(|directory| directory.components().count() < 3);
    let mut name = |prefix| {
        let directory = &directories[rng.usize(..directories.len())];
        directory.join(format!("{prefix}{}", rng.u8(..2)))
    };
    let [file, other_file, directory, other_directory] = ["f", "f", "d", "d"].map(&mut name);
    // Equal bytes get equal tags on some servers.
    let (choice, bytes) = (rng.u8(..16), "x".repeat(rng.usize(..4)));
    let call = |root: &Path| -> io::Result<()> {
        let (file, directory) = (root.join(&file), root.join(&directory));
        match choice {
            0 => fs::write(file, &bytes),
            1 => File::options().append(true).create(true).open(file)?.write_all(bytes.as_bytes()),
            2..5 => {
                let draft = file.with_extension("draft");
                fs::write(&draft, &bytes).and_then(|()| fs::rename(draft, file))
            }
            5..7 => fs::rename(file, root.join(&other_file)),
            7..10 => fs::remove_file(file),
            10 => fs::create_dir(directory),
            11 => fs::remove_dir(directory),
            _ => fs::rename(directory, root.join(&other_directory)),
        }
    };
    println!("{choice}: {file:?} {other_file:?} {directory:?} {other_directory:?} {bytes}");
    let [on_disk, on_mount] = [disk, mnt].map(|root| call(root).map_err(|error| error.kind()));
    assert_eq!(on_mount, on_disk);
}

pub fn contents(root: &Path) -> BTreeMap<String, Vec<u8>> {
    let name = |path: &Path| path.strip_prefix(root).unwrap().to_str().unwrap().to_owned();
    files_under(root).iter().map(|path| (name(path), fs::read(path).unwrap())).collect()
}

#[test]
fn the_bucket_ends_up_as_a_disk_would_and_without_a_conflict() {
    let mounted = Mounted::on_tmpfs(Kind::BucketBack, &[]);
    let Mounted { world, bucket, .. } = &mounted;
    let seed = std::env::var("TIERIO_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut rng, disk) = (fastrand::Rng::with_seed(seed), world.root.join("disk"));
    fs::create_dir(&disk).unwrap();
    for round in 0..24 {
        bucket.hold_writes();
        // Removals and renames are queued only behind an upload.
        [&disk, &world.mnt].iter().for_each(|root| write(&root.join("first"), &[round]));
        (0..150).for_each(|_| call_on_both(&mut rng, &disk, &world.mnt));
        if round % 3 == 2 {
            world.crash();
        }
        assert_eq!(contents(&world.mnt), contents(&disk));
        bucket.release_writes();
        mounted.await_uploads();
        let keys = bucket.keys().into_iter().filter(|key| !key.ends_with('/'));
        let stored = keys.map(|key| (key.clone(), bucket.get(&key).unwrap().to_vec()));
        assert_eq!(BTreeMap::from_iter(stored), contents(&disk), "in round {round}");
        assert_eq!(world.json("stats")["mounts"][0]["uploads"]["conflicts"], serde_json::json!([]));
    }
    world.unmount();
}

#[test]
fn a_file_that_is_replaced_and_removed_after_its_directory_has_moved_leaves_no_key() {
    let mounted = Mounted::new(Kind::BucketBack, &[]);
    mounted.bucket.hold_writes();
    mounted.python(
        "os.mkdir('d'); open('d/f', 'w').close(); os.rename('d', 'e')
open('e/draft', 'w').close(); os.rename('e/draft', 'e/f'); os.unlink('e/f'); os.rmdir('e')",
    );
    mounted.bucket.release_writes();
    mounted.world.unmount();
    assert_eq!(mounted.bucket.keys(), [""; 0]);
}

#[test]
fn empty_directories_are_owed_too_when_another_mount_takes_the_queue_over() {
    let mounted = Mounted::new(Kind::BucketBack, &[]);
    let Mounted { world, bucket, .. } = &mounted;
    bucket.hold_writes();
    mounted.python("os.mkdir('empty'); os.mkdir('private', 0o700); open('f', 'w').close()");
    let unmounting = Process::start(&mut world.tierio(&["unmount", "mnt"]));
    eventually("all are owed", || world.stat("/owed/files") == 3);
    mounted.mount(&[]);
    drop(unmounting);
    assert_eq!(names_in(&world.mnt), ["empty", "f", "private"]);
    bucket.release_writes();
    world.unmount();
    assert_eq!(bucket.keys(), ["empty/", "f", "private/"]);
}

#[test]
fn an_empty_directory_that_the_bucket_denies_is_not_owed() {
    let mounted = Mounted::new(Kind::BucketBack, &[]);
    mounted.bucket.refuse_writes(403);
    fs::create_dir(mounted.path("empty")).unwrap();
    mounted.world.unmount();
    assert!(mounted.world.log_so_far().contains("cannot keep it, as it is empty"));
}
