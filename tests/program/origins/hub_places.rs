//! What can be named on the Hub: folders, spaces, kernels, renamed repositories and buckets.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::io::Errno;
use serde_json::{Value, json};

use super::hub_server::{Hub, TOKEN, blob};
use crate::support::server::Response;
use crate::support::*;

#[test]
fn a_folder_follows_the_revision_and_a_branch_may_still_hold_a_slash() {
    let mut world = World::new();
    let hub = Hub::start(&mut world);
    for place in
        ["o/open/sub", "o/open@c2/sub/", "spaces/o/app@refs/pr/1/sub", "o/open@release/v2/sub"]
    {
        world.mount(&format!("hf://{place}"), &[]);
        assert_eq!(names_in(&world.mnt), ["a #b"], "{place}");
        assert_holds(&world.mnt.join("a #b"), &blob(4));
        world.unmount();
    }
    assert_eq!(world.complete(), ["a #b", "a #b"]);
    world.mount("hf://kernels/o/flash@release/v2", &[]);
    assert_holds(&world.mnt.join("README.md"), &blob(3));
    world.unmount();
    world.mount_refused("hf://o/open@main/absent", &[], &["no folder \"absent\""]);
    world.mount_refused("hf://o/open/weights", &[], &["is a file"]);
    world.mount_refused("hf://o/open@v9/sub", &[], &["revision/v9 ", "RevisionNotFound"]);

    hub.api.always(Fault::Reset);
    world.mount("hf://o/open@release/v2/sub", &["--ttl", "0"]);
    assert_holds(&world.mnt.join("a #b"), &blob(4));
    hub.api.behave();
    world.evict("mnt");
    assert_holds(&world.mnt.join("a #b"), &blob(4));
}

#[test]
fn a_folder_is_listed_without_the_rest_of_its_repository() {
    let mut world = World::new();
    let hub = Hub::start(&mut world);
    hub.api.intercept(|request, usual| match request.path.split_once("/tree/c1") {
        Some((_, "/sub")) => {
            let file = json!([{"type": "file", "path": "sub/a #b", "size": 500, "oid": "4"}]);
            Response::new(200, file.to_string())
        }
        Some(_) => Response::new(503, ""),
        None => usual(request),
    });
    world.mount("hf://o/open/sub", &[]);
    assert_holds(&world.mnt.join("a #b"), &blob(4));
}

#[test]
fn the_whole_hub_has_kernels_and_spaces() {
    let mut world = World::new();
    let _hub = Hub::start(&mut world);
    world.mount("hf://", &[]);
    for folder in ["kernels--o--flash", "spaces--o--app"] {
        assert_holds(&world.mnt.join(folder).join("snapshots/c1/README.md"), &blob(2));
    }
}

#[test]
fn a_renamed_repository_is_followed_with_the_token_and_keeps_its_gate() {
    let mut world = World::new();
    let _hub = Hub::start(&mut world);
    world.mount_refused("hf://o/former", &[], &["gated"]);
    world.set("HF_TOKEN", TOKEN);
    world.mount("hf://o/former", &[]);
    assert_holds(&world.mnt.join("weights"), &blob(1));
}

/// The bucket `o/b`, as `huggingface_hub` calls it. Its files are blobs of the Hub's storage.
fn serve_bucket(hub: &Hub, files: Arc<Mutex<BTreeMap<&'static str, u64>>>) {
    let storage = hub.storage.url();
    hub.api.intercept(move |request, _| {
        let files = files.lock();
        let file = |path: &str| {
            let id = *files.get(path)?;
            Some(json!({"type": "file", "path": path, "size": blob(id).len(), "xetHash": id.to_string()}))
        };
        if let Some(path) = request.path.strip_prefix("/buckets/o/b/resolve/") {
            let location = format!("{storage}/{}?epoch=0&range=", files[path]);
            return Response::new(302, "").with("Location", location).with("X-Xet-Hash", files[path]);
        }
        let Some(folder) = request.path.strip_prefix("/api/buckets/o/b/tree") else {
            let asked: Value = serde_json::from_slice(&request.body).unwrap();
            let found = Vec::from_iter(file(asked["paths"][0].as_str().unwrap()));
            return Response::new(200, json!(found).to_string());
        };
        // The folder is only the beginning of a name to it, and each page has one item.
        let paths: Vec<_> = files.keys().filter(|it| it.starts_with(folder.trim_matches('/'))).collect();
        let page: usize = request.query.get("cursor").map_or(0, |cursor| cursor.parse().unwrap());
        let items = json!(Vec::from_iter(paths.get(page).and_then(|path| file(path))));
        let next = format!("<?recursive=false&cursor={}>; rel=\"next\"", page + 1);
        Response::new(200, items.to_string()).with(if page + 1 < paths.len() { "Link" } else { "X-Last" }, next)
    });
}

#[test]
fn a_bucket_on_the_hub_is_read_and_never_mixes_two_versions() {
    let mut world = World::new();
    let hub = Hub::start(&mut world);
    let files = [("logs-old", 2), ("logs/a #b", 3), ("logs/deep/weights", 1), ("top", 4)];
    let files = Arc::new(Mutex::new(BTreeMap::from(files)));
    serve_bucket(&hub, files.clone());
    world.mount_refused("hf://buckets/o/b/log", &[], &["no folder"]);
    world.mount("hf://buckets/o/b/logs", &[]);
    assert_holds(&world.mnt.join("deep/weights"), &blob(1));
    assert_eq!(names_in(&world.mnt), ["a #b", "deep"]);
    world.unmount();

    world.mount("hf://buckets/o/b", &["--ttl", "0"]);
    assert!(!world.mnt.join("log").exists());
    assert_eq!(names_in(&world.mnt), ["logs", "logs-old", "top"]);
    let mut refusal = Some(Fault::Status(403));
    hub.storage.misbehave(move |_| refusal.take());
    assert_holds(&world.mnt.join("logs-old"), &blob(2));
    let old = std::fs::File::open(world.mnt.join("top")).unwrap();
    files.lock().insert("top", 2);
    assert_eq!(errno(read_at(&old, 0, 1)), Some(Errno::STALE));
    assert_holds(&world.mnt.join("top"), &blob(2));
}
