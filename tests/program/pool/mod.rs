//! Pools of real nodes.

mod all_members;
mod blocks;
pub mod cluster;
mod direct;
mod discovery;
mod faults;
mod immutable;
mod kv;
mod kv_files;
mod lanes;
mod rdma;
mod repair;
mod security;
mod settings;
mod soft_urma;
mod stale;
mod ub;

pub use cluster::{Cluster, Node};

/// Three members, and a node that only uses them.
fn pool(options: &[&str]) -> Cluster {
    let cluster = Cluster::on_loopback(4);
    cluster.start_members(0..3, options);
    cluster.start_user(3, 0..3, options);
    cluster
}
