//! Reads and writes on servers that others wrote, which check signatures and conditions.

use std::fs::File;
use std::process::Command;

use rustix::io::Errno;

use super::servers::{AZURE_KEY, Azurite, S3Server, SECRET, rclone};
use crate::support::certificates::Authority;
use crate::support::*;

const ODD_NAMES: [&str; 7] = ["50%", "a#b", "a b+c", "模型", "d/e f/q?&=~*", "empty", "big"];

fn upload(world: &World, remote: &str) {
    succeed(rclone().args(["copy", "--ignore-times"]).arg(world.root.join("truth")).arg(remote));
}

fn make_truth(world: &World, remote: &str) {
    for (name, seed) in ODD_NAMES.into_iter().zip(0..) {
        let len = [("empty", 0), ("big", 20 * MIB + 1)]
            .into_iter()
            .find(|n| n.0 == name)
            .map_or(999, |n| n.1);
        write(&world.root.join("truth").join(name), &random_bytes(seed, len));
    }
    (0..1100).for_each(|n| write(&world.root.join(format!("truth/many/{n}")), b"x"));
    upload(world, remote);
}

/// Then replaces `big` under an open handle.
fn compare_with_truth(world: &World, origin: &str, remote: &str) {
    let truth = world.root.join("truth");
    world.mount(origin, &[]);
    for name in ODD_NAMES {
        assert_holds(&world.mnt.join(name), &std::fs::read(truth.join(name)).unwrap());
    }
    assert!(!world.mnt.join("absent").exists());
    world.unmount();

    // What a listing calls each version must be what a lookup called it.
    world.mount(origin, &[]);
    for directory in ["", "d", "d/e f", "many"] {
        assert_eq!(names_in(&world.mnt.join(directory)), names_in(&truth.join(directory)));
    }
    succeed(world.command("diff").args(["-r", "-x", "many", "mnt", "truth"]));
    assert_eq!(world.stat("/mounts/0/origin/fetched_bytes"), 0);

    world.evict("mnt/big");
    let old = File::open(world.mnt.join("big")).unwrap();
    std::fs::remove_dir_all(truth.join("many")).unwrap();
    let new = random_bytes(99, 20 * MIB + 1);
    write(&truth.join("big"), &new);
    upload(world, remote);
    assert_eq!(errno(read_at(&old, 0, 1)), Some(Errno::STALE));
    assert_holds(&world.mnt.join("big"), &new);
}

/// With the real server's signatures, conditions, parts and copies. `directory_mode` is what the
/// server keeps of 700.
fn writes_to(world: &World, origin: &str, remote: &str, directory_mode: &str) {
    let (big, truth) = (random_bytes(7, 20 * MIB + 1), world.root.join("truth"));
    for mode in ["through", "back"] {
        world.mount(origin, &["--write", mode]);
        let folder = world.mnt.join(mode);
        ODD_NAMES.iter().for_each(|name| write(&folder.join(name), name.as_bytes()));
        write(&folder.join("big"), &big);
        std::fs::create_dir(folder.join("hollow")).unwrap();
        let line = "chmod 640 big empty; chown 5:6 big; touch -d @1000000000.25 big; chmod 700 d";
        succeed(Command::new("sh").args(["-ec", line]).current_dir(&folder));
        eventually("all is uploaded", || world.stat("/owed/files") == 0);
        std::fs::rename(folder.join("big"), folder.join("a moved one")).unwrap();
        std::fs::remove_file(folder.join("50%")).unwrap();
        std::fs::rename(folder.join("d"), folder.join("e")).unwrap();
        assert_eq!(errno(std::fs::remove_dir(folder.join("e"))), Some(Errno::NOTEMPTY));

        let mut ours = File::create(folder.join("a#b")).unwrap();
        std::io::Write::write_all(&mut ours, b"ours").unwrap();
        std::fs::remove_dir_all(&truth).unwrap();
        write(&truth.join(mode).join("a#b"), b"theirs");
        upload(world, remote);
        drop(ours);
        world.unmount();

        world.mount(origin, &["--allow-other"]);
        let line = "stat -c '%a %u:%g %.2Y' 'a moved one'; stat -c %a empty e; cat e/*/*";
        let kept = succeed(Command::new("sh").args(["-ec", line]).current_dir(&folder));
        assert_eq!(kept, format!("640 5:6 1000000000.25\n640\n{directory_mode}\nd/e f/q?&=~*"));
        if origin.starts_with("s3") {
            let listed = succeed(
                rclone().args(["lsl", &format!("{remote}/{mode}/a moved one")]).env("TZ", "UTC"),
            );
            assert!(listed.contains("2001-09-09 01:46:40.25"), "{listed}");
        }
        let names = names_in(&folder);
        assert_eq!(names[..4], ["a b+c", "a moved one", "a#b", &names[3]]);
        assert_eq!(names[4..], ["e", "empty", "hollow", "模型"]);
        assert_holds(&folder.join("a#b"), b"theirs");
        assert_holds(&folder.join(&names[3]), b"ours");
        world.evict("mnt");
        assert_holds(&folder.join("a moved one"), &big);
        world.unmount();
    }
    write(&truth.join("a b+c"), b"again");
    upload(world, remote);
}

fn reads_a_file(world: &World, origin: &str) {
    world.mount(origin, &["--disk", "0"]);
    succeed(world.command("cmp").args(["mnt/a b+c", "truth/a b+c"]));
    world.unmount();
}

#[test]
fn s3_on_minio_with_keys_profiles_and_no_credentials() {
    let mut world = World::new();
    let server = S3Server::minio(&world);
    let (url, secret, remote) = (&server.url, SECRET, server.remote("pre fix"));
    let origin = "s3://bucket/pre fix";
    make_truth(&world, &remote);

    world.use_s3(url, "tester", "wrong-SECRET");
    let error =
        world.mount_refused(origin, &[], &["SignatureDoesNotMatch", "AWS_SECRET_ACCESS_KEY"]);
    assert!(!error.contains("wrong-SECRET"));
    world.use_s3(url, "tester", secret);
    compare_with_truth(&world, origin, &remote);
    world.assert_nowhere(secret);
    world.unmount();
    writes_to(&world, origin, &remote, "700");

    world.use_s3("", "", "");
    let keys = format!(r#"{{"Version":1,"AccessKeyId":"tester","SecretAccessKey":"{secret}"}}"#);
    let config = format!(
        "[default]\nendpoint_url = {url}\n\n[profile \"work\"] # mine\nendpoint_url = {url}\ns3 =\n  max_queue_size = 1\n\n\
         [profile helper]\nendpoint_url={url}\ncredential_process = echo '{keys}'\n\n\
         [profile nested]\nservices = own\ncredential_process = echo '{keys}'\n\n\
         [services own]\nsts =\n  endpoint_url = http://127.0.0.1:1\ns3 =\n  endpoint_url = {url}\nsqs =\n  endpoint_url = http://127.0.0.1:1\n\n\
         [profile broken]\nendpoint_url={url}\ncredential_process = false\n"
    );
    write(&world.root.join("home/.aws/config"), config.as_bytes());
    let keys =
        format!("[work]\r\naws_access_key_id = tester\r\naws_secret_access_key = {secret}\r\n");
    write(&world.root.join("home/.aws/credentials"), keys.as_bytes());
    for profile in ["work", "helper", "nested"] {
        world.set("AWS_PROFILE", profile);
        reads_a_file(&world, origin);
    }
    for (profile, word) in [
        ("wrok", "no profile \"wrok\""),
        ("broken", "gave no credentials"),
        ("", "without credentials"),
    ] {
        world.set("AWS_PROFILE", profile);
        world.mount_refused(origin, &[], &[word]);
    }

    let public = r#"{"Version":"2012-10-17","Statement":[{"Effect":"Allow","Principal":"*",
        "Action":["s3:GetObject","s3:ListBucket"],"Resource":["arn:aws:s3:::bucket","arn:aws:s3:::bucket/*"]}]}"#;
    succeed(server.put("?policy=").args(["-d", public]));
    reads_a_file(&world, origin);
}

fn reads_and_writes_on(server: fn(&World) -> S3Server, directory_mode: &str) {
    let mut world = World::new();
    let server = server(&world);
    let (origin, remote) = ("s3://bucket/pre fix", server.remote("pre fix"));
    make_truth(&world, &remote);
    world.use_s3(&server.url, "tester", "wrong");
    world.mount_refused(origin, &[], &["SignatureDoesNotMatch"]);
    world.use_s3(&server.url, "tester", SECRET);
    compare_with_truth(&world, origin, &remote);
    world.unmount();
    writes_to(&world, origin, &remote, directory_mode);
}

#[test]
fn s3_on_seaweedfs() {
    // It drops the metadata of a directory's marker.
    reads_and_writes_on(S3Server::seaweedfs, "755");
}

#[test]
#[ignore = "needs Ceph; run `make test-ceph`"]
fn s3_on_ceph() {
    reads_and_writes_on(S3Server::ceph, "700");
}

#[test]
fn each_mount_trusts_the_authority_that_its_own_variables_name() {
    let mut world = World::new();
    let [ours, _] = ["ours.pem", "other.pem"].map(|name| Authority::new(world.root.join(name)));
    let certs = world.root.join("certs");
    ours.issue("/O=minio", &certs.join("public.crt"), &certs.join("private.key"));
    let server = S3Server::minio(&world);
    succeed(server.put("/file").args(["-d", "bytes"]));
    world.use_s3(&server.url, "tester", SECRET);
    for (bundle, word) in [("other.pem", "certificate"), ("other.key", "holds no certificate")] {
        world.set("AWS_CA_BUNDLE", bundle);
        world.mount_refused("s3://bucket", &[], &[word]);
    }
    world.set("AWS_CA_BUNDLE", "ours.pem");
    world.mount("s3://bucket", &[]);
    assert_holds(&world.mnt.join("file"), b"bytes");
    world.set("AWS_CA_BUNDLE", "");
    world.refused(&["mount", "s3://bucket/x", "second"], &["certificate"]);
}

#[test]
fn azure_takes_a_large_file_where_another_tool_has_left_blocks() {
    let mut world = World::new();
    let azurite = Azurite::start(&world);
    world.set("AZURE_STORAGE_CONNECTION_STRING", azurite.connection_string());
    let big = random_bytes(1, 20 * MIB);
    let names_and_ids = [("short", "AAAAAA%3D%3D".into()), ("long", "A".repeat(48))];
    for (name, id) in &names_and_ids {
        succeed(azurite.put(name, &format!("comp=block&blockid={id}&")).args(["-d", "left"]));
    }
    world.mount("az://container", &["--write", "through"]);
    for (name, _) in names_and_ids {
        let mut file = File::create(world.mnt.join(name)).unwrap();
        std::io::Write::write_all(&mut file, &big).unwrap();
        file.sync_all().unwrap();
        let kept =
            rclone().args(["cat", &format!("{}/{name}", azurite.remote())]).output().unwrap();
        assert!(kept.stdout == big);
    }
}

#[test]
fn azure_on_azurite_with_a_key_and_a_connection_string() {
    let mut world = World::new();
    let azurite = Azurite::start(&world);
    let (url, key, remote) = (&azurite.url, AZURE_KEY, azurite.remote());
    make_truth(&world, &remote);

    world.set("AZURE_STORAGE_CONNECTION_STRING", azurite.connection_string());
    compare_with_truth(&world, "az://container", &remote);
    world.assert_nowhere(key);
    world.unmount();
    writes_to(&world, "az://container", &remote, "700");

    world.set("AZURE_STORAGE_CONNECTION_STRING", "");
    world.set("AZURE_STORAGE_ACCOUNT_NAME", "tester");
    world.set("AZURE_STORAGE_ENDPOINT", url);
    world.set("AZURE_STORAGE_ACCOUNT_KEY", "d3Jvbmc=");
    world.mount_refused("az://container", &[], &["403", "AZURE_STORAGE_ACCOUNT_KEY"]);
    world.set("AZURE_STORAGE_ACCOUNT_KEY", key);
    world.mount_refused("az://absent", &[], &["ContainerNotFound"]);
    reads_a_file(&world, "az://container");

    // The signature travels in the URL, where an error message could pick it up.
    let query = azurite.signature("rl");
    let signature = query.split_once("sig=").unwrap().1;
    world.set("AZURE_STORAGE_ACCOUNT_KEY", "");
    world.set("AZURE_STORAGE_SAS_TOKEN", format!("?{}", server::decode(&query)));
    reads_a_file(&world, "az://container");
    let error = world.mount_refused("az://absent", &[], &["AZURE_STORAGE_SAS_TOKEN", "GET http"]);
    assert!(!error.contains(signature));
    world.assert_nowhere(signature);

    world.env.retain(|name, _| !name.starts_with("AZURE"));
    let connection = format!("blobendpoint={url};SharedAccessSignature={query};");
    world.set("AZURE_STORAGE_CONNECTION_STRING", connection);
    reads_a_file(&world, "az://container");
}
