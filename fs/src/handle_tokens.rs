//! Answers the ioctls by which an SDK client learns the node, mount, handle and version behind an
//! open file, so that it can read the file directly.

use fuser::{Errno, FileHandle, ReplyIoctl};
use serde::{Deserialize, Serialize};
use tierio_files::Lendable;
use tierio_io::stash::{Stash, StashEntry, Stashed};
use tierio_local::socket::handle_token::{HandleToken, NodeIdentity, SHOW_HANDLE_TOKEN};
use tierio_local::wire::direct::MountedFile;

/// Handles are numbered in order, so a tenant could guess those of others. It cannot guess a hash
/// with this key.
#[derive(Serialize, Deserialize)]
struct TokenKey([u8; 32]);

impl Stashed for TokenKey {
    const KIND: [u8; 8] = *b"fs-token";
}

pub struct HandleTokens {
    node: NodeIdentity,
    pub mount: u64,
    key: (StashEntry, TokenKey),
}

impl HandleTokens {
    /// An earlier process's tokens stay good.
    pub fn new(node: NodeIdentity, mount: u64, stash: &Stash) -> Self {
        let key = stash.take().pop().unwrap_or_else(|| {
            let mut key = TokenKey([0; 32]);
            getrandom::fill(&mut key.0).expect("the kernel has random numbers");
            (stash.add(&key), key)
        });
        Self { node, mount, key }
    }

    pub fn proof_of(&self, handle: u64) -> u128 {
        let (hash, mut half) = (blake3::keyed_hash(&self.key.1.0, &handle.to_le_bytes()), [0; 16]);
        half.copy_from_slice(&hash.as_bytes()[..16]);
        u128::from_le_bytes(half)
    }

    pub fn answer(&self, FileHandle(handle): FileHandle, command: u32, reply: ReplyIoctl) {
        if command != SHOW_HANDLE_TOKEN {
            return reply.error(Errno::ENOTTY);
        }
        let file = MountedFile { mount: self.mount, handle, proof: self.proof_of(handle) };
        reply.ioctl(0, &HandleToken { node: self.node.clone(), file }.encode());
    }
}

pub fn answer_version(content: Option<Lendable>, reply: ReplyIoctl) {
    match content {
        Some(Lendable::Object(reader)) => reply.ioctl(0, &reader.version().encode()),
        Some(Lendable::Value(_)) | None => reply.error(Errno::ENODATA),
    }
}
