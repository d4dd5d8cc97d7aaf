//! The hashes of KV's names. They are on the disk and place keys in the pool, so none may ever
//! change.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub fn seed_of(namespace: &str) -> u64 {
    xxh3_64(namespace.as_bytes())
}

pub fn fingerprint(seed: u64, key: &[u8]) -> u64 {
    xxh3_64_with_seed(key, seed)
}

pub fn fingerprint_in(namespace: &str, key: &[u8]) -> u64 {
    fingerprint(seed_of(namespace), key)
}

/// Stands for every key of the namespace, since no key is empty. No namespace is empty either, so
/// that of `""` stands for all keys.
pub fn fingerprint_of_namespace(namespace: &str) -> u64 {
    fingerprint_in(namespace, b"")
}
