//! The functions of UBS-IO's KV library, as MemCache and Mooncake call them.
//!
//! # Safety
//! Each pointer is null, or leads to as much as its count or length says. Keys end in a zero.
#![allow(unsafe_code, non_snake_case)]

mod arguments;
mod config;
mod events;
mod known;
mod scan;
mod status;
mod store;

use std::ffi::{c_char, c_void};
use std::ptr::{from_mut, null};

use arguments::{KeyStat, Keys, buffers, buffers_mut, check_count, fill};
use events::{Callback, Listener};
use scan::{Item, Page};
use status::{ERROR, INVALID, NOT_FOUND, OK, Status, guard, say};
use store::Store;

type Key = *const c_char;

/// A call on one key has that key's result as its own.
fn alone(batch: impl FnOnce(*mut Status) -> Status) -> Status {
    let mut result = ERROR;
    match batch(from_mut(&mut result)) {
        OK => result,
        failure => failure,
    }
}

/// All devices of a machine share its node.
#[unsafe(no_mangle)]
extern "C" fn UbsioKvCacheInit(device: i32) -> Status {
    guard(|| if device < -1 { Err(INVALID) } else { Store::open() })
}

#[unsafe(no_mangle)]
extern "C" fn UbsioKvCacheExit() {
    guard(|| {
        Store::close();
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn UbsioKvCacheRegisterMetaEventCallback(
    callback: Option<Callback>,
    context: *mut c_void,
) -> Status {
    guard(|| {
        Store::set_listener(callback.map(|callback| Listener { callback, context }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn UbsioKvCacheBatchPut(
    keys: Keys,
    count: u32,
    values: *const *mut c_void,
    lengths: *const usize,
    results: *mut Status,
    _flags: u32,
) -> Status {
    // SAFETY: as the caller promises.
    guard(|| unsafe {
        let (keys, values) = (keys.read(count)?, buffers(values, lengths, count)?);
        fill(results, || Ok(Store::get()?.put(&keys, &values)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn UbsioKvCacheBatchGet(
    keys: Keys,
    count: u32,
    places: *const *mut c_void,
    lengths: *const usize,
    results: *mut Status,
    _flags: u32,
) -> Status {
    // SAFETY: as the caller promises.
    guard(|| unsafe {
        let (keys, mut places) = (keys.read(count)?, buffers_mut(places, lengths, count)?);
        fill(results, || Ok(Store::get()?.read(&keys, &mut places)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn UbsioKvCacheBatchExist(
    keys: Keys,
    count: u32,
    results: *mut bool,
    _flags: u32,
) -> Status {
    // SAFETY: as the caller promises.
    guard(|| unsafe {
        let keys = keys.read(count)?;
        fill(results, || Ok(Store::get()?.lengths(&keys).iter().map(Option::is_some).collect()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn UbsioKvCacheBatchDelete(
    keys: Keys,
    count: u32,
    results: *mut Status,
    _flags: u32,
) -> Status {
    // SAFETY: as the caller promises.
    guard(|| unsafe {
        let keys = keys.read(count)?;
        fill(results, || Ok(vec![Store::get()?.delete(&keys); keys.len()]))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn UbsioKvCacheBatchGetLength(
    keys: Keys,
    count: u32,
    lengths: *mut usize,
    results: *mut Status,
    _flags: u32,
) -> Status {
    // SAFETY: as the caller promises.
    guard(|| unsafe {
        let keys = keys.read(count)?;
        fill(results, || {
            let found = Store::get()?.lengths(&keys);
            fill(lengths, || Ok(found.iter().map(|len| len.unwrap_or(0)).collect()))?;
            // UBS-IO has no "not found" for these two calls.
            Ok(found.iter().map(|len| len.map_or(ERROR, |_| OK)).collect())
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn UbsioKvCacheBatchStat(
    keys: Keys,
    count: u32,
    stats: *mut KeyStat,
    _flags: u32,
) -> Status {
    let stat = |(key, len): (&&[u8], Option<usize>)| match len.map(u32::try_from) {
        Some(Ok(size)) => KeyStat::new(key, size, OK),
        Some(Err(_)) => KeyStat::new(key, 0, ERROR),
        None => KeyStat::new(key, 0, NOT_FOUND),
    };
    // SAFETY: as the caller promises.
    guard(|| unsafe {
        let keys = keys.read(count)?;
        fill(stats, || Ok(keys.iter().zip(Store::get()?.lengths(&keys)).map(stat).collect()))
    })
}

/// The caller has the page until it frees it, or until `Exit`.
#[unsafe(no_mangle)]
unsafe extern "C" fn UbsioKvCacheScanKey(
    items: *mut *const Item,
    count: *mut u64,
    has_more: *mut bool,
) -> Status {
    guard(|| {
        check_count(items, 1).and(check_count(count, 1)).and(check_count(has_more, 1))?;
        let outcome = Store::get().and_then(|store| store.scan());
        let page = outcome.as_ref().unwrap_or(&Page::EMPTY);
        // SAFETY: as the caller promises.
        unsafe { (*items, *count, *has_more) = (page.items, page.count, page.has_more) };
        outcome.map(drop)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn UbsioKvCacheFreeScanKeyResult(items: *mut *const Item) {
    guard(|| {
        // SAFETY: as the caller promises.
        let page = if items.is_null() { null() } else { unsafe { items.replace(null()) } };
        if !page.is_null() {
            Store::get()?.free_page(page);
        }
        Ok(())
    });
}

/// Callers own their buffers, so there is nothing to free.
#[unsafe(no_mangle)]
extern "C" fn UbsioKvCacheBatchFree(buffers: *const *mut c_void, count: u32) -> Status {
    guard(|| check_count(buffers, count).map(drop))
}

/// Callers need the symbol. Its arguments differ between UBS-IO's releases, so none is read.
#[unsafe(no_mangle)]
extern "C" fn UbsioKvCacheBatchGetDirect() -> Status {
    say("UbsioKvCacheBatchGetDirect is not supported; use UbsioKvCacheBatchGet");
    ERROR
}

#[unsafe(no_mangle)]
unsafe extern "C" fn UbsioKvCachePut(
    key: Key,
    value: *mut c_void,
    len: usize,
    flags: u32,
) -> Status {
    // SAFETY: as the caller promises.
    alone(|result| unsafe { UbsioKvCacheBatchPut(Keys::one(&key), 1, &value, &len, result, flags) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn UbsioKvCacheGet(
    key: Key,
    place: *mut c_void,
    len: usize,
    flags: u32,
) -> Status {
    // SAFETY: as the caller promises.
    alone(|result| unsafe { UbsioKvCacheBatchGet(Keys::one(&key), 1, &place, &len, result, flags) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn UbsioKvCacheExist(key: Key, flags: u32) -> bool {
    let mut exists = false;
    // SAFETY: as the caller promises.
    unsafe { UbsioKvCacheBatchExist(Keys::one(&key), 1, &raw mut exists, flags) };
    exists
}

#[unsafe(no_mangle)]
unsafe extern "C" fn UbsioKvCacheDelete(key: Key, flags: u32) -> Status {
    // SAFETY: as the caller promises.
    alone(|result| unsafe { UbsioKvCacheBatchDelete(Keys::one(&key), 1, result, flags) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn UbsioKvCacheGetLength(key: Key, len: *mut usize, flags: u32) -> Status {
    // SAFETY: as the caller promises.
    alone(|result| unsafe { UbsioKvCacheBatchGetLength(Keys::one(&key), 1, len, result, flags) })
}
