//! Mirrors made of bytes that are on the disk already, so that what a mount wrote or renamed is not
//! fetched again.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;

use tierio_io::checksum::checksum;
use tierio_types::clock::now_ms;
use tierio_types::load::Load;
use tierio_types::object::{Object, ObjectId};

use super::files::Mirror;
use super::{Mirrors, format, is_small};

fn with_places(id: ObjectId, sums: &[u64]) -> Vec<u64> {
    let place = |(index, &sum)| if sum == 0 { 0 } else { format::with_place(id, index, sum) };
    sums.iter().enumerate().map(place).collect()
}

impl Mirrors {
    /// Moves the file at `data` into the cache, or leaves it. `sums` are of its blocks' bytes
    /// alone. Its room is still staged, and the caller gives that back next.
    pub async fn adopt(self: &Arc<Self>, object: Object, data: PathBuf, sums: &[u64]) {
        if object.size == 0 || !self.health.takes_writes() {
            return;
        }
        if is_small(&object) && !self.is_pinned(object.id) {
            let (mut buffer, sum) = (self.memory.allocate(object.block_len(0)).await, sums[0]);
            let reading = self.blocking(move |_| {
                File::open(data).ok()?.read_exact(&mut buffer).ok()?;
                buffer.clear_padding();
                (checksum(&[&buffer]) == sum).then(|| Arc::new(buffer))
            });
            if let Some(block) = reading.await {
                self.write(&object, 0, block, &Load::new(false)).await;
            }
        } else {
            let sums = with_places(object.id, sums);
            let adopting = self.blocking(move |this| {
                this.files.adopt(object, &data, &sums).map(|mirror| (mirror, sums))
            });
            self.enter(adopting.await, false, false).await;
        }
    }

    /// Gives the mirror of `old` to an object with the same bytes.
    pub async fn rename(self: &Arc<Self>, old: ObjectId, new: Object) {
        if let Some(block) = self.packed_bytes(old).await {
            self.forget_packed(old).await;
            self.write(&new, 0, block, &Load::new(false)).await;
        }
        let Some(record) = self.index.lock().remove(old) else { return };
        // Two locks of one file's pages would each take the other for a reader, and never end.
        if record.mirror.is_resident().await {
            let evicting = self.blocking(move |this| {
                this.files.remove(&record.mirror);
                record.pinned.then(|| this.pin_again(&new));
            });
            return evicting.await;
        }
        let sums = with_places(new.id, &with_places(old, &record.sums));
        let renaming = self.blocking(move |this| {
            this.files.hand_over(&record.mirror, new, &sums).map(|mirror| (mirror, sums))
        });
        self.enter(renaming.await, record.was_sealed, record.pinned).await;
    }

    async fn enter(
        self: &Arc<Self>,
        made: io::Result<(Arc<Mirror>, Vec<u64>)>,
        was_sealed: bool,
        pinned: bool,
    ) {
        let (mirror, sums) = match made {
            Ok(made) => made,
            Err(error) => return self.write_failed(&error),
        };
        let (replaced, is_whole) = {
            let mut index = self.index.lock();
            let replaced = index.remove(mirror.object.id);
            let record = index.add(mirror.clone(), sums, now_ms());
            record.was_sealed = was_sealed;
            (replaced, record.is_whole())
        };
        self.forget_packed(mirror.object.id).await;
        let pinned = pinned || replaced.as_ref().is_some_and(|record| record.pinned);
        let object = mirror.object.clone();
        self.blocking(move |this| {
            replaced.iter().for_each(|record| this.files.remove(&record.mirror));
            if pinned {
                this.pin_again(&object);
            }
        })
        .await;
        if is_whole {
            self.seal_later(mirror);
        }
    }
}
