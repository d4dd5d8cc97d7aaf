//! A bucket renames and relabels by copying, and this one gives each copy a new tag. Open files must
//! follow their copies wherever a crash cuts in.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;

use super::{Kind, Mounted, close};
use crate::support::server::{Request, Response};
use crate::support::*;

const LABELS: [&str; 5] = [
    "x-amz-meta-mode",
    "x-amz-meta-uid",
    "x-amz-meta-gid",
    "x-amz-meta-mtime",
    "x-amz-meta-tieriocopy",
];

/// The metadata of each object, which the bucket itself drops.
#[derive(Default)]
struct Labels(Mutex<HashMap<String, Vec<(&'static str, String)>>>);

impl Labels {
    fn answer(&self, request: &Request, answer: &dyn Fn(&Request) -> Response) -> Response {
        let mut all = self.0.lock();
        let mut response = answer(request);
        if request.method == "PUT" && response.status == 200 {
            let given = LABELS.map(|name| (name, request.header(name).to_owned()));
            let given = Vec::from_iter(given.into_iter().filter(|(_, value)| !value.is_empty()));
            let source =
                format!("/{}", request.header("x-amz-copy-source").trim_start_matches('/'));
            let copied = all.get(&source).filter(|_| given.is_empty()).cloned();
            all.insert(request.path.clone(), copied.unwrap_or(given));
        }
        response.headers.extend(all.get(&request.path).cloned().unwrap_or_default());
        response
    }
}

/// When the bucket carries out the write that the node is killed at.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Made {
    Before,
    Never,
    /// With the successor's third request, as a busy server might.
    Late,
}

#[derive(Default)]
struct Trap {
    writes: AtomicUsize,
    is_sprung: AtomicBool,
    has_crashed: AtomicBool,
    requests_since: AtomicUsize,
    late_write: Mutex<Option<Request>>,
}

/// Holds back the answer to the bucket's write of that number until the node has crashed.
fn set_trap(bucket: &Bucket, number: usize, made: Made) -> Arc<Trap> {
    let (trap, labels) = (Arc::<Trap>::default(), Labels::default());
    let own = trap.clone();
    bucket.server.intercept(move |request, answer| {
        if own.has_crashed.load(SeqCst) && own.requests_since.fetch_add(1, SeqCst) == 2 {
            own.late_write.lock().take().map(|write| labels.answer(&write, answer));
        }
        if !request.is_write() || own.writes.fetch_add(1, SeqCst) != number {
            return labels.answer(request, answer);
        }
        match made {
            Made::Before => drop(labels.answer(request, answer)),
            Made::Never => {}
            Made::Late => *own.late_write.lock() = Some(request.clone()),
        }
        own.is_sprung.store(true, SeqCst);
        eventually("the node has crashed", || own.has_crashed.load(SeqCst));
        Response::new(500, "").lost()
    });
    trap
}

/// Returns whether the changes took more than `number` writes.
fn crash_at_write(kind: Kind, number: usize, made: Made) -> bool {
    let mounted = Mounted::on_tmpfs(kind, &[]);
    let (bucket, mnt) = (&mounted.bucket, &mounted.world.mnt);
    let old = [("a", "same"), ("b", "same"), ("d/x", "x"), ("d/y", "y")];
    old.iter().for_each(|(key, text)| bucket.put_bytes(key, text.as_bytes().into()));
    let files = old.map(|(key, _)| File::options().read(true).append(true).open(mnt.join(key)));
    let trap = set_trap(bucket, number, made);
    std::thread::scope(|scope| {
        let changing = scope.spawn(|| {
            // Writing back, the renames are queued behind this upload.
            fs::write(mnt.join("first"), "first").unwrap();
            for (from, to) in [("a", "b"), ("d", "e"), ("e/x", "c")] {
                fs::rename(mnt.join(from), mnt.join(to)).unwrap();
            }
            fs::set_permissions(mnt.join("c"), Permissions::from_mode(0o600)).unwrap();
        });
        eventually("the write comes, or all are made", || {
            let is_done = changing.is_finished() && mounted.world.stat("/owed/files") == 0;
            is_done || trap.is_sprung.load(SeqCst)
        });
        if trap.is_sprung.load(SeqCst) {
            mounted.world.kill_serving_process();
            trap.has_crashed.store(true, SeqCst);
            mounted.world.adopt_node();
        }
    });
    let has_crashed = trap.writes.swap(usize::MAX / 2, SeqCst) > number;
    mounted.await_uploads();
    assert_eq!(names_in(mnt), ["b", "c", "e", "first"]);
    assert_eq!(fs::metadata(mnt.join("c")).unwrap().mode() & 0o777, 0o600);
    for (file, (key, text)) in files.into_iter().zip(old) {
        let (mut file, mut bytes) = (file.unwrap(), vec![0; text.len()]);
        file.read_exact_at(&mut bytes, 0).unwrap();
        assert_eq!(
            (&*bytes, file.metadata().unwrap().nlink()),
            (text.as_bytes(), (key != "b").into())
        );
        file.write_all(key.as_bytes()).unwrap();
        close(file).unwrap();
    }
    for (key, text) in [("b", "samea"), ("c", "xd/x"), ("e/y", "yd/y")] {
        assert_eq!(mounted.stored(key).unwrap(), text.as_bytes());
    }
    assert_eq!(bucket.keys(), ["b", "c", "e/y", "first"]);
    has_crashed
}

fn crash_at_each_write(kind: Kind) {
    for made in [Made::Before, Made::Never, Made::Late] {
        let crashes = (0..).take_while(|&number| {
            println!("write {number} is made: {made:?}");
            // Each world needs a thread of its own for its namespaces.
            let round = std::thread::spawn(move || crash_at_write(kind, number, made));
            round.join().unwrap()
        });
        assert!(crashes.count() >= 10);
    }
}

#[test]
fn open_files_follow_their_copies_when_writing_through() {
    crash_at_each_write(Kind::BucketThrough);
}

#[test]
fn open_files_follow_their_copies_when_writing_back() {
    crash_at_each_write(Kind::BucketBack);
}

#[test]
fn a_copy_whose_answer_is_lost_is_recognised() {
    let (mounted, labels) = (Mounted::new(Kind::BucketThrough, &[]), Labels::default());
    mounted.bucket.server.intercept(move |request, answer| labels.answer(request, answer));
    mounted.bucket.put_bytes("d/f", b"old".into());
    for call in ["os.chmod('d/f', 0o600)", "os.rename('d', 'e'); os.rename('e', 'd')"] {
        mounted.bucket.lose_next_answer();
        mounted.python(&format!("file = open('d/f'); {call}; assert file.read() == 'old'"));
    }
    assert_eq!(mounted.bucket.keys(), ["d/f"]);
}

#[test]
fn a_queued_rename_that_is_made_is_read_through_before_the_queue_goes_on() {
    let mounted = Mounted::new(Kind::BucketBack, &[]);
    let (bucket, mnt) = (&mounted.bucket, &mounted.world.mnt);
    bucket.put_bytes("old", b"bytes".into());
    let (held, has_read) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
    let (count, may_answer) = (held.clone(), has_read.clone());
    bucket.server.intercept(move |request, answer| {
        let response = answer(request);
        if request.method == "DELETE" || request.query.contains_key("partNumber") {
            count.fetch_add(1, SeqCst);
            eventually("the file has been read", || may_answer.load(SeqCst));
        }
        response
    });
    bucket.hold_writes();
    fs::write(mnt.join("first"), "first").unwrap();
    fs::rename(mnt.join("old"), mnt.join("new")).unwrap();
    bucket.release_writes();
    eventually("the original is deleted", || held.load(SeqCst) == 1);
    // The successor aborts this upload before it starts on the queue.
    fs::write(mnt.join("large"), vec![1; 20 << 20]).unwrap();
    eventually("a part is sent", || held.load(SeqCst) > 1);
    mounted.world.crash();
    let read = fs::read(mnt.join("new"));
    has_read.store(true, SeqCst);
    assert_eq!(read.unwrap(), b"bytes");
    mounted.await_uploads();
    assert_eq!(bucket.keys(), ["first", "large", "new"]);
}
