//! What the supervisor says to a serving process and to `tierio upgrade`, and what it hears.
//!
//! The supervisor stays when the node is upgraded, so it talks to other releases. Each message is
//! JSON with its length before it, and may bring one descriptor. [`version`] is checked before
//! anything is handed over, and the messages that carry it never change.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tierio_kv::handover::HANDOVER_VERSION;
use tierio_local::socket::descriptors;

use crate::node::{NodeLifetime, Stop};
use crate::settings::NodeSettings;

pub const NOT_UPGRADED: &str = "the node is not upgraded";
const PROTOCOL_VERSION: u32 = 3;
const MAX_MESSAGE_BYTES: u32 = 1 << 20;

/// The version of all that one process hands to the next: these messages, the stash and the memory.
pub fn version() -> String {
    format!("{PROTOCOL_VERSION}.{}.{HANDOVER_VERSION}", tierio_io::stash::VERSION)
}

/// What each serving process of a node is to do.
#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    pub settings: NodeSettings,
    pub lifetime: NodeLifetime,
    pub log_to_file: bool,
    /// The mountpoint of the command that the supervisor runs in.
    pub own_mount: Option<OsString>,
}

/// A descriptor that the supervisor holds from one process to the next.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Held {
    Lock,
    Socket,
    Stash,
    /// The memory in which open files may lie, by the id that the stash has for it.
    Arena(u64),
    /// The memory in which KV values may lie that the disk lacks, by its arena's id.
    Heap(u64),
    /// A mount's FUSE device, by the mount's id.
    Mount(u64),
    /// One of the descriptors by which an upgrade hands the memory tier over.
    Memory(usize),
    /// A tenant's socket, by a hash of its path and of who may use it.
    TenantSocket(u64),
    /// A file whose pages the supervisor is to lock. It answers with [`Order::PagesLocked`].
    Pages(u64),
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// This comes first. The plan is left unparsed until the version has been checked.
    Prepare {
        version: String,
        plan: serde_json::Value,
    },
    Inherit(Held),
    /// `crash` says how the predecessor ended, unless it handed over.
    Start {
        crash: Option<String>,
        crashes: u64,
    },
    Stop(Stop),
    HandOver,
    /// `outcome` says whether the file was in the page cache, or why it cannot be locked.
    PagesLocked {
        id: u64,
        outcome: Result<bool, String>,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Prepared(Result<(), String>),
    Hold(Held),
    Release(Held),
    /// The process serves, or has found another node in its place.
    Started {
        is_serving: bool,
    },
    /// A mount could not be opened again. It comes before [`Report::Started`].
    MountLost(String),
    Failed(String),
    /// The node is ending for good.
    Stopping,
    /// This brings the connection of a `tierio upgrade`.
    UpgradeAsked,
}

/// `tierio upgrade` sends its program once it has heard [`UpgradeStep::Ready`].
#[derive(Serialize, Deserialize)]
pub enum UpgradeStep {
    Ready,
    Program,
    /// The new process's id, or what has gone wrong. It may come in the place of `Ready`.
    Done(Result<u32, String>),
}

pub struct SupervisorChannel {
    pub socket: UnixStream,
    /// A message takes more than one write.
    sending: Mutex<()>,
}

impl SupervisorChannel {
    pub fn new(socket: impl Into<OwnedFd>) -> Self {
        Self { socket: socket.into().into(), sending: Mutex::new(()) }
    }

    /// A process that has missed an order must not go on, and it ends when the channel does.
    pub fn tell(&self, order: &Order, descriptor: Option<BorrowedFd<'_>>) {
        if self.send(order, descriptor).is_err() {
            let _ = self.socket.shutdown(std::net::Shutdown::Write);
        }
    }

    pub fn send(
        &self,
        message: &impl Serialize,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> io::Result<()> {
        let text = serde_json::to_vec(message)?;
        let len = u32::try_from(text.len()).map_err(io::Error::other)?;
        let _turn = self.sending.lock();
        descriptors::send(&self.socket, descriptor)?;
        (&self.socket).write_all(&[&len.to_le_bytes(), &text[..]].concat())
    }

    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Option<OwnedFd>)> {
        let (descriptor, mut len) = (descriptors::receive(&self.socket)?, [0; 4]);
        (&self.socket).read_exact(&mut len)?;
        let len = Some(u32::from_le_bytes(len)).filter(|len| *len <= MAX_MESSAGE_BYTES);
        let mut text = vec![0; len.ok_or(io::ErrorKind::InvalidData)? as usize];
        (&self.socket).read_exact(&mut text)?;
        Ok((serde_json::from_slice(&text)?, descriptor))
    }
}
