//! The Hugging Face Hub's redirects, pages, tokens and limits, which a mirror does not show.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use super::hub_server::{Hub, TOKEN, blob, files, model};
use crate::mount::model_order::assert_layer_10_follows_layer_9;
use crate::support::server::Response;
use crate::support::*;

#[test]
fn a_token_that_is_revoked_gets_no_cached_file_after_the_ttl() {
    let mut world = World::new();
    let hub = Hub::start(&mut world);
    world.set("HF_TOKEN", TOKEN);
    world.mount("hf://o/gated", &["--ttl", "0"]);
    (0..2).for_each(|_| assert_holds(&world.mnt.join("sub/a #b"), &blob(4)));
    assert_eq!(hub.storage.requests().iter().filter(|request| request.path == "/4").count(), 1);
    hub.api.always(Fault::Status(401));
    assert_eq!(errno(std::fs::read(world.mnt.join("sub/a #b"))), Some(rustix::io::Errno::ACCESS));
}

#[test]
fn a_mount_keeps_its_commit_and_a_new_commit_keeps_unchanged_files() {
    let mut world = World::new();
    let hub = Hub::start(&mut world);
    world.mount("hf://o/open", &["--ttl", "0"]);
    *hub.main.lock() = "c2";
    assert_eq!(names_in(&world.mnt), ["README.md", "sub", "weights"]);
    files("c1").into_iter().for_each(|(name, id)| assert_holds(&world.mnt.join(name), &blob(id)));
    world.unmount();

    let sent = hub.storage.sent_bytes();
    world.mount("hf://o/open@refs/pr/1", &[]);
    files("c2").into_iter().for_each(|(name, id)| assert_holds(&world.mnt.join(name), &blob(id)));
    assert_eq!(hub.storage.sent_bytes() - sent, blob(3).len());
    world.unmount();

    world.mount("hf://datasets/o/data", &[]);
    assert_holds(&world.mnt.join("sub/a #b"), &blob(4));
}

#[test]
fn signed_urls_are_reused_and_renewed_and_never_see_the_token() {
    let mut world = World::new();
    let hub = Hub::start(&mut world);
    write(&world.root.join("home/.cache/huggingface/token"), format!("{TOKEN}\n").as_bytes());
    world.mount("hf://o/gated", &[]);
    let (file, bytes) = (open_direct(&world.mnt.join("weights")).unwrap(), blob(1));
    let read = |block: usize| {
        assert_eq!(read_at(&file, block * MIB, 4096).unwrap(), bytes[block * MIB..][..4096])
    };
    read(0);
    let resolves = hub.resolves();
    read(10);
    assert_eq!(hub.resolves(), resolves);

    hub.epoch.fetch_add(1, SeqCst);
    *hub.limited_until.lock() = Instant::now() + std::time::Duration::from_millis(1500);
    read(20);
    assert!(hub.resolves() <= resolves + 2, "it did not wait for the rate limit to pass");
    assert!(
        hub.storage.requests().iter().all(|request| request.header("authorization").is_empty())
    );
    world.assert_nowhere(TOKEN);
}

#[test]
fn a_cached_model_mounts_with_the_hub_down() {
    let mut world = World::new();
    let hub = Hub::start(&mut world);
    world.mount("hf://o/open", &[]);
    world.run(&["warm", "mnt"]);
    world.unmount();
    [&hub.api, &hub.storage].into_iter().for_each(|server| server.always(Fault::Reset));
    world.mount("hf://o/open", &[]);
    files("c1").into_iter().for_each(|(name, id)| assert_holds(&world.mnt.join(name), &blob(id)));
}

#[test]
fn an_outage_never_mixes_two_commits() {
    let mut world = World::new();
    let hub = Hub::start(&mut world);
    let readme = world.mnt.join("README.md");
    world.mount("hf://o/open", &[]);
    assert_holds(&readme, &blob(2));
    world.unmount();

    *hub.main.lock() = "c2";
    hub.api.always(Fault::Reset);
    world.mount("hf://o/open", &["--ttl", "0"]);
    hub.api.behave();
    assert_holds(&world.mnt.join("sub/a #b"), &blob(4));
    assert_holds(&readme, &blob(2));
    world.unmount();

    world.mount("hf://o/open", &[]);
    world.unmount();
    hub.api.always(Fault::Reset);
    world.mount("hf://o/open", &["--timeout", "1s"]);
    assert_eq!(errno(readme.metadata()), Some(rustix::io::Errno::IO));
}

#[test]
fn a_hub_that_gives_no_files_fails_the_mount_at_once() {
    let mut world = World::new();
    let hub = Hub::start(&mut world);
    hub.api.misbehave(|request| request.path.contains("/tree/").then_some(Fault::Status(503)));
    world.mount_refused("hf://o/open", &[], &["503"]);
}

#[test]
fn a_gated_unknown_or_misnamed_repository_is_explained() {
    let mut world = World::new();
    let _hub = Hub::start(&mut world);
    world.mount_refused("hf://o/gated", &[], &["gated", "accept its terms", "HF_TOKEN"]);
    world.mount_refused("hf://o/opne", &[], &["check the name", "HF_TOKEN"]);
    world.mount_refused("hf://o/open@v9", &[], &["RevisionNotFound", "revision"]);
    world.set("HF_TOKEN", "hf_WRONG");
    assert!(!world.mount_refused("hf://o/gated", &[], &["gated"]).contains("hf_WRONG"));
    world.set("HF_TOKEN", TOKEN);
    world.mount("hf://o/gated", &[]);
    world.assert_nowhere(TOKEN);
}

#[test]
fn the_whole_hub_is_shown_as_a_cache_whose_refs_follow_their_branches() {
    let mut world = World::new();
    let hub = Hub::start(&mut world);
    world.mount("hf://", &["--ttl", "1s"]);
    let model = world.mnt.join("models--o--open");
    // A listing must not hide what it does not know of yet.
    assert_eq!(names_in(&world.mnt), [""; 0]);
    assert_holds(&model.join("refs/main"), b"c1");
    assert_eq!(names_in(&model.join("snapshots")), ["c1"]);
    assert_holds(&model.join("refs/refs/pr/1"), b"c2");
    assert_eq!(names_in(&model.join("snapshots")), ["c1", "c2"]);
    for commit in ["c1", "c2"] {
        let snapshot = model.join("snapshots").join(commit);
        assert_eq!(names_in(&snapshot), ["README.md", "sub", "weights"]);
        files(commit)
            .into_iter()
            .for_each(|(name, id)| assert_holds(&snapshot.join(name), &blob(id)));
    }
    assert_eq!(
        hub.storage.sent_bytes(),
        [1, 2, 3, 4].map(|id| blob(id).len()).iter().sum::<usize>()
    );
    assert_holds(&world.mnt.join("datasets--o--data/snapshots/c1/README.md"), &blob(2));
    for absent in ["../models--o--private", "refs/dev", "snapshots/main", "snapshots/c1/x", "blobs"]
    {
        let error = std::fs::metadata(model.join(absent)).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::NotFound, "{absent}");
    }

    *hub.main.lock() = "c2";
    eventually("the branch is followed", || {
        std::fs::read(model.join("refs/main")).unwrap() == b"c2"
    });
    assert_eq!(names_in(&world.mnt), ["datasets--o--data", "models--o--open"]);
    world.unmount();

    drop(hub);
    world.mount("hf://", &[]);
    assert_holds(&model.join("refs/main"), b"c2");
    assert_eq!(names_in(&model.join("snapshots")), ["c1", "c2"]);
    assert_holds(&model.join("snapshots/c2/weights"), &blob(1));
}

#[test]
fn a_gated_model_in_the_cache_is_served_only_to_a_token_that_the_hub_admits() {
    let mut world = World::new();
    let hub = Hub::start(&mut world);
    let weights = world.mnt.join("models--o--gated/snapshots/c1/weights");
    world.set("HF_TOKEN", TOKEN);
    world.mount("hf://", &[]);
    assert_holds(&weights, &blob(1));
    world.unmount();

    world.env.remove("HF_TOKEN");
    world.mount("hf://", &[]);
    assert_eq!(errno(std::fs::read(&weights)), Some(rustix::io::Errno::NOENT));
    assert!(!world.mnt.join("models--o--private").exists());
    for cause in ["accept its terms", "hf://o/private is shown as absent"] {
        world.await_logged(cause);
    }
    world.unmount();

    hub.api.misbehave(|request| request.path.contains("/resolve/").then_some(Fault::Status(503)));
    world.mount_refused("hf://o/gated", &[], &["503"]);
}

#[test]
fn a_model_in_the_whole_hub_is_prefetched_in_its_own_order() {
    let mut world = World::new();
    let _hub = Hub::start(&mut world);
    world.mount("hf://", &[]);
    let (path, model) = (world.mnt.join("models--o--open/snapshots/c3/model.safetensors"), model());
    assert_layer_10_follows_layer_9(&world, [(&path, &model); 2]);
}

#[test]
fn a_large_file_is_resolved_once_however_many_ranges_it_takes() {
    let mut world = World::new();
    let hub = Hub::start(&mut world);
    let file = format!("{}/o/open/resolve/c1/weights", hub.api.url());
    hub.storage.intercept(|request, usual| usual(request).with("ETag", "\"1\""));
    // A URL is also resolved to describe the file, at the mount and at the lookup.
    for (origin, most_resolves) in [("hf://o/open", 1), (file.as_str(), 3)] {
        let (resolves, reads) = (hub.resolves(), hub.storage.requests().len());
        world.mount(origin, &[]);
        assert_holds(&world.mnt.join("weights"), &blob(1));
        assert!(hub.resolves() - resolves <= most_resolves, "{origin}: {:?}", hub.api.requests());
        assert!(hub.storage.requests().len() - reads > 4);
        world.unmount();
    }
}

#[test]
fn storage_that_takes_only_addresses_signed_for_a_range_is_still_read() {
    let mut world = World::new();
    let hub = Hub::start(&mut world);
    hub.storage
        .misbehave(|request| request.query["range"].is_empty().then_some(Fault::Status(403)));
    world.mount("hf://o/open", &[]);
    assert_holds(&world.mnt.join("weights"), &blob(1));
}

#[test]
fn a_signed_address_does_not_outlast_a_revoked_token() {
    let mut world = World::new();
    let hub = Hub::start(&mut world);
    world.set("HF_TOKEN", TOKEN);
    world.mount("hf://o/gated", &["--ttl", "0"]);
    let early = open_direct(&world.mnt.join("weights")).unwrap();
    read_at(&early, 0, 4096).unwrap();
    hub.api.always(Fault::Status(401));
    let late = open_direct(&world.mnt.join("weights"));
    let refusal = errno(late.and_then(|late| read_at(&late, 20 * MIB, 4096)));
    assert_eq!(refusal, Some(rustix::io::Errno::ACCESS));
}

#[test]
fn a_token_that_expires_is_read_again_from_its_file() {
    let mut world = World::new();
    let hub = Hub::start(&mut world);
    let token_file = world.root.join("home/.cache/huggingface/token");
    write(&token_file, b"hf_FIRST");
    world.mount("hf://o/open", &[]);
    hub.api.intercept(|request, usual| match request.header("authorization").ends_with(TOKEN) {
        true => usual(request),
        false => Response::new(401, ""),
    });
    // As `huggingface_hub` rewrites it.
    write(&token_file, b"");
    let (path, before) = (world.mnt.join("weights"), hub.api.requests().len());
    std::thread::scope(|scope| {
        scope.spawn(|| assert!(read_mapped(&path) == *blob(1)));
        eventually("the reader has been refused", || hub.api.requests().len() > before + 2);
        write(&token_file, TOKEN.as_bytes());
    });
    assert!(hub.api.requests().iter().all(|request| request.headers.contains_key("authorization")));
}

#[test]
fn a_mirror_without_a_tree_listing_is_mounted_from_the_description() {
    let mut world = World::new();
    let hub = Hub::start(&mut world);
    for missing in [&["/tree/"][..], &["/tree/", "blobs"]] {
        let is_missing = |target: &str| missing.iter().any(|part| target.contains(part));
        hub.api.misbehave(move |request| is_missing(&request.target).then_some(Fault::Status(404)));
        world.mount("hf://o/open", &[]);
        assert_eq!(names_in(&world.mnt), ["README.md", "sub", "weights"]);
        files("c1")
            .into_iter()
            .for_each(|(name, id)| assert_holds(&world.mnt.join(name), &blob(id)));
        world.unmount();
    }
    // The Hub cuts a long description short, so files could be missing from it.
    hub.api.intercept(|_, _| {
        let siblings = vec![serde_json::json!({"rfilename": "file"}); 1001];
        Response::new(200, serde_json::json!({"sha": "c1", "siblings": siblings}).to_string())
    });
    let request = format!("GET {}/api/models/o/open/tree/c1 was answered 404", hub.api.url());
    world.mount_refused("hf://o/open", &[], &[&request, "more than 1000 files"]);
}
