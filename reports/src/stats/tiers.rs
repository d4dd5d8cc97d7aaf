//! The table of tiers, and what they have done together for files.

use tierio_local::report::{FileStats, Latency, Stats, TierStats};

use super::Row;
use crate::text::{count, percent, rate, size, time};

pub const HEADINGS: [&str; 8] = ["TIER", "USED", "FILES", "KV", "READ", "NOW", "MEDIAN", "99%"];

pub fn percentiles(latency: Option<Latency>) -> [String; 2] {
    latency.map_or(["-"; 2].map(String::from), |of| [of.median_us, of.p99_us].map(time))
}

/// The cells under [`HEADINGS`] for each tier that the node has, with the tier's index among all
/// tiers.
pub fn cells(stats: &Stats) -> Vec<(usize, [String; 8])> {
    let Stats { memory, disk, devices, pool, mounts, .. } = stats;
    let of = |used, capacity| format!("{} of {}", size(used), size(capacity));
    let (used, capacity) = (devices.iter())
        .fold((disk.used_bytes, disk.capacity_bytes), |(used, capacity), device| {
            (used + device.used_bytes, capacity + device.capacity_bytes)
        });
    let uses = [
        Some(of(memory.used_bytes, memory.capacity_bytes)),
        (capacity > 0).then(|| of(used, capacity)),
        pool.as_ref().filter(|pool| !pool.members.is_empty()).map(|pool| {
            let up = pool.members.iter().filter(|member| member.up).count();
            format!("{up} of {} up", pool.members.len())
        }),
        Some(count(mounts.len() as u64, "mount")),
    ];
    let (tiers, gets) = (stats.tiers.named(), stats.kv_gets());
    let served_bytes = tiers.iter().map(|(_, tier)| tier.served_file_bytes).sum();
    let row = |(place, used): (usize, Option<String>)| {
        let (name, TierStats { served_file_bytes, read_bytes, read_bytes_per_second, latency }) =
            tiers[place];
        let [median, p99] = percentiles(*latency);
        let files = percent(*served_file_bytes, served_bytes);
        // A key that no tier had is a miss, and no origin is asked for it.
        let keys =
            if name == "origin" { "-".into() } else { percent(gets[place], gets.iter().sum()) };
        let (read, now) = (size(*read_bytes), rate(*read_bytes_per_second));
        Some((place, [name.into(), used?, files, keys, read, now, median, p99]))
    };
    uses.into_iter().enumerate().filter_map(row).collect()
}

pub fn table(stats: &Stats) -> Vec<String> {
    let mut rows = vec![HEADINGS.map(String::from)];
    rows.extend(cells(stats).into_iter().map(|(_, cells)| cells));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; 8] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let line = |row: &[String; 8]| {
        let numbers = row.iter().zip(widths).skip(2).map(|(cell, n)| format!("  {cell:>n$}"));
        format!("{:8}{:2$}{3}", row[0], row[1], widths[1], numbers.collect::<String>())
    };
    rows.iter().map(line).collect()
}

/// The rows on files, which are none until the first file is read or fetched.
pub fn describe_files(stats: &Stats) -> Vec<Row> {
    let FileStats {
        spared_bytes, passthrough_bytes, prefetch_fetched_bytes: prefetched_bytes, ..
    } = stats.files;
    let served_bytes = spared_bytes + stats.tiers.origin.served_file_bytes;
    if served_bytes + prefetched_bytes == 0 {
        return Vec::new();
    }
    let [served, direct, spared, prefetched] =
        [served_bytes, passthrough_bytes, spared_bytes, prefetched_bytes].map(size);
    let [used, wasted] = [stats.files.prefetch_used_bytes, stats.files.prefetch_wasted_bytes]
        .map(|bytes| percent(bytes, prefetched_bytes));
    let mut rows = vec![(
        "files",
        format!("{served} read ({direct} by passthrough), {spared} spared the origins"),
    )];
    if prefetched_bytes > 0 {
        rows.push(("", format!("{prefetched} prefetched: {used} used, {wasted} wasted")));
    }
    rows
}
