//! The pool's rows of `stats`.

use tierio_local::report::{DeviceStats, MemberStats, PoolStats};

use super::Row;
use crate::text::{count, size};

/// In a larger pool, only members that need attention are listed.
const MAX_LISTED_MEMBERS: usize = 16;

pub fn describe(pool: &PoolStats) -> Vec<Row> {
    let PoolStats { traffic, members, .. } = pool;
    let up = members.iter().filter(|member| member.up).count();
    let mut heading =
        Vec::from_iter(pool.listen.iter().map(|address| format!("listening on {address}")));
    if !members.is_empty() || pool.listen.is_none() {
        heading.push(format!("{up} of {} up", count(members.len() as u64, "member")));
        heading.push(count(pool.replicas, "replica"));
    }
    heading.extend(pool.draining.then(|| "DRAINING".into()));
    heading.extend(pool.tls.then(|| "TLS".into()));
    let [sent, background_sent, received, background_received] = [
        traffic.sent_bytes,
        traffic.background_sent_bytes,
        traffic.received_bytes,
        traffic.background_received_bytes,
    ]
    .map(size);
    let (blocks, values) = (count(pool.block_hits, "block"), count(pool.kv_hits, "value"));
    let mut lines = vec![
        format!(
            "hits: {blocks} and {values}; {} filled from origins",
            count(pool.filled_blocks, "block")
        ),
        format!(
            "{sent} sent ({background_sent} background), {received} received ({background_received} background)"
        ),
        format!("lanes: {}", pool.lanes),
    ];
    if traffic.refused_connections + traffic.damage_found + pool.owed_changes > 0 {
        lines.push(format!(
            "{} refused, damage found {}, {} owed to members",
            count(traffic.refused_connections, "connection"),
            count(traffic.damage_found, "time"),
            count(pool.owed_changes, "change"),
        ));
    }
    if pool.under_replicated_values > 0 {
        lines.push(format!("UNDER-REPLICATED: {}", count(pool.under_replicated_values, "value")));
    }
    lines.extend(pool.discovery_error.iter().map(|error| format!("FAILING: {error}")));
    let mut rows = vec![("pool", heading.join(", "))];
    rows.extend(lines.into_iter().map(|line| ("", line)));
    rows.extend(pool.devices.iter().map(|device| ("nic", describe_device(device))));
    rows.extend(describe_members(pool));
    rows
}

pub fn describe_members(PoolStats { members, .. }: &PoolStats) -> Vec<Row> {
    let is_listed = |member: &&MemberStats| {
        members.len() <= MAX_LISTED_MEMBERS || !member.up || member.fallback.is_some()
    };
    members.iter().filter(is_listed).map(|member| ("member", describe_member(member))).collect()
}

fn describe_device(DeviceStats { device, sent_bytes, received_bytes }: &DeviceStats) -> String {
    match sent_bytes.zip(*received_bytes) {
        Some((sent, received)) => {
            format!("{device}, {} sent, {} received", size(sent), size(received))
        }
        None => device.to_string(),
    }
}

fn describe_member(member: &MemberStats) -> String {
    let state = match (&member.error, &member.fallback) {
        (Some(error), _) => format!("DOWN: {error}"),
        _ if !member.up => "connecting".into(),
        _ if member.this_node => "this node".into(),
        (_, Some(cause)) => format!("FALLING BACK to tcp: {cause}"),
        _ => format!("over {}", member.fabric),
    };
    let capacity = member.capacity_bytes.map(|bytes| format!(", {}", size(bytes)));
    format!("{}{}, {state}", member.address, capacity.unwrap_or_default())
}
