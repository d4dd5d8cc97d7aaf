//! What is known of one key. There are millions, so every byte of it counts.

use std::sync::LazyLock;
use std::time::Duration;

use tierio_io::arena::Stored;
use tierio_policy::{Group, Slot};
use tierio_types::clock::{Instant, now_ms};

use crate::keys::KeyAt;
use crate::residents::Residence;

/// A lookup holds a key for at least this many seconds, and less than one more.
pub const HOLD_SECONDS: u32 = 5;
/// Files do not displace a key that was read this recently.
const HOT_SECONDS: u32 = 3600;
const NEVER_MS: u64 = (1 << 48) - 1;

/// The time of one request.
#[derive(Clone, Copy)]
pub struct Now {
    /// Milliseconds since 1970, by the calendar, since a TTL runs on while the node is down.
    pub epoch_ms: u64,
    /// Seconds since the first request, which never go back.
    pub seconds: u32,
}

impl Now {
    pub fn read() -> Self {
        static START: LazyLock<Instant> = LazyLock::new(|| std::time::Instant::now().into());
        Self {
            epoch_ms: now_ms(),
            seconds: START.elapsed().as_secs().try_into().unwrap_or(u32::MAX),
        }
    }

    pub fn epoch_ms_after(self, ttl: Duration) -> u64 {
        let ttl_ms = ttl.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX);
        self.epoch_ms.saturating_add(ttl_ms)
    }
}

#[derive(Clone, Copy)]
pub enum Flag {
    /// The key has been read or looked up, at `read_at`.
    WasRead = 1,
    /// The key has been looked up, and its value has not been got since.
    Held = 2,
    /// The policy was told to pass the key over, since it is held.
    SetAside = 4,
    ReadSinceWritten = 8,
    Pinned = 16,
    Orphan = 32,
    /// The entry is a block of a file, which the policy does not know.
    Block = 64,
    ReadFromCapacity = 128,
}

#[derive(Default)]
pub struct KeyEntry {
    /// A free slot has an empty key.
    pub(crate) key: KeyAt,
    pub(crate) memory: Option<Stored>,
    len: u32,
    /// The list of values in memory that the entry is in, and its neighbours there.
    pub(crate) residence: Option<Residence>,
    pub(crate) older: Slot,
    pub(crate) newer: Slot,
    pub namespace: Group,
    /// Zero stands for no expiry.
    expires_at_ms: [u8; 6],
    read_at: u32,
    flags: u8,
}

const _: () = assert!(size_of::<KeyEntry>() == 40);

impl KeyEntry {
    pub(crate) fn new(namespace: Group, key: KeyAt) -> Self {
        Self { namespace, key, ..Self::default() }
    }

    pub fn is_free(&self) -> bool {
        self.key.len() == 0
    }

    pub fn is_block(&self) -> bool {
        self.is(Flag::Block)
    }

    pub fn is_in_memory(&self) -> bool {
        self.memory.is_some()
    }

    /// The length of the value.
    #[expect(clippy::len_without_is_empty, reason = "an entry is free, or has a value")]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    pub(crate) fn set_len(&mut self, len: usize) {
        self.len = len.try_into().expect("values are at most 2 GiB");
    }

    pub fn expires_at_ms(&self) -> Option<u64> {
        let [a, b, c, d, e, f] = self.expires_at_ms;
        Some(u64::from_le_bytes([a, b, c, d, e, f, 0, 0])).filter(|&at| at != 0)
    }

    pub(crate) fn set_expiry(&mut self, at_ms: Option<u64>) {
        let [low @ .., _, _] = at_ms.map_or(0, |at| at.clamp(1, NEVER_MS)).to_le_bytes();
        self.expires_at_ms = low;
    }

    pub fn has_expired(&self, now: Now) -> bool {
        self.expires_at_ms().is_some_and(|at| at <= now.epoch_ms)
    }

    pub fn is(&self, flag: Flag) -> bool {
        self.flags & flag as u8 != 0
    }

    pub(crate) fn set(&mut self, flag: Flag, is_set: bool) {
        self.flags = if is_set { self.flags | flag as u8 } else { self.flags & !(flag as u8) };
    }

    pub(crate) fn note_read(&mut self, now: Now) {
        self.read_at = now.seconds;
        self.set(Flag::WasRead, true);
        self.set(Flag::ReadSinceWritten, true);
    }

    fn unread_seconds(&self, now: Now) -> u32 {
        now.seconds.saturating_sub(self.read_at)
    }

    pub fn is_held(&self, now: Now) -> bool {
        self.is(Flag::Held) && !self.has_expired(now) && self.unread_seconds(now) <= HOLD_SECONDS
    }

    pub fn is_hot(&self, now: Now) -> bool {
        self.is(Flag::WasRead) && self.unread_seconds(now) <= HOT_SECONDS
    }
}
