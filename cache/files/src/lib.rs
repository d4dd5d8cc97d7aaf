//! Reading files: finding each block in the nearest tier, and fetching ahead of the reader.
//!
//! A node has one [`FileCache`]. It looks for a block in memory, then on the local disk, then in
//! the pool, and last at the origin. A block belongs to one version of a file, so it is never out
//! of date and all mounts can share it. What a mount has of its own is a [`View`]: an origin, the
//! credentials for it, and what its names mean. A view opens [`Reader`]s, which check that their
//! mount may read the file before they give out a byte.
//!
//! All who miss the same block share one fetch, and the module `prefetch` tries to see that nobody
//! misses. The pool is reached through [`PoolTier`], so nothing here knows of other nodes. Start
//! with [`Reader::read`], which leads to `FileCache::block`.

mod cache;
mod digests;
mod fetch;
mod file_tier;
mod in_flight_fetches;
mod lending;
mod load_log;
mod manage;
mod pool_tier;
mod prefetch;
mod reader;
mod verified;
mod view;

pub use cache::{FileCache, Verify};
pub use fetch::{BlockSource, Span};
pub use in_flight_fetches::Claim;
pub use lending::{BlockLender, Lendable, TenantBorrower};
pub use manage::{BlockSupply, Copying, Revision, Selection, Tally};
pub use pool_tier::{BlockSharing, ClaimedBlocks, PoolTier};
pub use reader::{Backing, Piece, Reader};
pub use tierio_origin::LayerNote;
pub use view::{Scope, View, ViewOpening, ViewRoot, ViewSettings, check_origin};
