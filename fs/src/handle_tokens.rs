//! Answers the ioctls by which an SDK client learns the node, mount, handle and version behind an
//! open file, so that it can read the file directly.

use fuser::{Errno, FileHandle, ReplyIoctl};
use tierio_files::Lendable;
use tierio_local::socket::handle_token::{HandleToken, NodeIdentity, SHOW_HANDLE_TOKEN};
use tierio_local::wire::direct::OpenFile;

#[derive(Clone)]
pub struct HandleTokens {
    pub node: NodeIdentity,
    pub mount: u64,
}

impl HandleTokens {
    pub fn answer(&self, handle: FileHandle, command: u32, reply: ReplyIoctl) {
        if command != SHOW_HANDLE_TOKEN {
            return reply.error(Errno::ENOTTY);
        }
        let file = OpenFile { mount: self.mount, handle: handle.0 };
        reply.ioctl(0, &HandleToken { node: self.node.clone(), file }.encode());
    }
}

pub fn answer_version(content: Option<Lendable>, reply: ReplyIoctl) {
    match content {
        Some(Lendable::Object(reader)) => reply.ioctl(0, &reader.version().encode()),
        Some(Lendable::Value(_)) | None => reply.error(Errno::ENODATA),
    }
}
