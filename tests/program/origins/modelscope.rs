//! ModelScope, as a server that its own client accepts.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::server::{Request, Response};
use crate::support::*;

const TOKEN: &str = "ms-SECRET";
const MAX_LISTED: usize = 3000;

#[derive(Clone)]
struct Stored {
    bytes: Arc<Vec<u8>>,
    sha256: String,
    commit: String,
}

/// A commit's id is its place here, repeated.
type Commits = Arc<Mutex<Vec<BTreeMap<String, Stored>>>>;

struct ModelScope {
    api: Server,
    storage: Server,
    commits: Commits,
}

fn list(files: &BTreeMap<String, Stored>, request: &Request) -> Vec<Value> {
    let root = request
        .query
        .get("Root")
        .filter(|it| !it.is_empty())
        .map_or("".into(), |it| format!("{it}/"));
    let mut items = BTreeMap::new();
    for (path, file) in files.iter().filter(|it| it.0.starts_with(&root)) {
        let below = path[root.len()..].split_once('/').map(|it| format!("{root}{}", it.0));
        items.extend(below.clone().map(|it| (it.clone(), json!({"Type": "tree", "Path": it}))));
        if below.is_none() || request.query["Recursive"] == "True" {
            let item = json!({"Type": "blob", "Path": path, "Size": file.bytes.len(),
                "Sha256": file.sha256, "Revision": file.commit, "CommittedDate": 1_700_000_000});
            items.insert(path.clone(), item);
        }
    }
    items.into_values().take(MAX_LISTED).collect()
}

fn answer(commits: &Commits, request: &Request, storage: Option<&str>) -> Response {
    let commits = commits.lock();
    let number = match request.query.get("Revision").map_or("master", String::as_str) {
        "master" => Some(commits.len() - 1),
        id => id[..1].parse().ok(),
    };
    let is_signed_in = request.header("cookie").contains(&format!("m_session_id={TOKEN}"));
    let call = match request.path.strip_prefix("/api/v1/models/o/") {
        Some(call) if call.starts_with("open") || is_signed_in || storage.is_none() => call,
        _ => {
            return Response::new(
                404,
                json!({"Code": 10_010_205_001_u64, "Success": false}).to_string(),
            );
        }
    };
    let data = match (call.split_once('/').unwrap_or_default().1, number) {
        ("repo/files", Some(number)) => json!({"Files": list(&commits[number], request),
            "LatestCommitter": {"Id": "", "ShortId": number.to_string().repeat(8)}}),
        ("repo", Some(number)) => {
            let file = &commits[number][&request.query["FilePath"].replace('+', " ")].bytes;
            if let Some(storage) = storage.filter(|_| file.len() > 4 * MIB) {
                return Response::new(302, "")
                    .with("Location", format!("{storage}{}", request.target));
            }
            // The service sends a part with the status of a whole.
            let mut part = Response::part_of(file, request);
            part.status = 200;
            return part;
        }
        _ => json!({"Files": null}),
    };
    Response::new(200, json!({"Code": 200, "Success": true, "Data": data}).to_string())
}

impl ModelScope {
    fn start(world: &mut World) -> Self {
        let commits = Commits::default();
        let (of_api, of_storage) = (commits.clone(), commits.clone());
        let storage = Server::start(move |request| answer(&of_storage, request, None));
        let url = storage.url();
        let api = Server::start(move |request| answer(&of_api, request, Some(&url)));
        world.set("MODELSCOPE_ENDPOINT", api.url());
        Self { api, storage, commits }
    }

    /// Gives all of `paths` the same bytes.
    fn commit(&self, world: &World, paths: &[String], bytes: &[u8]) {
        write(&world.root.join("committed"), bytes);
        let sha256 = succeed(world.command("sha256sum").arg("committed"))[..64].into();
        let mut commits = self.commits.lock();
        let (mut files, commit) =
            (commits.last().cloned().unwrap_or_default(), commits.len().to_string().repeat(40));
        let stored = Stored { bytes: Arc::new(bytes.into()), sha256, commit };
        files.extend(paths.iter().map(|path| (path.clone(), stored.clone())));
        commits.push(files);
    }
}

#[test]
fn a_mount_shows_what_the_client_downloads_and_stays_on_its_commit() {
    let mut world = World::new();
    let hub = ModelScope::start(&mut world);
    for (path, len) in
        [("model.safetensors", 20 * MIB), ("分词/a b&c.json", 2 * MIB), ("config.json", 9)]
    {
        hub.commit(&world, &[path.into()], &random_bytes(1, len));
    }
    world.set("PATH", std::env::var("PATH").unwrap());
    world.mount_refused("modelscope://o/private", &[], &["404", "MODELSCOPE_API_TOKEN"]);
    world.mount_refused("modelscope://o/open@typo", &[], &["check the name and revision"]);
    world.mount_refused("modelscope://open", &[], &["modelscope://OWNER/NAME"]);
    world.set("MODELSCOPE_API_TOKEN", TOKEN);
    world.mount("modelscope://o/private", &["--ttl", "0"]);
    let script = "from modelscope_hub import HubApi
HubApi().download_repo('o/private', 'model', local_dir='downloaded')";
    succeed(world.command("python3").args(["-c", script]).env("HOME", &world.root));

    let asked_before = hub.storage.requests().len();
    hub.commit(&world, &["config.json".into(), "new".into()], b"newer one");
    world.crash();
    succeed(world.command("diff").args(["-r", "--exclude=.*", "downloaded", "mnt"]));
    let of_storage = &hub.storage.requests()[asked_before..];
    assert!(of_storage.len() > 1 && of_storage.iter().all(|it| !format!("{it:?}").contains(TOKEN)));
    world.run(&["warm", "mnt"]);
    world.unmount();

    world.mount("modelscope://o/private", &[]);
    assert_holds(&world.mnt.join("config.json"), b"newer one");
    assert_holds(&world.mnt.join("model.safetensors"), &random_bytes(1, 20 * MIB));
    assert_eq!(world.stat("/mounts/0/origin/fetched_bytes"), 9);
    world.assert_nowhere(TOKEN);
}

#[test]
fn a_listing_that_the_server_cuts_off_is_completed_or_refused() {
    let mut world = World::new();
    let hub = ModelScope::start(&mut world);
    let paths =
        |directory: &str, count| Vec::from_iter((0..count).map(|it| format!("{directory}/{it}")));
    hub.commit(&world, &[paths("a", 2000), paths("b/c", 2000)].concat(), b"x");
    world.mount("modelscope://o/open", &[]);
    assert_eq!(files_under(&world.mnt).len(), 4000);
    world.unmount();
    hub.commit(&world, &paths("a", 3001), b"x");
    world.refused(&["warm", "modelscope://o/open"], &["\"a\" has 3000 entries or more"]);
    world.adopt_node();
}

#[test]
fn bytes_that_do_not_match_their_digest_are_refused() {
    let mut world = World::new();
    let hub = ModelScope::start(&mut world);
    for (name, len) in [("small", 9), ("large", 2 * MIB)] {
        hub.commit(&world, &[name.into()], &random_bytes(1, len));
        hub.commits.lock().last_mut().unwrap().get_mut(name).unwrap().bytes =
            random_bytes(2, len).into();
    }
    hub.commit(&world, &["undigested".into()], b"bytes");
    hub.commits.lock().last_mut().unwrap().get_mut("undigested").unwrap().sha256.clear();
    world.mount("modelscope://o/open", &[]);
    assert_holds(&world.mnt.join("undigested"), b"bytes");
    assert_eq!(errno(std::fs::read(world.mnt.join("small"))), Some(rustix::io::Errno::IO));
    world.refused(&["warm", "mnt/large"], &["do not match their digest"]);
    assert!(hub.api.requests().len() > 2);
}
