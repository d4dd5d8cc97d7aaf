//! Watchers against a real etcd.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::{Pid, Signal};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::super::{AddressList, Discovery, SavedMembers, Watcher};
use super::*;

const LEASE: Duration = Duration::from_secs(2);
/// No lease runs out, so what a test sees is not the work of time.
const LONG_LEASE: Duration = Duration::from_secs(3600);
/// Tells a hang from a slow machine.
const HANG: Duration = Duration::from_secs(90);
const PREFIX: &str = "/tierio/test/members/";

struct Server {
    directory: tempfile::TempDir,
    clients: SocketAddr,
    peers: SocketAddr,
    process: Option<Child>,
}

/// On a loopback address of its own, so that nothing else takes the port while it is closed.
fn unused_socket() -> SocketAddr {
    let host = [127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255)];
    TcpListener::bind(SocketAddr::from((host, 0))).unwrap().local_addr().unwrap()
}

impl Server {
    async fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let (clients, peers) = (unused_socket(), unused_socket());
        let mut server = Self { directory, clients, peers, process: None };
        server.start().await;
        server
    }

    async fn start(&mut self) {
        let [clients, peers] = [self.clients, self.peers].map(|at| format!("http://{at}"));
        let mut command = Command::new("etcd");
        command
            .current_dir(self.directory.path())
            .args(["--data-dir=data", "--heartbeat-interval=20", "--election-timeout=200"])
            .args(["--listen-client-urls", &clients, "--advertise-client-urls", &clients])
            .args(["--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers])
            .arg(format!("--initial-cluster=default={peers}"))
            .stderr(Stdio::null());
        if cfg!(target_arch = "aarch64") {
            command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        }
        self.process = Some(command.spawn().expect("these tests need etcd; use `make test`"));
        let gateway = self.gateway();
        eventually("etcd answers", async || gateway.get("any").await.is_ok()).await;
    }

    fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(self.process.as_ref().unwrap());
        rustix::process::kill_process(pid, signal).unwrap();
    }

    fn gateway(&self) -> Gateway {
        Gateway::new(&PeerAddress::of(None, self.clients), false, &EtcdAccess::default(), HANG)
    }

    fn saved_at(&self, port: u16) -> PathBuf {
        self.directory.path().join(format!("{port}.json"))
    }

    /// Members are told apart by their ports. Port 0 does not listen.
    fn watcher(&self, port: u16, lease: Duration) -> Watcher {
        let own = (port != 0).then(|| member(port));
        Watcher::with_lease(
            pool_at(&[self.clients]),
            EtcdAccess::default(),
            own,
            self.saved_at(port),
            lease,
        )
    }

    async fn put_without_lease(&self, name: &str, value: &str) {
        self.gateway().put(&format!("{PREFIX}{name}"), value, 0).await.unwrap();
    }

    async fn until_keys(&self, count: usize) {
        let gateway = self.gateway();
        let is_so = async || gateway.list(PREFIX).await.unwrap().pairs.len() == count;
        eventually("the keys are there", is_so).await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}

fn pool_at(endpoints: &[SocketAddr]) -> Discovery {
    let endpoints = endpoints.iter().map(|&at| PeerAddress::of(None, at)).collect();
    Discovery::Etcd { endpoints, pool: "test".into(), tls: false }
}

fn member(port: u16) -> PeerAddress {
    format!("tcp://127.0.0.1:{port}").parse().unwrap()
}

fn ports(address_list: &AddressList) -> Vec<u16> {
    address_list.addresses.iter().map(|address| address.port).collect()
}

async fn eventually(what: &str, condition: impl AsyncFn() -> bool) {
    let waiting = async {
        while !condition().await {
            sleep(Duration::from_millis(25)).await;
        }
    };
    timeout(HANG, waiting).await.unwrap_or_else(|_| panic!("gave up waiting until {what}"));
}

async fn until(watcher: &Watcher, condition: impl FnMut(&AddressList) -> bool) -> AddressList {
    match timeout(HANG, watcher.address_list().wait_for(condition)).await {
        Ok(address_list) => address_list.unwrap().clone(),
        Err(_) => panic!("gave up waiting, with {:?}", *watcher.address_list().borrow()),
    }
}

async fn until_current(watcher: &Watcher, expected: &[u16]) -> AddressList {
    until(watcher, |address_list| {
        address_list.is_settled && address_list.error.is_none() && ports(address_list) == expected
    })
    .await
}

async fn until_failing(watcher: &Watcher) -> AddressList {
    until(watcher, |address_list| address_list.is_settled && address_list.error.is_some()).await
}

#[tokio::test]
async fn members_join_and_leave_and_other_keys_do_not_count() {
    let server = Server::new().await;
    server.put_without_lease("junk", "not an address").await;
    server.gateway().put("/tierio/test2/members/x", "tcp://127.0.0.1:9", 0).await.unwrap();
    let (client, first) = (server.watcher(0, LONG_LEASE), server.watcher(1, LONG_LEASE));
    assert_eq!(until(&first, |address_list| address_list.is_settled).await.addresses, [member(1)]);

    server.put_without_lease("empty", "").await;
    let endpoints = pool_at(&[unused_socket(), server.clients]);
    let wildcard = "rdma://0.0.0.0:2".parse().ok();
    let second = Watcher::with_lease(
        endpoints,
        EtcdAccess::default(),
        wildcard,
        server.saved_at(2),
        LONG_LEASE,
    );
    until_current(&second, &[1, 2]).await;
    let address_list = until_current(&client, &[1, 2]).await;
    assert_eq!(address_list.addresses[1].to_string(), "rdma://127.0.0.1:2");

    second.leave().await;
    until_current(&client, &[1]).await;
    until_current(&first, &[1]).await;
}

#[tokio::test]
async fn a_dead_member_expires_and_a_live_one_restores_its_key() {
    let server = Server::new().await;
    let (living, dying) = (server.watcher(1, LEASE), server.watcher(2, LEASE));
    until_current(&living, &[1, 2]).await;
    drop(dying);
    until_current(&living, &[1]).await;

    let key = json!({"key": BASE64_STANDARD.encode(format!("{PREFIX}127.0.0.1:1"))});
    let gateway = server.gateway();
    let deletes = async || {
        gateway.call::<Value>("kv/deleterange", key.clone()).await.unwrap()["deleted"] == "1"
    };
    eventually("the key is deleted", deletes).await;
    server.until_keys(1).await;
}

#[tokio::test]
async fn the_address_list_outlasts_a_restart_of_etcd_and_the_loss_of_its_data() {
    let mut server = Server::new().await;
    // This member never registers again.
    server.put_without_lease("silent", &member(2).to_string()).await;
    let watcher = server.watcher(1, LEASE);
    until_current(&watcher, &[1, 2]).await;

    for loses_data in [false, true] {
        server.kill();
        assert_eq!(ports(&until_failing(&watcher).await), [1, 2]);
        if loses_data {
            std::fs::remove_dir_all(server.directory.path().join("data")).unwrap();
        }
        let back = until(&watcher, |address_list| {
            address_list.error.is_none() || ports(address_list) != [1, 2]
        });
        assert_eq!(ports(&tokio::join!(back, server.start()).0), [1, 2]);
    }
    until_current(&watcher, &[1]).await;
    server.until_keys(1).await;
}

#[tokio::test]
async fn a_frozen_etcd_is_noticed_and_its_thaw_drops_no_one() {
    let server = Server::new().await;
    let (first, _second) = (server.watcher(1, LEASE), server.watcher(2, LEASE));
    until_current(&first, &[1, 2]).await;
    server.signal(Signal::STOP);
    assert!(until_failing(&first).await.error.unwrap().contains("no answer"));
    sleep(LEASE).await;
    server.signal(Signal::CONT);

    let changed = until(&first, |address_list| ports(address_list) != [1, 2]);
    let joining = async {
        // etcd ends leases twice a second.
        sleep(LEASE).await;
        server.watcher(3, LEASE)
    };
    assert_eq!(ports(&tokio::join!(changed, joining).0), [1, 2, 3]);
}

#[tokio::test]
async fn a_node_that_starts_while_etcd_is_down_has_its_saved_address_list() {
    let mut server = Server::new().await;
    server.put_without_lease("other", &member(2).to_string()).await;
    let earlier = server.watcher(1, LEASE);
    let saved = SavedMembers::new(server.saved_at(1), pool_at(&[server.clients]));
    eventually("it is saved", async || saved.read().is_ok_and(|saved| saved.len() == 2)).await;
    drop(earlier);
    server.kill();

    let (again, newcomer) = (server.watcher(1, LEASE), server.watcher(3, LEASE));
    assert_eq!(ports(&until_failing(&again).await), [1, 2]);
    assert_eq!(until_failing(&newcomer).await.addresses, []);
    server.start().await;
    until_current(&again, &[1, 2, 3]).await;
}

#[tokio::test]
async fn a_watch_from_a_compacted_revision_is_cancelled() {
    let server = Server::new().await;
    server.put_without_lease("a", "a:1").await;
    server.put_without_lease("b", "b:1").await;
    let gateway = server.gateway();
    gateway.call::<Value>("kv/compaction", json!({"revision": "3"})).await.unwrap();
    let mut watch = gateway.watch(PREFIX, 2).await.unwrap();
    assert!(!watch.next().await.unwrap().canceled);
    assert!(watch.next().await.unwrap().canceled);
    assert!(gateway.put("a", "b", 7).await.unwrap_err().contains("lease not found"));
}

#[tokio::test]
async fn a_server_that_is_not_etcd_is_an_error() {
    for (body, words) in [(b"<html>".to_vec(), "not from etcd"), (vec![b' '; 17 << 20], "16 MiB")] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = PeerAddress::of(None, listener.local_addr().unwrap());
        std::thread::spawn(move || {
            let mut stream = listener.accept()?.0;
            stream.read_exact(&mut [0])?;
            write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len())?;
            stream.write_all(&body)?;
            std::io::copy(&mut stream, &mut std::io::sink())
        });
        let gateway = Gateway::new(&endpoint, false, &EtcdAccess::default(), HANG);
        let error = gateway.list(PREFIX).await.err().unwrap();
        assert!(error.contains(words), "{error}");
    }
}
