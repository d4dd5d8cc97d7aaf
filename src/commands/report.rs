//! `stats` and `ls`.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use tierio_transports::report::{
    CachedFile, DirectStats, DirectTraffic, KvEvents, KvStats, MountStats, OwedStats, Stats,
};
use tierio_transports::wire::{Request, Response, WriteMode};

use super::{connect, connect_or_stand_in, receive, unexpected};
use crate::text::{count, print, printable, size};

pub fn stats_as_json(cache_dir: &Path) -> Result<String> {
    let mut client = connect(cache_dir)?;
    client.send(&Request::Stats)?;
    match receive(&mut client)? {
        Response::Stats(text) => Ok(text),
        other => Err(unexpected(&other)),
    }
}

pub fn stats(cache_dir: &Path, json: bool) -> Result<()> {
    let text = stats_as_json(cache_dir)?;
    match json {
        true => print(&format!("{:#}", serde_json::from_str::<serde_json::Value>(&text)?)),
        false => print(&describe(&serde_json::from_str(&text)?)),
    }
}

fn describe(
    Stats { node, memory, disk, devices, kv, direct, owed, pool, mounts }: &Stats,
) -> String {
    let uptime = humantime::format_duration(Duration::from_secs(node.uptime_seconds));
    let of = |used, capacity| format!("{} of {}", size(used), size(capacity));
    let mut rows = vec![
        ("node", format!("{}, pid {}, up {uptime}", node.cache_dir, node.pid)),
        (
            "memory",
            format!(
                "{}, {} waiting for the disk",
                of(memory.used_bytes, memory.capacity_bytes),
                size(memory.unwritten_bytes)
            ),
        ),
    ];
    if disk.capacity_bytes == 0 {
        rows.push(("disk", "none".into()));
    } else {
        let (used, files) = (of(disk.used_bytes, disk.capacity_bytes), count(disk.files, "file"));
        let [pinned, read, written, verified] =
            [disk.pinned_bytes, disk.read_bytes, disk.written_bytes, disk.verified_bytes].map(size);
        rows.extend([
            ("disk", format!("{used} in {files}, {pinned} pinned, {} evicted", disk.evicted_files)),
            (
                "",
                format!("{read} read, {written} written, {verified} verified, on {}", disk.engine),
            ),
            (
                "",
                format!(
                    "{}, damage found {}",
                    count(disk.errors, "error"),
                    count(disk.damage_found, "time")
                ),
            ),
        ]);
    }
    if disk.failing {
        rows.push((
            "",
            "FAILING: the disk takes no writes, so new data stays only in memory".into(),
        ));
    }
    rows.extend(devices.iter().flat_map(super::devices::describe));
    rows.extend(describe_kv(kv));
    rows.extend(describe_direct(direct));
    rows.extend(describe_owed(owed));
    rows.extend(pool.iter().flat_map(super::pool_report::describe));
    rows.extend(mounts.iter().flat_map(describe_mount));
    let lines: Vec<_> =
        rows.iter().map(|(label, text)| format!("{label:8}{}", printable(text))).collect();
    lines.join("\n")
}

fn describe_mount(mount: &MountStats) -> Vec<(&'static str, String)> {
    let origin = &mount.origin;
    let (opens, failed) = (count(mount.opens, "open"), count(mount.failed_reads, "failed read"));
    let (served, direct) = (size(mount.served_bytes), mount.passthrough_opens);
    let mut lines = vec![format!("{opens} ({direct} by passthrough), {served} served, {failed}")];
    if origin.requests > 0 {
        let [fetched, ahead] = [origin.fetched_bytes, origin.prefetched_bytes].map(size);
        let requests = count(origin.requests, "request");
        lines.push(format!(
            "{fetched} fetched ({ahead} ahead) in {requests}, {} retried",
            origin.retries
        ));
    }
    if origin.remembered_answers > 0 {
        let answers = count(origin.remembered_answers, "name");
        lines.push(format!("{answers} answered from the cache while the origin was down"));
    }
    if mount.written_bytes + mount.discarded_files > 0 {
        let discarded = count(mount.discarded_files, "unfinished file");
        lines.push(format!("{} written, {discarded} discarded", size(mount.written_bytes)));
    }
    if let Some(uploads) = &mount.uploads {
        let mode = if uploads.mode == WriteMode::Back { "back" } else { "through" };
        let (files, sent) = (count(uploads.files, "file"), size(uploads.sent_bytes));
        lines.push(format!("writes {mode}: {files} uploaded, {sent} sent"));
        lines.extend(uploads.conflicts.iter().map(|conflict| format!("CONFLICT: {conflict}")));
    }
    let heading = ("mount", format!("{} from {}", mount.mountpoint, origin.name));
    [heading].into_iter().chain(lines.into_iter().map(|line| ("", line))).collect()
}

/// Only the paths that have been taken.
fn describe_direct(direct: &DirectStats) -> Vec<(&'static str, String)> {
    let DirectTraffic { bounced_bytes, retried_bytes, .. } = direct.traffic;
    let paths = [
        (direct.traffic.disk_bytes, format!("from disk ({} bounced)", size(bounced_bytes))),
        (
            direct.traffic.pool_bytes,
            format!("from the pool ({} relayed)", size(direct.relayed_bytes)),
        ),
        (direct.traffic.memory_bytes, format!("from memory ({} retried)", size(retried_bytes))),
        (direct.traffic.kernel_bytes, "through the mount".into()),
        (direct.traffic.cufile_bytes, "by cuFile".into()),
        (direct.traffic.pinned_bytes, "by CUDA through pinned buffers".into()),
        (direct.traffic.staged_bytes, "staged for other devices".into()),
        (direct.buffer_bytes, format!("in {}", count(direct.buffers, "registered buffer"))),
    ];
    let taken = paths.into_iter().filter(|(bytes, _)| *bytes > 0);
    let labels = std::iter::once("direct").chain(std::iter::repeat(""));
    labels.zip(taken.map(|(bytes, path)| format!("{} {path}", size(bytes)))).collect()
}

fn describe_owed(owed: &OwedStats) -> Vec<(&'static str, String)> {
    let rows = owed.origins.iter().flat_map(|origin| {
        let state = if origin.uploading { "" } else { ", until it is mounted with --write" };
        let (files, bytes) = (count(origin.files, "file"), size(origin.bytes));
        let error = origin.error.iter().map(|error| ("", format!("FAILING: {error}")));
        [("owed", format!("{bytes} in {files} to {}{state}", origin.name))].into_iter().chain(error)
    });
    rows.collect()
}

/// Nothing for a node whose KV is unused.
fn describe_kv(kv: &KvStats) -> Vec<(&'static str, String)> {
    let KvEvents { memory_hits, disk_hits, misses, lookup_hits, lookup_misses, .. } = kv.events;
    if kv.namespaces.is_empty() && kv.connections + kv.events.puts + misses + lookup_misses == 0 {
        return Vec::new();
    }
    let [values, in_memory, on_disk, unwritten] =
        [kv.value_bytes, kv.memory_bytes, kv.disk_bytes, kv.unwritten_bytes].map(size);
    let (keys, connections) = (count(kv.keys, "key"), count(kv.connections, "connection"));
    let KvEvents { puts, refused_puts, evictions, expirations, .. } = kv.events;
    let mut rows = vec![
        ("kv", format!("{values} in {keys}, {} pinned, {connections}", kv.pinned_keys)),
        ("", format!("{in_memory} of memory, {on_disk} of disk, {unwritten} waiting for the disk")),
        ("", format!("gets: {memory_hits} from memory, {disk_hits} from disk, {misses} missed")),
        ("", format!("lookups: {lookup_hits} found, {lookup_misses} missed")),
        (
            "",
            format!(
                "puts: {puts} stored, {refused_puts} refused; {evictions} evicted, {expirations} expired"
            ),
        ),
    ];
    rows.extend(kv.namespaces.iter().map(|namespace| {
        let quota = namespace.quota_bytes.map(|bytes| format!(" of {}", size(bytes)));
        let (values, keys) = (size(namespace.value_bytes), count(namespace.keys, "key"));
        ("", format!("{}: {values}{} in {keys}", namespace.name, quota.unwrap_or_default()))
    }));
    rows
}

pub fn list(cache_dir: &Path, json: bool) -> Result<()> {
    let mut client = connect_or_stand_in(cache_dir)?;
    client.send(&Request::ListFiles)?;
    let mut files: Vec<CachedFile> = Vec::new();
    loop {
        match receive(&mut client)? {
            Response::Files(more) => files.extend(more),
            Response::Done => break,
            other => return Err(unexpected(&other)),
        }
    }
    files.sort_by(|a, b| a.name.cmp(&b.name));
    if json {
        return print(&serde_json::to_string_pretty(&files)?);
    }
    print(&format!("{:>10}  {:>6}  {:6}  NAME", "SIZE", "CACHED", "PINNED"))?;
    for file in files {
        let percent = (file.cached_bytes * 100).checked_div(file.size_bytes).unwrap_or(100);
        let pinned = if file.pinned { "yes" } else { "-" };
        print(&format!(
            "{:>10}  {percent:>5}%  {pinned:6}  {}",
            size(file.size_bytes),
            printable(&file.name)
        ))?;
    }
    Ok(())
}
