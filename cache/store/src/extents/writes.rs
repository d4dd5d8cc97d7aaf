//! What a commit has to write, and writing it.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use futures::future::{join, join_all};
use tierio_io::arena::MAX_BUFFER_BYTES;
use tierio_io::disk::Pages;

use super::ExtentStore;
use super::contents::{Checksums, NewExtent, WriteContent};
use super::device::Device;
use super::format::{DIRECTORY, DeviceId, SegmentId};
use super::log::Stream;
use super::queue::QueuedIo;
use super::sectors::SegmentHead;

pub const MAX_WRITE_BYTES: usize = MAX_BUFFER_BYTES;

/// Where a write goes.
struct WriteTarget {
    device: Arc<Device>,
    stream: Stream,
    position: u64,
}

impl WriteTarget {
    fn queue(&self, bytes: usize) -> QueuedIo {
        self.device.meter.charge_today(bytes);
        QueuedIo::new(self.device.clone(), bytes)
    }

    async fn write_copy(&self, bytes: &[u8]) -> io::Result<()> {
        let write = async |(position, chunk): (u64, &[u8])| {
            let mut buffer = self.device.scratch_buffer(chunk.len()).await?;
            buffer.copy_from_slice(chunk);
            buffer.clear_padding();
            self.device.write(position, Arc::new(buffer).into(), self.stream).await
        };
        let chunks = (self.position..).step_by(MAX_WRITE_BYTES).zip(bytes.chunks(MAX_WRITE_BYTES));
        let mut writes = Vec::new();
        for chunk in chunks {
            writes.push(write(chunk));
        }
        join_all(writes).await.into_iter().collect()
    }
}

#[derive(Default)]
pub struct Writes {
    /// The heads that the segments have after the commit.
    pub heads: Vec<(SegmentId, SegmentHead)>,
    pub(super) new_extents: Vec<NewExtent>,
    /// The bytes of data for each device, without padding and records.
    data_bytes: BTreeMap<DeviceId, usize>,
    in_place: Vec<(WriteTarget, Pages)>,
    copied: Vec<(WriteTarget, WriteContent)>,
}

impl Writes {
    pub(super) fn note_data(&mut self, device: DeviceId, bytes: usize) {
        *self.data_bytes.entry(device).or_default() += bytes;
    }

    pub(super) fn data_bytes_on(&self, device: DeviceId) -> usize {
        self.data_bytes.get(&device).copied().unwrap_or(0)
    }

    fn all(&self) -> impl Iterator<Item = (&WriteTarget, usize)> {
        let in_place = self.in_place.iter().map(|(target, pages)| (target, pages.bytes()));
        in_place.chain(self.copied.iter().map(|(target, content)| (target, content.bytes())))
    }

    pub fn bytes(&self) -> usize {
        self.all().map(|(_, bytes)| bytes).sum()
    }

    pub(super) fn add_content(
        &mut self,
        device: &Arc<Device>,
        stream: Stream,
        position: u64,
        content: WriteContent,
    ) {
        if content.bytes() > 0 {
            self.copied.push((WriteTarget { device: device.clone(), stream, position }, content));
        }
    }

    /// The write to add `len` bytes at `position` to. Adjacent pages share one write.
    pub(super) fn pages_at(
        &mut self,
        device: &Arc<Device>,
        stream: Stream,
        position: u64,
        len: usize,
    ) -> &mut Pages {
        let is_next = self.in_place.last().is_some_and(|(last, pages)| {
            let bytes = pages.bytes();
            (last.device.number, last.position + bytes as u64) == (device.number, position)
                && bytes + len <= MAX_WRITE_BYTES
        });
        if !is_next {
            let target = WriteTarget { device: device.clone(), stream, position };
            self.in_place.push((target, Pages::default()));
        }
        &mut self.in_place.last_mut().expect("there is one now").1
    }
}

impl ExtentStore {
    /// Writes a commit. Its devices count as busy at once, so that the next commit can go
    /// elsewhere. `is_rewrite` says that the data was already on devices of this class.
    pub fn write(
        self: &Arc<Self>,
        mut writes: Writes,
        is_rewrite: bool,
    ) -> impl Future<Output = io::Result<Checksums>> + use<> {
        let directory = writes.all().map(|one| &one.0.device).find(|one| one.number == DIRECTORY);
        let directory = directory.cloned();
        if let Some(directory) = directory.as_ref().filter(|_| !self.has_label()) {
            writes.add_content(
                directory,
                Stream::Values,
                0,
                WriteContent::Ready(super::format::label()),
            );
        }
        let mut queued = Vec::from_iter(writes.all().map(|(target, bytes)| target.queue(bytes)));
        let queued_copies = queued.split_off(writes.in_place.len());
        let (this, Writes { new_extents, data_bytes, in_place, copied, .. }) =
            (self.clone(), writes);
        async move {
            let mut writing = Vec::new();
            for ((WriteTarget { device, stream, position }, pages), queued) in
                in_place.into_iter().zip(queued)
            {
                writing
                    .push(async move { (device.write(position, pages, stream).await, queued).0 });
            }
            let copying = async move {
                // This reads every byte, and other clients' requests must not wait for that.
                let (summed, made) = tokio::task::block_in_place(|| {
                    let summed = Checksums::of(&new_extents);
                    let make = |(target, content): (WriteTarget, WriteContent)| {
                        (target, content.make(&new_extents, &summed))
                    };
                    let made = Vec::from_iter(copied.into_iter().map(make));
                    (summed, made)
                });
                drop(new_extents);
                let mut writing = Vec::new();
                for ((target, bytes), queued) in made.into_iter().zip(queued_copies) {
                    writing.push(async move { (target.write_copy(&bytes).await, queued).0 });
                }
                (summed, join_all(writing).await)
            };
            // A late write must not hit a segment's next use. So one that fails stops no other half
            // way, and while one hangs none is begun.
            let (in_place, (summed, copied)) = join(join_all(writing), copying).await;
            in_place.into_iter().chain(copied).collect::<io::Result<()>>()?;
            for (device, bytes) in data_bytes {
                let Some(device) = this.device(device) else { continue };
                let meter = &device.meter;
                if is_rewrite { &meter.rewritten_bytes } else { &meter.stored_bytes }.add(bytes);
            }
            if directory.is_some() {
                this.note_directory_written();
            }
            Ok(summed)
        }
    }
}
