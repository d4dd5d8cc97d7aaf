//! Tenants, through the commands and the Rust SDK.

mod access;
mod budgets;
mod files;
mod fuzz;
mod pool;
mod restarts;

use std::path::PathBuf;

use rustix::process::{Gid, Uid};
use tierio_sdk::{Kv, Node, Options};

use crate::kv::stepper::Stepper;
use crate::kv::{KIB, fill, hits, keys, value};
use crate::support::*;

const NODE: [&str; 4] = ["--memory", "64M", "--disk", "512M"];
const USER: u32 = 61234;

fn socket_of(world: &World, name: &str) -> PathBuf {
    world.root.join("sockets").join(name).join("tierio.sock")
}

/// Its memory is 32 MiB, unless the options give it more.
#[track_caller]
fn add(world: &World, name: &str, options: &[&str]) -> Kv {
    let socket = socket_of(world, name);
    world.run(&[&["tenant", "add", name, "--socket", socket.to_str().unwrap()], options].concat());
    connect(world, name).unwrap().kv("model").unwrap()
}

fn connect(world: &World, name: &str) -> tierio_sdk::Result<Node> {
    connect_at(socket_of(world, name))
}

fn connect_at(socket: PathBuf) -> tierio_sdk::Result<Node> {
    let mut options = Options::default();
    options.socket = Some(socket);
    Node::connect(options)
}

fn served() -> World {
    let world = World::new();
    world.serve(&NODE);
    world
}

/// Runs `work` on a thread that has that user and group, and no other.
fn as_user<T: Send>(user: u32, group: u32, work: impl FnOnce() -> T + Send) -> T {
    let run = || {
        let (user, group) = (Uid::from_raw(user), Gid::from_raw(group));
        rustix::thread::set_thread_groups(&[]).unwrap();
        rustix::thread::set_thread_res_gid(group, group, group).unwrap();
        rustix::thread::set_thread_res_uid(user, user, user).unwrap();
        work()
    };
    std::thread::scope(|scope| scope.spawn(run).join().unwrap())
}

/// Whether the start of any of the values is anywhere in the client's memory.
fn can_see(client: &Stepper, values: &[Vec<u8>]) -> bool {
    let mut places = client.arena.read(client.whole).chunks(16);
    places.any(|place| values.iter().any(|value| value[..16] == *place))
}
