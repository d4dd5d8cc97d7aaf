//! A commit, from its laying out until what it wrote can count. Several may be under way.

use std::io;

use futures::FutureExt;
use futures::future::BoxFuture;
use tierio_index::KeyIndex;
use tierio_store::extents::{
    Checksums, Commit, DIRECTORY, DeviceId, Extents, Full, RecordAt, SegmentId, Stream, device_of,
};

use super::{Allocator, Disk};

pub type Placed = Result<(RecordAt, Extents), Full>;

/// What a commit holds, which decides the stream of the log that it goes to.
#[derive(Clone, Copy, PartialEq)]
pub enum WriteClass {
    Values,
    Blocks,
    /// Values that move to make room, among the devices where they are.
    Survivors,
    /// Values that come from other devices.
    Migrants,
}

impl WriteClass {
    pub fn stream(self) -> Stream {
        match self {
            Self::Values => Stream::Values,
            Self::Blocks => Stream::Files,
            Self::Survivors | Self::Migrants => Stream::Survivors,
        }
    }
}

/// A commit that has been laid out. It keeps its segments from being reclaimed, and so must be
/// written and settled whatever happens.
#[must_use]
pub struct PendingCommit {
    placed: Vec<Placed>,
    segments: Vec<SegmentId>,
    writing: BoxFuture<'static, io::Result<Checksums>>,
    counted_bytes: usize,
}

#[must_use]
pub struct WrittenCommit {
    pub placed: io::Result<Vec<Placed>>,
    segments: Vec<SegmentId>,
}

impl PendingCommit {
    pub async fn write(mut self, disk: &Disk) -> WrittenCommit {
        let extents = self.placed.iter_mut().flatten().map(|(_, extents)| extents);
        let outcome = self.writing.await.map(|checksums| checksums.fill(extents));
        disk.written_bytes.add(if outcome.is_ok() { self.counted_bytes } else { 0 });
        WrittenCommit { placed: outcome.map(|()| self.placed), segments: self.segments }
    }
}

impl WrittenCommit {
    pub fn devices(&self) -> Vec<DeviceId> {
        let mut devices: Vec<_> = self.segments.iter().copied().map(device_of).collect();
        devices.sort_unstable();
        devices.dedup();
        devices
    }

    /// The records count only once the caller has made them live, under this same lock.
    pub fn settle(self, index: &mut KeyIndex, disk: &Disk) -> io::Result<Vec<Placed>> {
        self.segments
            .iter()
            .for_each(|&segment| index.placements_mut().segments_mut().release(segment));
        disk.underway.send_modify(|count| *count -= 1);
        // The keys of a device that has been set aside may have been taken out already.
        let devices = self.devices();
        for &device in devices.iter().filter(|&&device| device != DIRECTORY) {
            disk.store.device(device).ok_or(io::ErrorKind::NotFound)?.attachment()?;
        }
        if !disk.losses.read(|losses| devices.iter().all(|it| losses.written_devices.contains(it)))
        {
            disk.losses.change(|losses| losses.written_devices.extend(devices));
        }
        self.placed
    }
}

impl Allocator<'_> {
    /// Gives room in the log to what `fill` adds.
    pub fn lay_out(
        &mut self,
        group: &[DeviceId],
        class: WriteClass,
        fill: impl FnOnce(&mut Commit<'_>) -> Vec<Placed>,
    ) -> PendingCommit {
        let disk = self.disk;
        let sequence = disk.store.ledger.bitmap().next_sequence();
        let mut commit = Commit::new(self.log(), group, class.stream(), sequence);
        let placed = fill(&mut commit);
        let writes = commit.finish();
        let mut index = disk.index();
        for &(segment, head) in &writes.heads {
            index.placements_mut().segments_mut().add(segment);
            index.placements_mut().segments_mut().hold(segment);
            disk.store.ledger.bitmap().set_head(segment, head);
        }
        drop(index);
        disk.underway.send_modify(|count| *count += 1);
        PendingCommit {
            placed,
            segments: writes.heads.iter().map(|&(segment, _)| segment).collect(),
            counted_bytes: if class == WriteClass::Blocks { 0 } else { writes.bytes() },
            writing: disk.store.write(writes, class == WriteClass::Survivors).boxed(),
        }
    }
}
