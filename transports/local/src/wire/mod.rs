//! The messages of a node's local socket.
//!
//! A client sends a [`Request`] and reads [`Response`]s until the final one. The commands need no
//! more than that. The SDK sends [`Request::KvSession`], after which the connection speaks [`kv`]
//! and [`direct`] instead. A tenant's socket takes only that request and [`Request::Stats`].
//!
//! Messages are encoded with postcard, which numbers variants and fields by position. Within one
//! protocol version, variants may be added at the end of an enum and nothing else may change.

pub mod devices;
pub mod direct;
pub mod kv;
pub mod tenant;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::report::{CachedFile, LoadReport};

pub const PROTOCOL_VERSION: u32 = 6;

pub trait Message: Serialize + DeserializeOwned {}

impl Message for Request {}
impl Message for Response {}
impl Message for kv::KvRequest {}
impl Message for kv::KvResponse {}

/// Requests are not `Debug`, since a mount request holds credentials.
#[derive(Serialize, Deserialize)]
pub enum Request {
    Mount(MountRequest),
    Unmount {
        mountpoint: OsString,
    },
    /// Answered once the mount has ended.
    AwaitUnmount {
        mountpoint: OsString,
    },
    Stats,
    ListFiles,
    Manage(ManageRequest),
    /// Turns the connection into a session that speaks [`kv`].
    KvSession,
    /// Ends a node that was started on demand, if nothing is using it.
    Retire,
    AddDevice {
        device: devices::Wanted,
        wipe: bool,
    },
    /// The device is looked for by `name` as its id, and then by `path`.
    DrainDevice {
        name: OsString,
        path: OsString,
    },
    Settings,
    /// Asks each mount's origin whether it answers, with that mount's credentials.
    CheckOrigins,
    /// Has the other members of the pool take over this node's values.
    DrainMember,
    AddTenant(tenant::TenantRequest),
    RemoveTenant {
        name: String,
    },
    Loads,
}

#[derive(Serialize, Deserialize)]
pub struct ManageRequest {
    pub action: Action,
    /// Each is canonical, an origin's address, or the name of a cached file.
    pub paths: Vec<OsString>,
    pub patterns: Patterns,
    pub all_members: bool,
    /// The settings and credentials with which an address is opened.
    pub access: MountRequest,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Patterns {
    pub include: Vec<String>,
    pub exclude: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MemberFailure {
    pub address: String,
    pub was_away: bool,
    pub cause: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct MountRequest {
    pub origin: OsString,
    pub mountpoint: OsString,
    pub ttl: Duration,
    pub timeout: Duration,
    pub connections: Option<usize>,
    pub allow_other: bool,
    /// The user and group that every file is shown to have.
    pub owner: Option<(u32, u32)>,
    /// Whom the mount is for, if not the node's own user. It shares remembered lookups and pending
    /// uploads only with mounts of the same scope.
    pub scope: Option<String>,
    pub write: Option<WriteMode>,
    pub no_evict: bool,
    /// A mount of the whole Hub keeps what programs write there, in the cache directory.
    pub keeps_own_files: bool,
    /// The caller's variables that configure the origin.
    pub environment: BTreeMap<String, String>,
    /// The node options that the caller gave, by name. The node refuses those unlike its own.
    pub node_options: BTreeMap<String, String>,
}

impl MountRequest {
    pub fn for_reading(self) -> Self {
        Self { write: None, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WriteMode {
    Through,
    Back,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    Warm,
    Pin,
    Unpin,
    Evict,
}

impl Action {
    pub fn fetches(self) -> bool {
        matches!(self, Self::Warm | Self::Pin)
    }
}

/// A request gets any number of `Progress` and `Files`, then one of the others.
///
/// A node that is ending keeps its connections open until its process is gone.
#[derive(Debug, Serialize, Deserialize)]
pub enum Response {
    Done,
    Failed(String),
    /// The node is ending, and has not taken up the request. Another node can be started once the
    /// connection has closed.
    Ending,
    Mounted {
        warning: Option<String>,
    },
    MountFailed {
        cause: String,
        node_is_ending: bool,
    },
    NotMounted,
    Progress {
        done_bytes: u64,
        total_bytes: u64,
    },
    Files(Vec<CachedFile>),
    Managed {
        files: u64,
        bytes: u64,
        /// How many nodes have done it, whose files and bytes are added up.
        members: u64,
        failures: Vec<MemberFailure>,
    },
    /// A [`crate::report::Stats`], or a tenant's part of it, as JSON, so that it can gain fields.
    Stats(String),
    Unmounted {
        node_is_ending: bool,
        warnings: Vec<String>,
        /// Why files are still owed, if any are.
        unpaid: Option<String>,
    },
    /// The arena follows. `instance` differs from one start of a node to the next.
    KvSession {
        instance: u64,
        /// This is the same for all processes of one supervisor, whose flushes cover one another's puts.
        lineage: u64,
        /// How many of those have crashed, which tells an upgrade from a crash.
        crashes: u64,
        /// Whether somebody runs the node with `serve`, so that a client must not start another in
        /// its place.
        is_supervised: bool,
        /// A buffer is worth registering only if the node is in a pool.
        has_pool: bool,
    },
    DeviceAdded {
        class: devices::Class,
        capacity_bytes: u64,
    },
    Drained {
        moved_bytes: u64,
        dropped_bytes: u64,
    },
    /// The node's settings as JSON, which only the node's own version of the program is sure to
    /// read.
    Settings(String),
    Origins(Vec<OriginCheck>),
    Loads(Vec<LoadReport>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct OriginCheck {
    pub name: String,
    /// How long the origin took to answer, or `None` if it has no single place to ask.
    pub answer: Result<Option<Duration>, String>,
}
