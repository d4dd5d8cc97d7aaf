//! Taking devices on, finding them again, and letting them go. Everything here blocks.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use tierio_io::arena::PAGE_BYTES;
use tierio_io::disk::{Medium, devices_of_size, peek};
use tierio_local::wire::devices::{Class, Wanted};

use super::ExtentStore;
use super::device::Device;
use super::device_list::Enrolled;
use super::format::DeviceId;
use super::label::{DeviceLabel, MARGIN_BYTES, PLACES, content_of};

const MIN_DEVICE_BYTES: u64 = 64 << 20;
const MAX_DEVICES: DeviceId = 64;
/// Less than the time after which a device counts as hung.
const CLAIM_WITHIN: Duration = Duration::from_secs(3);
const CLAIMS_APART: Duration = Duration::from_millis(10);

/// A device that has been claimed and found fit, and not yet written to.
pub struct Candidate {
    path: PathBuf,
    class: Option<Class>,
    medium: Medium,
    /// What enrolling it will destroy.
    content: Option<&'static str>,
    /// The device, if the node has already enrolled it.
    pub known: Option<Arc<Device>>,
}

fn refusal(cause: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, cause)
}

pub fn about(path: &Path) -> impl Fn(io::Error) -> io::Error {
    |error| io::Error::new(error.kind(), format!("cannot use {}: {error}", path.display()))
}

fn back_margin_at(medium: &Medium) -> u64 {
    (medium.size_bytes - MARGIN_BYTES as u64) / PAGE_BYTES as u64 * PAGE_BYTES as u64
}

/// The position of the last page, if the back margin stops short of it. That page matters because a
/// partition table keeps its backup in the very last sector.
fn last_page_at(medium: &Medium) -> Option<u64> {
    let end = back_margin_at(medium) + MARGIN_BYTES as u64;
    (medium.traits.sector_bytes.is_some() && end < medium.size_bytes)
        .then(|| medium.size_bytes - PAGE_BYTES as u64)
}

fn read_back_margin(medium: &Medium) -> io::Result<Vec<u8>> {
    let mut back = medium.read(back_margin_at(medium), MARGIN_BYTES)?;
    if let Some(at) = last_page_at(medium) {
        back.extend(medium.read(at, PAGE_BYTES)?);
    }
    Ok(back)
}

fn write_label(medium: &Medium, label: DeviceLabel) -> io::Result<()> {
    PLACES.iter().try_for_each(|&at| medium.write(at as u64, &label.bytes()))?;
    medium.file.sync_data()
}

fn clear_margins(medium: &Medium) -> io::Result<()> {
    let blank = vec![0; MARGIN_BYTES];
    [back_margin_at(medium), 0].iter().try_for_each(|&at| medium.write(at, &blank))?;
    last_page_at(medium).into_iter().try_for_each(|at| medium.write(at, &blank[..PAGE_BYTES]))?;
    medium.file.sync_data()
}

/// Claims a device that has this node's label. The kernel keeps a killed node's claim until that
/// node's last requests have ended, which may be after the next has started.
fn claim_own(path: &Path) -> io::Result<Medium> {
    let began = Instant::now();
    loop {
        match Medium::claim(path) {
            Err(error)
                if error.kind() == io::ErrorKind::ResourceBusy
                    && began.elapsed() < CLAIM_WITHIN =>
            {
                std::thread::sleep(CLAIMS_APART);
            }
            outcome => return outcome,
        }
    }
}

impl ExtentStore {
    fn claim(&self, path: &Path) -> io::Result<Medium> {
        Medium::claim(path).or_else(|error| {
            let front =
                (error.kind() == io::ErrorKind::ResourceBusy).then(|| peek(path, MARGIN_BYTES));
            let label = front.and_then(|front| DeviceLabel::in_margin(&front.ok()?).ok()?);
            let is_due_back =
                |device: &Arc<Device>| Some(device.label) == label && !device.is_attached();
            if self.raw_devices().iter().any(is_due_back) { claim_own(path) } else { Err(error) }
        })
    }

    /// Claims a device and checks that it may be used. `wipe_flag` is the option to suggest if it
    /// holds other data, or `None` if the user has already asked to wipe it.
    pub fn examine(&self, wanted: &Wanted, wipe_flag: Option<&str>) -> io::Result<Candidate> {
        let path = PathBuf::from(&wanted.path);
        if path.to_str().is_none() {
            return Err(refusal("its path is not UTF-8".into()));
        }
        let medium = self.claim(&path)?;
        if medium.size_bytes < MIN_DEVICE_BYTES {
            let (size, least) = (ByteSize(medium.size_bytes), ByteSize(MIN_DEVICE_BYTES));
            // A loop device or a namespace that has lost its storage is there, and empty.
            let kind =
                if size.0 == 0 { io::ErrorKind::NotFound } else { io::ErrorKind::InvalidInput };
            return Err(io::Error::new(kind, format!("it has {size}, and a device needs {least}")));
        }
        let front = medium.read(0, MARGIN_BYTES)?;
        let label = match DeviceLabel::in_margin(&front) {
            Err(_) if wipe_flag.is_none() => None,
            other => other?,
        };
        let content = match label {
            Some(label) if label.node == self.node => None,
            Some(_) => Some("the cache of another tierio node"),
            None => content_of(&front, &read_back_margin(&medium)?),
        };
        if let Some((content, flag)) = content.zip(wipe_flag) {
            return Err(refusal(format!("it holds {content}; to destroy that, give {flag}")));
        }
        let known = self.raw_devices().into_iter().find(|device| Some(device.label) == label);
        if known.as_ref().is_some_and(|device| medium.size_bytes < device.size_bytes) {
            return Err(refusal("it has shrunk; drain it, and add it again".into()));
        }
        Ok(Candidate { path, class: wanted.class, medium, content, known })
    }

    /// Wipes and labels a new device. For a known one it only notes the path, and the caller looks
    /// for it there with a timeout, in case it hangs.
    pub fn enrol(&self, candidate: Candidate) -> io::Result<Arc<Device>> {
        let Candidate { path, class, medium, content, known } = candidate;
        if let Some(device) = known {
            class.into_iter().for_each(|class| device.set_class(class));
            device.look_at(path);
            return Ok(device);
        }
        let number = (1..=MAX_DEVICES).find(|&number| self.device(number).is_none());
        let limit = || refusal(format!("the node has {MAX_DEVICES} devices, which is the limit"));
        let detected = if medium.traits.is_slow { Class::Capacity } else { Class::Fast };
        let enrolled = Enrolled {
            number: number.ok_or_else(limit)?,
            id: fastrand::u64(..),
            path: path.clone(),
            given: Some(path.clone()),
            size_bytes: medium.size_bytes,
            class: class.unwrap_or(detected),
            written: (0, 0),
        };
        medium.make_private()?;
        let device = Device::new(self.node, &enrolled, self.health.clone())?;
        // In this order a crash leaves a device that the node knows for its own, and empty.
        self.ledger.add_device(device.number)?;
        self.save_device_list(|_| ())?;
        if let Some(content) = content {
            tracing::warn!("wiping {}, which holds {content}", path.display());
        }
        clear_margins(&medium)?;
        medium.forget_partitions();
        write_label(&medium, device.label)?;
        device.attach(path, medium);
        self.devices.write().insert(device.number, device.clone());
        let saved = self.save_device_list(|_| ());
        saved.inspect_err(|_| drop(self.devices.write().remove(&device.number))).map(|()| device)
    }

    /// Where a device that is away may be.
    pub fn places_of(device: &Device) -> Vec<PathBuf> {
        let last = device.path();
        let real = last.canonicalize().unwrap_or_default();
        let others = devices_of_size(device.size_bytes).into_iter().filter(|path| *path != real);
        [last].into_iter().chain(others).collect()
    }

    /// Claims the device, if it is at `path` and takes writes. Anything else there is only read.
    pub fn reclaim(device: &Device, path: &Path) -> io::Result<Medium> {
        let require_label = |front: Vec<u8>| match DeviceLabel::in_margin(&front)? {
            Some(label) if label == device.label => Ok(()),
            _ => Err(io::Error::other("something else is in its place")),
        };
        require_label(peek(path, MARGIN_BYTES)?)?;
        let medium = claim_own(path)?;
        require_label(medium.read(0, MARGIN_BYTES)?)?;
        if medium.size_bytes < device.size_bytes {
            return Err(io::Error::other("it has shrunk"));
        }
        medium.make_private()?;
        write_label(&medium, device.label).map(|()| medium)
    }

    /// Removes a device that has no live record left. Its label is erased, unless it is away.
    pub fn dismiss(&self, device: &Arc<Device>) -> io::Result<()> {
        self.devices.write().remove(&device.number);
        let saved = self.save_device_list(|_| ());
        saved.inspect_err(|_| drop(self.devices.write().insert(device.number, device.clone())))?;
        self.ledger.remove_device(device.number);
        let attachment = device.attachment();
        device.detach("it has been drained".into());
        if let Err(error) = attachment.map_or(Ok(()), |one| clear_margins(&one.medium)) {
            tracing::warn!("cannot take the label off {}: {error}", device.path().display());
        }
        Ok(())
    }
}
