//! What single services do, as their documentation, source and users tell it.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rustix::io::Errno;

use crate::support::server::{Request, Response};
use crate::support::*;

fn is_listing(request: &Request) -> bool {
    request.query.contains_key("list-type")
}

/// Creates, replaces and renames a small file and one that goes in parts.
fn writes_land(world: &World, bucket: &Bucket) {
    world.mount("s3://b", &["--write", "through", "--timeout", "20s"]);
    for (seed, len) in [(1, 100), (2, 100), (3, 17 * MIB)] {
        write(&world.mnt.join("file"), &random_bytes(seed, len));
        assert!(*bucket.get("file").unwrap() == random_bytes(seed, len));
    }
    write(&world.mnt.join("other"), b"other");
    std::fs::rename(world.mnt.join("other"), world.mnt.join("file")).unwrap();
    assert_eq!(bucket.keys(), ["file"]);
    assert_eq!(*bucket.get("file").unwrap(), b"other");
}

#[test]
fn a_server_that_takes_if_match_only_without_quotes_still_gets_conditions() {
    let (world, bucket) = World::with_bucket();
    bucket.server.intercept(|request, usual| match request.header("if-match") {
        tag if tag.is_empty() || !request.is_write() => usual(request),
        tag => {
            let mut request = request.clone();
            request.headers.insert("if-match".into(), format!("\"{tag}\""));
            usual(&request)
        }
    });
    writes_land(&world, &bucket);
    let requests = bucket.server.requests();
    let is_upload =
        |it: &&Request| it.query.is_empty() && it.header("x-amz-copy-source").is_empty();
    let mut puts = requests.iter().filter(|it| it.method == "PUT").filter(is_upload);
    assert!(puts.all(|it| it.headers.keys().any(|name| name.starts_with("if-"))));
}

#[test]
fn a_server_that_answers_conditions_with_400_not_implemented_gets_none() {
    let (world, bucket) = World::with_bucket();
    bucket.server.intercept(|request, usual| {
        match request.is_write() && request.headers.keys().any(|name| name.starts_with("if-")) {
            true => Response::error(400, "NotImplemented"),
            false => usual(request),
        }
    });
    writes_land(&world, &bucket);
}

#[test]
fn an_empty_page_with_a_token_proves_nothing() {
    let (world, bucket) = World::with_bucket();
    let bytes = bucket.put("file", 100);
    bucket.put("d/inner", 1);
    bucket.server.intercept(|request, usual| {
        let next = match request.query.get("continuation-token").map(String::as_str) {
            None if is_listing(request) => "later",
            Some("later") => "0",
            _ => return usual(request),
        };
        let token = format!("<NextContinuationToken>{next}</NextContinuationToken>");
        Response::new(200, format!("<R><IsTruncated>true</IsTruncated>{token}</R>"))
    });
    world.mount_refused("s3://b/absent", &[], &["no key starts with"]);
    world.mount("s3://b", &["--write", "through"]);
    assert_holds(&world.mnt.join("file"), &bytes);
    assert!(world.mnt.join("d").is_dir() && !world.mnt.join("absent").exists());
    assert_eq!(errno(std::fs::remove_dir(world.mnt.join("d"))), Some(Errno::NOTEMPTY));
    assert_eq!(names_in(&world.mnt), ["d", "file"]);
}

#[test]
fn a_server_with_only_the_first_listing_call_is_listed_whole() {
    let (world, bucket) = World::with_bucket();
    let names: Vec<_> = (0..1100).map(|number| format!("a b+{number:04}")).collect();
    names.iter().for_each(|name| drop(bucket.put(name, 1)));
    let sorted = names.clone();
    bucket.server.intercept(move |request, usual| {
        if !is_listing(request) {
            return usual(request);
        }
        let marker = request.query.get("marker").cloned().unwrap_or_default();
        let mut request = request.clone();
        let start = sorted.partition_point(|name| *name <= marker);
        request.query.insert("continuation-token".into(), start.to_string());
        Response::new(200, usual(&request).text().replace("NextContinuationToken", "Other"))
    });
    world.mount("s3://b", &[]);
    assert_eq!(names_in(&world.mnt), names);
}

#[test]
fn the_bucket_goes_into_the_host_if_the_profile_or_the_server_says_so() {
    let (mut world, bucket) = World::with_bucket();
    let bytes = bucket.put("file", 100);
    world.set_hosts("127.0.0.1 store.test b.store.test\n");
    world.set("AWS_ENDPOINT_URL", format!("http://store.test:{}", bucket.server.port()));
    bucket.server.intercept(|request, usual| match request.header("host").starts_with("b.") {
        true => {
            let path = format!("/b{}", request.path.trim_end_matches('/'));
            usual(&Request { path, ..request.clone() })
        }
        false => Response::error(403, "VirtualHostDomainRequired"),
    });
    for (config, retries) in [("", 1), ("[default]\ns3 =\n    addressing_style = virtual\n", 0)] {
        write(&world.root.join("home/.aws/config"), config.as_bytes());
        world.mount("s3://b", &[]);
        assert_holds(&world.mnt.join("file"), &bytes);
        assert_eq!(world.stat("/mounts/0/origin/retries"), retries);
        world.unmount();
    }
}

#[test]
fn a_bucket_in_another_region_is_followed_there() {
    let mut world = World::new();
    let server =
        Server::start(|request| match request.header("authorization").contains("/eu-west-3/") {
            true => Response::new(200, "<R><IsTruncated>false</IsTruncated></R>"),
            false => Response::new(301, "").with("x-amz-bucket-region", "eu-west-3"),
        });
    world.use_s3(&server.url(), "tester", "dummy");
    world.mount("s3://b", &[]);
    assert!(names_in(&world.mnt).is_empty());
    assert_eq!(world.stat("/mounts/0/origin/retries"), 1);
    world.unmount();

    // Garage names it only in the document.
    let error =
        "<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-3</Region></Error>";
    server.intercept(move |request, usual| match usual(request) {
        refusal if refusal.status == 301 => Response::new(400, error),
        answer => answer,
    });
    world.mount("s3://b", &[]);
}

#[test]
fn requests_are_signed_by_the_servers_clock_once_it_has_complained() {
    let (world, bucket) = World::with_bucket();
    let files = bucket.put_shards(2, 20 * MIB);
    world.mount("s3://b", &[]);
    for ((name, bytes), (date, day)) in files.iter().zip([("Tue, 01", "01"), ("Wed, 02", "02")]) {
        bucket.server.intercept(move |request, usual| {
            match request.header("x-amz-date").starts_with(&format!("202009{day}T1")) {
                true => usual(request),
                false => Response::error(403, "RequestTimeTooSkewed"),
            }
            .with("Date", format!("{date} Sep 2020 12:30:00 GMT"))
        });
        assert_holds(&world.mnt.join(name), bytes);
    }
}

#[test]
fn an_archived_object_is_an_error_that_says_so_and_reads_once_it_is_restored() {
    let (world, bucket) = World::with_bucket();
    let bytes = bucket.put("cold", 100);
    bucket.server.intercept(|request, usual| match request.is_read() {
        true => Response::error(403, "InvalidObjectState"),
        false => usual(request),
    });
    world.mount("s3://b", &[]);
    assert_eq!(errno(std::fs::read(world.mnt.join("cold"))), Some(Errno::IO));
    let line = world.await_logged("archived");
    assert!(line.contains(&format!("GET {}/b/cold", bucket.server.url())), "{line}");
    bucket.server.intercept(|request, usual| usual(request));
    assert_holds(&world.mnt.join("cold"), &bytes);
}

#[test]
fn connections_are_spread_over_the_addresses_of_a_name() {
    let mut world = World::new();
    isolate_network();
    let bucket = Bucket::start_at(Ipv4Addr::UNSPECIFIED);
    let bytes = bucket.put("file", 64 * MIB);
    world.set_hosts("127.0.0.2 store.test\n127.0.0.3 store.test\n127.0.0.4 store.test\n");
    world.use_s3(&format!("http://store.test:{}", bucket.server.port()), "tester", "dummy");
    bucket.server.always(Fault::Delay(std::time::Duration::from_millis(50)));
    world.mount("s3://b", &[]);
    assert_holds(&world.mnt.join("file"), &bytes);
    let addresses: BTreeSet<_> = bucket.server.requests().iter().map(|it| it.address).collect();
    assert_eq!(addresses.len(), 3);
}

#[test]
fn a_bucket_of_s3_express_is_signed_for_as_that_service() {
    let (world, bucket) = World::with_bucket();
    bucket.server.intercept(|request, usual| {
        match request.header("authorization").contains("/us-east-1/s3express/aws4_request") {
            true => usual(&Request { path: "/b".into(), ..request.clone() }),
            false => Response::error(403, "SignatureDoesNotMatch"),
        }
    });
    world.mount("s3://b--use1-az4--x-s3", &[]);
}

/// The hosts are those of botocore's and the Azure SDK's endpoint rules. Nothing can be reached
/// from the test's network, so the error shows where the request was going.
#[test]
fn each_cloud_and_partition_is_sought_at_its_own_host() {
    let mut world = World::new();
    isolate_network();
    write(&world.root.join("token"), b"token");
    let keys = [("AWS_ACCESS_KEY_ID", "tester"), ("AWS_SECRET_ACCESS_KEY", "dummy")];
    let role =
        [("AWS_ROLE_ARN", "arn:aws-cn:iam::1:role/r"), ("AWS_WEB_IDENTITY_TOKEN_FILE", "token")];
    let china = "DefaultEndpointsProtocol=https;AccountName=a;AccountKey=a2V5;EndpointSuffix=core.chinacloudapi.cn";
    let usual = world.env.clone();
    for (origin, variable, credentials, host) in [
        (
            "s3://b--usw2-az1--x-s3",
            ("AWS_REGION", "us-west-2"),
            keys,
            "b--usw2-az1--x-s3.s3express-usw2-az1.us-west-2.amazonaws.com/",
        ),
        ("s3://b", ("AWS_REGION", "cn-north-1"), role, "sts.cn-north-1.amazonaws.com.cn "),
        (
            "az://c",
            ("AZURE_STORAGE_CONNECTION_STRING", china),
            keys,
            "a.blob.core.chinacloudapi.cn/c",
        ),
    ] {
        world.env = usual.clone();
        credentials.into_iter().chain([variable]).for_each(|(name, value)| world.set(name, value));
        world.mount_refused(origin, &[], &[&format!("https://{host}")]);
    }
}

/// The failed copy leaves an empty blob, as Azure documents for an aborted one.
#[test]
fn a_copy_that_azure_fails_to_finish_is_made_again() {
    let (mut world, bucket) = World::with_bucket();
    bucket.put_bytes("old", b"bytes".into());
    let copies = AtomicUsize::new(0);
    bucket.server.intercept(move |request, usual| {
        if request.path == "/b" {
            return Response::new(200, "<R><Blobs/></R>");
        } else if request.header("x-ms-copy-source").is_empty() {
            let has_failed = request.path == "/b/new" && copies.load(SeqCst) == 1;
            let status = if has_failed { "failed" } else { "success" };
            return usual(request).with("x-ms-copy-id", 1).with("x-ms-copy-status", status);
        } else if copies.fetch_add(1, SeqCst) == 0 {
            return usual(request).with("x-ms-copy-id", 1).with("x-ms-copy-status", "pending");
        }
        let mut request = request.clone();
        request.headers.insert("x-amz-copy-source".into(), "/b/old".into());
        usual(&request)
    });
    world.set("AZURE_STORAGE_ENDPOINT", bucket.server.url());
    world.set("AZURE_STORAGE_SAS_TOKEN", "sig=dummy");
    world.mount("az://b", &["--write", "back"]);
    bucket.hold_writes();
    write(&world.mnt.join("first"), b"first");
    std::fs::rename(world.mnt.join("old"), world.mnt.join("new")).unwrap();
    bucket.release_writes();
    world.unmount();
    assert_eq!(bucket.keys(), ["first", "new"]);
    assert_eq!(*bucket.get("new").unwrap(), b"bytes");
}
