//! A mount, from the `mount` call to the kernel's last request.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fuser::{Config, MountOption, Session, SessionACL};
use tierio_cache::{ObjectId, View};
use tierio_transports::report::MountStats;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::filesystem::{Filesystem, Shared};
use crate::mountpoint;

const MAX_THREADS: usize = 8;
/// Mapped reads are twice as fast as at the default of 128. More gains nothing, and costs those
/// who map a file only for its header.
const READ_AHEAD_KIB: usize = 4096;

pub struct Mount {
    pub mountpoint: PathBuf,
    /// Tells this mount from a later one at the same place.
    device: Option<String>,
    shared: Arc<Shared>,
    ended: CancellationToken,
}

impl Mount {
    /// Blocks until the kernel has greeted the file system.
    pub fn start(
        view: View,
        mountpoint: &Path,
        allow_other: bool,
        runtime: Handle,
    ) -> io::Result<Self> {
        let mut config = Config::default();
        config.mount_options = vec![
            MountOption::FSName(view.stats().name),
            // fuser passes its own `Subtype` to fusermount only, so root's mounts would lack it.
            MountOption::CUSTOM(format!("subtype={}", mountpoint::SUBTYPE)),
            MountOption::RO,
            MountOption::NoAtime,
            MountOption::DefaultPermissions,
        ];
        config.acl = if allow_other { SessionACL::All } else { SessionACL::Owner };
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        config.n_threads = Some(cores.clamp(2, MAX_THREADS));

        let shared = Arc::new(Shared::new(view));
        let filesystem = Filesystem { shared: shared.clone(), runtime };
        let session = Session::new(filesystem, mountpoint, &config).map_err(explain)?;
        let device = mountpoint::find(mountpoint).map(|mounted| mounted.device);
        if device.as_deref().is_some_and(widen_read_ahead) {
            shared.view.note_kernel_read_ahead(READ_AHEAD_KIB << 10);
        }

        let ended = CancellationToken::new();
        let on_exit = ended.clone().drop_guard();
        std::thread::Builder::new().name("mount".into()).spawn(move || {
            let _on_exit = on_exit;
            if let Err(error) = session.run() {
                tracing::warn!("the mount ended with an error: {error}");
            }
        })?;
        Ok(Self { mountpoint: mountpoint.into(), device, shared, ended })
    }

    /// Returns once the kernel has let go of the mount, whoever unmounted it.
    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }

    /// Takes the mount out of the tree. Returns whether it was still there. Blocks.
    pub fn detach(&self) -> bool {
        let is_this = |mounted: mountpoint::Mounted| Some(mounted.device) == self.device;
        let warn = |error: &io::Error| tracing::warn!(mountpoint = ?self.mountpoint, "cannot unmount: {error}");
        mountpoint::find(&self.mountpoint).is_some_and(is_this)
            && mountpoint::unmount(&self.mountpoint, mountpoint::IfBusy::Detach)
                .inspect_err(warn)
                .is_ok()
    }

    pub fn view(&self) -> &View {
        &self.shared.view
    }

    /// Keeps later opens of these objects from what the kernel has cached of them.
    pub fn forget_objects(&self, is_evicted: impl Fn(ObjectId) -> bool) {
        self.shared.inodes.retire_objects(is_evicted);
    }

    pub fn stats(&self) -> MountStats {
        MountStats {
            mountpoint: self.mountpoint.display().to_string(),
            origin: self.view().stats(),
            opens: self.shared.opens.get(),
            passthrough_opens: self.shared.passthrough_opens.get(),
            served_bytes: self.shared.served_bytes.get(),
            failed_reads: self.shared.failed_reads.get(),
        }
    }
}

/// Only root may change it.
fn widen_read_ahead(device: &str) -> bool {
    let setting = format!("/sys/class/bdi/{device}/read_ahead_kb");
    std::fs::write(setting, READ_AHEAD_KIB.to_string()).is_ok()
}

fn explain(error: io::Error) -> io::Error {
    let cause = error.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    let device = std::fs::OpenOptions::new().read(true).write(true).open("/dev/fuse");
    io::Error::other(match device {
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
