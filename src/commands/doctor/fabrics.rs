//! RDMA and UB devices, and the locked memory that they need.

use std::io;

use rustix::process::{Resource, getrlimit};
use tierio_fs::signal_masks::mask;
use tierio_io::arena::{Arena, PAGE_BYTES};
use tierio_local::report::Stats;
use tierio_net::fabric::NicReport;
use tierio_net::{Fabric, urma, verbs};
use tierio_reports::text::size;
use tierio_store::memory::MIN_MEMORY_BYTES;

use super::{Check, CheckStatus};
use crate::settings::NodeSettings;

/// The memory to register in a test. It fits the usual 8 MiB limit on locked memory, so that a
/// faulty device is told apart from that limit.
const TRIAL_ARENA_BYTES: usize = 1 << 20;
const CAP_IPC_LOCK: u64 = 1 << 14;
const FALLS_BACK: &str = "the pool falls back to TCP, which takes more CPU and has more latency";

pub fn check(settings: &NodeSettings, stats: Option<&Stats>) -> Vec<Check> {
    let (mut checks, mut most_devices) = (Vec::new(), 0);
    for (name, fabric) in [("rdma", Fabric::Rdma), ("ub", Fabric::Ub)] {
        let in_use = stats.iter().flat_map(|stats| &stats.pool).flat_map(|pool| &pool.devices);
        let in_use = in_use.map(|nic| nic.device.clone()).filter(|nic| nic.fabric == fabric);
        let devices = match Vec::from_iter(in_use) {
            none if none.is_empty() => try_devices(fabric, settings),
            some => Ok(some),
        };
        most_devices = most_devices.max(devices.as_ref().map_or(0, Vec::len));
        checks.extend(describe(name, devices, settings.pool.names(fabric)));
    }
    checks.push(locked_memory(settings, stats, most_devices));
    checks
}

fn try_devices(fabric: Fabric, settings: &NodeSettings) -> io::Result<Vec<NicReport>> {
    let (arena, (for_verbs, for_urma)) = (Arena::new(TRIAL_ARENA_BYTES)?, settings.pool.devices());
    let nics = match fabric {
        Fabric::Ub => urma::open(for_urma, &arena, 0..PAGE_BYTES),
        _ => verbs::open(for_verbs, &arena, 0..PAGE_BYTES),
    };
    Ok(nics?.iter().map(|nic| nic.device()).collect())
}

fn describe(
    name: &'static str,
    devices: io::Result<Vec<NicReport>>,
    is_wanted: bool,
) -> Vec<Check> {
    let of_device = |device: &NicReport| match device.up {
        true => Check::new(name, CheckStatus::Ok, device.to_string()),
        false => Check::new(name, CheckStatus::Warning, device.to_string()).costs(
            "other devices carry its traffic, or TCP if there is none",
            "check its cable and switch port, and that it has an address",
        ),
    };
    let error = match devices {
        Ok(devices) => return devices.iter().map(of_device).collect(),
        Err(error) => error,
    };
    let is_absent = matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::Unsupported);
    vec![match is_absent && !is_wanted {
        true => {
            Check::new(name, CheckStatus::Skipped, format!("no device; only {name}:// needs one"))
        }
        false => Check::new(name, CheckStatus::Warning, error.to_string())
            .costs(FALLS_BACK, "mend that, or use tcp:// in --listen and --pool"),
    }]
}

/// The limit on locked memory, or `None` if there is none. It is the running node's if there is
/// one, since its service has other limits than this shell.
fn lockable_bytes(stats: Option<&Stats>) -> Option<u64> {
    let process = stats.map_or("self".into(), |stats| stats.node.pid.to_string());
    let read = |file| std::fs::read_to_string(format!("/proc/{process}/{file}")).ok();
    let Some((status, limits)) = read("status").zip(read("limits")) else {
        return getrlimit(Resource::Memlock).current;
    };
    let limit = limits.lines().find_map(|line| line.strip_prefix("Max locked memory"))?;
    let bytes = limit.split_whitespace().next()?.parse().ok();
    bytes.filter(|_| mask(&status, "CapEff:") & CAP_IPC_LOCK == 0)
}

fn locked_memory(settings: &NodeSettings, stats: Option<&Stats>, devices: usize) -> Check {
    let name = "locked_memory";
    let Some(limit_bytes) = lockable_bytes(stats) else {
        return Check::new(name, CheckStatus::Ok, "there is no limit");
    };
    let is_wanted = [Fabric::Rdma, Fabric::Ub].iter().any(|&fabric| settings.pool.names(fabric));
    let (devices, limit) = (devices.max(is_wanted.into()) as u64, size(limit_bytes));
    // Each device pins all of the memory, and its bounce buffers, a 32nd of that, once more.
    let needed_bytes = devices * (settings.memory_budget().unwrap_or(MIN_MEMORY_BYTES) / 32 * 33);
    if devices == 0 {
        let finding = format!("the limit is {limit}; only RDMA and UB need more");
        return Check::new(name, CheckStatus::Ok, finding);
    }
    let finding =
        format!("the limit is {limit}, and RDMA or UB needs about {}", size(needed_bytes));
    match needed_bytes < limit_bytes {
        true => Check::new(name, CheckStatus::Ok, finding),
        false => Check::new(name, CheckStatus::Warning, finding).costs(
            FALLS_BACK,
            "raise `ulimit -l` (LimitMEMLOCK=infinity in systemd, IPC_LOCK in a container), or lower --memory",
        ),
    }
}
