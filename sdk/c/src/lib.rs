//! The functions of `tierio.h`, which states what each needs of its caller.
#![allow(unsafe_code)]

mod arguments;
mod calls;
mod cuda;
mod files;
mod queue;
mod status;

use std::ffi::{c_char, c_int};

use tierio_sdk::{Kv, Node};

use arguments::{
    Array, Buffer, ConnectOptions, Handle, Key, Owned, Place, PutFields, Text, Versioned,
};
use status::{Failure, report};

#[unsafe(no_mangle)]
extern "C" fn tierio_last_error() -> *const c_char {
    status::last_error()
}

#[unsafe(no_mangle)]
extern "C" fn tierio_connect(
    options: Versioned<ConnectOptions>,
    node: Place<Owned<Node>>,
) -> c_int {
    report(|| node.fill("node", || Ok(Owned::new(Node::connect(options.read()?.resolve()?)?))))
}

#[unsafe(no_mangle)]
extern "C" fn tierio_disconnect(_node: Owned<Node>) {}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_open(node: Handle<Node>, name: Text, kv: Place<Owned<Kv>>) -> c_int {
    report(|| {
        let name = name.read().ok_or_else(|| Failure::null("name"))?;
        let name = name.to_str().ok_or_else(|| Failure::invalid("the name is not UTF-8"))?;
        kv.fill("kv", || Ok(Owned::new(node.get("node")?.kv(name)?)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_close(_kv: Owned<Kv>) {}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_put(
    kv: Handle<Kv>,
    keys: Array<Key>,
    values: Array<Buffer>,
    count: usize,
    options: Versioned<PutFields>,
    results: Place<i64>,
) -> c_int {
    report(|| calls::put(kv, keys, values, count, options, results)?())
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_get(
    kv: Handle<Kv>,
    keys: Array<Key>,
    buffers: Array<Buffer>,
    offsets: Array<usize>,
    count: usize,
    lengths: Place<i64>,
) -> c_int {
    report(|| calls::get(kv, keys, buffers, offsets, count, lengths, false)?())
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_get_direct(
    kv: Handle<Kv>,
    keys: Array<Key>,
    buffers: Array<Buffer>,
    offsets: Array<usize>,
    count: usize,
    lengths: Place<i64>,
) -> c_int {
    report(|| calls::get(kv, keys, buffers, offsets, count, lengths, true)?())
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_lookup(
    kv: Handle<Kv>,
    keys: Array<Key>,
    count: usize,
    lengths: Place<i64>,
) -> c_int {
    report(|| calls::lookup(kv, keys, count, lengths)?())
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_longest_prefix(
    kv: Handle<Kv>,
    keys: Array<Key>,
    count: usize,
    found: Place<usize>,
) -> c_int {
    report(|| calls::longest_prefix(kv, keys, count, found)?())
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_delete(
    kv: Handle<Kv>,
    keys: Array<Key>,
    count: usize,
    results: Place<i64>,
) -> c_int {
    report(|| calls::flags(kv, keys, count, results, Kv::delete_many)?())
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_pin(
    kv: Handle<Kv>,
    keys: Array<Key>,
    count: usize,
    results: Place<i64>,
) -> c_int {
    report(|| calls::flags(kv, keys, count, results, Kv::pin_many)?())
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_unpin(
    kv: Handle<Kv>,
    keys: Array<Key>,
    count: usize,
    results: Place<i64>,
) -> c_int {
    report(|| calls::flags(kv, keys, count, results, Kv::unpin_many)?())
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_set_quota(kv: Handle<Kv>, bytes: u64) -> c_int {
    report(|| Ok(kv.get("kv")?.set_quota(Some(bytes).filter(|&bytes| bytes != u64::MAX))?))
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_flush(kv: Handle<Kv>) -> c_int {
    report(|| calls::flush(kv)?())
}
