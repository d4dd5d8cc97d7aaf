//! The metrics. Their names and labels are public, and kept for good.

mod exposition;

use std::time::{SystemTime, UNIX_EPOCH};

use tierio_local::report::{
    BlockDeviceStats, DeviceState, DirectTraffic, MountStats, PoolStats, Stats, TenantStats,
};

pub use exposition::CONTENT_TYPE;
use exposition::Exposition;

pub fn render(stats: &Stats, is_ready: bool, started: SystemTime) -> String {
    let out = &mut Exposition::default();
    out.add("build_info", "The node's version", &[("version", &stats.node.version)], 1);
    out.add("ready", "Whether /ready says so", &[], u8::from(is_ready));
    let started = started.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    out.add("start_time_seconds", "When the node started, since 1970", &[], started);
    out.add(
        "crashes_total",
        "Serving processes that died and were replaced",
        &[],
        stats.node.crashes,
    );
    tiers(out, stats);
    kv(out, stats);
    direct(out, stats.direct.traffic);
    // The newest mount goes first and wins, since one that has been unmounted may linger at the
    // same path.
    stats.mounts.iter().rev().for_each(|one| mount(out, one));
    stats.devices.iter().for_each(|one| device(out, one));
    stats.tenants.iter().for_each(|one| tenant(out, one));
    stats.pool.iter().for_each(|one| pool(out, one));
    std::mem::take(out).finish()
}

#[rustfmt::skip]
fn tiers(out: &mut Exposition, Stats { tiers, files, memory, disk, owed, .. }: &Stats) {
    for (name, tier) in tiers.named() {
        let labels = &[("tier", name)];
        out.add_all(labels, &[
            ("tier_read_bytes_total", "Files and KV that the node read from the tier, without passthrough", tier.read_bytes),
            ("tier_served_file_bytes_total", "Given to readers of files, by the tier that had them", tier.served_file_bytes),
        ]);
        out.add_times("tier_latency_seconds", "How long the tier took to answer", labels, tier.latency);
    }
    let failing_uploads = owed.origins.iter().filter(|origin| origin.error.is_some()).count();
    out.add_all(&[], &[
        ("spared_bytes_total", "Given to readers of files without asking an origin, with passthrough as an estimate", files.spared_bytes),
        ("passthrough_bytes_total", "Size of the files opened by passthrough, which count as read whole", files.passthrough_bytes),
        ("prefetch_fetched_bytes_total", "Fetched before a reader asked", files.prefetch_fetched_bytes),
        ("prefetch_used_bytes_total", "Prefetched and then read", files.prefetch_used_bytes),
        ("prefetch_wasted_bytes_total", "Prefetched and then lost unread", files.prefetch_wasted_bytes),
        ("memory_capacity_bytes", "The budget of memory", memory.capacity_bytes),
        ("memory_used_bytes", "Memory in use", memory.used_bytes),
        ("memory_unwritten_bytes", "Fetched, and waiting for the disk", memory.unwritten_bytes),
        ("disk_capacity_bytes", "The budget of the cache directory", disk.capacity_bytes),
        ("disk_used_bytes", "Use of the cache directory, without raw devices", disk.used_bytes),
        ("disk_pinned_bytes", "Size of the files that are kept from eviction", disk.pinned_bytes),
        ("disk_files", "Versions of files in the cache directory", disk.files),
        ("disk_written_bytes_total", "Blocks of files written to the cache directory", disk.written_bytes),
        ("disk_evicted_files_total", "Files evicted for room, or by the evict command", disk.evicted_files),
        ("disk_damage_found_total", "Bad blocks, values and summaries that were found", disk.damage_found),
        ("disk_errors_total", "Operations that failed or hung", disk.errors),
        ("disk_failing", "Whether the last write failed, or one hangs", disk.failing.into()),
        ("owed_files", "Written back, and not yet at their origins", owed.files),
        ("owed_bytes", "Written back, and not yet at their origins", owed.bytes),
        ("owed_failing_origins", "Origins to which the last upload of an owed file failed", failing_uploads as u64),
    ]);
}

#[rustfmt::skip]
fn kv(out: &mut Exposition, stats: &Stats) {
    let (kv, events, [memory, disk, pool, miss]) = (&stats.kv, &stats.kv.events, stats.kv_gets());
    out.add_by("kv_gets_total", "Keys of KV gets", "result", &[("hit", memory + disk + pool), ("miss", miss)]);
    out.add_by("tier_kv_hits_total", "Keys of KV gets, by the tier that had them", "tier",
        &[("memory", memory), ("disk", disk), ("pool", pool)]);
    out.add_by("kv_lookups_total", "Keys of lookups", "result",
        &[("hit", events.lookup_hits), ("miss", events.lookup_misses)]);
    out.add_by("kv_puts_total", "Keys of puts", "result",
        &[("stored", events.puts), ("refused", events.refused_puts)]);
    out.add_all(&[], &[
        ("kv_evictions_total", "Keys evicted", events.evictions),
        ("kv_expirations_total", "Keys that expired", events.expirations),
        ("kv_keys", "KV keys in all namespaces", kv.keys),
        ("kv_value_bytes", "Size of the KV values in all namespaces", kv.value_bytes),
        ("kv_pinned_keys", "KV keys that are kept from eviction", kv.pinned_keys),
        ("kv_memory_bytes", "What KV takes of the budget of memory", kv.memory_bytes),
        ("kv_disk_bytes", "What KV takes of the budget of the cache directory", kv.disk_bytes),
        ("kv_unwritten_bytes", "Size of the values that wait for the disk", kv.unwritten_bytes),
        ("kv_written_bytes_total", "Written to disks and devices", kv.written_bytes),
        ("kv_connections", "Connections of KV clients", kv.connections),
    ]);
    for (call, latency) in [("get", kv.get_latency), ("put", kv.put_latency), ("lookup", kv.lookup_latency)] {
        out.add_times("kv_latency_seconds", "How long a batch took", &[("operation", call)], latency);
    }
    for namespace in &kv.namespaces {
        // Prometheus gives targets in Kubernetes a label `namespace` of its own.
        let labels = &[("kv_namespace", &*namespace.name)];
        out.add_all(labels, &[
            ("kv_namespace_keys", "Keys in the namespace", namespace.keys),
            ("kv_namespace_value_bytes", "Size of the values in the namespace", namespace.value_bytes),
        ]);
        if let Some(bytes) = namespace.quota_bytes {
            out.add("kv_namespace_quota_bytes", "The namespace's limit", labels, bytes);
        }
    }
}

#[rustfmt::skip]
fn tenant(out: &mut Exposition, tenant: &TenantStats) {
    out.add_all(&[("tenant", &*tenant.name)], &[
        ("tenant_listening", "Whether the tenant's socket takes clients", tenant.error.is_none().into()),
        ("tenant_connections", "Connections of the tenant's clients", tenant.connections),
        ("tenant_memory_capacity_bytes", "The tenant's budget of memory", tenant.memory_capacity_bytes),
        ("tenant_memory_used_bytes", "What the tenant uses of its memory", tenant.memory_used_bytes),
        ("tenant_disk_capacity_bytes", "The tenant's budget of disk", tenant.disk_capacity_bytes),
        ("tenant_keys", "Keys in the tenant's namespaces", tenant.keys),
        ("tenant_value_bytes", "Size of the values in the tenant's namespaces", tenant.value_bytes),
        ("tenant_hits_total", "Keys that the tenant's gets found", tenant.events.hits),
        ("tenant_misses_total", "Keys that the tenant's gets missed", tenant.events.misses),
        ("tenant_puts_total", "Values that the tenant stored", tenant.events.puts),
        ("tenant_refused_puts_total", "Values of the tenant's that had no room", tenant.events.refused_puts),
        ("tenant_evictions_total", "Keys of the tenant's that were evicted", tenant.evictions),
    ]);
}

#[rustfmt::skip]
fn direct(out: &mut Exposition, moved: DirectTraffic) {
    out.add_by("direct_bytes_total", "Moved by each path of direct storage", "via", &[
        ("disk", moved.disk_bytes), ("memory", moved.memory_bytes), ("pool", moved.pool_bytes),
        ("kernel", moved.kernel_bytes), ("cufile", moved.cufile_bytes),
        ("pinned", moved.pinned_bytes), ("staged", moved.staged_bytes),
    ]);
}

#[rustfmt::skip]
fn mount(out: &mut Exposition, mount: &MountStats) {
    let (labels, origin) = (&[("mountpoint", &*mount.mountpoint)], &mount.origin);
    out.add("mount_info", "A mount and its origin", &[labels[0], ("origin", &origin.name)], 1);
    out.add_all(labels, &[
        ("mount_opens_total", "Files opened", mount.opens),
        ("mount_passthrough_opens_total", "Files opened by passthrough", mount.passthrough_opens),
        ("mount_served_bytes_total", "Size of the reads that the node answered", mount.served_bytes),
        ("mount_failed_reads_total", "Reads that got an error", mount.failed_reads),
        ("mount_written_bytes_total", "Size of the writes that the node took", mount.written_bytes),
        ("mount_discarded_files_total", "Drafts that were never finished", mount.discarded_files),
        ("mount_origin_requests_total", "Attempts to look up, list, read or write", origin.requests),
        ("mount_origin_retries_total", "Attempts that were repeats", origin.retries),
        ("mount_fetched_bytes_total", "Received from the origin", origin.fetched_bytes),
    ]);
    out.add_times("mount_read_latency_seconds", "How long readers waited for the node", labels, mount.read_latency);
    if let Some(uploads) = &mount.uploads {
        out.add("mount_uploaded_bytes_total", "Sent to the origin", labels, uploads.sent_bytes);
    }
}

#[rustfmt::skip]
fn device(out: &mut Exposition, device: &BlockDeviceStats) {
    // A device is labelled by its id, since its path may change at any boot.
    let (labels, class) = (&[("device", &*device.id)], device.class.to_string());
    out.add("device_info", "A raw device", &[labels[0], ("path", &device.path), ("class", &class)], 1);
    for state in DeviceState::ALL {
        out.add("device_state", "Whether the device is in that state", &[labels[0], ("state", state.name())], u8::from(device.state == state));
    }
    out.add_all(labels, &[
        ("device_capacity_bytes", "Size of the device's segments", device.capacity_bytes),
        ("device_used_bytes", "Size of the values and blocks on the device", device.used_bytes),
        ("device_read_bytes_total", "Read from the device", device.read_bytes),
        ("device_written_bytes_total", "Written to the device", device.written_bytes),
        ("device_rewritten_bytes_total", "Written to the device to reclaim space", device.rewritten_bytes),
        ("device_errors_total", "Bad spots, and times that it was set aside", device.errors),
        ("device_damage_found_total", "Failed checksums", device.damage_found),
    ]);
    for (operation, latency) in [("read", device.read_latency), ("write", device.write_latency)] {
        out.add_times("device_latency_seconds", "How long the device took", &[labels[0], ("operation", operation)], latency);
    }
}

/// Members are counted and not named, or a pool's series would grow as the square of its size.
#[rustfmt::skip]
fn pool(out: &mut Exposition, pool: &PoolStats) {
    let members = |is: fn(bool, bool) -> bool| {
        pool.members.iter().filter(|member| is(member.up, member.fallback.is_some())).count() as u64
    };
    out.add_by("pool_members", "Members of the pool, by how this node reaches them", "state", &[
        ("up", members(|up, falls_back| up && !falls_back)),
        ("fallback", members(|up, falls_back| up && falls_back)),
        ("down", members(|up, _| !up)),
    ]);
    out.add_all(&[], &[
        ("pool_sent_bytes_total", "Payloads sent to other nodes", pool.traffic.sent_bytes),
        ("pool_received_bytes_total", "Payloads received from other nodes", pool.traffic.received_bytes),
        ("pool_refused_connections_total", "Handshakes that failed", pool.traffic.refused_connections),
        ("pool_damage_found_total", "Connections closed for a bad frame", pool.traffic.damage_found),
        ("pool_owed_changes", "Values and deletes that members have yet to be told of", pool.owed_changes),
        ("pool_under_replicated_values", "Values on this node whose replicas may lack them", pool.under_replicated_values),
        ("pool_discovery_failing", "Whether the list of members may be out of date", pool.discovery_error.is_some().into()),
    ]);
}
