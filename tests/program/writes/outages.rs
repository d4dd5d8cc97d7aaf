//! What a mount shows of its own changes around an outage of its origin.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::Errno;

use super::backlog::{call_on_both, contents};
use super::{Kind, Mounted};
use crate::support::bucket::Bytes;
use crate::support::server::Response;
use crate::support::*;

const SOON_GIVEN_UP: [&str; 2] = ["--timeout", "1s"];

/// Mounts again while the bucket is down, and reads all `paths` at once. `Err(NotFound)` is an
/// answer, whereas `None` is the mount's admission that it cannot know.
fn read_in_outage(mounted: &Mounted, paths: &[PathBuf]) -> Vec<Option<Result<Vec<u8>, ErrorKind>>> {
    mounted.world.unmount();
    mounted.bucket.server.always(Fault::Status(503));
    mounted.mount(&SOON_GIVEN_UP);
    let mnt = &mounted.world.mnt;
    let read = |path| match fs::read(mnt.join(path)) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::IO) => None,
        outcome => Some(outcome.map_err(|error| error.kind())),
    };
    std::thread::scope(|scope| {
        let readers: Vec<_> = paths.iter().map(|path| scope.spawn(move || read(path))).collect();
        readers.into_iter().map(|reader| reader.join().unwrap()).collect()
    })
}

#[test]
fn a_directory_that_has_taken_anothers_name_never_shows_the_others_files() {
    let mounted = Mounted::new(Kind::BucketThrough, &[]);
    for name in ["current/a/b/f", "next/a/b/f", "next/a/read", "kept/f"] {
        write(&mounted.path(name), name.as_bytes());
    }
    mounted.python("os.rename('current', 'old'); os.rename('next', 'current')");
    assert!(mounted.path("current/a/b").is_dir());
    assert_holds(&mounted.path("current/a/read"), b"next/a/read");
    let paths = ["current/a/b/f", "next/a/b/f", "current/a/read", "kept/f"].map(PathBuf::from);
    let read = |text: &str| Some(Ok(text.into()));
    let expected = [None, Some(Err(ErrorKind::NotFound)), read("next/a/read"), read("kept/f")];
    assert_eq!(read_in_outage(&mounted, &paths), expected);
}

#[test]
fn a_new_directory_hides_nothing_of_the_one_whose_rename_is_queued() {
    let mounted = Mounted::new(Kind::BucketBack, &SOON_GIVEN_UP);
    let bytes = mounted.bucket.put("current/f", 7);
    assert_holds(&mounted.path("current/f"), &bytes);
    mounted.bucket.refuse_writes(403);
    mounted.python("os.rename('current', 'old'); os.mkdir('current')");
    mounted.bucket.server.always(Fault::Status(503));
    assert_holds(&mounted.path("old/f"), &bytes);
}

/// `TIERIO_TEST_SEED` picks the calls.
#[test]
fn no_answer_in_an_outage_is_older_than_the_mounts_own_changes() {
    let mounted = Mounted::on_tmpfs(Kind::BucketBack, &[]);
    let Mounted { world, .. } = &mounted;
    let seed = std::env::var("TIERIO_TEST_SEED").map_or(2, |seed| seed.parse().unwrap());
    let (mut rng, disk) = (fastrand::Rng::with_seed(seed), world.root.join("disk"));
    fs::create_dir(&disk).unwrap();
    for calls in [100, 100, 30] {
        mounted.await_uploads();
        assert_eq!(contents(&world.mnt), contents(&disk));
        (0..calls).for_each(|_| call_on_both(&mut rng, &disk, &world.mnt));
    }
    let directories = ["", "d0", "d1", "d0/d0", "d0/d1", "d1/d0", "d1/d1"];
    let paths = directories.map(|it| ["f0", "f1"].map(|name| Path::new(it).join(name))).concat();
    let answers = read_in_outage(&mounted, &paths);
    assert!(answers.iter().any(Option::is_some));
    for (path, answer) in paths.iter().zip(answers) {
        let on_disk = fs::read(disk.join(path)).map_err(|error| error.kind());
        assert!(
            answer.as_ref().is_none_or(|it| *it == on_disk),
            "{path:?}: {answer:?} {on_disk:?}"
        );
    }
}

/// Queues a rename of `old` over `new`. The bucket makes it and goes down before it answers.
/// Returns the file, open and unread, as soon as the bucket is back.
fn lose_the_answer_to_a_rename(mounted: &Mounted) -> (File, Bytes) {
    let Mounted { world, bucket, .. } = mounted;
    let (bytes, _replaced) = (bucket.put("old", 5 * MIB), bucket.put("new", 7));
    assert_eq!(fs::read(mounted.path("new")).unwrap().len(), 7);
    let file = File::open(mounted.path("old")).unwrap();
    bucket.hold_writes();
    mounted.python("open('first', 'w').close(); os.rename('old', 'new')");
    let is_down = AtomicBool::new(false);
    bucket.server.intercept(move |request, answer| {
        if is_down.fetch_or(request.method == "DELETE", Ordering::Relaxed) {
            return Response::error(503, "ServiceUnavailable");
        }
        let response = answer(request);
        if request.method == "DELETE" { response.lost() } else { response }
    });
    bucket.release_writes();
    eventually("the rename has failed", || {
        world.json("stats")["mounts"][0]["uploads"]["error"].is_string()
    });
    assert!(bucket.get("old").is_none());
    bucket.server.intercept(|request, answer| answer(request));
    (file, bytes)
}

#[test]
fn an_open_file_is_read_through_a_rename_whose_answer_was_lost() {
    let mounted = Mounted::new(Kind::BucketBack, &["--timeout", "3s"]);
    let (file, bytes) = lose_the_answer_to_a_rename(&mounted);
    assert!(read_at(&file, 0, bytes.len()).unwrap() == *bytes);
}

#[test]
fn a_file_is_found_under_its_new_name_after_a_rename_whose_answer_was_lost() {
    let mounted = Mounted::new(Kind::BucketBack, &["--timeout", "3s"]);
    let (_, bytes) = lose_the_answer_to_a_rename(&mounted);
    assert_holds(&mounted.path("new"), &bytes);
}

#[test]
fn a_rename_whose_answer_was_lost_is_remembered_once_it_has_been_tried_again() {
    let mounted = Mounted::new(Kind::BucketBack, &["--timeout", "3s"]);
    drop(lose_the_answer_to_a_rename(&mounted));
    let answers = read_in_outage(&mounted, &["old", "new"].map(PathBuf::from));
    assert_eq!(answers, [Some(Err(ErrorKind::NotFound)), None]);
}

#[test]
fn unmount_says_that_a_bind_mount_is_left_to_upload_what_is_owed() {
    let Mounted { world, bucket, .. } = &Mounted::new(Kind::BucketBack, &[]);
    let copy = world.root.join("copy");
    fs::create_dir(&copy).unwrap();
    rustix::mount::mount_bind(&world.mnt, &copy).unwrap();
    bucket.refuse_writes(403);
    write(&world.mnt.join("f"), b"owed");
    let output = world.tierio(&["unmount", "mnt"]).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(said.contains("a copy of the mount lives on") && said.contains("the copy uploads it"));
    bucket.accept_writes();
    eventually("the copy has uploaded it", || bucket.get("f").is_some());
}
