//! A mount, from the `mount` call to the kernel's last request.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fuser::{Config, FileHandle, Filesystem, MountOption, SessionACL};
use tierio_files::{Lendable, View};
use tierio_io::mounts::{DeviceNumber, OwnMount};
use tierio_io::stash::Stash;
use tierio_local::report::{MountStats, OriginStats};
use tierio_local::socket::handle_token::NodeIdentity;
use tierio_local::wire::MountRequest;
use tierio_local::wire::direct::MountedFile;
use tierio_types::error::Error;
use tierio_writes::{InheritedBytes, KvFiles, OriginFiles, Store};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::connection::{self, KernelAttachment};
use crate::counters::MountCounters;
use crate::handle_tokens::HandleTokens;
use crate::serving::Server;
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

/// A mount's inodes, handles and locks, before it takes requests.
pub struct FileSystem {
    files: Arc<MountSource>,
    state: MountState,
    server: Arc<Server>,
}

pub struct Mount {
    pub mountpoint: PathBuf,
    pub files: Arc<MountSource>,
    device: Arc<OwnedFd>,
    pub attachment: KernelAttachment,
    _own: Option<OwnMount>,
    state: MountState,
    server: Arc<Server>,
    ended: CancellationToken,
}

fn threads() -> usize {
    tierio_io::cores().clamp(2, MAX_THREADS)
}

impl FileSystem {
    /// Takes up what the mount's scope of the stash has, which for a new mount is nothing.
    pub async fn open(
        files: Arc<MountSource>,
        id: u64,
        request: &MountRequest,
        stash: Stash,
        inherited: &InheritedBytes,
        node: NodeIdentity,
    ) -> Self {
        let owner = request.owner;
        let over = async |store: Arc<dyn Store>| {
            let state =
                writable::WritableState::new(store, owner, threads(), stash.clone(), inherited);
            MountState::Writable(state.await.into())
        };
        let state = match &*files {
            MountSource::ReadOnly(view) => MountState::ReadOnly(read_only::ReadOnlyState::new(
                view.clone(),
                view.folder_for_own_files().filter(|_| request.keeps_own_files),
                owner,
                stash.clone(),
            )),
            MountSource::Origin(files) => over(files.clone()).await,
            MountSource::Kv(files) => over(files.clone()).await,
        };
        let server = Server::new(Handle::current(), HandleTokens::new(node, id, &stash));
        Self { files, state, server: server.into() }
    }

    fn config(&self, allow_other: bool) -> Config {
        let mut config = Config::default();
        config.mount_options = vec![
            MountOption::FSName(self.files.stats().name),
            mountpoint::subtype(),
            if matches!(&self.state, MountState::ReadOnly(state) if !state.takes_changes()) {
                MountOption::RO
            } else {
                MountOption::RW
            },
            MountOption::NoAtime,
            MountOption::DefaultPermissions,
        ];
        config.acl = if allow_other { SessionACL::All } else { SessionACL::Owner };
        config.n_threads = Some(threads());
        config
    }
}

impl Mount {
    /// Mounts the file system, or serves it on the device that an earlier process had. Blocks.
    pub fn start(
        file_system: FileSystem,
        mountpoint: &Path,
        allow_other: bool,
        inherited: Option<(OwnedFd, KernelAttachment)>,
    ) -> io::Result<Self> {
        let (config, server) = (file_system.config(allow_other), file_system.server.clone());
        match &file_system.state {
            MountState::ReadOnly(state) => {
                let requests = read_only::ReadOnlyFs { state: state.clone(), server };
                Self::run(requests, file_system, mountpoint, &config, inherited)
            }
            MountState::Writable(state) => {
                let requests = writable::WritableFs { state: state.clone(), server };
                Self::run(requests, file_system, mountpoint, &config, inherited)
            }
        }
    }

    /// Connects to the kernel, and serves `requests` on new threads.
    fn run(
        requests: impl Filesystem,
        FileSystem { files, state, server }: FileSystem,
        mountpoint: &Path,
        config: &Config,
        inherited: Option<(OwnedFd, KernelAttachment)>,
    ) -> io::Result<Self> {
        let (session, device, attachment) = match inherited {
            Some((device, known)) => {
                (connection::take_over(requests, &device, known.terms, config)?, device, known)
            }
            None => {
                let (session, device) = connection::mount(requests, mountpoint, config)?;
                let terms = *server.terms.get().ok_or(io::ErrorKind::NotConnected)?;
                let number = mountpoint::find(mountpoint).map(|mounted| mounted.device);
                (session, device, KernelAttachment { terms, number })
            }
        };
        if !attachment.terms.can_resend() {
            connection::tie_requests_to_process(&session)?;
        }
        if attachment.number.is_some_and(widen_read_ahead) {
            files.view().iter().for_each(|view| view.note_kernel_read_ahead(READ_AHEAD_KIB << 10));
        }
        let (device, ended) = (Arc::new(device), CancellationToken::new());
        match &state {
            MountState::ReadOnly(state) => state.attach(session.notifier(), device.clone()),
            MountState::Writable(state) => drop(state.notifier.set(session.notifier())),
        }
        let (_own, on_exit) =
            (attachment.number.map(OwnMount::register), ended.clone().drop_guard());
        std::thread::Builder::new().name("mount".into()).spawn(move || {
            let _on_exit = on_exit;
            if let Err(error) = session.run() {
                tracing::warn!("the mount ended with an error: {error}");
            }
        })?;
        let mountpoint = mountpoint.into();
        Ok(Self { mountpoint, files, device, attachment, _own, state, server, ended })
    }

    /// The descriptor that keeps the mount alive for as long as any process holds it.
    pub fn device(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }

    /// Leaves all further requests to the successor. Returns once those that may be changing the
    /// node's memory are done, since that is about to be handed over.
    pub async fn pause(&self) {
        self.server.pause();
        if let MountState::Writable(state) = &self.state {
            state.requests.close();
            state.requests.wait().await;
        }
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
        let is_this = |mounted: mountpoint::Mounted| Some(mounted.device) == self.attachment.number;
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

    /// The id by which handle tokens name this mount.
    pub fn id(&self) -> u64 {
        self.server.handle_tokens.mount
    }

    /// Returns the object or value behind a token's handle, if a client can read its bytes
    /// directly.
    pub fn lendable(&self, MountedFile { handle, proof, .. }: MountedFile) -> Option<Lendable> {
        (proof == self.server.handle_tokens.proof_of(handle)).then_some(())?;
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
