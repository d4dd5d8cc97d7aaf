//! Models in a real registry, in each layout that they are published in.

use std::fs::File;
use std::time::Duration;

use rustix::io::Errno;
use serde_json::{Value, json};

use super::registry::{AUTH, HOST, HTPASSWD, PASSWORD, Registry, USER};
use crate::pool::Cluster;
use crate::support::server::Response;
use crate::support::*;

const WEIGHT: &str = "application/vnd.cncf.model.weight.v1";
const IMAGE_LAYER: &str = "application/vnd.oci.image.layer.v1.tar";

fn world() -> World {
    let mut world = World::new();
    world.set("PATH", format!("{}:{}", world.root.display(), std::env::var("PATH").unwrap()));
    isolate_network();
    world
}

fn address(name: &str) -> String {
    format!("oci://{HOST}/{name}")
}

fn make(world: &World, name: &str, len: usize) -> Vec<u8> {
    let bytes = random_bytes(name.bytes().map(u64::from).sum::<u64>() + len as u64, len);
    write(&world.root.join("files").join(name), &bytes);
    bytes
}

fn at(path: &str) -> Value {
    json!({"org.cncf.model.filepath": path})
}

#[test]
fn a_mount_shows_what_oras_pulls_and_stays_on_its_digest() {
    let world = world();
    let registry = Registry::start(&world, Value::Null);
    let weights = make(&world, "model.safetensors", 40 * MIB + 5);
    make(&world, "tokenizer/vocabulary", 3 * MIB);
    make(&world, "tokenizer/empty", 0);
    make(&world, "config.json", 100);
    let push = "oras push --plain-http $HOST/m:v1 model.safetensors config.json tokenizer";
    registry.shell(push);
    let first = registry.shell("oras resolve --plain-http $HOST/m:v1");

    world.mount(&address("m:v1"), &["--ttl", "0"]);
    let file = open_direct(&world.mnt.join("model.safetensors")).unwrap();
    assert!(read_at(&file, 20 * MIB, 4096).unwrap() == weights[20 * MIB..][..4096]);
    assert!(registry.sent_bytes() < 10 * MIB, "it is read by range");
    drop(file);
    registry.shell("oras pull --plain-http $HOST/m:v1 -o ../pulled; diff -r ../pulled ../mnt");

    let newer = make(&world, "config.json", 101);
    registry.shell(push);
    world.crash();
    registry.shell("diff -r ../pulled ../mnt");
    world.run(&["warm", "mnt"]);
    world.unmount();

    let sent = registry.sent_bytes();
    world.mount(&address("m:v1"), &[]);
    assert_holds(&world.mnt.join("config.json"), &newer);
    registry.shell("diff -r --exclude config.json ../pulled ../mnt");
    assert!(registry.sent_bytes() - sent < 1000, "only the changed layer is fetched");
    world.unmount();

    world.mount(&address(&format!("m@{}", first.trim())), &[]);
    registry.shell("diff -r ../pulled ../mnt");
    world.unmount();
    drop(registry);
    world.mount(&address("m:v1"), &[]);
    assert_holds(&world.mnt.join("model.safetensors"), &weights);
}

#[test]
fn modelpack_layers_are_fetched_only_when_read_and_only_once() {
    let world = world();
    let registry = Registry::start(&world, Value::Null);
    let long = format!("w/{}", "long".repeat(40));
    let files = ["raw", &long, "w/gzip", "w/zstd"].map(|name| (name, make(&world, name, 9 * MIB)));
    registry.shell("tar -cf a --format=pax w/long*; tar -czf b w/gzip; tar -cf c --zstd w/zstd");
    let types = ["raw", "tar", "tar+gzip", "tar+zstd"].map(|kind| format!("{WEIGHT}.{kind}"));
    let layers = ["raw", "a", "b", "c"].into_iter().zip(&types).zip(&files);
    let layers = layers.map(|((file, kind), (name, _))| (file, kind.as_str(), at(name)));
    registry.push_layers("m", &Vec::from_iter(layers));

    world.mount(&address("m"), &[]);
    assert_eq!(files_under(&world.mnt).len(), 4);
    assert!(registry.sent_bytes() < MIB);
    files.iter().for_each(|(name, bytes)| assert_holds(&world.mnt.join(name), bytes));
    world.evict("mnt/w/zstd");
    assert_holds(&world.mnt.join("w/zstd"), &files[3].1);
    assert!(registry.sent_bytes() < 37 * MIB, "{}", registry.sent_bytes());
}

#[test]
fn ollamas_and_dockers_layers_get_the_names_that_engines_look_for() {
    let world = world();
    let registry = Registry::start(&world, Value::Null);
    let [a, b, _] =
        [("a", 2 * MIB), ("b", 50), ("config.json", 9)].map(|it| make(&world, it.0, it.1));
    registry.shell("tar -cf c config.json");
    let layer = |file, kind| (file, kind, json!({}));
    let ollama = [
        layer("a", "application/vnd.ollama.image.model"),
        layer("b", "application/vnd.ollama.image.template"),
    ];
    let docker = [
        layer("a", "application/vnd.docker.ai.gguf.v3"),
        layer("b", "application/vnd.docker.ai.gguf.v3"),
        layer("c", "application/vnd.docker.ai.vllm.config.tar"),
    ];
    for (layers, names) in [
        (&ollama[..], &["model.gguf", "template"][..]),
        (&docker, &["config.json", "model-00001-of-00002.gguf", "model-00002-of-00002.gguf"]),
    ] {
        registry.push_layers("m", layers);
        world.mount(&address("m"), &[]);
        assert_eq!(names_in(&world.mnt), names);
        assert_holds(&world.mnt.join(names[names.len() - 2]), &a);
        assert_holds(&world.mnt.join(names[names.len() - 1]), &b);
        world.unmount();
    }
}

#[test]
fn an_image_is_flattened_and_none_of_its_names_leads_outside() {
    let world = world();
    let registry = Registry::start(&world, Value::Null);
    let weights = make(&world, "models/weights", 2 * MIB);
    registry.shell(
        "touch gone .wh.gone; ln models/weights hard; ln -s /models/weights link
        ln -s /etc/passwd absolute; ln -s ../../etc relative; ln -s /etc parent
        tar -czf a models gone hard link absolute relative parent
        tar -cPf b .wh.gone; tar -rPf b --transform 's,gone,../escaped,' gone
        tar -rPf b --transform 's,gone,parent/passwd,' gone",
    );
    let gzip = format!("{IMAGE_LAYER}+gzip");
    registry.push_layers("m", &[("a", &gzip, json!({})), ("b", IMAGE_LAYER, json!({}))]);
    world.mount(&address("m"), &[]);
    assert_eq!(names_in(&world.mnt), ["hard", "link", "models", "parent"]);
    ["hard", "link"].iter().for_each(|name| assert_holds(&world.mnt.join(name), &weights));
    assert_holds(&world.mnt.join("parent/passwd"), b"");
}

#[test]
fn a_layer_that_does_not_match_its_digest_is_refused() {
    let world = world();
    let registry = Registry::start(&world, Value::Null);
    for (name, len) in [("small", 99), ("raw", 3 * MIB), ("x", 2 * MIB), ("y", MIB), ("z", 2 * MIB)]
    {
        make(&world, name, len);
    }
    registry.shell("tar -cf a x y; tar -czf b z");
    let [raw, tar, gzip] = ["raw", "tar", "tar+gzip"].map(|kind| format!("{WEIGHT}.{kind}"));
    let layers = [
        ("small", &*raw, at("small")),
        ("raw", &raw, at("raw")),
        ("a", &tar, json!({})),
        ("b", &gzip, at("z")),
    ];
    registry.push_layers("m", &layers);
    world.mount(&address("m"), &[]);
    world.run(&["warm", "mnt"]);
    world.run(&["evict", "mnt"]);
    world.unmount();

    // The fourth byte of gzip's header is a time, which its own checksum does not cover.
    for (file, offset) in [("small", 5), ("raw", 2 * MIB), ("a", MIB), ("b", 4)] {
        registry.damage(file, offset);
    }
    world.mount(&address("m"), &[]);
    for name in ["small", "z"] {
        assert_eq!(errno(std::fs::read(world.mnt.join(name))), Some(Errno::IO), "{name}");
    }
    let sent = registry.sent_bytes();
    assert_eq!(errno(std::fs::read(world.mnt.join("z"))), Some(Errno::IO));
    assert!(registry.sent_bytes() - sent < 1000, "a damaged layer is not fetched for each request");
    world.refused(&["pin", "mnt/x", "mnt/y"], &["do not match their digest"]);
    let _may_have_been_given_bytes = std::fs::read(world.mnt.join("raw"));
    for name in ["x", "y", "raw"] {
        let reading = || File::open(world.mnt.join(name)).and_then(|file| read_at(&file, 0, 9));
        eventually("it is refused", || errno(reading()) == Some(Errno::IO));
    }
    eventually("it is evicted", || world.json("ls") == json!([]));
}

#[test]
fn a_restart_does_not_let_a_whole_file_go_unchecked() {
    let world = world();
    let registry = Registry::start(&world, Value::Null);
    make(&world, "x", 2 * MIB);
    make(&world, "y", 2 * MIB);
    registry.shell("tar -cf a x y; oras push --plain-http $HOST/m:latest a:application/vnd.cncf.model.weight.v1.tar");
    world.mount(&address("m"), &[]);
    world.run(&["warm", "mnt"]);
    world.unmount();
    assert_eq!(files_under(&world.root.join("cache/verified")).len(), 2);
    std::fs::remove_dir_all(world.root.join("cache/verified")).unwrap();
    // The padding of a header is no file's, so the check fetches it anew.
    registry.damage("a", 511);
    world.mount(&address("m"), &[]);
    world.refused(&["pin", "mnt"], &["do not match their digest"]);
}

#[test]
fn a_pool_shares_the_list_of_a_compressed_layer_and_keeps_no_damaged_file() {
    let cluster = Cluster::on_loopback(3);
    let registry = Registry::start(&cluster[0], Value::Null);
    let packed = make(&cluster[0], "packed/weights", 3 * MIB);
    let raw = make(&cluster[0], "raw", 3 * MIB);
    registry.shell("oras push --plain-http $HOST/m:latest packed raw");
    cluster.start_members(0..3, &[]);
    registry.damage("raw", MIB);
    cluster[0]
        .refused(&["warm", &address("m"), "--include", "raw"], &["do not match their digest"]);
    registry.damage("raw", MIB);
    // A replica's write can outlast an eviction, and the next check then evicts that too.
    let mut warm = cluster[1].tierio(&["warm", &address("m"), "--all-members"]);
    assert!((0..2).any(|_| warm.output().unwrap().status.success()));
    let sent = registry.sent_bytes();
    cluster[2].mount(&address("m"), &[]);
    assert_holds(&cluster[2].mnt.join("packed/weights"), &packed);
    assert_holds(&cluster[2].mnt.join("raw"), &raw);
    assert!(registry.sent_bytes() - sent < 1000);
}

#[test]
fn retiring_a_tag_frees_all_that_it_stood_for_but_what_another_needs() {
    let cluster = Cluster::on_loopback(2);
    let registry = Registry::start(&cluster[0], Value::Null);
    cluster.start_members(0..2, &[]);
    let on_all =
        |node: usize, verb, tag| cluster[node].run(&[verb, &address(tag), "--all-members"]);
    let assert_sizes = |expected: &[usize]| {
        for node in cluster.iter() {
            let rows = node.json("ls");
            let mut sizes = Vec::from_iter(rows.as_array().unwrap().iter().map(|row| {
                assert_eq!(row["pinned"], true);
                usize::try_from(row["size_bytes"].as_u64().unwrap()).unwrap()
            }));
            sizes.sort();
            assert_eq!(sizes, expected);
        }
    };
    make(&cluster[0], "shared", 2 * MIB);
    for (tag, len) in [("m:old", 1), ("m:old", 2), ("m:new", 3)] {
        make(&cluster[0], "own", len);
        registry.shell(&format!("oras push --plain-http $HOST/{tag} shared own"));
        on_all(0, "pin", tag);
    }
    assert_sizes(&[1, 2, 3, 2 * MIB]);
    on_all(1, "unpin", "m:old");
    on_all(1, "evict", "m:old");
    assert_sizes(&[3, 2 * MIB]);
    drop(registry);
    on_all(0, "unpin", "m:new");
    on_all(0, "evict", "m:new");
    assert_sizes(&[]);
}

#[test]
fn a_header_that_would_fill_the_memory_is_refused() {
    let world = world();
    let registry = Registry::start(&world, Value::Null);
    let script = "import tarfile as t; a = t.open('files/a', 'w:gz'); a.addfile(t.TarInfo('n' * 2**21)); a.close()";
    registry.shell(&format!("cd ..; python3 -c \"{script}\""));
    registry.push_layers("m", &[("a", &format!("{IMAGE_LAYER}+gzip"), json!({}))]);
    world.refused(&["warm", &address("m")], &["a header is over 1 MiB long"]);
    world.adopt_node();
}

#[test]
fn a_mount_that_was_resumed_keeps_its_names_for_an_outage() {
    let world = world();
    let weights = filled(&world);
    let registry = Registry::start(&world, Value::Null);
    world.mount(&address("m"), &[]);
    world.crash();
    world.run(&["warm", "mnt"]);
    drop(registry);
    world.unmount();
    world.mount(&address("m"), &[]);
    assert_holds(&world.mnt.join("weights"), &weights);
}

fn log_in(world: &World, config: Value) {
    write(&world.root.join(".docker/config.json"), format!("\u{feff}{config:#}\r\n").as_bytes());
}

fn filled(world: &World) -> Vec<u8> {
    let weights = make(world, "weights", 3 * MIB);
    Registry::start(world, Value::Null).shell("oras push --plain-http $HOST/m:latest weights");
    weights
}

#[test]
fn dockers_logins_and_helpers_are_used_and_mistakes_get_one_line() {
    let mut world = world();
    world.set("HOME", world.root.clone());
    let weights = filled(&world);
    write(&world.root.join("htpasswd"), HTPASSWD.as_bytes());
    let registry = Registry::start(&world, json!({"htpasswd": {"realm": "r", "path": "htpasswd"}}));
    let refused = |name: &str, words: &[&str]| {
        assert!(!world.mount_refused(&address(name), &[], words).contains("SECRET"));
    };
    let reads = || {
        world.mount(&address("m"), &[]);
        assert_holds(&world.mnt.join("weights"), &weights);
        world.unmount();
    };
    refused("m", &["401", "docker login"]);
    registry.shell(&format!("oras login --plain-http $HOST -u {USER} -p {PASSWORD}"));
    reads();
    refused("m:v9", &["MANIFEST_UNKNOWN", "check the name and its tag"]);
    refused("n", &["404"]);
    refused("m@sha256:abc", &["64 hexadecimal digits"]);
    world.mount_refused("oci://127.0.0.1:1/m", &[], &["cannot reach"]);

    log_in(&world, json!({"auths": {HOST: {"username": USER, "password": "wrong SECRET"}}}));
    refused("m", &["401"]);
    log_in(&world, json!({"auths": {format!("https://{HOST}/v1/"): {"auth": AUTH}}}));
    reads();
    let [a, m] = ["a", "m"].map(|name| format!("{HOST}/{name}"));
    let wrong = json!({"username": USER, "password": "wrong"});
    log_in(&world, json!({"auths": {HOST: wrong, a: wrong, m: {"auth": AUTH}}}));
    reads();
    log_in(&world, json!({"credsStore": "absent"}));
    refused("m", &["cannot run docker-credential-absent"]);
    log_in(&world, json!({"credsStore": "absent", "credHelpers": {HOST: "test"}}));
    let answer = json!({"Username": USER, "Secret": PASSWORD});
    let helper = format!("#!/bin/sh\n[ \"$1 $(cat)\" = 'get {HOST}' ] && echo '{answer}'");
    write(&world.root.join("helper"), helper.as_bytes());
    registry.shell("install ../helper ../docker-credential-test");
    reads();
}

/// A token that the registry accepts, and the certificate that it checks that with.
const SIGN_TOKEN: &str = r#"
openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out ../issuer -subj /CN=i 2>/dev/null
encode() { basenc --base64url -w0 | tr -d =; }
head=$(printf '{"alg":"RS256","x5c":["%s"]}' "$(openssl x509 -in ../issuer -outform der | base64 -w0)" | encode)
claims=$(printf '{"iss":"i","aud":"s","exp":%s,"access":[{"type":"repository","name":"m","actions":["pull"]}]}' \
    $((EPOCHSECONDS + 3600)) | encode)
printf %s.%s.%s "$head" "$claims" "$(printf %s.%s "$head" "$claims" | openssl dgst -sha256 -sign key | encode)""#;

#[test]
fn a_registry_that_wants_tokens_gets_them_for_a_password_or_an_identity() {
    let mut world = world();
    world.set("HOME", world.root.clone());
    let weights = filled(&world);
    let token = Registry::start(&world, Value::Null).shell(SIGN_TOKEN);
    let issuer = Server::start(move |request| {
        let field = |name| request.query.get(name).cloned().unwrap_or_else(|| request.field(name));
        let is_known = request.header("authorization") == format!("Basic {AUTH}")
            || request.field("refresh_token") == "identity";
        match is_known && field("service") == "s" && field("scope").starts_with("repository:") {
            true => Response::new(200, json!({"access_token": token}).to_string()),
            false => Response::new(401, ""),
        }
    });
    let auth =
        json!({"realm": issuer.url(), "service": "s", "issuer": "i", "rootcertbundle": "issuer"});
    let _registry = Registry::start(&world, json!({"token": auth}));
    for login in [json!({"auth": AUTH}), json!({"identitytoken": "identity"})] {
        log_in(&world, json!({"auths": {HOST: login}}));
        world.mount(&address("m"), &[]);
        assert_holds(&world.mnt.join("weights"), &weights);
        world.unmount();
    }
    assert_eq!(issuer.requests().len(), 2);
    world.mount_refused(&address("other"), &[], &["401", "check the name"]);
    log_in(&world, json!({}));
    world.mount_refused(&address("m"), &[], &["401", "docker login"]);
}

#[test]
fn slow_storage_behind_a_redirect_outlasts_the_timeout_and_sees_no_login() {
    let mut world = World::new();
    let weights = make(&world, "weights", 3 * MIB);
    let script = "tar -czf layer -C files weights; sha256sum layer";
    let digest = succeed(world.command("sh").args(["-c", script]))[..64].to_owned();
    let layer = std::sync::Arc::new(std::fs::read(world.root.join("layer")).unwrap());
    let described = json!({"mediaType": format!("{IMAGE_LAYER}+gzip"), "size": layer.len(), "digest": format!("sha256:{digest}")});
    let storage = Server::start(move |request| Response::part_of(&layer, request));
    let location = storage.url();
    let registry = Server::start(move |request| match &*request.path {
        _ if request.header("authorization") != format!("Basic {AUTH}") => {
            Response::new(401, "").with("WWW-Authenticate", "Basic realm=\"r\"")
        }
        "/v2/m/manifests/latest" => Response::new(200, json!({"layers": [described]}).to_string()),
        _ => Response::new(307, "").with("Location", &location),
    });
    let mut faults = vec![Fault::Delay(Duration::from_secs(3)), Fault::CutBody, Fault::Status(503)];
    storage.misbehave(move |_| faults.pop());
    let host = format!("127.0.0.1:{}", registry.port());
    world.set("DOCKER_AUTH_CONFIG", json!({"auths": {&host: {"auth": AUTH}}}).to_string());
    world.mount(&format!("oci://{host}/m"), &["--timeout", "1s"]);
    assert_holds(&world.mnt.join("weights"), &weights);
    assert!(storage.requests().iter().all(|request| request.header("authorization").is_empty()));
}
