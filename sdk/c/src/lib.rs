//! `libtierio`, the C binding of the Rust SDK. `include/tierio.h` is its reference, and states what
//! each function needs of its caller.
//!
//! Raw pointers arrive as the wrapper types of `arguments`, which check and copy them. `calls`
//! turns those into a closure, which the blocking function runs at once and its `submit` twin hands
//! to a queue. `status` turns errors and panics into status codes. Start with `tierio_kv_put`
//! below.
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
    Array, CBuffer, CKey, CText, ConnectOptions, HandlePtr, OutPtr, Owned, PutFields, SizedOptions,
};
use status::{CError, report};

#[unsafe(no_mangle)]
extern "C" fn tierio_last_error() -> *const c_char {
    status::last_error()
}

#[unsafe(no_mangle)]
extern "C" fn tierio_connect(
    options: SizedOptions<ConnectOptions>,
    node: OutPtr<Owned<Node>>,
) -> c_int {
    report(|| node.fill("node", || Ok(Owned::new(Node::connect(options.read()?.resolve()?)?))))
}

#[unsafe(no_mangle)]
extern "C" fn tierio_disconnect(_node: Owned<Node>) {}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_open(node: HandlePtr<Node>, name: CText, kv: OutPtr<Owned<Kv>>) -> c_int {
    open_kv(node, name, kv, std::convert::identity)
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_open_immutable(
    node: HandlePtr<Node>,
    name: CText,
    kv: OutPtr<Owned<Kv>>,
) -> c_int {
    open_kv(node, name, kv, Kv::immutable)
}

fn open_kv(
    node: HandlePtr<Node>,
    name: CText,
    kv: OutPtr<Owned<Kv>>,
    adapt: fn(Kv) -> Kv,
) -> c_int {
    report(|| {
        let name = name.read().ok_or_else(|| CError::null("name"))?;
        let name = name.to_str().ok_or_else(|| CError::invalid("the name is not UTF-8"))?;
        kv.fill("kv", || Ok(Owned::new(adapt(node.get("node")?.kv(name)?))))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_close(_kv: Owned<Kv>) {}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_put(
    kv: HandlePtr<Kv>,
    keys: Array<CKey>,
    values: Array<CBuffer>,
    count: usize,
    options: SizedOptions<PutFields>,
    results: OutPtr<i64>,
) -> c_int {
    report(|| calls::put(kv, keys, values, count, options, results)?())
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_get(
    kv: HandlePtr<Kv>,
    keys: Array<CKey>,
    buffers: Array<CBuffer>,
    offsets: Array<usize>,
    count: usize,
    lengths: OutPtr<i64>,
) -> c_int {
    report(|| calls::get(kv, keys, buffers, offsets, count, lengths, false)?())
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_get_direct(
    kv: HandlePtr<Kv>,
    keys: Array<CKey>,
    buffers: Array<CBuffer>,
    offsets: Array<usize>,
    count: usize,
    lengths: OutPtr<i64>,
) -> c_int {
    report(|| calls::get(kv, keys, buffers, offsets, count, lengths, true)?())
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_lookup(
    kv: HandlePtr<Kv>,
    keys: Array<CKey>,
    count: usize,
    lengths: OutPtr<i64>,
) -> c_int {
    report(|| calls::lookup(kv, keys, count, lengths)?())
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_longest_prefix(
    kv: HandlePtr<Kv>,
    keys: Array<CKey>,
    count: usize,
    found: OutPtr<usize>,
) -> c_int {
    report(|| calls::longest_prefix(kv, keys, count, found)?())
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_delete(
    kv: HandlePtr<Kv>,
    keys: Array<CKey>,
    count: usize,
    results: OutPtr<i64>,
) -> c_int {
    report(|| calls::flags(kv, keys, count, results, Kv::delete_many)?())
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_pin(
    kv: HandlePtr<Kv>,
    keys: Array<CKey>,
    count: usize,
    results: OutPtr<i64>,
) -> c_int {
    report(|| calls::flags(kv, keys, count, results, Kv::pin_many)?())
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_unpin(
    kv: HandlePtr<Kv>,
    keys: Array<CKey>,
    count: usize,
    results: OutPtr<i64>,
) -> c_int {
    report(|| calls::flags(kv, keys, count, results, Kv::unpin_many)?())
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_clear(kv: HandlePtr<Kv>) -> c_int {
    report(|| Ok(kv.get("kv")?.clear()?))
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_set_quota(kv: HandlePtr<Kv>, bytes: u64) -> c_int {
    report(|| Ok(kv.get("kv")?.set_quota(Some(bytes).filter(|&bytes| bytes != u64::MAX))?))
}

#[unsafe(no_mangle)]
extern "C" fn tierio_kv_flush(kv: HandlePtr<Kv>) -> c_int {
    report(|| calls::flush(kv)?())
}
