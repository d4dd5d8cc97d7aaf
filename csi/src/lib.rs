//! The CSI driver, by which Kubernetes gives pods a node's mounts and tenants.
//!
//! The driver keeps nothing that a pod depends on. The node, in a pod of its own, makes each mount
//! and each tenant's socket in a directory that the two share, and the driver binds that to the path
//! that the kubelet names. Which pod uses which mount is read from the kernel's table of mounts. So
//! the driver can be replaced or killed at any moment, and a repeated call finishes an interrupted one.
//!
//! `service` speaks gRPC. `policy` turns a request into the [volume](policy::Volume) that its pod may
//! have, since whoever can create a pod writes an inline volume, and the node runs as root. `publisher`
//! makes and removes the bind mounts.
//!
//! Start with [`VolumePolicy::admit`], and go on with [`Publisher::publish`].

mod locks;
mod messages;
mod policy;
mod publisher;
mod service;
mod variables;

use std::collections::BTreeMap;

use anyhow::Result;
use tierio_local::report::Stats;
use tierio_local::wire::MountRequest;
use tierio_local::wire::tenant::TenantRequest;

pub use policy::{TenantBudget, VolumePolicy};
pub use publisher::Publisher;
pub use service::CsiService;
pub use variables::AllowedServers;

type Strings = BTreeMap<String, String>;

/// The node on this machine. Each call blocks.
pub trait LocalNode: Send + Sync {
    /// Reads mount settings by their names, as the command line does. It asks the node nothing.
    fn mount_request(&self, origin: &str, settings: &Strings) -> Result<MountRequest>;

    /// Clears a dead mount from the mountpoint, and mounts.
    fn mount(&self, request: MountRequest) -> Result<()>;

    fn add_tenant(&self, request: TenantRequest) -> Result<()>;

    fn stats(&self) -> Result<Stats>;
}
