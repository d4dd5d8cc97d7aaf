//! Keys, TLS and connections that misbehave.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::{Cluster, Node};
use crate::kv::{KIB, fill, hits};
use crate::support::*;

fn assert_refused(user: &Node, options: &[&str], words: &str) {
    user.start(options);
    eventually(words, || {
        user.members()[0]["error"].as_str().is_some_and(|error| error.contains(words))
    });
    assert_eq!(hits(&user.kv(), 0..10, KIB), 0);
    user.kill();
}

#[test]
fn without_a_key_nodes_of_two_users_refuse_each_other() {
    let cluster = Cluster::on_loopback(1);
    let (server, url) = (&cluster[0], cluster[0].url());
    server.start(&["--listen", &url]);
    fill(&server.kv(), 0..10, KIB);
    let mut stranger = World::another();
    crate::mount::restricted::become_user(&mut stranger);
    stranger.serve(&["--pool", &url]);
    eventually("each has refused the other", || {
        let error = stranger.json("stats")["pool"]["members"][0]["error"].to_string();
        error.contains("it runs as user 0") && server.stat("/pool/refused_connections") > 0
    });
    assert_eq!(stranger.run(&["kv", "ls", server.kv().namespace()]), "");
}

#[test]
fn only_nodes_with_the_key_and_the_same_choice_of_tls_are_served() {
    let cluster = Cluster::on_loopback(2);
    let (server, user, url) = (&cluster[0], &cluster[1], cluster[0].url());
    let secret = "a secret of more than sixteen bytes";
    cluster.iter().for_each(|node| write(&node.root.join("key"), secret.as_bytes()));
    write(&user.root.join("other"), b"another secret, just as long as that");
    server.start(&["--listen", &url, "--pool-key-file", "key", "--pool-tls"]);
    fill(&server.kv(), 0..10, KIB);

    assert_refused(
        user,
        &["--pool", &url, "--pool-key-file", "other", "--pool-tls"],
        "its key differs",
    );
    assert_refused(user, &["--pool", &url, "--pool-key-file", "key"], "it has --pool-tls");
    assert_refused(user, &["--pool", &url], "it has --pool-key-file");
    assert!(server.stat("/pool/refused_connections") >= 3);

    cluster.start_user(1, 0..1, &["--pool-key-file", "key", "--pool-tls"]);
    assert_eq!(hits(&user.kv(), 0..10, KIB), 10);
    for node in cluster.iter() {
        assert!(!(node.log_so_far() + &node.run(&["stats", "--json"])).contains(secret));
    }
}

#[test]
fn strangers_that_babble_or_stall_lose_their_connections_while_members_are_served() {
    let cluster = Cluster::on_loopback(2);
    cluster[0].start(&["--listen", &cluster[0].url(), "--pool-timeout", "200ms"]);
    fill(&cluster[0].kv(), 0..10, KIB);
    let connect = |seed: u64| {
        let mut stream = TcpStream::connect(&cluster[0].socket).unwrap();
        let _ =
            stream.write_all(&random_bytes(seed, [0, 5, 4000][usize::try_from(seed % 3).unwrap()]));
        stream
    };
    let strangers: Vec<_> = (0..300).map(connect).collect();
    assert_eq!(hits(&cluster.start_user(1, 0..1, &[]).kv(), 0..10, KIB), 10);
    for mut stream in strangers {
        let mut heard = Vec::new();
        let _ = stream.read_to_end(&mut heard);
        assert!(heard.len() <= 50, "a stranger heard more than a hello");
    }
    eventually("they are counted", || cluster[0].stat("/pool/refused_connections") >= 300);
    assert!(cluster[0].log_so_far().lines().count() < 30);
}

#[test]
fn a_port_that_is_taken_is_named() {
    let cluster = Cluster::on_loopback(2);
    cluster[0].start(&["--listen", &cluster[0].url()]);
    cluster[1].refused(
        &["serve", "--listen", &cluster[0].url()],
        &["cannot listen on", &cluster[0].socket],
    );
}
