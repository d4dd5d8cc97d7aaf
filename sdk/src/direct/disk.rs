//! Reading the node's disk, or any file, from this process.

use std::collections::hash_map::{Entry, HashMap};
use std::fs::File;
use std::sync::{Arc, LazyLock, Mutex};

use tierio_io::arena::PAGE_BYTES;
use tierio_io::disk::scatter::{Part, Read, ReadTally, Reads, Scatter};
use tierio_io::{lock, to_usize};
use tierio_local::wire::direct::{BLOCK_BYTES, DirectRequest, Stretch};
use tierio_local::wire::kv::KvRequest;

use crate::per_process::PerProcess;
use crate::session::{NodeSession, SessionError, SessionResult, protocol_error};
use crate::{Error, Result};

/// How many readers are kept for reuse. Each holds up to 16 MiB of bounce buffers.
const MAX_IDLE_READERS: usize = 4;

static IDLE_READERS: LazyLock<PerProcess<Mutex<Vec<Scatter>>>> = LazyLock::new(PerProcess::new);

/// Returns once every read that `submit` pushes has ended.
pub fn read<'a, T>(submit: impl FnOnce(&mut Reads<'_, 'a>) -> T) -> Result<(T, ReadTally)> {
    let idle = IDLE_READERS.get();
    let scatter = lock(&idle).pop();
    let mut scatter = (scatter.map_or_else(Scatter::new, Ok))
        .map_err(|error| Error::unavailable(format!("cannot make bounce buffers: {error}")))?;
    let outcome = scatter.run(submit);
    let mut idle = lock(&idle);
    if idle.len() < MAX_IDLE_READERS {
        idle.push(scatter);
    }
    Ok(outcome)
}

/// The files that the node has lent during one call. Keeping one longer would keep its room on
/// the disk after its eviction.
#[derive(Default)]
pub struct LentFiles(HashMap<usize, Option<Arc<File>>>);

/// Gets a descriptor from the node, or `None` if this process has no room for another.
pub fn borrow(session: &mut NodeSession, number: usize) -> SessionResult<Option<File>> {
    session.send(&KvRequest::Direct(DirectRequest::Descriptor(number)))?;
    Ok(session.client.receive_descriptor()?.map(File::from))
}

impl LentFiles {
    /// Gets the descriptors that `stretches` need, and returns whether all arrived. Like any
    /// request, this releases the memory that the node has lent.
    pub fn fetch(
        &mut self,
        session: &mut NodeSession,
        stretches: &[Stretch],
    ) -> SessionResult<bool> {
        for &Stretch { descriptor, position, len, .. } in stretches {
            if len > BLOCK_BYTES - to_usize(position) % PAGE_BYTES {
                return Err(protocol_error::<SessionError>());
            }
            if let Entry::Vacant(place) = self.0.entry(descriptor) {
                place.insert(borrow(session, descriptor)?.map(Arc::new));
            }
        }
        Ok(stretches.iter().all(|stretch| self.0[&stretch.descriptor].is_some()))
    }

    /// Builds the read of a stretch whose descriptor has been fetched.
    pub fn read<'a>(&self, stretch: &Stretch, parts: Vec<Part<'a>>, tag: usize) -> Read<'a> {
        let &Stretch { descriptor, position, len, checksum } = stretch;
        let file = self.0[&descriptor].clone().expect("it has arrived");
        Read { file, position, len, checksum: Some(checksum), parts, tag }
    }
}
