//! `device add`, `drain` and `ls`.

use std::path::Path;

use anyhow::Result;
use tierio_local::report::{BlockDeviceStats, Stats};
use tierio_local::wire::{Request, Response};
use tierio_reports::text::{complain, print, printable, size};

use super::progress::await_drain;
use super::{connect, receive, running_settings, send, stats, unexpected};
use crate::cli::DeviceCommand;
use crate::settings::devices;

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
    send(&mut client, &Request::AddDevice { device, wipe })?;
    match receive(&mut client)? {
        Response::DeviceAdded { class, capacity_bytes } => {
            print(&format!("added {}, {}, {class}", path.display(), size(capacity_bytes)))
        }
        other => Err(unexpected(&other)),
    }
}

fn drain(cache_dir: &Path, device: &Path) -> Result<()> {
    let (mut client, path) = (connect(cache_dir)?, std::path::absolute(device)?.into());
    send(&mut client, &Request::DrainDevice { name: device.into(), path })?;
    let [moved, dropped] = await_drain(&mut client)?.map(size);
    if running_settings(cache_dir).ok().flatten().is_some_and(|node| node.names_device(device)) {
        complain("warning: remove it from --device too, or the next start adds it again");
    }
    print(&format!("drained {}: {moved} moved, {dropped} dropped", device.display()))
}

fn list(cache_dir: &Path, json: bool) -> Result<()> {
    let Stats { devices, .. } = stats::fetch(cache_dir)?;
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
        let (state, place) = (device.state.name(), printable(&format!("{path}{cause}")));
        print(&format!("{id}  {class:8}  {state:8}  {capacity:>10}  {used:>10}  {place}"))?;
    }
    Ok(())
}
