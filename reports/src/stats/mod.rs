//! The rows of `tierio stats`, of which `top` shows some too.

mod devices;
mod pool;
pub mod tiers;

use std::time::Duration;

use tierio_local::report::{
    DirectStats, DirectTraffic, DiskStats, KvEvents, KvStats, Latency, MountStats, NamespaceStats,
    NodeStats, OwedStats, Stats, TenantEvents, TenantStats,
};
use tierio_local::wire::WriteMode;

use crate::text::{count, percent, printable, size, time, wrapped};

/// A label, which is empty for a row that continues the last, and the text.
pub type Row = (&'static str, String);

/// All that `tierio stats` prints.
pub fn page(stats: &Stats) -> String {
    let mut node = vec![("node", describe_node(&stats.node))];
    node.extend(
        stats.node.metrics.iter().map(|at| ("", format!("metrics at http://{at}/metrics"))),
    );
    let parts = [lines(&node), tiers::table(stats).join("\n"), lines(&details(stats))];
    parts.join("\n\n").trim_end().into()
}

pub fn lines(rows: &[Row]) -> String {
    let line = |(label, text): &Row| wrapped(&format!("{label:8}"), &printable(text));
    Vec::from_iter(rows.iter().map(line)).join("\n")
}

pub fn describe_node(node: &NodeStats) -> String {
    let uptime = humantime::format_duration(Duration::from_secs(node.uptime_seconds));
    let state = if node.stopping { ", STOPPING" } else { "" };
    let crashes = match node.crashes {
        0 => String::new(),
        crashes => format!(", restarted {} after a crash", count(crashes, "time")),
    };
    format!("{}, pid {}, up {uptime}{crashes}{state}", node.cache_dir, node.pid)
}

fn details(stats: &Stats) -> Vec<Row> {
    let mut rows = tiers::describe_files(stats);
    rows.extend(describe_disk(&stats.disk, stats.memory.unwritten_bytes));
    rows.extend(stats.devices.iter().flat_map(devices::describe));
    rows.extend(describe_kv(stats));
    rows.extend(stats.tenants.iter().flat_map(describe_tenant));
    rows.extend(describe_direct(&stats.direct));
    rows.extend(describe_owed(&stats.owed));
    rows.extend(stats.pool.iter().flat_map(pool::describe));
    rows.extend(stats.mounts.iter().flat_map(describe_mount));
    rows
}

/// The first row of each thing that the node has. Short sections come first, as `top` cuts off the
/// end.
pub fn summary(stats: &Stats) -> Vec<Row> {
    let first = |rows: Vec<Row>| rows.into_iter().next();
    let mut rows = tiers::describe_files(stats);
    rows.extend(first(describe_kv(stats)));
    rows.extend(describe_owed(&stats.owed).into_iter().filter(|(label, _)| !label.is_empty()));
    rows.extend(stats.mounts.iter().map(describe_mount).filter_map(first));
    rows.extend(stats.devices.iter().map(devices::describe).filter_map(first));
    rows.extend(stats.tenants.iter().map(describe_tenant).filter_map(first));
    rows.extend(stats.kv.namespaces.iter().map(|one| ("kv", describe_namespace(one))));
    rows.extend(stats.pool.iter().flat_map(pool::describe_members));
    rows
}

fn describe_latency(latency: Option<Latency>) -> String {
    latency.map_or("none".into(), |latency| {
        format!("{} (99% within {})", time(latency.median_us), time(latency.p99_us))
    })
}

fn describe_disk(disk: &DiskStats, unwritten_bytes: u64) -> Vec<Row> {
    let [pinned, written, verified, unwritten] =
        [disk.pinned_bytes, disk.written_bytes, disk.verified_bytes, unwritten_bytes].map(size);
    let (files, evicted, engine) = (count(disk.files, "file"), disk.evicted_files, &disk.engine);
    let mut lines = Vec::new();
    if disk.capacity_bytes > 0 {
        lines.push(format!("{files}, {pinned} pinned, {evicted} evicted, on {engine}"));
        lines.push(format!("{written} written, {verified} verified, {unwritten} waiting"));
    }
    if disk.errors + disk.damage_found > 0 {
        let (errors, damage) = (count(disk.errors, "error"), count(disk.damage_found, "time"));
        lines.push(format!("{errors}, damage found {damage}"));
    }
    if disk.failing {
        lines.push("FAILING: the disk takes no writes, so new data stays only in memory".into());
    }
    under("disk", lines)
}

fn under(label: &'static str, lines: impl IntoIterator<Item = String>) -> Vec<Row> {
    std::iter::once(label).chain(std::iter::repeat("")).zip(lines).collect()
}

fn describe_mount(mount: &MountStats) -> Vec<Row> {
    let origin = &mount.origin;
    let (opens, failed) = (count(mount.opens, "open"), count(mount.failed_reads, "failed read"));
    let (served, direct) = (size(mount.served_bytes), mount.passthrough_opens);
    let mut lines = vec![format!("{opens} ({direct} by passthrough), {served} served, {failed}")];
    if mount.read_latency.is_some() {
        lines.push(format!("readers wait {}", describe_latency(mount.read_latency)));
    }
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
    under("mount", [format!("{} from {}", mount.mountpoint, origin.name)].into_iter().chain(lines))
}

/// A row for each path of direct storage that has been used.
fn describe_direct(direct: &DirectStats) -> Vec<Row> {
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
    under("direct", taken.map(|(bytes, path)| format!("{} {path}", size(bytes))))
}

fn describe_owed(owed: &OwedStats) -> Vec<Row> {
    let rows = owed.origins.iter().flat_map(|origin| {
        let state = if origin.uploading { "" } else { ", until it is mounted with --write" };
        let (files, bytes) = (count(origin.files, "file"), size(origin.bytes));
        let error = origin.error.iter().map(|error| ("", format!("FAILING: {error}")));
        [("owed", format!("{bytes} in {files} to {}{state}", origin.name))].into_iter().chain(error)
    });
    rows.collect()
}

pub fn uses_kv(kv: &KvStats) -> bool {
    let KvEvents { puts, misses, lookup_misses, .. } = kv.events;
    !kv.namespaces.is_empty() || kv.connections + puts + misses + lookup_misses > 0
}

fn describe_kv(stats: &Stats) -> Vec<Row> {
    let kv = &stats.kv;
    if !uses_kv(kv) {
        return Vec::new();
    }
    let [values, in_memory, on_disk, unwritten] =
        [kv.value_bytes, kv.memory_bytes, kv.disk_bytes, kv.unwritten_bytes].map(size);
    let (keys, connections) = (count(kv.keys, "key"), count(kv.connections, "connection"));
    let KvEvents { puts, refused_puts, evictions, expirations, .. } = kv.events;
    let KvEvents { misses, lookup_hits, lookup_misses, .. } = kv.events;
    let mut lines = vec![
        format!("{values} in {keys}, {} pinned, {connections}", kv.pinned_keys),
        format!("{in_memory} of memory, {on_disk} of disk, {unwritten} waiting for the disk"),
    ];
    let found =
        |all, missed| format!("{}, {} found", count(all, "key"), percent(all - missed, all));
    let (gets, lookups) = (stats.kv_gets().iter().sum(), lookup_hits + lookup_misses);
    let calls = [
        ("gets", gets, found(gets, misses), kv.get_latency),
        ("lookups", lookups, found(lookups, lookup_misses), kv.lookup_latency),
        (
            "puts",
            puts + refused_puts,
            format!("{puts} stored, {refused_puts} refused"),
            kv.put_latency,
        ),
    ];
    for (name, _, outcome, latency) in calls.into_iter().filter(|(_, keys, ..)| *keys > 0) {
        let batches = latency.map(|_| format!("; a batch takes {}", describe_latency(latency)));
        lines.push(format!("{name}: {outcome}{}", batches.unwrap_or_default()));
    }
    if evictions + expirations > 0 {
        lines.push(format!("{evictions} evicted, {expirations} expired"));
    }
    under("kv", lines.into_iter().chain(kv.namespaces.iter().map(describe_namespace)))
}

pub fn describe_tenant(tenant: &TenantStats) -> Vec<Row> {
    let [values, pinned, in_memory, memory, disk] = [
        tenant.value_bytes,
        tenant.pinned_bytes,
        tenant.memory_used_bytes,
        tenant.memory_capacity_bytes,
        tenant.disk_capacity_bytes,
    ]
    .map(size);
    let (keys, connections) = (count(tenant.keys, "key"), count(tenant.connections, "connection"));
    let TenantEvents { hits, misses, puts, refused_puts } = tenant.events;
    let (gets, found) = (count(hits + misses, "key"), percent(hits, hits + misses));
    let lines = [
        format!("{}: {values} in {keys}, {pinned} pinned, {connections}", tenant.name),
        format!("{in_memory} of its {memory} of memory, and up to {disk} of disk"),
        format!("gets: {gets}, {found} found"),
        format!("puts: {puts} stored, {refused_puts} refused; {} evicted", tenant.evictions),
    ];
    let error = tenant.error.iter().map(|error| format!("NOT LISTENING: {error}"));
    under(
        "tenant",
        lines.into_iter().chain(error).chain(tenant.namespaces.iter().map(describe_namespace)),
    )
}

fn describe_namespace(namespace: &NamespaceStats) -> String {
    let quota = namespace.quota_bytes.map(|bytes| format!(" of {}", size(bytes)));
    let (values, keys) = (size(namespace.value_bytes), count(namespace.keys, "key"));
    format!("{}: {values}{} in {keys}", namespace.name, quota.unwrap_or_default())
}
