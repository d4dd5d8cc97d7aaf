//! A raw device's rows of `stats`.

use tierio_local::report::BlockDeviceStats;

use super::{Row, describe_latency};
use crate::text::{count, size};

pub fn describe(device: &BlockDeviceStats) -> Vec<Row> {
    let BlockDeviceStats { path, class, .. } = device;
    let [used, capacity, read, written, today] = [
        device.used_bytes,
        device.capacity_bytes,
        device.read_bytes,
        device.written_bytes,
        device.written_today_bytes,
    ]
    .map(size);
    let budget = device.daily_write_bytes.map(|bytes| format!(" of {}", size(bytes)));
    let amplification =
        device.write_amplification.map(|ratio| format!(", write amplification {ratio:.2}"));
    let [budget, amplification] = [budget, amplification].map(Option::unwrap_or_default);
    let (errors, damage) = (count(device.errors, "error"), count(device.damage_found, "time"));
    let mut rows = vec![
        ("device", format!("{path}, {class}, {}: {used} of {capacity}", device.state.name())),
        ("", format!("{read} read, {written} written ({today}{budget} today){amplification}")),
        (
            "",
            format!(
                "reads {}, writes {}",
                describe_latency(device.read_latency),
                describe_latency(device.write_latency)
            ),
        ),
        ("", format!("{errors}, damage found {damage}")),
    ];
    rows.extend(device.error.iter().map(|error| ("", format!("AWAY: {error}"))));
    rows
}
