//! Taking over from the process that served before this one, and handing over to the next.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::{join, join_all};
use serde::{Deserialize, Serialize};
use tierio_fs::{FileSystem, KernelAttachment};
use tierio_io::stash::{Stash, StashCell, StashEntry, Stashed};
use tierio_local::socket::Connection;
use tierio_local::wire::{MountRequest, WriteMode};
use tierio_origin::Address;
use tierio_store::mirror::PageKeeping;
use tierio_writes::{InheritedBytes, copy_open_bytes};
use tokio::time::timeout;

use super::ServingNode;
use super::mounts::StashedMount;
use super::supervision::Supervision;
use crate::supervisor::channel::{Held, NOT_UPGRADED, Report, SupervisorChannel, UpgradeStep};

/// Opening a mount again asks its origin nothing, but a directory may be on a share that hangs.
const REOPENED_WITHIN: Duration = Duration::from_secs(30);
/// A mount that is being made is waited for, while the others are still served.
const MOUNTS_START_WITHIN: Duration = Duration::from_secs(10);
/// Requests that are still under way after this are left to be sent again.
const REQUESTS_END_WITHIN: Duration = Duration::from_millis(200);

/// What the predecessor has left in memory.
pub struct Inheritance {
    pub stash: Stash,
    /// What open files had in earlier arenas, by those arenas' ids.
    arenas: HashMap<u64, File>,
    /// The names under which the supervisor holds the memory tier.
    memory: Vec<Held>,
}

impl Inheritance {
    /// Also returns the descriptors of the memory tier, if that was handed over. Call it before the
    /// cache is opened, which may reuse the room that open files had.
    pub fn take(supervision: &Supervision) -> io::Result<(Self, Vec<OwnedFd>)> {
        let stash = supervision.take(Held::Stash).map_or_else(Stash::new, Stash::open)?;
        supervision.hold(Held::Stash, stash.memfd());
        let mut arenas = HashMap::new();
        let arena_id = |name| if let Held::Arena(id) = name { Some(id) } else { None };
        for (id, arena) in supervision.take_all(arena_id) {
            let copy = copy_open_bytes(&stash, id, &arena.into())?;
            supervision.hold(Held::Arena(id), &copy);
            arenas.insert(id, copy);
        }
        let parts = supervision.take_all(|name| matches!(name, Held::Memory(_)).then_some(name));
        let (memory, descriptors) = parts.into_iter().unzip();
        Ok((Self { stash, arenas, memory }, descriptors))
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Lineage(Option<u64>);

impl Stashed for Lineage {
    const KIND: [u8; 8] = *b"lineage ";
}

/// A number that all processes of one supervisor share.
pub fn lineage(stash: &Stash) -> u64 {
    StashCell::<Lineage>::open(stash).change(|it| *it.0.get_or_insert_with(|| fastrand::u64(..)))
}

/// A mount that the kernel still has.
struct InheritedMount {
    id: u64,
    request: MountRequest,
    device: (OwnedFd, KernelAttachment),
    entry: StashEntry,
}

impl ServingNode {
    /// Serves the predecessor's mounts again. One that cannot be opened is given up.
    pub(super) async fn resume(
        self: &Arc<Self>,
        Inheritance { stash, arenas, memory }: Inheritance,
    ) {
        drop(self.supervision.stand_in.lock().take());
        memory.into_iter().for_each(|name| self.supervision.release(name));
        let keeping = PageKeeping { keeper: self.supervision.clone(), stash: stash.clone() };
        let _until_files_are_open_again = match &self.cache.files.disk {
            Some(disk) => disk.keep_pages(keeping, self.supervision.take_locked_files()).await,
            None => {
                keeping.leave_to_successor();
                Vec::new()
            }
        };
        let arena_ids: Vec<_> = arenas.keys().copied().collect();
        let bytes = self.cache.writes.inherit_bytes(arenas);
        let mount_id = |name| if let Held::Mount(id) = name { Some(id) } else { None };
        let mut devices: HashMap<_, _> = self.supervision.take_all(mount_id).into_iter().collect();
        let (mut read_only, mut writable) = (Vec::new(), Vec::new());
        for (entry, StashedMount { id, request, root, attachment }) in stash.take() {
            let Some(device) = devices.remove(&id) else { continue };
            let writes = request.write.is_some()
                || Address::namespace_in(&request.origin).is_some()
                || matches!(Address::parse(&request.origin), Ok(Address::HubCache));
            let mount = InheritedMount { id, request, device: (device, attachment), entry };
            if writes { &mut writable } else { &mut read_only }.push((mount, root));
        }
        devices.into_keys().for_each(|id| self.supervision.release(Held::Mount(id)));

        let reading = join_all(read_only.into_iter().map(|(mount, root)| async {
            let reopened = self.reopen(&mount, root, &bytes).await;
            self.serve_again(mount, reopened).await;
        }));
        let writing = async {
            // The mount that writes back must be the one to get its origin's journal.
            writable.sort_by_key(|(mount, _)| mount.request.write != Some(WriteMode::Back));
            let mut reopened = Vec::new();
            for (mount, root) in writable {
                reopened.push((self.reopen(&mount, root, &bytes).await, mount));
            }
            reopened
        };
        // Writable mounts share locks and open files, so none is served before all have theirs again.
        let (_, reopened) = join(reading, writing).await;
        drop(bytes);
        join_all(reopened.into_iter().map(|(files, mount)| self.serve_again(mount, files))).await;
        arena_ids.into_iter().for_each(|id| self.supervision.release(Held::Arena(id)));
        stash.discard_untaken();
    }

    async fn reopen(
        &self,
        mount: &InheritedMount,
        root: Option<tierio_files::ViewRoot>,
        bytes: &InheritedBytes,
    ) -> Result<FileSystem> {
        let opening = timeout(REOPENED_WITHIN, self.open_files(&mount.request, mount.id, root));
        let files = opening.await.context("its origin hangs")??;
        Ok(self.file_system(files.into(), &mount.request, mount.id, bytes).await)
    }

    async fn serve_again(self: &Arc<Self>, mount: InheritedMount, reopened: Result<FileSystem>) {
        let InheritedMount { id, request, device, entry } = mount;
        let serving = async { self.start_mount(reopened?, &request, Some(device)).await };
        match serving.await {
            Ok(mount) => self.watch(mount, entry),
            Err(error) => {
                let mountpoint = Path::new(&request.mountpoint);
                tracing::error!(
                    ?mountpoint,
                    "its programs get errors until it is mounted again: {error:#}"
                );
                self.supervision.report(
                    &Report::MountLost(format!("{}: {error:#}", mountpoint.display())),
                    None,
                );
                self.supervision.release(Held::Mount(id));
            }
        }
    }

    /// Gives the connection of a `tierio upgrade` to the supervisor, unless a mount would be lost.
    pub(super) async fn pass_upgrade_on(&self, command: &Connection) {
        for mount in self.mounts() {
            let Some(view) = mount.files.view() else { continue };
            let Err(error) = view.check_resumable().await else { continue };
            let path = mount.mountpoint.display();
            let refusal =
                format!("{NOT_UPGRADED}, since {path} could not be opened again: {error}");
            let channel = command.as_fd().try_clone_to_owned().map(SupervisorChannel::new);
            return drop(channel.and_then(|it| it.send(&UpgradeStep::Done(Err(refusal)), None)));
        }
        self.supervision.report(&Report::UpgradeAsked, Some(command.as_fd()));
    }

    /// Gives the supervisor the memory tier. The process must exit next. Mounts need nothing more,
    /// since they are always ready for that.
    pub(super) async fn hand_over(&self) {
        tracing::info!("handing over to another program");
        let _ = timeout(MOUNTS_START_WITHIN, self.finish_mounting()).await;
        let _ = timeout(MOUNTS_START_WITHIN, self.tenants.stop_changes()).await;
        let mounts = self.mounts();
        let views = mounts.iter().filter_map(|mount| mount.files.view());
        let saving = join_all(views.map(|view| view.catalog.remembered.save()));
        let pausing = join_all(mounts.iter().map(|mount| mount.pause()));
        let _ = timeout(REQUESTS_END_WITHIN, join(pausing, saving)).await;
        match self.cache.hand_over().await {
            Ok(memory) => {
                (0..).zip(memory).for_each(|(n, it)| self.supervision.hold(Held::Memory(n), it))
            }
            Err(error) => {
                tracing::warn!("the next process starts without this one's memory: {error}")
            }
        }
    }
}
