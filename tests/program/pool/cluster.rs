//! Several real nodes in a network of the test's own, and the faults that can befall them.

use std::cell::RefCell;
use std::fs::File;
use std::net::Ipv4Addr;
use std::ops::{Deref, Range};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use nix::sched::{CloneFlags, setns};
use rustix::process::Signal;
use serde_json::Value;
use tierio_sdk::Kv;

use super::soft_urma::{Devices, MODE_VARIABLE};
use crate::kv::hits;
use crate::support::*;

/// A `--pool-timeout` so long that a busy machine does not pass for a fault.
pub const PATIENCE: &str = "20s";
const PORT: usize = 7300;
const KEY: &[u8] = b"the key of this test's pool";
/// The bridge between nodes, and the one to the bucket. Each is the network `10.INDEX.0.0/24`.
const BRIDGES: [&str; 2] = ["pool", "origin"];

/// As a `World`, it must come first in a test. No node runs until it is started.
pub struct Cluster {
    pub nodes: Vec<Node>,
    /// Every node has the keys to it.
    pub bucket: Bucket,
}

/// A `World` whose node has `--memory 128M` and [`PATIENCE`], unless it is started with others.
pub struct Node {
    /// Before the world, which removes their logs.
    ub: Option<Devices>,
    pub world: World,
    /// `HOST:PORT`, which is free for it to listen on.
    pub socket: String,
    number: usize,
    /// Only descriptors and processes hold a namespace, so none outlasts the test.
    network: File,
    options: RefCell<Vec<String>>,
}

impl Cluster {
    pub fn on_loopback(count: usize) -> Self {
        Self::side_by_side(worlds(count))
    }

    /// In the network of `tools/rxe-vm`, which the RDMA devices belong to.
    pub fn in_guest(count: usize) -> Self {
        assert!(std::env::var_os("RXE_VM").is_some(), "this test runs only in tools/rxe-vm");
        let mut worlds = vec![World::new()];
        worlds.resize_with(count, World::another);
        Self::side_by_side(worlds)
    }

    fn side_by_side(worlds: Vec<World>) -> Self {
        let nodes = worlds.into_iter().enumerate().map(|(number, world)| {
            Node::new(world, number, format!("127.0.0.1:{}", PORT + number), current_network())
        });
        Self::new(nodes.collect(), Bucket::start())
    }

    /// Each node has a network namespace of its own, and the pool's key as `TIERIO_POOL_KEY_FILE`.
    pub fn on_bridge(count: usize) -> Self {
        let worlds = worlds(count);
        for (net, bridge) in BRIDGES.iter().enumerate() {
            // Otherwise it borrows a port's hardware address, which changes with its ports.
            ip(&format!("link add name {bridge} address 02:00:00:00:0{net}:fe up type bridge"));
            ip(&format!("address add 10.{net}.0.254/24 dev {bridge}"));
        }
        let nodes = worlds.into_iter().enumerate().map(|(number, mut world)| {
            let key_file = world.root.join("pool.key");
            write(&key_file, KEY);
            world.set("TIERIO_POOL_KEY_FILE", key_file);
            let socket = format!("10.0.0.{}:{PORT}", number + 1);
            Node::new(world, number, socket, bridged_network(number))
        });
        Self::new(nodes.collect(), Bucket::start_at(Ipv4Addr::new(10, 1, 0, 254)))
    }

    fn new(mut nodes: Vec<Node>, bucket: Bucket) -> Self {
        for node in &mut nodes {
            node.world.use_s3(&bucket.server.url(), "tester", "dummy-secret");
        }
        let Ok(mode) = std::env::var(MODE_VARIABLE) else { return Self { nodes, bucket } };
        nodes.iter_mut().for_each(|node| node.world.set("TIERIO_UB_MODE", &mode));
        Self { nodes, bucket }.over_ub(1)
    }

    /// Each node has so many devices, and `ub://` as its URL.
    pub fn over_ub(mut self, devices: usize) -> Self {
        let sockets = self[0].root.join("ub-sockets");
        for node in &mut self.nodes {
            let names: Vec<_> =
                (0..devices).map(|index| format!("ub{}_{index}", node.number)).collect();
            node.ub = Some(Devices::give(&mut node.world, &names, &sockets));
        }
        self
    }

    /// For tests that wait out a silent member or cable.
    pub fn impatient(mut self) -> Self {
        self.nodes.iter_mut().for_each(|node| node.world.set("TIERIO_POOL_TIMEOUT", "2s"));
        self
    }

    /// For `--pool`.
    pub fn list(&self, members: Range<usize>) -> String {
        self.nodes[members].iter().map(Node::url).collect::<Vec<_>>().join(",")
    }

    /// Each listens, and has them all as its pool.
    #[track_caller]
    pub fn start_members(&self, members: Range<usize>, options: &[&str]) {
        let list = self.list(members.clone());
        for node in &self.nodes[members.clone()] {
            node.start(&[&["--listen", &node.url(), "--pool", &list], options].concat());
        }
        self.nodes[members.clone()].iter().for_each(|node| node.await_members(members.len()));
    }

    /// It uses the members as its pool, without being one.
    #[track_caller]
    pub fn start_user(&self, number: usize, members: Range<usize>, options: &[&str]) -> &Node {
        let node = &self.nodes[number];
        node.start(&[&["--pool", &self.list(members.clone())], options].concat());
        node.await_members(members.len());
        node
    }
}

impl Deref for Cluster {
    type Target = [Node];

    fn deref(&self) -> &[Node] {
        &self.nodes
    }
}

impl Node {
    fn new(mut world: World, number: usize, socket: String, network: File) -> Self {
        world.set("TIERIO_MEMORY", "128M");
        world.set("TIERIO_POOL_TIMEOUT", PATIENCE);
        Self { ub: None, world, socket, number, network, options: RefCell::default() }
    }

    pub fn url(&self) -> String {
        format!("{}://{}", if self.ub.is_some() { "ub" } else { "tcp" }, self.socket)
    }

    pub fn ub(&self) -> &Devices {
        self.ub.as_ref().unwrap()
    }

    #[track_caller]
    pub fn start(&self, options: &[&str]) {
        self.options.replace(options.iter().map(ToString::to_string).collect());
        self.inside(|| self.world.serve(options));
    }

    /// With the options and the disk that it had, and no mount. If it still runs, it is killed.
    #[track_caller]
    pub fn restart(&self) {
        if self.has_node() {
            self.kill();
        }
        self.detach_mounts();
        let options = self.options.take();
        self.start(&options.iter().map(String::as_str).collect::<Vec<_>>());
    }

    pub fn kill(&self) {
        self.signal_node(Signal::KILL);
    }

    /// Until it thaws, its commands, mounts and clients hang.
    pub fn freeze(&self) {
        self.freeze_node();
    }

    pub fn thaw(&self) {
        self.send_node(Signal::CONT);
    }

    /// Packets to and from other nodes vanish, and neither end is told. It still has the bucket.
    pub fn cut_off(&self) {
        ip(&format!("link set pool{} nomaster", self.number));
        self.ub.iter().for_each(|ub| ub.set_cable(0, false));
    }

    pub fn reconnect(&self) {
        ip(&format!("link set pool{} master pool", self.number));
        self.ub.iter().for_each(|ub| ub.set_cable(0, true));
    }

    /// Until it sees so many members up, itself included, and over UB if it has that.
    #[track_caller]
    pub fn await_members(&self, count: usize) {
        let is_up = |member: &&Value| {
            member["up"] == true
                && (self.ub.is_none() || member["this_node"] == true || member["fabric"] == "ub")
        };
        eventually(&format!("{count} members are up"), || {
            self.members().iter().filter(is_up).count() == count
        });
    }

    pub fn members(&self) -> Vec<Value> {
        self.json("stats")["pool"]["members"].as_array().unwrap().clone()
    }

    pub fn kv(&self) -> Kv {
        crate::kv::open(self)
    }

    pub fn received_by(&self, device: usize) -> usize {
        self.stat(&format!("/pool/devices/{device}/received_bytes"))
    }

    /// Values are read and compared all through `during`, and once more after it.
    pub fn while_reading(&self, count: usize, during: impl FnOnce()) {
        let (kv, rounds, is_over) = (self.kv(), AtomicUsize::new(0), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    assert_eq!(hits(&kv, 0..count, MIB), count);
                    rounds.fetch_add(1, Ordering::Relaxed);
                }
            });
            eventually("it reads", || rounds.load(Ordering::Relaxed) > 0);
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(during));
            is_over.store(true, Ordering::Relaxed);
            outcome.unwrap();
        });
        assert_eq!(hits(&kv, 0..count, MIB), count);
    }

    /// The sockets and processes that `work` makes are in this node's network.
    pub fn inside<T>(&self, work: impl FnOnce() -> T) -> T {
        let outside = current_network();
        setns(&self.network, CloneFlags::CLONE_NEWNET).unwrap();
        let outcome = work();
        setns(outside, CloneFlags::CLONE_NEWNET).unwrap();
        outcome
    }
}

impl Deref for Node {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

fn worlds(count: usize) -> Vec<World> {
    let mut worlds = vec![World::new()];
    worlds.resize_with(count, World::another);
    isolate_network();
    worlds
}

#[track_caller]
pub fn ip(arguments: &str) {
    succeed(Command::new("ip").args(arguments.split(' ')));
}

fn current_network() -> File {
    File::open("/proc/thread-self/ns/net").unwrap()
}

/// A new namespace with a cable to each bridge.
fn bridged_network(number: usize) -> File {
    let hub = current_network();
    let thread = std::fs::canonicalize("/proc/thread-self").unwrap();
    let hub_path = format!("{}/fd/{}", thread.display(), hub.as_raw_fd());
    isolate_network();
    for (net, bridge) in BRIDGES.iter().enumerate() {
        ip(&format!("link add name {bridge} up type veth peer {bridge}{number} netns {hub_path}"));
        ip(&format!("address add 10.{net}.0.{}/24 dev {bridge}", number + 1));
    }
    let own = current_network();
    setns(hub, CloneFlags::CLONE_NEWNET).unwrap();
    for bridge in BRIDGES {
        ip(&format!("link set {bridge}{number} master {bridge} up"));
    }
    own
}
