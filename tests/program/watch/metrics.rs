use std::collections::BTreeSet;
use std::fs::File;
use std::process::Command;

use serde_json::{Value, json};

use crate::kv::{self, fill, hits};
use crate::support::device::blank_file;
use crate::support::*;

/// The status and the body.
pub fn fetch(address: &str, path: &str, options: &[&str]) -> (u16, String) {
    let mut curl = Command::new("curl");
    curl.args(["-sS", "--noproxy", "*", "-w", "%{http_code}"]).args(options);
    let mut body = succeed(curl.arg(format!("http://{address}{path}")));
    (body.split_off(body.len() - 3).parse().unwrap(), body)
}

pub fn address(world: &World) -> String {
    world.json("stats")["node"]["metrics"].as_str().unwrap().into()
}

/// A node with every part that has metrics, under names that could break the format.
fn scrape_of_everything() -> (World, String) {
    let (world, bucket) = World::with_bucket();
    blank_file(&world.root.join("ssd"), 128 * MIB);
    let pool = ["--listen", "127.0.0.1:0"];
    world.serve(&[&["--metrics", "127.0.0.1:0", "--device", "ssd"], &pool[..]].concat());
    let bytes = bucket.put("f", 3 * MIB);
    world.run(&["mount", "s3://b", "a\"b\\c\nd", "--write", "back"]);
    assert_holds(&world.root.join("a\"b\\c\nd/f"), &bytes);
    let kv = kv::open(&world);
    fill(&kv, 0..3, MIB);
    assert_eq!(hits(&kv, 0..5, MIB), 3);
    world.run(&["kv", "quota", "模型 \"x\"", "1G"]);
    world.run(&["tenant", "add", "team", "--socket", "team.sock"]);
    let (status, text) = fetch(&address(&world), "/metrics", &[]);
    assert_eq!(status, 200);
    world.run(&["unmount", "a\"b\\c\nd"]);
    (world, text)
}

fn families(scrape: &str) -> BTreeSet<&str> {
    scrape.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()).collect()
}

fn names_in_text(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("tierio_") && word.len() > 7)
}

#[test]
fn promtool_accepts_the_metrics_and_they_tell_the_truth() {
    let (world, text) = scrape_of_everything();
    let path = world.root.join("scrape");
    write(&path, text.as_bytes());
    succeed(Command::new("promtool").args(["check", "metrics"]).stdin(File::open(path).unwrap()));
    for line in [
        "tierio_ready 1",
        "tierio_tier_read_bytes_total{tier=\"origin\"} 3145728",
        "tierio_kv_gets_total{result=\"hit\"} 3",
        "tierio_kv_gets_total{result=\"miss\"} 2",
        "tierio_kv_namespace_quota_bytes{kv_namespace=\"模型 \\\"x\\\"\"} 1073741824",
        "tierio_tier_latency_seconds_bucket{tier=\"pool\",le=\"+Inf\"} 0",
    ] {
        assert!(text.lines().any(|other| other == line), "no {line} in {text}");
    }

    let manual = std::fs::read_to_string(repository().join("docs/monitoring.md")).unwrap();
    let is_documented = |name: &&str| manual.contains(&format!("`{}`", &name["tierio_".len()..]));
    assert_eq!(families(&text).into_iter().find(|name| !is_documented(name)), None);
}

#[test]
fn the_dashboard_asks_valid_questions_about_metrics_that_exist() {
    let (world, text) = scrape_of_everything();
    let dashboard =
        std::fs::read(repository().join("packaging/helm/tierio/dashboard.json")).unwrap();
    let dashboard: Value = serde_json::from_slice(&dashboard).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.flat_map(|panel| panel["targets"].as_array().into_iter().flatten());
    let queries = Vec::from_iter(targets.map(|target| target["expr"].as_str().unwrap()));
    assert!(queries.len() > 20);
    let known = families(&text);
    for name in queries.iter().flat_map(|query| names_in_text(query)) {
        assert!(known.contains(name.trim_end_matches("_bucket")), "{name}");
    }
    let rules = Vec::from_iter(queries.iter().enumerate().map(|(number, query)| {
        let query = query.replace("$__rate_interval", "1m").replace("$__range", "1h");
        json!({ "record": format!("panel:{number}"), "expr": query })
    }));
    let path = world.root.join("rules.json");
    write(&path, json!({ "groups": [{ "name": "all", "rules": rules }] }).to_string().as_bytes());
    succeed(Command::new("promtool").args(["check", "rules"]).arg(path));
}

#[test]
fn beyond_loopback_metrics_take_a_key_and_readiness_does_not() {
    let world = World::new();
    isolate_network();
    let everywhere = ["--metrics", "0.0.0.0:9730", "--metrics-key-file", "key"];
    world.refused(
        &["serve", "--metrics", "0.0.0.0:9730"],
        &["beyond loopback", "--metrics-key-file"],
    );
    world.refused(&["serve", "--metrics", "9730"], &["HOST:PORT"]);
    write(&world.root.join("key"), "模型模型模型".as_bytes());
    world.refused(&[&["serve"], &everywhere[..]].concat(), &["ASCII"]);
    write(&world.root.join("key"), b"0123456789abcdef\n");
    world.serve(&everywhere);
    let taken = ["serve", "--cache-dir", "other", "--metrics", "127.0.0.1:9730"];
    world.refused(&taken, &["--metrics 127.0.0.1:9730", "in use"]);

    // One that says nothing keeps no other waiting.
    let _idle = std::net::TcpStream::connect("127.0.0.1:9730").unwrap();
    let status = |path, options: &[&str]| fetch("127.0.0.1:9730", path, options).0;
    let bearing = |key: &str| status("/metrics", &["-H", &format!("Authorization: Bearer {key}")]);
    assert_eq!([bearing("0123456789abcdef"), bearing("0123456789abcde")], [200, 401]);
    assert_eq!(["/metrics", "/ready", "/"].map(|path| status(path, &[])), [401, 200, 404]);
    assert_eq!(status("/ready", &["-X", "POST"]), 405);
    world.assert_nowhere("0123456789abcdef");
}
