//! What a stage can be filled from.

use async_trait::async_trait;
use tierio_files::{Lendable, Piece, Reader};
use tierio_types::error::Result;

/// Bytes that can be copied into a [`crate::Stage`].
#[async_trait]
pub trait Content: Send + Sync {
    fn size(&self) -> u64;

    /// All `len` bytes at `offset`, or as many as there are.
    async fn read(&self, offset: u64, len: usize) -> Result<Vec<Piece>>;

    /// The bytes in a form that a client can fetch by itself, if there is one.
    fn lendable(&self) -> Option<Lendable> {
        None
    }
}

#[async_trait]
impl Content for Reader {
    fn size(&self) -> u64 {
        self.object().size
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<Piece>> {
        Reader::read(self, offset, len).await
    }
}
