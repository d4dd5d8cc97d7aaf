//! A bucket's delete or copy may be overtaken by a newer file of that name, which it must spare.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;

use crate::support::server::{Request, Response};
use crate::support::*;

fn on_each_cloud(mode: &'static str, check: fn(&World, &Bucket)) {
    for origin in ["s3://b", "gs://b"] {
        // Each world needs a thread of its own for its namespaces.
        let round = std::thread::spawn(move || {
            let (mut world, bucket) = World::with_bucket();
            for key in ["a", "b", "d/f"] {
                bucket.put_bytes(key, key.into());
            }
            world.set("GOOGLE_BASE_URL", bucket.server.url());
            world.mount(origin, &["--write", mode]);
            check(&world, &bucket);
        });
        assert!(round.join().is_ok(), "on {origin}");
    }
}

/// Has another machine write `key` just before the mount's first such request for it arrives.
fn overtake(bucket: &Bucket, method: &'static str, key: &str) {
    let (path, is_due) = (format!("/b/{key}"), AtomicBool::new(true));
    bucket.server.intercept(move |request, answer| {
        if request.method == method && request.path == path && is_due.swap(false, SeqCst) {
            answer(&their_put(&path, request));
        }
        answer(request)
    });
}

/// The bucket ignores conditions on targets, and `key` is written just after a request that is `due`.
fn overtake_unchecked(bucket: &Bucket, key: &str, due: fn(&Request) -> bool) {
    let (path, is_due) = (format!("/b/{key}"), AtomicBool::new(true));
    bucket.server.intercept(move |request, answer| {
        let mut request = request.clone();
        request.headers.retain(|name, _| !name.starts_with("if-") && !name.contains("generation"));
        let response = answer(&request);
        if due(&request) && is_due.swap(false, SeqCst) {
            answer(&their_put(&path, &request));
        }
        response
    });
}

fn their_put(path: &str, like: &Request) -> Request {
    let (query, headers, body) = (HashMap::new(), HashMap::new(), b"theirs".to_vec().into());
    Request { method: "PUT".into(), path: path.into(), query, headers, body, ..like.clone() }
}

/// Makes the change while an upload is pending, so that it is queued.
fn queue(world: &World, bucket: &Bucket, change: impl FnOnce() -> std::io::Result<()>) {
    bucket.hold_writes();
    fs::write(world.mnt.join("first"), "first").unwrap();
    change().unwrap();
    bucket.release_writes();
    eventually("nothing is owed", || world.stat("/owed/files") == 0);
}

fn text(bucket: &Bucket, key: &str) -> Option<String> {
    bucket.get(key).map(|bytes| String::from_utf8_lossy(&bytes).into())
}

fn conflicts(world: &World) -> usize {
    world.json("stats")["mounts"][0]["uploads"]["conflicts"].as_array().unwrap().len()
}

#[test]
fn a_delete_that_arrives_late_spares_the_file_that_was_made_since() {
    on_each_cloud("through", |world, bucket| {
        let late = Arc::new(Mutex::new(None));
        let held = late.clone();
        bucket.server.intercept(move |request, answer| {
            let mut held = held.lock();
            if request.method == "DELETE" && held.is_none() {
                *held = Some(request.clone());
                return Response::new(500, "").lost();
            }
            let response = answer(request);
            if request.method == "PUT" {
                held.take().map(|delete| answer(&delete));
            }
            response
        });
        fs::remove_file(world.mnt.join("a")).unwrap();
        assert!(text(bucket, "a").is_none() && late.lock().is_some());
        fs::write(world.mnt.join("a"), "new").unwrap();
        assert!(late.lock().is_none());
        assert_eq!(text(bucket, "a").unwrap(), "new");
    });
}

#[test]
fn a_removal_that_a_program_waits_for_takes_any_version() {
    on_each_cloud("through", |world, bucket| {
        overtake(bucket, "DELETE", "a");
        fs::remove_file(world.mnt.join("a")).unwrap();
        assert_eq!(bucket.keys(), ["b", "d/f"]);
    });
}

#[test]
fn the_rename_of_a_directory_spares_a_file_that_is_rewritten_after_its_copy() {
    on_each_cloud("through", |world, bucket| {
        overtake(bucket, "DELETE", "d/f");
        fs::rename(world.mnt.join("d"), world.mnt.join("e")).unwrap();
        assert_eq!(["d/f", "e/f"].map(|key| text(bucket, key).unwrap()), ["theirs", "d/f"]);
    });
}

#[test]
fn a_queued_removal_spares_a_file_that_overtakes_it() {
    on_each_cloud("back", |world, bucket| {
        overtake(bucket, "DELETE", "a");
        queue(world, bucket, || fs::remove_file(world.mnt.join("a")));
        assert_eq!((text(bucket, "a").unwrap(), conflicts(world)), ("theirs".into(), 1));
    });
}

#[test]
fn a_queued_removal_whose_answer_is_lost_is_no_conflict() {
    on_each_cloud("back", |world, bucket| {
        let is_due = AtomicBool::new(true);
        bucket.server.intercept(move |request, answer| {
            let is_lost = request.method == "DELETE" && is_due.swap(false, SeqCst);
            if is_lost { answer(request).lost() } else { answer(request) }
        });
        queue(world, bucket, || fs::remove_file(world.mnt.join("a")));
        assert_eq!((text(bucket, "a"), conflicts(world)), (None, 0));
    });
}

#[test]
fn a_queued_rename_spares_a_file_that_overtakes_it() {
    on_each_cloud("back", |world, bucket| {
        for (from, to) in [("a", "b"), ("d/f", "new")] {
            overtake(bucket, "PUT", to);
            queue(world, bucket, || fs::rename(world.mnt.join(from), world.mnt.join(to)));
            let aside =
                bucket.keys().into_iter().find(|it| it.starts_with(&format!("{to}.conflict")));
            assert_eq!(
                [to, &aside.unwrap()].map(|key| text(bucket, key).unwrap()),
                ["theirs", from]
            );
        }
        assert_eq!(conflicts(world), 2);
    });
}

#[test]
fn the_rename_of_a_directory_checks_first_on_a_server_that_ignores_conditions() {
    on_each_cloud("through", |world, bucket| {
        overtake_unchecked(bucket, "d/f", |it| it.method == "PUT" && it.path == "/b/e/f");
        fs::rename(world.mnt.join("d"), world.mnt.join("e")).unwrap();
        assert_eq!(["d/f", "e/f"].map(|key| text(bucket, key).unwrap()), ["theirs", "d/f"]);
    });
}

#[test]
fn a_queued_rename_spares_an_unreadable_file_of_the_same_size() {
    on_each_cloud("back", |world, bucket| {
        bucket.server.intercept(|request, answer| {
            match request.is_read() && request.path == "/b/new" {
                true => Response::error(403, "AccessDenied"),
                false => answer(request),
            }
        });
        queue(world, bucket, || {
            fs::rename(world.mnt.join("a"), world.mnt.join("new"))
                .map(|()| bucket.put_bytes("new", b"x".into()))
        });
        assert_eq!((text(bucket, "new").unwrap(), conflicts(world)), ("x".into(), 1));
    });
}

#[test]
fn a_chmod_that_is_copied_in_parts_spares_a_file_that_overtakes_its_commit() {
    let (world, bucket) = World::with_bucket();
    // Nothing touches these pages, since the parts are not really copied.
    bucket.put_bytes("large", vec![0; (5 << 30) + 1]);
    bucket.server.intercept(|request, answer| {
        if request.query.contains_key("partNumber") {
            return Response::new(200, "<R><ETag>part</ETag></R>");
        } else if request.method != "POST" || !request.query.contains_key("uploadId") {
            return answer(request);
        }
        let theirs = their_put(&request.path, request);
        answer(&theirs);
        answer(&Request {
            headers: request.headers.clone(),
            body: b"old".to_vec().into(),
            ..theirs
        })
    });
    world.mount("s3://b", &["--write", "through"]);
    let _ = fs::set_permissions(world.mnt.join("large"), Permissions::from_mode(0o600));
    assert!(*bucket.get("large").unwrap() == b"theirs");
}
