//! Pools of real nodes.

mod blocks;
pub mod cluster;
mod direct;
mod discovery;
mod faults;
mod kv;
mod kv_files;
mod lanes;
mod rdma;
mod security;
mod settings;
mod soft_urma;
mod ub;

use cluster::{Cluster, Node};

/// Long enough that a busy machine does not pass for a fault, in tests that count on there being none.
const PATIENT: [&str; 2] = ["--pool-timeout", "20s"];

/// Three members, and a node that only uses them.
fn pool(options: &[&str]) -> Cluster {
    let (cluster, options) = (Cluster::on_loopback(4), [&PATIENT, options].concat());
    cluster.start_members(0..3, &options);
    cluster.start_user(3, 0..3, &options);
    cluster
}
