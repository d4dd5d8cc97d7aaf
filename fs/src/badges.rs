//! Tells the SDK which node, mount and handle are behind a file that it has open.

use fuser::{Errno, FileHandle, IoctlFlags, ReplyIoctl};
use tierio_transports::local::badge::{Badge, Nameplate, SHOW_BADGE};
use tierio_transports::wire::direct::OpenFile;

#[derive(Clone)]
pub struct Badges {
    node: Nameplate,
    pub mount: u64,
}

impl Badges {
    pub fn new(node: Nameplate) -> Self {
        Self { node, mount: fastrand::u64(..) }
    }

    pub fn answer(&self, handle: FileHandle, flags: IoctlFlags, command: u32, reply: ReplyIoctl) {
        if command != SHOW_BADGE || flags.contains(IoctlFlags::FUSE_IOCTL_DIR) {
            return reply.error(Errno::ENOTTY);
        }
        let file = OpenFile { mount: self.mount, handle: handle.0 };
        reply.ioctl(0, &Badge { node: self.node.clone(), file }.encode());
    }
}
