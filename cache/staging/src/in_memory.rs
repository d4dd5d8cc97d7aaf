//! A staged file in KV's heap, where it can become a value without a copy.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustix::io::Errno;
use tierio_io::arena::{Draft, MAX_BUFFER_BYTES, MAX_SMALL_BYTES, PAGE_BYTES, Runs};
use tierio_types::error::{Error, Result};

use super::StagingArea;

/// Counts memory that open files keep from the cache.
pub struct HeldMemory {
    staging: Arc<StagingArea>,
    bytes: usize,
}

impl HeldMemory {
    pub fn new(staging: Arc<StagingArea>, bytes: usize) -> Self {
        staging.held_bytes.fetch_add(bytes, Ordering::Relaxed);
        Self { staging, bytes }
    }
}

impl Drop for HeldMemory {
    fn drop(&mut self) {
        self.staging.held_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

pub struct InMemory {
    room: Option<Draft>,
    /// How much of the room has been written. The rest holds others' old bytes, and reads as zeros.
    filled: usize,
    held: HeldMemory,
}

fn no_memory() -> Error {
    Error::refused(Errno::NOSPC, "memory is full of files that are open or kept; raise --memory")
}

impl InMemory {
    pub fn new(staging: Arc<StagingArea>) -> Self {
        Self { room: None, filled: 0, held: HeldMemory::new(staging, 0) }
    }

    pub fn room_bytes(&self) -> usize {
        self.room.as_ref().map_or(0, Draft::bytes)
    }

    pub fn runs(&self) -> Runs {
        self.room.as_ref().map(Draft::runs).unwrap_or_default()
    }

    pub fn filled_bytes(&self) -> usize {
        self.filled
    }

    pub fn filled(&self) -> impl Iterator<Item = &[u8]> {
        self.room.iter().flat_map(|room| room.chunks(0..self.filled))
    }

    pub async fn make_room(&mut self, end: usize) -> Result<()> {
        let staging = self.held.staging.clone();
        let missing = end.saturating_sub(self.room_bytes()).next_multiple_of(PAGE_BYTES);
        if missing == 0 {
            return Ok(());
        }
        let free_bytes = staging.memory_bytes().saturating_sub(staging.held_bytes());
        if missing > free_bytes {
            return Err(no_memory());
        }
        // Doubling keeps a file that is written in small pieces from lying in as many.
        let bytes = missing.max(self.room_bytes().min(MAX_BUFFER_BYTES).min(free_bytes / 2));
        let more = staging.kv.allocate(bytes.next_multiple_of(PAGE_BYTES)).await;
        let more = more.ok_or_else(no_memory)?;
        match &mut self.room {
            Some(room) => room.append(more),
            None => self.room = Some(more),
        }
        self.held = HeldMemory::new(staging, self.room_bytes());
        Ok(())
    }

    /// The caller must have made room first.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        let Some(room) = &mut self.room else { return };
        room.chunks_mut(self.filled.min(offset)..offset).for_each(|gap| gap.fill(0));
        room.write_at(offset, bytes);
        self.filled = self.filled.max(offset + bytes.len());
    }

    pub fn read(&self, range: Range<usize>) -> Vec<u8> {
        let (mut bytes, filled) = (Vec::with_capacity(range.len()), range.end.min(self.filled));
        let chunks = self.room.iter().flat_map(|room| room.chunks(range.start..filled));
        chunks.for_each(|chunk| bytes.extend_from_slice(chunk));
        bytes.resize(range.len(), 0);
        bytes
    }

    pub fn clear(&mut self, range: Range<usize>) {
        let range = range.start..range.end.min(self.filled);
        self.room
            .iter_mut()
            .flat_map(|room| room.chunks_mut(range.clone()))
            .for_each(|c| c.fill(0));
    }

    pub fn cut(&mut self, size: usize) {
        self.filled = self.filled.min(size);
        let kept_bytes = self.room_bytes().min(size.next_multiple_of(PAGE_BYTES));
        self.room.take_if(|_| kept_bytes == 0);
        self.room.iter_mut().for_each(|room| room.truncate(kept_bytes));
        self.held = HeldMemory::new(self.held.staging.clone(), kept_bytes);
    }

    /// Turns the file into a value. After a failure the bytes are still here.
    pub async fn take_value(&mut self, size: usize) -> Result<Draft> {
        if size <= MAX_SMALL_BYTES {
            let mut value = self.take_room(size).await?;
            value.write_at(0, &self.read(0..size));
            return Ok(value);
        }
        self.make_room(size).await?;
        self.write(size, &[]);
        self.take_room(size).await
    }

    /// Takes room for a value of `size`, whose unwritten part holds others' old bytes. A small
    /// value gets new room.
    pub async fn take_room(&mut self, size: usize) -> Result<Draft> {
        if size <= MAX_SMALL_BYTES {
            return self.held.staging.kv.allocate(size).await.ok_or_else(no_memory);
        }
        self.make_room(size).await?;
        let mut room = self.room.take().ok_or_else(no_memory)?;
        room.truncate(size);
        Ok(room)
    }
}
