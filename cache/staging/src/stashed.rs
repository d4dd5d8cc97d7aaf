//! Where the bytes of open files are, for the process that serves after this one.
//!
//! Every [`Stage`] and every open value has an entry in the stash. Bytes on the disk are simply left
//! there. Bytes in memory lie in the arena, which the supervisor holds, and the successor copies
//! them out. So an entry must stop naming a part of the arena before that is freed.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::MemfdFlags;
use serde::{Deserialize, Serialize};
use tierio_io::arena::{Run, Runs, slice_runs};
use tierio_io::stash::{Stash, StashEntry, Stashed};
use tierio_io::to_usize;
use tierio_types::error::{Error, Result};
use tierio_types::object::BLOCK_BYTES;

use super::{OWED, STAGED, Stage, StagingArea};

/// The entry's word with the file's size.
pub const SIZE: usize = 0;
/// The entry's word with how much of the runs has been written. The rest of the file is zeros.
pub const FILLED: usize = 1;

#[derive(Serialize, Deserialize)]
pub struct StashedBytes {
    pub id: u64,
    /// The arena and the runs in it, or `None` if the bytes are in a file in `writes`.
    pub in_memory: Option<(u64, Runs)>,
}

impl Stashed for StashedBytes {
    const KIND: [u8; 8] = *b"wr-bytes";
}

/// The filled part of `runs`, in pieces of at most a block.
fn pieces(runs: &[Run], filled_bytes: u64) -> impl Iterator<Item = Run> {
    slice_runs(runs, 0..to_usize(filled_bytes)).flat_map(|run| {
        let piece = move |offset| Run { offset, len: BLOCK_BYTES.min(run.range().end - offset) };
        run.range().step_by(BLOCK_BYTES).map(piece)
    })
}

fn read(arena: &File, piece: Run) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; piece.len];
    arena.read_exact_at(&mut bytes, piece.offset as u64).map(|()| bytes)
}

/// Copies what open files have in a predecessor's arena to the same offsets of a new, sparse one.
/// The old arena can then be freed or used again.
pub fn copy_open_bytes(stash: &Stash, arena_id: u64, arena: &File) -> io::Result<File> {
    let copy = File::from(rustix::fs::memfd_create("tierio-open-files", MemfdFlags::CLOEXEC)?);
    for (bytes, words) in stash.peek::<StashedBytes>() {
        let Some((_, runs)) = bytes.in_memory.filter(|(id, _)| *id == arena_id) else { continue };
        for piece in pieces(&runs, words[FILLED]) {
            copy.write_all_at(&read(arena, piece)?, piece.offset as u64)?;
        }
    }
    Ok(copy)
}

/// The sizes of the predecessor's stages, by their ids. A file may be longer, by a write that was
/// cut short, or shorter, by a hole at its end.
pub fn inherited_sizes(stash: &Stash) -> HashMap<u64, u64> {
    let all = stash.peek::<StashedBytes>().into_iter();
    all.map(|(bytes, words)| (bytes.id, words[SIZE])).collect()
}

/// What the predecessor's open files had, while the mounts take it up.
pub struct InheritedBytes {
    staging: Arc<StagingArea>,
    arenas: HashMap<u64, File>,
    by_id: HashMap<u64, (StashEntry, StashedBytes)>,
    resumed: parking_lot::Mutex<Vec<u64>>,
}

impl InheritedBytes {
    pub fn take(staging: Arc<StagingArea>, arenas: HashMap<u64, File>) -> Self {
        let mut all = staging.stash.take::<StashedBytes>();
        // The journal has taken up those that are owed.
        all.retain(|(_, bytes)| !staging.path_of(bytes.id, OWED).exists());
        let by_id = all.into_iter().map(|one| (one.1.id, one)).collect();
        Self { staging, arenas, by_id, resumed: Default::default() }
    }

    /// The stage with this id, or a copy of it in `empty` if it was in memory.
    pub async fn resume(&self, id: u64, mut empty: Stage) -> Result<Stage> {
        let gone = || Error::Invalid("its bytes were not kept".into());
        let (entry, bytes) = self.by_id.get(&id).ok_or_else(gone)?;
        let size = entry.word(SIZE);
        let Some((arena_id, runs)) = &bytes.in_memory else {
            File::options().write(true).open(self.staging.path_of(id, STAGED))?.set_len(size)?;
            self.resumed.lock().push(id);
            return Ok(Stage::found(&self.staging, id, STAGED, size, None));
        };
        empty.may_overdraw = true;
        for piece in pieces(runs, entry.word(FILLED).min(size)) {
            let arena = self.arenas.get(arena_id).ok_or_else(gone)?;
            empty.write(empty.size(), &read(arena, piece)?).await?;
        }
        empty.may_overdraw = false;
        empty.set_size(size).await.map(|()| empty)
    }
}

impl Drop for InheritedBytes {
    fn drop(&mut self) {
        self.resumed.get_mut().iter().for_each(|id| drop(self.by_id.remove(id)));
        for id in self.by_id.keys() {
            let _ = std::fs::remove_file(self.staging.path_of(*id, STAGED));
        }
    }
}
