//! The mounts of a node.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tierio_cache::{Address, Environment, View, ViewSettings};
use tierio_fs::Mount;
use tierio_fs::mountpoint::{self, IfBusy};
use tierio_transports::wire::MountRequest;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::Node;

/// A copy of the mount in another namespace keeps it alive after it has been unmounted here.
const SESSION_ENDS_WITHIN: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Mounts {
    active: Vec<Active>,
    starting: Vec<PathBuf>,
}

impl Mounts {
    pub fn is_empty(&self) -> bool {
        self.active.is_empty() && self.starting.is_empty()
    }
}

#[derive(Clone)]
struct Active {
    mount: Arc<Mount>,
    /// Fires once the node has finished with the mount.
    removed: CancellationToken,
}

/// A mount that is being made. It keeps the node from ending, and others from its mountpoint.
pub struct Starting {
    node: Arc<Node>,
    mountpoint: PathBuf,
}

impl Drop for Starting {
    fn drop(&mut self) {
        self.node.users.lock().mounts.starting.retain(|path| *path != self.mountpoint);
        self.node.note_user_left();
    }
}

impl Node {
    pub fn mounts(&self) -> Vec<Arc<Mount>> {
        self.users.lock().mounts.active.iter().map(|active| active.mount.clone()).collect()
    }

    /// Gives `None` if the node is ending.
    pub fn begin_mount(self: &Arc<Self>, mountpoint: &Path) -> Result<Option<Starting>> {
        let mounts = &mut self.users.lock().mounts;
        if !self.takes_users() {
            return Ok(None);
        }
        if mounts.starting.iter().any(|path| path == mountpoint) {
            bail!("{} is being mounted already; choose another mountpoint", mountpoint.display());
        }
        mounts.starting.push(mountpoint.into());
        Ok(Some(Starting { node: self.clone(), mountpoint: mountpoint.into() }))
    }

    pub async fn open_view(&self, request: &MountRequest) -> Result<View> {
        self.refuse_conflicts(&request.node_options)?;
        let address = Address::parse(&request.origin)?;
        let settings = ViewSettings {
            ttl: request.ttl,
            timeout: request.timeout,
            connections: request.connections,
            private: !request.allow_other,
        };
        let environment = Environment(request.environment.clone());
        let view = View::open(self.cache.clone(), &address, &environment, settings).await;
        view.with_context(|| format!("cannot mount {address}"))
    }

    pub async fn mount(
        self: &Arc<Self>,
        starting: &Starting,
        view: View,
        allow_other: bool,
    ) -> Result<()> {
        let (path, runtime) = (starting.mountpoint.clone(), tokio::runtime::Handle::current());
        if mountpoint::find(&path).is_some_and(|mounted| mounted.is_fuse()) {
            bail!("{} has just been mounted; choose another mountpoint", path.display());
        }
        let mount = spawn_blocking(move || Mount::start(view, &path, allow_other, runtime)).await?;
        let mount =
            mount.with_context(|| format!("cannot mount on {}", starting.mountpoint.display()))?;
        let (origin, options) = (mount.view().stats().name, self.settings.given());
        tracing::info!(?origin, mountpoint = ?mount.mountpoint, ?options, "mounted");

        let active = Active { mount: Arc::new(mount), removed: CancellationToken::new() };
        self.users.lock().mounts.active.push(active.clone());
        let node = self.clone();
        tokio::spawn(async move {
            let Active { mount, removed } = active;
            mount.ended().await;
            mount.view().close().await;
            tracing::info!(mountpoint = ?mount.mountpoint, "unmounted");
            node.users.lock().mounts.active.retain(|other| !Arc::ptr_eq(&other.mount, &mount));
            node.note_user_left();
            removed.cancel();
        });
        Ok(())
    }

    pub fn refuse_conflicts(&self, asked: &BTreeMap<String, String>) -> Result<()> {
        let running = self.settings.given();
        for (name, value) in asked {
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

    fn active_at(&self, path: &Path) -> Option<Active> {
        self.users
            .lock()
            .mounts
            .active
            .iter()
            .rfind(|active| active.mount.mountpoint == path)
            .cloned()
    }

    /// Returns whether the mount was this node's.
    pub async fn unmount(&self, path: &Path) -> Result<bool> {
        let Some(active) = self.active_at(path) else { return Ok(false) };
        let owned = path.to_owned();
        spawn_blocking(move || unmount_unless_busy(&owned)).await??;
        if tokio::time::timeout(SESSION_ENDS_WITHIN, active.mount.ended()).await.is_ok() {
            active.removed.cancelled().await;
        }
        Ok(true)
    }

    pub async fn await_unmount(&self, path: &Path) {
        if let Some(active) = self.active_at(path) {
            active.removed.cancelled().await;
        }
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
            mount.view().close().await;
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
