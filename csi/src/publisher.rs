//! Binds mounts and tenants' directories to the paths that the kubelet names, and removes them.
//!
//! Pods of one namespace that ask for the same origin in the same way share one mount, and so one page
//! cache and one view of what they write. The mount ends with the last path that is bound to it.

use std::collections::HashSet;
use std::fs::DirBuilder;
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustix::mount::UnmountFlags;
use tierio_io::mounts::{self, Mounted};
use tierio_local::report::UploadStats;
use tierio_local::wire::tenant::TenantRequest;
use tierio_local::wire::{MountRequest, WriteMode};
use tonic::Status;

use crate::locks::{NamedGuard, NamedLocks};
use crate::messages::{PublishRequest, UnpublishRequest};
use crate::policy::{OriginVolume, PodVolume};
use crate::{LocalNode, TenantBudget, VolumePolicy};

const SOCKET_NAME: &str = "tierio.sock";
/// After this long the kubelet is told what is being waited for, and calls again.
const UPLOADS_AWAITED_FOR: Duration = Duration::from_secs(10);
const UPLOADS_LOOKED_AT_EVERY: Duration = Duration::from_millis(200);

pub struct Publisher {
    node: Arc<dyn LocalNode>,
    policy: VolumePolicy,
    /// A mount is here as `FAMILY.SETTINGS`, where a family is one namespace's mounts of one origin.
    mounts_dir: PathBuf,
    tenants_dir: PathBuf,
    targets: NamedLocks,
    families: NamedLocks,
    /// The targets whose pods have ended, and that stay only for their uploads.
    leaving: Mutex<HashSet<PathBuf>>,
}

fn invalid(cause: &str) -> Status {
    Status::invalid_argument(cause)
}

/// With this code the kubelet assumes that a part may have been done, and later undoes that.
fn unavailable(error: anyhow::Error) -> Status {
    Status::unavailable(format!("{error:#}"))
}

fn short_hash(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex()[..32].into()
}

fn family_of(mountpoint: &Path) -> String {
    mountpoint.file_stem().unwrap_or_default().to_string_lossy().into()
}

/// Spells the path as the table of mounts does. It is not entered, since a dead mount may be there.
fn canonical(target: &Path) -> io::Result<PathBuf> {
    let (parent, name) = target.parent().zip(target.file_name()).ok_or(ErrorKind::InvalidInput)?;
    Ok(parent.canonicalize()?.join(name))
}

/// Detaches whatever is mounted at the path, and removes the directory.
fn remove(path: &Path) -> Result<()> {
    while mounts::find(path).is_some() {
        rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)
            .with_context(|| format!("cannot unmount {}", path.display()))?;
    }
    match std::fs::remove_dir(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("cannot remove {}", path.display())),
    }
}

fn bind(source: &Path, target: &Path, is_writable: bool) -> Result<()> {
    remove(target)?;
    let bound =
        std::fs::create_dir(target).and_then(|()| mounts::bind(source, target, is_writable));
    bound.with_context(|| format!("cannot mount on {}", target.display()))
}

/// The paths that are bound to the mount at `mountpoint`.
fn users_of(mountpoint: &Path, all: &[Mounted]) -> Vec<PathBuf> {
    let device = all.iter().rfind(|one| one.path == mountpoint).map(|one| one.device);
    let users = all.iter().filter(|one| Some(one.device) == device && one.path != mountpoint);
    users.map(|one| one.path.clone()).collect()
}

impl Publisher {
    /// The node must see `state_dir` at the same path, and mounts there must propagate both ways.
    pub fn new(
        node: Arc<dyn LocalNode>,
        policy: VolumePolicy,
        state_dir: &Path,
    ) -> io::Result<Self> {
        // Everything in these is open to all users, so only a bind mount may lead there.
        let private = |name| {
            let path = state_dir.join(name);
            DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
            path.canonicalize()
        };
        let (mounts_dir, tenants_dir) = (private("mounts")?, private("tenants")?);
        let (targets, families, leaving) = Default::default();
        Ok(Self { node, policy, mounts_dir, tenants_dir, targets, families, leaving })
    }

    fn begin(&self, volume_id: &str, target: &str) -> Result<NamedGuard<'_>, Status> {
        if volume_id.is_empty() || !target.starts_with('/') {
            return Err(invalid("the call needs a volume's id and an absolute target path"));
        }
        let busy = || Status::aborted("an earlier call for this volume is still under way");
        self.targets.try_lock(target).ok_or_else(busy)
    }

    /// The kubelet repeats this for as long as the pod runs, which replaces a mount that has died.
    pub(crate) fn publish(&self, request: &PublishRequest) -> Result<(), Status> {
        let _turn = self.begin(&request.volume_id, &request.target_path)?;
        let capability = request.capability.as_ref();
        let options = capability.and_then(|it| Some(&it.file_system.as_ref()?.mount_options));
        let options = options.ok_or_else(|| invalid("a volume can only be a file system"))?;
        if options.iter().any(|option| option != "ro") {
            return Err(invalid("the only mount option is ro; give settings as volumeAttributes"));
        }
        let access = capability.and_then(|it| it.access.as_ref());
        let is_read_only = request.is_read_only
            || !options.is_empty()
            || access.is_some_and(|it| it.is_read_only());
        let target = canonical(request.target_path.as_ref());
        let target = target.context("cannot use the target path").map_err(unavailable)?;

        // A pod keeps the mount that it has, even if its Secret or the policy has changed since.
        let present = mounts::find(&target).filter(|present| !present.is_dead());
        let volume = self.policy.admit(&*self.node, &request.attributes, &request.secrets);
        self.leaving.lock().remove(&target);
        let published = match (volume, &present) {
            (_, Some(present)) if present.is_writable && is_read_only => {
                return Err(Status::already_exists("the volume is published there as writable"));
            }
            (Ok(PodVolume::Tenant { name, budget }), _) => {
                let directory = self.serve_tenant(&name, budget).map_err(unavailable)?;
                if present.is_some() { Ok(()) } else { bind(&directory, &target, false) }
            }
            (_, Some(_)) => Ok(()),
            (Ok(PodVolume::Origin(volume)), None) => {
                self.publish_origin(*volume, &target, is_read_only)
            }
            (Err(error), None) => return Err(invalid(&format!("{error:#}"))),
        };
        published.map_err(unavailable)?;
        if present.is_none() {
            tracing::info!(?target, "published");
        }
        Ok(())
    }

    /// Gives the directory of the tenant's socket.
    fn serve_tenant(&self, name: &str, budget: TenantBudget) -> Result<PathBuf> {
        let directory = self.tenants_dir.join(name);
        let socket = directory.join(SOCKET_NAME).display().to_string();
        let TenantBudget { memory_bytes, disk_bytes } = budget;
        let known = self.node.stats()?.tenants.into_iter().find(|tenant| tenant.name == name);
        let is_as_wanted = known.is_some_and(|it| {
            // The node rounds memory down to whole mebibytes.
            (it.socket == socket && it.allow_other && it.error.is_none())
                && it.memory_capacity_bytes >> 20 == memory_bytes >> 20
                && it.disk_capacity_bytes == disk_bytes
        });
        if !is_as_wanted {
            self.node.add_tenant(TenantRequest {
                name: name.into(),
                socket,
                user: None,
                group: None,
                allow_other: true,
                memory_bytes: Some(memory_bytes),
                disk_bytes: Some(disk_bytes),
            })?;
        }
        Ok(directory)
    }

    fn publish_origin(
        &self,
        volume: OriginVolume,
        target: &Path,
        is_read_only: bool,
    ) -> Result<()> {
        let OriginVolume { namespace, request, follows_branch } = volume;
        let is_writable = request.write.is_some() && !is_read_only;
        let settings = postcard::to_stdvec(&(&request, follows_branch.then_some(target)))?;
        let family = format!("{namespace}-{}", short_hash(request.origin.as_encoded_bytes()));
        let mountpoint = self.mounts_dir.join(format!("{family}.{}", short_hash(&settings)));
        let _turn = self.families.lock(&family);
        if mounts::find(&mountpoint).is_none_or(|mounted| mounted.is_dead()) {
            let request = MountRequest { mountpoint: mountpoint.clone().into(), ..request };
            if request.write == Some(WriteMode::Back) {
                self.make_way_for(&request, &family)?;
            }
            self.node.mount(request)?;
        }
        if mounts::find(&mountpoint).is_none() {
            let directory = self.mounts_dir.display();
            bail!("the node's mounts in {directory} do not reach the driver; share that both ways");
        }
        bind(&mountpoint, target, is_writable)
    }

    fn mountpoints(&self) -> Result<Vec<PathBuf>> {
        let entries = self.mounts_dir.read_dir()?.map(|entry| Ok(entry?.path()));
        entries.collect()
    }

    /// A family has one mount that writes back. If its pods have ended and its uploads fail, they are
    /// left to the successor, whose credentials may be better.
    fn make_way_for(&self, successor: &MountRequest, family: &str) -> Result<()> {
        for mountpoint in self.mountpoints()?.iter().filter(|path| family_of(path) == family) {
            let Some((origin, uploads)) = self.written_back_by(mountpoint)? else { continue };
            let users = users_of(mountpoint, &mounts::all());
            ensure!(
                users.iter().all(|user| self.leaving.lock().contains(user)),
                "a pod on this machine writes {origin} back with other attributes or another Secret, and must end first; give a Deployment the strategy Recreate"
            );
            ensure!(
                uploads.owed_files == 0 || uploads.error.is_some(),
                "the files of an earlier pod are still being uploaded to {origin}"
            );
            // If the successor could not mount, no pod would be left to hold up a drain.
            self.node.mount(MountRequest { write: None, ..successor.clone() })?;
            remove(successor.mountpoint.as_ref())?;
            users.iter().chain([mountpoint]).try_for_each(|path| remove(path))?;
        }
        Ok(())
    }

    /// The last pod of a mount that writes back does not end before the origin has its files, so that
    /// draining the machine loses none.
    pub(crate) fn unpublish(&self, request: &UnpublishRequest) -> Result<(), Status> {
        let _turn = self.begin(&request.volume_id, &request.target_path)?;
        match canonical(request.target_path.as_ref()) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            target => self.await_removal(&target?).map_err(unavailable)?,
        }
        self.end_unused().map_err(unavailable)
    }

    fn await_removal(&self, target: &Path) -> Result<()> {
        let deadline = Instant::now() + UPLOADS_AWAITED_FOR;
        while let Some(owed) = self.remove_unless_owed(target)? {
            self.leaving.lock().insert(target.into());
            if Instant::now() > deadline {
                tracing::warn!(?target, "the pod has to stay, since {owed}");
                bail!(owed);
            }
            std::thread::sleep(UPLOADS_LOOKED_AT_EVERY);
        }
        self.leaving.lock().remove(target);
        tracing::info!(?target, "unpublished");
        Ok(())
    }

    /// Says what is owed, if the target has to stay.
    fn remove_unless_owed(&self, target: &Path) -> Result<Option<String>> {
        let is_shared = |path: &PathBuf| path.parent() == Some(&self.mounts_dir);
        let Some(mountpoint) = users_of(target, &mounts::all()).into_iter().find(is_shared) else {
            return remove(target).map(|()| None);
        };
        let _turn = self.families.lock(&family_of(&mountpoint));
        let is_last = users_of(&mountpoint, &mounts::all()) == [target];
        let may_owe = mounts::find(&mountpoint).is_some_and(|it| it.is_writable && !it.is_dead());
        let back = if is_last && may_owe { self.written_back_by(&mountpoint)? } else { None };
        // With `through`, the writer has been told of each failure.
        let owed = back.filter(|(_, uploads)| uploads.owed_files > 0).map(|(origin, uploads)| {
            let cause = uploads.error.as_deref().unwrap_or("the upload is under way");
            format!("{origin} does not have all that the pod wrote: {cause}")
        });
        if owed.is_none() {
            remove(target)?;
            is_last.then(|| remove(&mountpoint)).transpose()?;
        }
        Ok(owed)
    }

    /// Gives the origin's name and the uploads, if the mount writes back.
    fn written_back_by(&self, mountpoint: &Path) -> Result<Option<(String, UploadStats)>> {
        let mut mounts = self.node.stats()?.mounts.into_iter();
        let mount = mounts.rfind(|mount| Path::new(&mount.mountpoint) == mountpoint);
        let uploads = mount.and_then(|mount| Some((mount.origin.name, mount.uploads?)));
        Ok(uploads.filter(|(_, uploads)| uploads.mode == WriteMode::Back))
    }

    /// Ends the mounts that interrupted calls have left.
    fn end_unused(&self) -> Result<()> {
        let all = mounts::all();
        for mountpoint in self.mountpoints()?.iter().filter(|path| users_of(path, &all).is_empty())
        {
            let Some(_turn) = self.families.try_lock(&family_of(mountpoint)) else { continue };
            if users_of(mountpoint, &mounts::all()).is_empty() {
                remove(mountpoint)?;
            }
        }
        Ok(())
    }
}
