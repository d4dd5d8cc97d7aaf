//! Finding out what FUSE can do here, by mounting a file system of one file for a moment.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use fuser::{
    Config, FileHandle, Filesystem, FopenFlags, Generation, INodeNo, KernelConfig, OpenFlags,
    ReplyAttr, ReplyEntry, ReplyOpen, Request, Session,
};
use parking_lot::Mutex;
use tierio_cache::{Access, Attributes, Shape, Stat};

use crate::{attributes, serving, session};

const FILE: INodeNo = INodeNo(2);

struct OneFile {
    backing: File,
    passthrough: Arc<Mutex<io::Result<()>>>,
}

fn attributes_of(number: INodeNo) -> fuser::FileAttr {
    let (shape, now) =
        (if number == FILE { Shape::File } else { Shape::Directory }, chrono::Utc::now());
    let own = Attributes {
        access: Access { mode: 0o700, uid: 0, gid: 0 },
        accessed: now,
        modified: now,
        changed: now,
    };
    attributes::for_kernel(number, &Stat::new(shape, 0, own, 0))
}

impl Filesystem for OneFile {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        if !serving::tune(config) {
            *self.passthrough.lock() = Err(io::ErrorKind::Unsupported.into());
        }
        Ok(())
    }

    fn lookup(&self, _: &Request, _: INodeNo, _: &OsStr, reply: ReplyEntry) {
        reply.entry(&Duration::ZERO, &attributes_of(FILE), Generation(0));
    }

    fn getattr(&self, _: &Request, number: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&Duration::ZERO, &attributes_of(number));
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let mut passthrough = self.passthrough.lock();
        if passthrough.is_ok() {
            *passthrough = reply.open_backing(&self.backing).map(drop);
        }
        reply.opened(FileHandle(0), FopenFlags::FOPEN_NOFLUSH);
    }
}

/// Fails if nothing can be mounted. Otherwise gives whether the kernel takes `backing` for
/// passthrough, with `Unsupported` if it takes no file at all.
pub fn probe(empty_directory: &Path, backing: File) -> io::Result<io::Result<()>> {
    let passthrough = Arc::new(Mutex::new(Ok(())));
    let filesystem = OneFile { backing, passthrough: passthrough.clone() };
    let mounted = Session::new(filesystem, empty_directory, &Config::default());
    let running = mounted.map_err(session::explain)?.spawn()?;
    let opened = File::open(empty_directory.join("file")).map(drop);
    running.umount_and_join().and(opened)?;
    Ok(std::mem::replace(&mut passthrough.lock(), Ok(())))
}
