//! How much of a heap clients may hold.
//!
//! Room that a client has been told of cannot be taken back, since a client that has stopped may go
//! on copying at any time. So all clients together get half of a heap, and the rest stays usable.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Heap;

/// Counts bytes that a client holds, until it is dropped.
pub struct Loan {
    heap: Arc<Heap>,
    bytes: usize,
}

impl Heap {
    pub fn loanable_bytes(&self) -> usize {
        (self.limit_bytes() / 2).saturating_sub(self.loaned_bytes.load(Relaxed))
    }

    pub fn try_loan(self: &Arc<Self>, bytes: usize) -> Option<Loan> {
        let add = |loaned: usize| Some(loaned + bytes).filter(|&all| all <= self.limit_bytes() / 2);
        self.loaned_bytes.fetch_update(Relaxed, Relaxed, add).ok()?;
        Some(Loan { heap: self.clone(), bytes })
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.heap.loaned_bytes.fetch_sub(self.bytes, Relaxed);
    }
}
