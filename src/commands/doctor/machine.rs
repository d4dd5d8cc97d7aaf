//! FUSE, passthrough, io_uring and the cache's file system, each tried for real.

use std::fs::File;
use std::io;
use std::path::Path;

use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::Errno;
use tierio_fs::{KernelTerms, mountpoint};
use tierio_io::disk::{DiskIo, PageLock};
use tierio_local::report::Stats;
use tierio_reports::text::size;

use super::{Check, CheckStatus};
use crate::commands::paths;
use crate::node::directory::is_cache;
use crate::settings::NodeSettings;

const LITTLE_ROOM_BYTES: u64 = 1 << 30;
/// The size of a typical shard, for the test of locking pages. It takes only address space.
const SHARD_BYTES: usize = 256 << 20;
const ON_AN_SSD: &str = "give a --cache-dir on a local SSD, with ext4 or XFS";

pub fn check(settings: &NodeSettings, stats: Option<&Stats>) -> Vec<Check> {
    let directory = paths::nearest_existing(settings.cache_dir());
    let trial = tempfile::tempfile_in(directory);
    // Passthrough depends on the cache's file system, but FUSE can be tried without it.
    let backing = trial.as_ref().map_or_else(|_| tempfile::tempfile(), File::try_clone);
    let mut checks = Vec::from(fuse(backing));
    checks.extend([ring(stats), file_system(directory, &trial, settings, stats)]);
    checks.extend(trial.iter().map(direct_io));
    checks
}

fn fuse(backing: io::Result<File>) -> [Check; 3] {
    let try_it = || {
        let directory = tempfile::Builder::new().prefix("tierio-doctor-").tempdir()?;
        let backing = backing?;
        let taken = tierio_fs::probe(directory.path(), &backing);
        let lock = || PageLock::new(backing, SHARD_BYTES)?.lock_if_cached().map(drop);
        io::Result::Ok(taken.map(|taken| (taken, lock())))
    };
    // Signals are blocked for these few milliseconds, or Ctrl-C would leave a dead mount.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let tried = try_it();
    let _ = mask.and_then(|mask| mask.thread_set_mask());
    let outcome = match tried {
        Ok(outcome) => outcome,
        Err(error) => {
            let finding = format!("not tried, since there is no temporary directory: {error}");
            return ["fuse", "passthrough", "restarts"]
                .map(|name| Check::new(name, CheckStatus::Skipped, &finding));
        }
    };
    match outcome {
        Ok((probed, locked)) => [
            Check::new("fuse", CheckStatus::Ok, "a trial mount works"),
            passthrough((probed.passthrough, locked)),
            restarts(probed.terms),
        ],
        Err(error) => {
            let cure = "install the fuse3 package, or give a container /dev/fuse and CAP_SYS_ADMIN";
            let cost = "nothing can be mounted, though KV works";
            [
                Check::from_error("fuse", &error.to_string(), cost, cure),
                Check::new("passthrough", CheckStatus::Skipped, "it needs FUSE"),
                Check::new("restarts", CheckStatus::Skipped, "it needs FUSE"),
            ]
        }
    }
}

fn restarts(terms: KernelTerms) -> Check {
    if terms.can_resend() {
        return Check::new(
            "restarts",
            CheckStatus::Ok,
            "a crash or an upgrade of the node is a pause",
        );
    }
    Check::new("restarts", CheckStatus::Warning, "the kernel cannot send FUSE requests again").costs(
        "mounts and open files outlive a crash or an upgrade, but calls under way fail with ECONNABORTED, and page faults with SIGBUS",
        "use Linux 6.9 or later",
    )
}

fn passthrough((taken, locked): (io::Result<()>, io::Result<()>)) -> Check {
    let cost = "loads from the page cache take up to half as long again";
    let error = match (taken, locked) {
        (Ok(()), Ok(())) => {
            return Check::new(
                "passthrough",
                CheckStatus::Ok,
                "the kernel reads checked files by itself",
            );
        }
        (Ok(()), Err(error)) => {
            let finding = format!("checked pages cannot be locked in memory: {error}");
            let cure = match error.kind() {
                io::ErrorKind::Unsupported => ON_AN_SSD,
                io::ErrorKind::Other => "allow cachestat in the container's seccomp profile",
                _ => "give the node CAP_IPC_LOCK, or raise `ulimit -l`",
            };
            return Check::new("passthrough", CheckStatus::Warning, finding).costs(cost, cure);
        }
        (Err(error), _) => error,
    };
    let (finding, cure) = match Errno::from_io_error(&error) {
        None => {
            let release = rustix::system::uname().release().to_string_lossy().into_owned();
            let cure = "use Linux 6.9 or later, built with CONFIG_FUSE_PASSTHROUGH";
            (format!("Linux {release} does not offer it"), cure)
        }
        Some(Errno::PERM) => {
            let cure =
                "run the node as root, as the systemd service does, outside a user namespace";
            ("this user lacks CAP_SYS_ADMIN".into(), cure)
        }
        Some(_) => (format!("the kernel refuses the cache's files: {error}"), ON_AN_SSD),
    };
    Check::new("passthrough", CheckStatus::Warning, finding).costs(cost, cure)
}

fn ring(stats: Option<&Stats>) -> Check {
    // The node's own report counts first, since it may run under another seccomp profile than this
    // command.
    let finding = match (stats.map(|stats| &*stats.disk.engine), DiskIo::on_ring()) {
        (Some("io_uring"), _) | (None | Some("none"), Ok(_)) => {
            return Check::new("io_uring", CheckStatus::Ok, "it is available");
        }
        (_, Err(error)) => format!("it is not available: {error}"),
        (_, Ok(_)) => "the running node was refused it".into(),
    };
    Check::new("io_uring", CheckStatus::Warning, finding).costs(
        "disk I/O runs on threads, which takes more CPU, and devices get no write streams",
        "allow io_uring_setup and io_uring_enter in the seccomp profile, and set the sysctl kernel.io_uring_disabled to 0",
    )
}

fn file_system(
    directory: &Path,
    trial: &io::Result<File>,
    settings: &NodeSettings,
    stats: Option<&Stats>,
) -> Check {
    let (name, shown) = ("cache", directory.display());
    if let Err(error) = trial {
        return Check::new(name, CheckStatus::Failed, format!("cannot write in {shown}: {error}"))
            .costs("a node cannot keep its cache there", "give a --cache-dir of your own");
    }
    let resolved = directory.canonicalize().unwrap_or_else(|_| directory.into());
    let above = mountpoint::all().into_iter().filter(|mount| resolved.starts_with(&mount.path));
    let nearest = above.max_by_key(|mount| mount.path.as_os_str().len());
    let kind = nearest.map_or("an unknown file system".into(), |mount| mount.kind);
    let space = rustix::fs::statvfs(directory);
    let free_bytes = space.map_or(0, |space| space.f_bavail.saturating_mul(space.f_frsize));
    let finding = format!("{shown} is on {kind}, with {} free", size(free_bytes));
    let is_remote = ["nfs", "cifs", "smb", "ceph", "lustre", "9p", "virtiofs", "fuse"]
        .iter()
        .any(|remote| kind.starts_with(remote));
    let wanted_bytes = match (stats, settings.disk_bytes) {
        (Some(Stats { disk, .. }), _) => disk.capacity_bytes.saturating_sub(disk.used_bytes),
        // Without its node, there is no telling how much of the budget an existing cache already
        // holds.
        (None, Some(bytes)) if bytes != u64::MAX && !is_cache(directory) => bytes,
        (None, _) => LITTLE_ROOM_BYTES,
    };
    let (cost, cure) = match &*kind {
        _ if settings.disk_bytes == Some(0) => {
            return Check::new(name, CheckStatus::Ok, finding);
        }
        "tmpfs" | "ramfs" => ("the disk tier takes memory, and is lost at a reboot", ON_AN_SSD),
        _ if is_remote => ("cached reads are only as fast as that is", ON_AN_SSD),
        _ if free_bytes < wanted_bytes => (
            "the cache will evict early, and may fill the file system",
            "free some space, lower --disk, or give another --cache-dir",
        ),
        _ => return Check::new(name, CheckStatus::Ok, finding),
    };
    Check::new(name, CheckStatus::Warning, finding).costs(cost, cure)
}

fn direct_io(file: &File) -> Check {
    match fcntl_setfl(file, OFlags::DIRECT) {
        Ok(()) => Check::new("o_direct", CheckStatus::Ok, "the cache's file system has it"),
        Err(_) => Check::new("o_direct", CheckStatus::Warning, "the cache's file system lacks it")
            .costs(
                "the node's disk I/O is copied through the page cache, and crowds models out of it",
                ON_AN_SSD,
            ),
    }
}
