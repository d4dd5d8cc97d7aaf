//! A file that is written back again and again, faster than its origin takes it.

use std::time::Duration;

use super::{Kind, Mounted, resume};
use crate::support::*;

const IN_PLACE: &str = "open('run/latest', 'wb').write(content)";
const BY_RENAME: &str = "open('run/tmp', 'wb').write(content); os.replace('run/tmp', 'run/latest')";

/// The writer goes on until it is resumed, and ends with `last`. Its files are uploaded in parts.
fn keep_rewriting(mounted: &Mounted, way: &str) -> Process {
    let delay = Fault::Delay(Duration::from_secs(1));
    mounted.bucket.server.misbehave(move |request| (request.method == "PUT").then_some(delay));
    mounted.until_pause(&format!(
        "def save(content): {way}
def keep_saving():
    while not ended.wait(0.1): save(bytes(9 << 20))
os.mkdir('run'); save(bytes(9 << 20))
ended, saver = threading.Event(), threading.Thread(target=keep_saving, daemon=True)
saver.start(); pause()
assert saver.is_alive()
ended.set(); saver.join(); save(b'last')"
    ))
}

#[track_caller]
fn assert_the_last_lands(mounted: &Mounted, writer: Process) {
    resume(writer);
    assert_eq!(mounted.stored("run/latest").unwrap(), b"last");
    assert_eq!(names_in(&mounted.path("run")), ["latest"]);
}

#[test]
fn the_origin_gets_versions_while_the_writer_goes_on() {
    for way in [IN_PLACE, BY_RENAME] {
        let mounted = Mounted::new(Kind::BucketBack, &[]);
        let writer = keep_rewriting(&mounted, way);
        eventually("a version lands", || mounted.bucket.get("run/latest").is_some());
        assert_the_last_lands(&mounted, writer);
    }
}

#[test]
fn a_command_does_not_wait_for_the_writer_to_stop() {
    for way in [IN_PLACE, BY_RENAME] {
        let mounted = Mounted::new(Kind::BucketBack, &[]);
        let writer = keep_rewriting(&mounted, way);
        let mut evict = Process::start(&mut mounted.world.tierio(&["evict", "mnt/run"]));
        assert!(evict.finish().success() && mounted.bucket.get("run/latest").is_some());
        assert_the_last_lands(&mounted, writer);
    }
}

#[test]
fn a_rename_over_it_ends() {
    let mounted = Mounted::new(Kind::BucketBack, &[]);
    mounted.python("open('other', 'w').write('other')");
    mounted.await_uploads();
    let writer = keep_rewriting(&mounted, IN_PLACE);
    let mut rename = python("import os; os.replace('other', 'run/latest')");
    assert!(Process::start(rename.current_dir(&mounted.world.mnt)).finish().success());
    resume(writer);
    assert_eq!(mounted.stored("run/latest").unwrap(), b"last");
    assert_eq!(mounted.bucket.get("other"), None);
}

#[test]
fn a_new_version_does_not_hide_why_uploads_fail() {
    let mounted = Mounted::new(Kind::BucketBack, &[]);
    let says_why = || mounted.world.is_upload_refused();
    mounted.bucket.refuse_writes(403);
    // In parts, since a rename waits for the last request of an upload, and that must not stall.
    let save = |way: &str| mounted.python(&format!("content = bytes(9 << 20); {way}"));
    save(&format!("os.mkdir('run'); {IN_PLACE}"));
    eventually("stats says why", says_why);
    mounted.bucket.server.misbehave(|request| (request.method == "PUT").then_some(Fault::Stall));
    mounted.bucket.accept_writes();
    for way in [IN_PLACE, BY_RENAME] {
        save(way);
        assert!(says_why(), "{way}");
    }
}
