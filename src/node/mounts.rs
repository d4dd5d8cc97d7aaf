//! The mounts of a node.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use tierio_files::{Scope, View, ViewOpening, ViewRoot, ViewSettings};
use tierio_fs::mountpoint::{self, IfBusy};
use tierio_fs::{FileSystem, KernelAttachment, Mount, MountSource};
use tierio_io::stash::{StashEntry, Stashed};
use tierio_local::socket::handle_token::NodeIdentity;
use tierio_local::wire::MountRequest;
use tierio_origin::{Address, Environment};
use tierio_writes::{InheritedBytes, KvFiles, OriginFiles};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::ServingNode;
use crate::settings::devices;
use crate::supervisor::channel::Held;

/// A copy of the mount in another namespace keeps it alive after it has been unmounted here.
const SESSION_ENDS_WITHIN: Duration = Duration::from_secs(3);
const STARTS_LOOKED_AT_EVERY: Duration = Duration::from_millis(10);

/// What a successor needs to open a mount again, with its credentials.
#[derive(Serialize, Deserialize)]
pub struct StashedMount {
    /// This is also the scope of the mount's other entries.
    pub id: u64,
    pub request: MountRequest,
    pub root: Option<ViewRoot>,
    pub attachment: KernelAttachment,
}

impl Stashed for StashedMount {
    const KIND: [u8; 8] = *b"mount   ";
}

#[derive(Default)]
pub struct Mounts {
    active: Vec<Active>,
    starting: Vec<PathBuf>,
    /// A mount that began now could reach the kernel and never the supervisor.
    is_handing_over: bool,
}

impl Mounts {
    pub fn serves_any(&self) -> bool {
        self.active.iter().any(|active| !active.mount.has_ended())
    }

    pub fn is_empty(&self) -> bool {
        self.active.is_empty() && self.starting.is_empty()
    }
}

#[derive(Clone)]
pub struct Active {
    pub mount: Arc<Mount>,
    /// Ends its uploads, for a new mount of its origin to go on with.
    hand_over: CancellationToken,
    /// Fires once the node has finished with the mount.
    pub removed: CancellationToken,
}

impl Active {
    /// For one that has been unmounted: returns once its origin has all that it is going to get.
    pub async fn settled(&self) {
        if tokio::time::timeout(SESSION_ENDS_WITHIN, self.mount.ended()).await.is_ok() {
            self.removed.cancelled().await;
        } else if let MountSource::Origin(files) = &*self.mount.files {
            files.drain().await;
        }
    }
}

/// A mount that is being made. It keeps the node from ending, and others from its mountpoint.
pub struct Starting {
    node: Arc<ServingNode>,
    mountpoint: PathBuf,
}

impl Drop for Starting {
    fn drop(&mut self) {
        self.node.users.lock().mounts.starting.retain(|path| *path != self.mountpoint);
        self.node.note_user_left();
    }
}

impl ServingNode {
    pub fn mounts(&self) -> Vec<Arc<Mount>> {
        self.users.lock().mounts.active.iter().map(|active| active.mount.clone()).collect()
    }

    /// Leaves new mounts to the successor, and waits for those that are being made.
    pub async fn finish_mounting(&self) {
        self.users.lock().mounts.is_handing_over = true;
        while !self.users.lock().mounts.starting.is_empty() {
            tokio::time::sleep(STARTS_LOOKED_AT_EVERY).await;
        }
    }

    /// Gives `None` if this process is ending.
    pub fn begin_mount(self: &Arc<Self>, mountpoint: &Path) -> Result<Option<Starting>> {
        let mounts = &mut self.users.lock().mounts;
        if !self.takes_users() || mounts.is_handing_over {
            return Ok(None);
        }
        if mounts.starting.iter().any(|path| path == mountpoint) {
            bail!("{} is being mounted already; choose another mountpoint", mountpoint.display());
        }
        mounts.starting.push(mountpoint.into());
        Ok(Some(Starting { node: self.clone(), mountpoint: mountpoint.into() }))
    }

    pub fn view_opening(&self, address: Address, request: &MountRequest) -> ViewOpening {
        let settings = ViewSettings {
            ttl: request.ttl,
            timeout: request.timeout,
            connections: request.connections,
            private: !request.allow_other,
            writable: request.write.is_some(),
            scope: Scope(request.scope.clone()),
        };
        let environment = Environment(request.environment.clone());
        ViewOpening { cache: self.cache.files.clone(), address, environment, settings }
    }

    /// `root` is given for the view of a mount that an earlier process served.
    pub async fn open_files(
        &self,
        request: &MountRequest,
        id: u64,
        root: Option<ViewRoot>,
    ) -> Result<MountSource> {
        let stash = self.stash.scope(id);
        if let Some(namespace) = Address::namespace_in(&request.origin) {
            let files = KvFiles::open(
                &self.cache.writes,
                self.cache.kv.clone(),
                namespace,
                request.no_evict,
                request.ttl,
                stash,
            )
            .await;
            return Ok(MountSource::Kv(
                files.with_context(|| format!("cannot mount kv://{namespace}"))?,
            ));
        }
        let address = Address::parse(&request.origin)?;
        ensure!(
            request.owner.is_none() || !matches!(address, Address::Directory(_)),
            "a directory's files have owners of their own; leave the owner out"
        );
        let view = self.view_opening(address.clone(), request);
        let opening = async {
            let view = match root {
                Some(root) => view.resume(root).await?,
                None => view.open().await?,
            };
            let Some(mode) = request.write else { return Ok(MountSource::ReadOnly(view.into())) };
            self.take_over_uploads(&view).await;
            OriginFiles::open(&self.cache.writes, view.into(), mode, stash)
                .await
                .map(MountSource::Origin)
        };
        opening.await.with_context(|| format!("cannot mount {address}"))
    }

    async fn take_over_uploads(&self, view: &View) {
        let all = self.users.lock().mounts.active.clone();
        for Active { mount, hand_over, removed } in all {
            if mount.has_ended() && mount.files.view().is_some_and(|old| old.home() == view.home())
            {
                hand_over.cancel();
                removed.cancelled().await;
            }
        }
    }

    pub async fn file_system(
        &self,
        files: Arc<MountSource>,
        request: &MountRequest,
        id: u64,
        inherited: &InheritedBytes,
    ) -> FileSystem {
        let node =
            NodeIdentity { instance: self.instance, cache_dir: self.settings.cache_dir().into() };
        FileSystem::open(files, id, request, self.stash.scope(id), inherited, node).await
    }

    pub async fn start_mount(
        &self,
        file_system: FileSystem,
        request: &MountRequest,
        inherited: Option<(OwnedFd, KernelAttachment)>,
    ) -> Result<Mount> {
        let (path, allow_other) = (PathBuf::from(&request.mountpoint), request.allow_other);
        let start = move || Mount::start(file_system, &path, allow_other, inherited);
        let mount = spawn_blocking(start).await?;
        mount.with_context(|| format!("cannot mount on {}", request.mountpoint.display()))
    }

    pub async fn mount(
        self: &Arc<Self>,
        request: &MountRequest,
        id: u64,
        files: Arc<MountSource>,
    ) -> Result<()> {
        let path = Path::new(&request.mountpoint);
        if mountpoint::find(path).is_some_and(|mounted| mounted.is_fuse()) {
            bail!("{} has just been mounted; choose another mountpoint", path.display());
        }
        let nothing = self.cache.writes.inherit_bytes(Default::default());
        let file_system = self.file_system(files, request, id, &nothing).await;
        let mount = self.start_mount(file_system, request, None).await?;
        let (request, root) =
            (request.clone(), mount.files.view().map(|view| view.describe_root()));
        let entry =
            self.stash.add(&StashedMount { id, request, root, attachment: mount.attachment });
        self.supervision.hold(Held::Mount(id), mount.device());
        let (origin, options) = (mount.files.stats().name, self.settings.given());
        tracing::info!(?origin, mountpoint = ?mount.mountpoint, ?options, "mounted");
        self.watch(mount, entry);
        Ok(())
    }

    /// Counts the mount among the node's until it has ended and its uploads are done.
    pub fn watch(self: &Arc<Self>, mount: Mount, entry: StashEntry) {
        let (hand_over, removed) = Default::default();
        let active = Active { mount: Arc::new(mount), hand_over, removed };
        self.users.lock().mounts.active.push(active.clone());
        let node = self.clone();
        tokio::spawn(async move {
            let Active { mount, hand_over, removed } = active;
            mount.ended().await;
            mount.release_files().await;
            if let MountSource::Origin(files) = &*mount.files {
                // A mount that takes over learns of them only from the queue.
                files.mark_empty_directories().await;
                hand_over.run_until_cancelled(files.drain()).await;
            }
            mount.files.close().await;
            node.supervision.release(Held::Mount(mount.id()));
            drop(entry);
            tracing::info!(mountpoint = ?mount.mountpoint, "unmounted");
            node.users.lock().mounts.active.retain(|other| !Arc::ptr_eq(&other.mount, &mount));
            node.note_user_left();
            removed.cancel();
        });
    }

    pub fn refuse_conflicts(&self, asked: &BTreeMap<String, String>) -> Result<()> {
        let running = self.settings.in_force();
        for (name, value) in asked {
            if name == devices::KEY {
                self.require_devices(value)?;
                continue;
            }
            let actual = running.get(name).map_or("unset", String::as_str);
            if actual != value {
                bail!(
                    "the node in {} runs with --{name} {actual}, not {value}; leave it out, or give another --cache-dir",
                    self.settings.cache_dir().display()
                );
            }
        }
        Ok(())
    }

    /// It may have others too.
    fn require_devices(&self, list: &str) -> Result<()> {
        let wanted = devices::parse_list(list, Path::new(""))?;
        if let Some(lacking) =
            wanted.iter().find(|one| !self.cache.kv.local.disk_tier.has_device(one))
        {
            bail!(
                "the node in {} runs without --device {lacking}; leave it out, or use `tierio device add`",
                self.settings.cache_dir().display()
            );
        }
        Ok(())
    }

    pub fn active_at(&self, path: &Path) -> Option<Active> {
        self.users
            .lock()
            .mounts
            .active
            .iter()
            .rfind(|active| active.mount.mountpoint == path)
            .cloned()
    }

    /// Gives the mount, if it is this node's.
    pub async fn unmount(&self, path: &Path) -> Result<Option<Active>> {
        let Some(active) = self.active_at(path) else { return Ok(None) };
        let (owned, is_in_tree) = (path.to_owned(), active.mount.is_in_tree());
        if is_in_tree {
            spawn_blocking(move || unmount_unless_busy(&owned)).await??;
        }
        Ok((is_in_tree || mountpoint::find(path).is_none()).then_some(active))
    }

    /// Returns whether the mount at `path` was there, and others are left to serve.
    pub async fn detach_if_others_remain(&self, path: &Path) -> bool {
        let Some(own) = self.active_at(path).filter(|_| self.mounts().len() > 1) else {
            return false;
        };
        spawn_blocking(move || own.mount.detach()).await.unwrap_or(false)
    }

    /// Files that are open by passthrough stay readable. Others fail once the node has gone.
    pub async fn detach_all(&self) {
        for mount in self.mounts() {
            let detaching = mount.clone();
            if spawn_blocking(move || detaching.detach()).await.unwrap_or(false) {
                tracing::info!(mountpoint = ?mount.mountpoint, "detached, since the node is ending");
            }
        }
    }
}

pub fn unmount_unless_busy(path: &Path) -> Result<()> {
    let is_inside = |other: &Path| other != path && other.starts_with(path);
    if let Some(inner) = mountpoint::all().iter().find(|mounted| is_inside(&mounted.path)) {
        bail!("{} is mounted inside {}; unmount that first", inner.path.display(), path.display());
    }
    mountpoint::unmount(path, IfBusy::Fail).map_err(|error| match error.kind() {
        ErrorKind::ResourceBusy => anyhow!(
            "{0} is in use; end the programs that have files open there (`fuser -vm {0}` lists them)",
            path.display()
        ),
        _ => anyhow!("cannot unmount {}: {error}", path.display()),
    })
}
