//! Direct storage on one node, through the Rust and C SDKs. That from a pool is in `pool::direct`.

mod faults;
mod files;
mod values;
mod writes;

use std::ops::{Deref, DerefMut, Range};
use std::path::Path;

use tierio_sdk::File;

use crate::support::*;

pub const PAGE: usize = 4096;

/// Room whose address is at `phase` in a page.
pub struct Room(Vec<u8>, Range<usize>);

impl Room {
    pub fn new(len: usize, phase: usize) -> Self {
        let memory = vec![0; len + 2 * PAGE];
        let start = memory.as_ptr().align_offset(PAGE) + phase % PAGE;
        Self(memory, start..start + len)
    }
}

impl Deref for Room {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0[self.1.clone()]
    }
}

impl DerefMut for Room {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0[self.1.clone()]
    }
}

/// Counts once the node has the reports of all calls so far, which it is not waited for to take.
#[track_caller]
pub fn await_direct(world: &World, field: &str, bytes: usize) {
    let counted = || world.stat(&format!("/direct/{field}"));
    eventually(field, || counted() >= bytes);
    assert_eq!(counted(), bytes, "{field}");
}

#[track_caller]
fn assert_reads_whole(file: &File, bytes: &[u8]) {
    let mut room = Room::new(bytes.len() + 9, 0);
    assert_eq!(file.read_into(&mut *room, 0).unwrap(), bytes.len());
    assert!(room[..bytes.len()] == *bytes && room[bytes.len()..] == [0; 9]);
}

/// Batches of ranges of any size and alignment, which overlap, are in two parts and pass the end.
#[track_caller]
fn assert_reads_any_range(path: &Path, bytes: &[u8]) {
    let (file, mut rng) = (File::open(path).unwrap(), fastrand::Rng::with_seed(1));
    assert_eq!(file.size(), bytes.len() as u64);
    for _ in 0..12 {
        let mut wish = || {
            let (offset, most) =
                (rng.usize(..bytes.len() + 100), [10, 3 * PAGE, 3 * MIB][rng.usize(..3)]);
            (offset, Room::new(rng.usize(..most), if rng.bool() { offset } else { rng.usize(..) }))
        };
        let mut wishes: Vec<_> = (0..8).map(|_| wish()).collect();
        let offsets: Vec<_> = wishes.iter().map(|(offset, _)| *offset as u64).collect();
        let mut sinks: Vec<_> = (wishes.iter_mut())
            .map(|(_, room)| {
                let middle = room.len() / 3;
                <[_; 2]>::from(room.split_at_mut(middle)).map(std::io::IoSliceMut::new)
            })
            .collect();
        let counts = file.read_many_into(&mut sinks, &offsets).unwrap();
        for ((offset, room), count) in wishes.iter().zip(counts) {
            let expected = &bytes[bytes.len().min(*offset)..bytes.len().min(offset + room.len())];
            assert!(room[..count] == *expected && room[count..].iter().all(|&byte| byte == 0));
        }
    }
}

/// A mount of the bucket whose file `f` is on the disk and nowhere else.
fn on_disk(len: usize, options: &[&str]) -> (World, Bucket, std::sync::Arc<Vec<u8>>) {
    let (world, bucket) = World::with_bucket();
    let bytes = bucket.put("f", len);
    world.mount("s3://b", options);
    world.run(&["warm", "mnt/f"]);
    (world, bucket, bytes)
}
