//! The hashes of KV's names. They are on the disk and place keys in the pool, so none may ever
//! change.

use tierio_local::wire::tenant::split_stored_name;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// What a namespace adds to the fingerprints of its keys.
#[derive(Clone, Copy)]
pub enum Seed {
    Owner(u64),
    /// In a pool, a change voids whatever has its fingerprint. So a tenant gets a hash with which it
    /// cannot make a key that has the fingerprint of somebody else's.
    Tenant([u8; 32]),
}

impl Default for Seed {
    fn default() -> Self {
        Self::Owner(0)
    }
}

pub fn seed_of(namespace: &str) -> Seed {
    match split_stored_name(namespace).0 {
        Some(_) => Seed::Tenant(blake3::hash(namespace.as_bytes()).into()),
        None => Seed::Owner(xxh3_64(namespace.as_bytes())),
    }
}

pub fn fingerprint(seed: Seed, key: &[u8]) -> u64 {
    match seed {
        Seed::Owner(seed) => xxh3_64_with_seed(key, seed),
        Seed::Tenant(seed) => {
            let [a, b, c, d, e, f, g, h, ..] = *blake3::keyed_hash(&seed, key).as_bytes();
            u64::from_le_bytes([a, b, c, d, e, f, g, h])
        }
    }
}

pub fn fingerprint_in(namespace: &str, key: &[u8]) -> u64 {
    fingerprint(seed_of(namespace), key)
}

/// Stands for every key of the namespace, since no key is empty. No namespace is empty either, so
/// that of `""` stands for all keys.
pub fn fingerprint_of_namespace(namespace: &str) -> u64 {
    fingerprint_in(namespace, b"")
}

#[cfg(test)]
mod tests {
    use tierio_local::wire::tenant::stored_name;

    use super::*;

    /// The value is from BLAKE3's reference implementation.
    #[test]
    fn a_tenants_fingerprints_come_from_a_cryptographic_hash() {
        assert_eq!(fingerprint_in(&stored_name("a", "model"), b"key"), 0x620d_b3b1_2b2f_d1f9);
    }
}
