//! `device add`, `drain` and `ls`, and the devices in `stats`.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use tierio_transports::report::{BlockDeviceStats, DeviceState, Latency, Stats};
use tierio_transports::wire::{Request, Response};

use super::progress::Progress;
use super::{connect, receive, report, unexpected};
use crate::cli::DeviceCommand;
use crate::settings::devices;
use crate::text::{count, print, printable, size};

pub fn run(cache_dir: &Path, command: DeviceCommand) -> Result<()> {
    match command {
        DeviceCommand::Add { device, wipe } => add(cache_dir, &device, wipe),
        DeviceCommand::Drain { device } => drain(cache_dir, &device),
        DeviceCommand::Ls(format) => list(cache_dir, format.json),
    }
}

fn add(cache_dir: &Path, text: &str, wipe: bool) -> Result<()> {
    let device = devices::parse(text, Path::new(""))?;
    let (mut client, path) = (connect(cache_dir)?, device.path.clone());
    client.send(&Request::AddDevice { device, wipe })?;
    match receive(&mut client)? {
        Response::DeviceAdded { class, capacity_bytes } => {
            print(&format!("added {}, {}, {class}", path.display(), size(capacity_bytes)))
        }
        other => Err(unexpected(&other)),
    }
}

fn drain(cache_dir: &Path, device: &Path) -> Result<()> {
    let (mut client, mut progress) = (connect(cache_dir)?, Progress::new());
    let path = std::path::absolute(device)?.into();
    client.send(&Request::DrainDevice { name: device.into(), path })?;
    let [moved, dropped] = loop {
        match receive(&mut client)? {
            Response::Progress { done_bytes, total_bytes } => {
                progress.show(done_bytes, total_bytes)
            }
            Response::Drained { moved_bytes, dropped_bytes } => {
                break [moved_bytes, dropped_bytes].map(size);
            }
            other => return Err(unexpected(&other)),
        }
    };
    drop(progress);
    print(&format!("drained {}: {moved} moved, {dropped} dropped", device.display()))
}

fn state(device: &BlockDeviceStats) -> &'static str {
    match device.state {
        DeviceState::Up => "up",
        DeviceState::Resting => "resting",
        DeviceState::Draining => "draining",
        DeviceState::Away => "away",
    }
}

fn list(cache_dir: &Path, json: bool) -> Result<()> {
    let Stats { devices, .. } = serde_json::from_str(&report::stats_as_json(cache_dir)?)?;
    if json {
        return print(&serde_json::to_string_pretty(&devices)?);
    }
    print(&format!(
        "{:16}  {:8}  {:8}  {:>10}  {:>10}  PATH",
        "ID", "CLASS", "STATE", "SIZE", "USED"
    ))?;
    for device in &devices {
        let BlockDeviceStats { id, class, path, error, .. } = device;
        let [capacity, used] = [device.capacity_bytes, device.used_bytes].map(size);
        let cause = error.as_ref().map(|error| format!(" ({error})")).unwrap_or_default();
        let (state, place) = (state(device), printable(&format!("{path}{cause}")));
        print(&format!("{id}  {class:8}  {state:8}  {capacity:>10}  {used:>10}  {place}"))?;
    }
    Ok(())
}

pub fn describe(device: &BlockDeviceStats) -> Vec<(&'static str, String)> {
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
    let latency = |of: Option<Latency>| match of {
        Some(Latency { median_us, p99_us }) => {
            let [median, p99] = [median_us, p99_us].map(Duration::from_micros);
            format!("{median:.1?} (99% within {p99:.1?})")
        }
        None => "none".into(),
    };
    let (errors, damage) = (count(device.errors, "error"), count(device.damage_found, "time"));
    let mut rows = vec![
        ("device", format!("{path}, {class}, {}: {used} of {capacity}", state(device))),
        ("", format!("{read} read, {written} written ({today}{budget} today){amplification}")),
        (
            "",
            format!(
                "reads {}, writes {}",
                latency(device.read_latency),
                latency(device.write_latency)
            ),
        ),
        ("", format!("{errors}, damage found {damage}")),
    ];
    rows.extend(device.error.iter().map(|error| ("", format!("AWAY: {error}"))));
    rows
}
