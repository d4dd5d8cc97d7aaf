//! Turns the store's results into replies, and says how long the kernel may cache them.

use std::time::Duration;

use fuser::{
    Errno, FileHandle, FopenFlags, Generation, INodeNo, ReplyAttr, ReplyCreate, ReplyEntry,
};
use tierio_writes::{Found, Shape, Stat, Store};

use super::WritableState;
use crate::attributes::for_kernel;

/// How long the kernel caches a file's attributes. Only `fstat` relies on it, since every path to a
/// file is looked up anew.
const FILE_ATTRIBUTES_TTL: Duration = Duration::from_secs(1);

/// How long the kernel may cache the attributes, and the name. A file's name is never cached,
/// because others may replace the file at any time.
fn ttls(store: &dyn Store, stat: &Stat) -> (Duration, Duration) {
    match stat.shape {
        Shape::Directory => (store.directory_ttl(), store.directory_ttl()),
        _ if stat.is_volatile => (Duration::ZERO, Duration::ZERO),
        _ => (FILE_ATTRIBUTES_TTL, Duration::ZERO),
    }
}

pub fn entry(state: &WritableState, reply: ReplyEntry) -> impl FnOnce(Result<Found, Errno>) {
    |outcome| match outcome {
        Ok((number, stat)) => {
            let (attributes, name) = ttls(&*state.store, &stat);
            reply.entry_with_ttls(
                &attributes,
                &name,
                &for_kernel(INodeNo(number), &stat, state.owner),
                Generation(0),
            );
        }
        Err(errno) => reply.error(errno),
    }
}

pub fn attr(
    state: &WritableState,
    number: INodeNo,
    reply: ReplyAttr,
) -> impl FnOnce(Result<Stat, Errno>) {
    move |outcome| match outcome {
        Ok(stat) => {
            reply.attr(&ttls(&*state.store, &stat).0, &for_kernel(number, &stat, state.owner))
        }
        Err(errno) => reply.error(errno),
    }
}

pub fn created(
    state: &WritableState,
    reply: ReplyCreate,
) -> impl FnOnce(Result<(Found, FileHandle, FopenFlags), Errno>) {
    |outcome| match outcome {
        Ok(((number, stat), handle, flags)) => {
            let ((ttl, name_ttl), stat) =
                (ttls(&*state.store, &stat), for_kernel(INodeNo(number), &stat, state.owner));
            reply.created_with_ttls(&ttl, &name_ttl, &stat, Generation(0), handle, flags);
        }
        Err(errno) => reply.error(errno),
    }
}
