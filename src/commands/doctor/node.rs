//! What a running node knows of its own state and its peers.

use std::path::Path;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use anyhow::Result;
use tierio_fs::mountpoint::{self, Mounted};
use tierio_local::report::{DeviceState, MemberStats, PoolStats, Stats};
use tierio_reports::stats::describe_node;
use tierio_reports::text::{count, size};

use super::{Check, CheckStatus};
use crate::commands::temp_node::TempNode;
use crate::settings::NodeSettings;

const MOUNT_ANSWERS_WITHIN: Duration = Duration::from_secs(10);

pub fn check(cache_dir: &Path, running: &Result<Option<Stats>>) -> Vec<Check> {
    let mut checks = match running {
        Ok(None) => {
            let finding = format!("none is running in {}", cache_dir.display());
            let mut checks = vec![Check::new("node", CheckStatus::Skipped, finding)];
            checks.extend(tierio_writes::holds_owed_files(cache_dir).then(|| {
                Check::new(
                    "writes",
                    CheckStatus::Warning,
                    "the cache holds files that an origin is owed",
                )
                .costs("only this machine has them", "mount that origin with --write")
            }));
            checks
        }
        Ok(Some(stats)) => {
            let mut checks = vec![check_version(stats)];
            checks.extend(own_troubles(stats));
            checks
        }
        Err(error) => vec![Check::new("node", CheckStatus::Failed, format!("{error:#}")).costs(
            "its mounts and clients cannot be checked, and may be stuck",
            "run this as the node's user; if it hangs, see node.log and restart it",
        )],
    };
    checks.extend(check_mounts());
    checks
}

/// Checks all tierio mounts on the machine, each on a thread of its own, since its node may hang.
fn check_mounts() -> Vec<Check> {
    let ask = |mount: Mounted| {
        let ((answer, answered), path) = (channel(), mount.path.display().to_string());
        std::thread::spawn(move || answer.send(mount.is_dead()));
        (path, answered)
    };
    let asked = Vec::from_iter(mountpoint::all().into_iter().filter(Mounted::is_tierio).map(ask));
    let deadline = Instant::now() + MOUNT_ANSWERS_WITHIN;
    let judge = |(path, answered): (String, Receiver<bool>)| match answered
        .recv_timeout(deadline.saturating_duration_since(Instant::now()))
    {
        Ok(false) => None,
        Ok(true) => Some(
            Check::new("mount", CheckStatus::Failed, format!("{path} has lost its node")).costs(
                "every access fails",
                format!("mount there again, or `tierio unmount {path}`"),
            ),
        ),
        Err(_) => {
            Some(Check::new("mount", CheckStatus::Failed, format!("{path} does not answer")).costs(
                "its readers wait",
                "see whether its node is stopped or swapped out, and restart it",
            ))
        }
    };
    asked.into_iter().filter_map(judge).collect()
}

fn check_version(stats: &Stats) -> Check {
    let (running, ours) = (&stats.node.version, env!("CARGO_PKG_VERSION"));
    match running == ours {
        true => Check::new("node", CheckStatus::Ok, describe_node(&stats.node)),
        false => {
            Check::new("node", CheckStatus::Warning, format!("it is {running}, and this is {ours}"))
                .costs("it goes on as the version that started it", "restart it")
        }
    }
}

/// The problems that a running node's statistics show.
pub fn troubles(stats: &Stats) -> Vec<Check> {
    let mut checks = own_troubles(stats);
    checks.extend(stats.pool.iter().flat_map(pool_troubles));
    checks
}

fn own_troubles(Stats { disk, devices, owed, mounts, tenants, .. }: &Stats) -> Vec<Check> {
    let mut checks = Vec::new();
    for (name, cause) in tenants.iter().filter_map(|one| Some((&one.name, one.error.as_ref()?))) {
        let finding = format!("the tenant {name} is not served: {cause}");
        let cure = "mend that, and run its `tierio tenant add` again";
        checks.push(
            Check::new("tenant", CheckStatus::Failed, finding)
                .costs("its programs get no KV", cure),
        );
    }
    if disk.failing {
        checks.push(
            Check::new("disk", CheckStatus::Failed, "the cache disk takes no writes").costs(
                "new blocks and values stay only in memory, and writes back fail",
                "free some space, or see node.log and `dmesg` for the disk's errors",
            ),
        );
    } else if disk.errors + disk.damage_found > 0 {
        let (errors, damage) = (count(disk.errors, "error"), count(disk.damage_found, "time"));
        let finding = format!("the cache disk has had {errors}, and damage was found {damage}");
        checks.push(Check::new("disk", CheckStatus::Warning, finding).costs(
            "what was hit became a miss",
            "some damage is usual after a crash; otherwise check `dmesg` and the disk's health",
        ));
    }
    for device in devices {
        let (path, cause) = (&device.path, device.error.as_deref().unwrap_or_default());
        checks.extend(match device.state {
            DeviceState::Away => Some(
                Check::new("device", CheckStatus::Failed, format!("{path} is away: {cause}"))
                    .costs(
                        "what it holds is a miss",
                        format!(
                            "attach it again, or let it go with `tierio device drain {}`",
                            device.id
                        ),
                    ),
            ),
            DeviceState::Resting => Some(
                Check::new(
                    "device",
                    CheckStatus::Warning,
                    format!("{path} has had its writes for today"),
                )
                .costs("it takes no more until midnight UTC", "raise --device-daily-writes"),
            ),
            DeviceState::Up | DeviceState::Draining => None,
        });
    }
    for origin in &owed.origins {
        let (files, bytes) = (count(origin.files, "file"), size(origin.bytes));
        let owed_text = format!("{} is owed {files} ({bytes})", origin.name);
        let (status, finding, cure) = match &origin.error {
            _ if !origin.uploading => (CheckStatus::Warning, owed_text, "mount it with --write"),
            Some(error) => {
                (CheckStatus::Failed, format!("{owed_text}: {error}"), "mend that; it is retried")
            }
            None => continue,
        };
        checks
            .push(Check::new("writes", status, finding).costs("only this machine has them", cure));
    }
    for mount in mounts.iter().filter(|mount| mount.failed_reads > 0) {
        let finding =
            format!("{} has had {}", mount.mountpoint, count(mount.failed_reads, "failed read"));
        checks.push(
            Check::new("mount", CheckStatus::Warning, finding)
                .costs("their readers got an error", "see node.log for each cause"),
        );
    }
    checks
}

/// Checks the pool. Without a running node, a temporary one joins the pool that the settings name.
pub fn check_peers(settings: &NodeSettings, stats: Option<&Stats>) -> Vec<Check> {
    let from_temp_node;
    let stats = match stats.ok_or_else(|| TempNode::start(settings)) {
        Ok(stats) => Some(stats),
        Err(started) => match started.and_then(|one| one.map(|one| one.stats()).transpose()) {
            Ok(stats) => {
                from_temp_node = stats;
                from_temp_node.as_ref()
            }
            Err(error) => {
                return vec![Check::new(
                    "peers",
                    CheckStatus::Skipped,
                    format!("not tried: {error:#}"),
                )];
            }
        },
    };
    let Some(pool) = stats.and_then(|stats| stats.pool.as_ref()) else {
        return vec![Check::new("peers", CheckStatus::Skipped, "there is no --pool")];
    };
    let mut checks = pool_troubles(pool);
    let (up, all) = (pool.members.iter().filter(|member| member.up).count(), pool.members.len());
    let finding = format!("{up} of {} up", count(all as u64, "member"));
    // A member that is down has a warning of its own, which this must not repeat as a failure.
    let summary = match (up, settings.pool.has_members()) {
        (_, false) => Check::new("peers", CheckStatus::Skipped, "the node only serves others"),
        (0, _) => Check::new("peers", CheckStatus::Failed, finding)
            .costs("nothing is shared", "check --pool, and that members run with --listen"),
        _ => Check::new("peers", CheckStatus::Ok, finding),
    };
    checks.insert(0, summary);
    checks
}

fn pool_troubles(pool: &PoolStats) -> Vec<Check> {
    let of_member = |MemberStats { address, error, fallback, .. }: &MemberStats| {
        let (finding, cost, cure) = match (error, fallback) {
            (Some(error), _) => (
                format!("{address} is down: {error}"),
                "what only it holds is a miss, and the others take its share",
                "check that it runs and can be reached, and that both have the same --pool-key-file",
            ),
            (None, Some(cause)) => (
                format!("{address} is reached by TCP: {cause}"),
                "transfers take more CPU and have more latency",
                "run `tierio doctor` on both machines",
            ),
            (None, None) => return None,
        };
        Some(Check::new("peers", CheckStatus::Warning, finding).costs(cost, cure))
    };
    let discovery = pool.discovery_error.iter().map(|error| {
        Check::new("peers", CheckStatus::Warning, format!("the members cannot be listed: {error}"))
            .costs("those that join or leave are not seen", "check --pool, and its etcd or DNS")
    });
    discovery.chain(pool.members.iter().filter_map(of_member)).collect()
}
