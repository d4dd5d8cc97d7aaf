//! The local tier for files: mirrors in the cache directory, and blocks on raw devices.
//!
//! A file goes to a mirror, since the kernel can read that by itself. The devices take what the
//! mirrors cannot, and what is kept for other nodes, which no reader here is waiting to open.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use tierio_io::arena::Buffer;
use tierio_kv::DeviceBlocks;
use tierio_local::report::CachedFile;
use tierio_store::lending;
use tierio_store::memory::{Memory, OnDisk};
use tierio_store::mirror::{self, Mirrors};
use tierio_types::load::{Load, LoadId};
use tierio_types::object::{Block, BlockKey, Object, ObjectId};
use tierio_types::usage::{Tier, Usage};
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

pub struct FileTier {
    /// Writes to the devices that a clean stop waits for.
    pub background: TaskTracker,
    mirrors: Option<Arc<Mirrors>>,
    devices: DeviceBlocks,
    memory: Arc<Memory>,
    usage: Arc<Usage>,
    writes: Semaphore,
}

impl FileTier {
    pub fn new(
        mirrors: Option<Arc<Mirrors>>,
        devices: DeviceBlocks,
        memory: Arc<Memory>,
        usage: Arc<Usage>,
    ) -> Arc<Self> {
        let (background, writes) =
            (TaskTracker::new(), Semaphore::new(mirror::blocks_at_once() / 2));
        Arc::new(Self { background, mirrors, devices, memory, usage, writes })
    }

    pub fn exists(&self) -> bool {
        self.mirrors.is_some() || self.devices.has_devices()
    }

    fn of_mirrors<T: Default>(&self, call: impl FnOnce(&Arc<Mirrors>) -> T) -> T {
        self.mirrors.as_ref().map(call).unwrap_or_default()
    }

    pub fn capacity_bytes(&self) -> u64 {
        self.of_mirrors(|mirrors| mirrors.capacity_bytes) + self.devices.room_for_files()
    }

    pub fn has(&self, key: BlockKey) -> bool {
        self.block_len(key).is_some()
    }

    /// The block's length if the tier has it. Another node may ask for an index out of range.
    pub fn block_len(&self, key: BlockKey) -> Option<usize> {
        self.of_mirrors(|mirrors| mirrors.block_len(key)).or_else(|| {
            self.devices.with_blocks(|blocks| {
                blocks.slot(key).and(blocks.object(key.0)).map(|object| object.block_len(key.1))
            })
        })
    }

    pub fn size_of(&self, id: ObjectId) -> Option<u64> {
        let on_devices = || self.devices.with_blocks(|all| Some(all.object(id)?.size));
        self.of_mirrors(|mirrors| mirrors.size_of(id)).or_else(on_devices)
    }

    pub fn bytes_on_devices(&self, id: ObjectId) -> u64 {
        self.devices.with_blocks(|all| all.cached_bytes(id))
    }

    pub fn cached_bytes(&self, id: ObjectId) -> u64 {
        self.of_mirrors(|mirrors| mirrors.cached_bytes(id)) + self.bytes_on_devices(id)
    }

    /// Gives only bytes that match their checksum.
    pub async fn read(&self, key: BlockKey, buffer: Buffer) -> Option<Buffer> {
        self.memory.back(&buffer).await;
        let asked = Instant::now();
        let block = match self.mirrors.as_ref().filter(|mirrors| mirrors.has(key)) {
            Some(mirrors) => mirrors.read(key, buffer).await,
            None => self.devices.read_block(key, buffer).await,
        };
        block.inspect(|block| self.usage.note_read(Tier::Disk, block.len(), asked))
    }

    /// As [`Self::read`], if the object is packed and the page cache has it.
    pub fn read_at_once(&self, object: &Object) -> Option<Buffer> {
        let mirrors = self
            .mirrors
            .as_ref()
            .filter(|all| mirror::is_small(object) && all.has((object.id, 0)))?;
        let (asked, mut buffer) =
            (Instant::now(), self.memory.try_allocate_ahead(object.block_len(0))?);
        mirrors.read_packed_at_once(object.id, &mut buffer).then(|| {
            buffer.clear_padding();
            self.usage.note_read(Tier::Disk, buffer.len(), asked);
            buffer
        })
    }

    /// Says where the block's bytes lie on the disk, for a client to read and check by itself.
    pub async fn lend(
        &self,
        key: BlockKey,
        with_devices: bool,
    ) -> Option<Vec<lending::LentStretch>> {
        match self.mirrors.as_ref().filter(|mirrors| mirrors.has(key)) {
            Some(mirrors) => Some(vec![mirrors.lend_block(key).await?]),
            None if with_devices => self.devices.lend_block(key, self.block_len(key)?),
            None => None,
        }
    }

    pub async fn sync_devices(&self) -> io::Result<()> {
        self.devices.sync_devices().await
    }

    pub fn takes_writes(&self) -> bool {
        self.of_mirrors(|mirrors| mirrors.takes_writes()) || self.devices.takes_blocks()
    }

    /// Queues a block that is in memory, without holding it there.
    pub fn write_behind(self: &Arc<Self>, object: Arc<Object>, index: usize, load: Arc<Load>) {
        if let Some(mirrors) = self.mirrors.as_ref().filter(|_| !self.devices.has_devices()) {
            return mirrors.write_behind(object, index, load);
        }
        let this = self.clone();
        self.background.spawn(async move {
            let (_turn, key) = (this.writes.acquire().await, (object.id, index));
            let Some(data) = this.memory.get(key) else { return };
            let written = this.write(&object, index, data, &load).await;
            this.memory.note_written(key, if written { OnDisk::Yes } else { OnDisk::No });
        });
    }

    /// Returns whether the tier has the block.
    pub async fn write(&self, object: &Object, index: usize, data: Block, load: &Load) -> bool {
        let has_mirror = self.of_mirrors(|mirrors| mirrors.cached_bytes(object.id) > 0);
        let belongs_on_devices = self.bytes_on_devices(object.id) > 0 || load.is_elsewhere;
        let takes_blocks = self.devices.takes_blocks();
        let mirrors =
            self.mirrors.as_ref().filter(|_| has_mirror || !belongs_on_devices || !takes_blocks);
        let written = match mirrors {
            Some(mirrors) if mirrors.write(object, index, data.clone(), load).await => true,
            _ => takes_blocks && self.devices.write_block(object, index, data, load.id).await,
        };
        if !written {
            load.note_disk_refused();
        }
        written
    }

    /// Keeps the object from eviction until [`Self::remove_reader`].
    pub fn add_reader(&self, id: ObjectId, load: LoadId) {
        self.of_mirrors(|mirrors| mirrors.add_reader(id, load));
        self.devices.with_blocks(|blocks| {
            blocks.add_reader(id);
            blocks.touch(id, Some(load));
        });
    }

    pub fn remove_reader(&self, id: ObjectId) {
        self.of_mirrors(|mirrors| mirrors.remove_reader(id));
        self.devices.remove_file_reader(id);
    }

    pub fn touch(&self, id: ObjectId, load: LoadId) {
        self.of_mirrors(|mirrors| mirrors.touch(id, load));
        self.devices.with_blocks(|blocks| blocks.touch(id, Some(load)));
    }

    /// Records a read by another node, without changing which load the file belongs to.
    pub fn note_use(&self, id: ObjectId) {
        self.of_mirrors(|mirrors| mirrors.note_use(id));
        self.devices.with_blocks(|blocks| blocks.touch(id, None));
    }

    pub fn is_pinned(&self, id: ObjectId) -> bool {
        self.of_mirrors(|mirrors| mirrors.is_pinned(id))
            || self.devices.with_blocks(|blocks| blocks.pinned().contains(&id))
    }

    /// What pins take, leaving aside those of `objects`.
    pub fn pinned_bytes_besides(&self, objects: &[&Object]) -> u64 {
        let own: std::collections::HashSet<_> = objects.iter().map(|object| object.id).collect();
        let on_devices: u64 = self.devices.with_blocks(|blocks| {
            let others = blocks.pinned().difference(&own).filter_map(|id| blocks.object(*id));
            others.map(mirror::cost).sum()
        });
        on_devices
            + self.of_mirrors(|mirrors| mirrors.pinned_bytes_besides(objects.iter().copied()))
    }

    /// Pins or unpins each file wherever it has blocks. Returns those whose state has changed.
    pub async fn set_pinned<'a>(
        &self,
        objects: &[&'a Object],
        pinned: bool,
    ) -> io::Result<Vec<&'a Object>> {
        let is_on_devices = |id| self.mirrors.is_none() || self.bytes_on_devices(id) > 0;
        let ids = objects.iter().map(|object| object.id).filter(|&id| !pinned || is_on_devices(id));
        let on_devices = self.devices.set_files_pinned(ids.collect(), pinned).await?;
        let (on_devices, mut changed) =
            (std::collections::HashSet::<_>::from_iter(on_devices), Vec::new());
        for &object in objects {
            let is_concerned = |mirrors: &&Arc<Mirrors>| {
                !pinned || !is_on_devices(object.id) || mirrors.cached_bytes(object.id) > 0
            };
            let in_mirror = match self.mirrors.as_ref().filter(is_concerned) {
                Some(mirrors) => mirrors.set_pinned(object, pinned).await?,
                None => false,
            };
            changed.extend((in_mirror || on_devices.contains(&object.id)).then_some(object));
        }
        Ok(changed)
    }

    /// Evicts the object, and returns the bytes that it held.
    pub async fn evict(&self, id: ObjectId) -> u64 {
        let on_devices = self.devices.evict_file(id);
        match &self.mirrors {
            Some(mirrors) => on_devices + mirrors.evict(id).await,
            None => on_devices,
        }
    }

    pub async fn evict_if_unused(&self, id: ObjectId) {
        if self.devices.with_blocks(|blocks| blocks.object(id).is_some() && !blocks.is_in_use(id)) {
            self.devices.evict_file(id);
        }
        if let Some(mirrors) = &self.mirrors {
            mirrors.evict_if_unused(id).await;
        }
    }

    /// The cached objects that pass the test. One in a mirror and also on devices is listed twice.
    pub fn objects(&self, wanted: impl Fn(&Object) -> bool) -> Vec<Object> {
        let mut objects = self.of_mirrors(|mirrors| mirrors.objects(&wanted));
        self.devices.with_blocks(|blocks| {
            objects.extend(blocks.objects().filter(|one| wanted(one)).cloned());
        });
        objects
    }

    pub fn list(&self) -> Vec<CachedFile> {
        let mut files = self.of_mirrors(|mirrors| mirrors.list());
        self.devices.with_blocks(|blocks| {
            for Object { id, name, size } in blocks.objects().cloned() {
                let (cached_bytes, complete, pinned) = Default::default();
                let blank = CachedFile { name, size_bytes: size, cached_bytes, complete, pinned };
                let listed = files.entry(id).or_insert(blank);
                listed.cached_bytes = size.min(listed.cached_bytes + blocks.cached_bytes(id));
                listed.complete |= listed.cached_bytes == size;
                listed.pinned |= blocks.pinned().contains(&id);
            }
        });
        files.into_values().collect()
    }
}
