//! A mount, from the `mount` call to the kernel's last request.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fuser::{Config, FileHandle, Filesystem, MountOption, Notifier, Session, SessionACL};
use tierio_files::{Lendable, View};
use tierio_io::mounts::{DeviceNumber, OwnMount};
use tierio_local::report::{MountStats, OriginStats};
use tierio_local::socket::handle_token::NodeIdentity;
use tierio_types::error::Error;
use tierio_types::object::ObjectId;
use tierio_writes::{KvFiles, OriginFiles, Store};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::counters::MountCounters;
use crate::handle_tokens::HandleTokens;
use crate::{mountpoint, read_only, writable};

/// Each thread copies several GB/s, so this many outrun any machine's disks and NICs.
const MAX_THREADS: usize = 64;
/// Mapped reads are twice as fast as at the default of 128 KiB. A larger value gains nothing, and
/// slows programs that map a file only for its header.
const READ_AHEAD_KIB: usize = 4096;

/// What a mount shows.
pub enum MountSource {
    ReadOnly(Arc<View>),
    Origin(Arc<OriginFiles>),
    Kv(Arc<KvFiles>),
}

impl MountSource {
    pub fn view(&self) -> Option<&Arc<View>> {
        match self {
            Self::ReadOnly(view) => Some(view),
            Self::Origin(files) => Some(files.view()),
            Self::Kv(_) => None,
        }
    }

    pub fn stats(&self) -> OriginStats {
        match self {
            Self::ReadOnly(view) => view.stats(),
            Self::Origin(files) => files.view().stats(),
            Self::Kv(files) => OriginStats { name: files.address(), ..OriginStats::default() },
        }
    }

    /// Ends all requests to the origin. What is still owed to it waits for its next mount.
    pub async fn close(&self) {
        if let Some(view) = self.view() {
            view.close().await;
        }
        if let Self::Origin(files) = self {
            files.close().await;
        }
    }
}

enum MountState {
    ReadOnly(Arc<read_only::ReadOnlyState>),
    Writable(Arc<writable::WritableState>),
}

pub struct Mount {
    pub mountpoint: PathBuf,
    pub files: Arc<MountSource>,
    /// The mount's device number, which tells it from a later mount at the same path.
    device: Option<DeviceNumber>,
    _own: Option<OwnMount>,
    state: MountState,
    id: u64,
    ended: CancellationToken,
}

/// Mounts `filesystem` and serves it on a new thread. The token fires when the session has ended.
fn run(
    filesystem: impl Filesystem,
    mountpoint: &Path,
    config: &Config,
) -> io::Result<(Notifier, CancellationToken)> {
    let session = Session::new(filesystem, mountpoint, config).map_err(explain)?;
    let (notifier, ended) = (session.notifier(), CancellationToken::new());
    let on_exit = ended.clone().drop_guard();
    std::thread::Builder::new().name("mount".into()).spawn(move || {
        let _on_exit = on_exit;
        if let Err(error) = session.run() {
            tracing::warn!("the mount ended with an error: {error}");
        }
    })?;
    Ok((notifier, ended))
}

impl Mount {
    /// Mounts `files`, and blocks until the kernel's `FUSE_INIT` has been answered.
    pub fn start(
        files: Arc<MountSource>,
        mountpoint: &Path,
        allow_other: bool,
        runtime: Handle,
        node: NodeIdentity,
    ) -> io::Result<Self> {
        let threads = tierio_io::cores().clamp(2, MAX_THREADS);
        let over = |store: Arc<dyn Store>| {
            MountState::Writable(writable::WritableState::new(store, threads).into())
        };
        let state = match &*files {
            MountSource::ReadOnly(view) => {
                MountState::ReadOnly(read_only::ReadOnlyState::new(view.clone()).into())
            }
            MountSource::Origin(files) => over(files.clone()),
            MountSource::Kv(files) => over(files.clone()),
        };
        let mut config = Config::default();
        config.mount_options = vec![
            MountOption::FSName(files.stats().name),
            mountpoint::subtype(),
            if let MountState::ReadOnly(_) = state { MountOption::RO } else { MountOption::RW },
            MountOption::NoAtime,
            MountOption::DefaultPermissions,
        ];
        config.acl = if allow_other { SessionACL::All } else { SessionACL::Owner };
        config.n_threads = Some(threads);
        // With a descriptor each, the threads do not share the kernel's lock on requests under way.
        config.clone_fd = File::open("/dev/fuse").is_ok();

        let handle_tokens = HandleTokens::new(node);
        let id = handle_tokens.mount;
        let (notifier, ended) = match &state {
            MountState::ReadOnly(state) => run(
                read_only::ReadOnlyFs { state: state.clone(), runtime, handle_tokens },
                mountpoint,
                &config,
            )?,
            MountState::Writable(state) => run(
                writable::WritableFs { state: state.clone(), runtime, handle_tokens },
                mountpoint,
                &config,
            )?,
        };
        let device = mountpoint::find(mountpoint).map(|mounted| mounted.device);
        if device.is_some_and(widen_read_ahead) {
            files.view().iter().for_each(|view| view.note_kernel_read_ahead(READ_AHEAD_KIB << 10));
        }
        match &state {
            MountState::ReadOnly(state) => drop(state.notifier.set(notifier)),
            MountState::Writable(state) => drop(state.notifier.set(notifier)),
        }
        let _own = device.map(OwnMount::register);
        Ok(Self { mountpoint: mountpoint.into(), files, device, _own, state, id, ended })
    }

    /// After the mount has ended, finishes the closes under way and closes all other files.
    pub async fn release_files(&self) {
        let MountState::Writable(state) = &self.state else { return };
        // A later mount at this path may have the same device number, but it would answer `statfs`.
        let path = self.is_in_tree().then(|| self.mountpoint.clone());
        let is_dead =
            |path: PathBuf| rustix::fs::statfs(path).err() == Some(rustix::io::Errno::NOTCONN);
        let was_cut_off = tokio::task::spawn_blocking(move || path.is_some_and(is_dead));
        state.close(was_cut_off.await.unwrap_or(true)).await;
    }

    /// Saves what has been written to open files, and takes no more writes.
    pub async fn stop_writers(&self) {
        if let MountState::Writable(state) = &self.state {
            state.stop_writers().await;
        }
    }

    pub fn is_in_tree(&self) -> bool {
        let is_this = |mounted: mountpoint::Mounted| Some(mounted.device) == self.device;
        mountpoint::find(&self.mountpoint).is_some_and(is_this)
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }

    /// Returns once the kernel has let go of the mount, whoever unmounted it.
    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }

    /// Takes the mount out of the tree. Returns whether it was still there. Blocks.
    pub fn detach(&self) -> bool {
        let warn = |error: &io::Error| tracing::warn!(mountpoint = ?self.mountpoint, "cannot unmount: {error}");
        self.is_in_tree()
            && mountpoint::unmount(&self.mountpoint, mountpoint::IfBusy::Detach)
                .inspect_err(warn)
                .is_ok()
    }

    /// Keeps later opens of the evicted objects from being served by the kernel's page cache.
    pub fn forget_objects(&self, is_evicted: impl Fn(ObjectId) -> bool) {
        match &self.state {
            MountState::ReadOnly(state) => state.inodes.retire_objects(is_evicted),
            MountState::Writable(state) => state.store.forget_pages(),
        }
    }

    /// The id by which handle tokens name this mount.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Returns the object or value behind a token's handle, if a client can read its bytes
    /// directly.
    pub fn lendable(&self, handle: u64) -> Option<Lendable> {
        match &self.state {
            MountState::ReadOnly(state) => state.lendable(FileHandle(handle)),
            MountState::Writable(state) => state.lendable(FileHandle(handle)),
        }
    }

    /// Counts and logs a direct read that failed, and returns its errno.
    pub fn note_failed_read(&self, error: &Error) -> i32 {
        self.counters().failed_reads.add(1);
        self.counters().failed(|| self.files.stats().name, error).code()
    }

    fn counters(&self) -> &MountCounters {
        match &self.state {
            MountState::ReadOnly(state) => &state.counters,
            MountState::Writable(state) => &state.counters,
        }
    }

    pub fn stats(&self) -> MountStats {
        let counters = self.counters();
        MountStats {
            mountpoint: self.mountpoint.display().to_string(),
            origin: self.files.stats(),
            opens: counters.opens.get(),
            passthrough_opens: counters.passthrough_opens.get(),
            served_bytes: counters.served_bytes.get(),
            failed_reads: counters.failed_reads.get(),
            read_latency: counters.reads.latency(),
            written_bytes: counters.written_bytes.get(),
            discarded_files: match &self.state {
                MountState::ReadOnly(_) => 0,
                MountState::Writable(state) => state.store.discarded_files(),
            },
            uploads: if let MountSource::Origin(files) = &*self.files {
                Some(files.stats())
            } else {
                None
            },
        }
    }
}

/// Raises the kernel's read-ahead for a mount and returns whether that worked. Only root may do it.
fn widen_read_ahead((major, minor): DeviceNumber) -> bool {
    let setting = format!("/sys/class/bdi/{major}:{minor}/read_ahead_kb");
    std::fs::write(setting, READ_AHEAD_KIB.to_string()).is_ok()
}

pub(crate) fn explain(error: io::Error) -> io::Error {
    let cause = error.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    let device = std::fs::OpenOptions::new().read(true).write(true).open("/dev/fuse");
    io::Error::other(match device {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => format!(
            "cannot open /dev/fuse: {error}; let this user open it (its usual mode is 666), or give the container that device"
        ),
        Err(error) => format!(
            "cannot open /dev/fuse: {error}; load the fuse module, or give the container that device"
        ),
        Ok(_) if cause.contains("no FUSE mount helper") => {
            "fusermount3 is missing; install the fuse3 package, or run as root with CAP_SYS_ADMIN"
                .into()
        }
        Ok(_) => cause,
    })
}
