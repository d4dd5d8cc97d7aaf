//! NICs and channels on `tools/soft-urma`, below the calls that use them.

use std::io::ErrorKind;

use futures::FutureExt;
use futures::future::join_all;

use super::endpoint_info::UrmaEndpointInfo;
use super::*;
use crate::driver::endpoint_info::EndpointInfo as _;
use crate::fabric::{Channel, Delivery};
use crate::testing::soft_device::SoftDevice;
use crate::testing::{ARENA_BYTES, BOUNCE_REGION, MIB, Node, join, pattern, scatter, wait_until};
use crate::{Marks, Payload};

fn on(device: &SoftDevice) -> UrmaSettings {
    UrmaSettings { devices: vec![device.name()], ..UrmaSettings::default() }
}

fn node(settings: &UrmaSettings) -> Node {
    Node::new(|arena| open(settings, arena, BOUNCE_REGION))
}

fn refusal(settings: &UrmaSettings) -> String {
    open(settings, &Arena::new(ARENA_BYTES).unwrap(), BOUNCE_REGION).err().unwrap().to_string()
}

/// Bytes go from one node's arena to the other's bounce region, whichever of them moves them.
struct Path {
    /// The channel's end that moves the bytes. `passive` is the other end.
    channel: Box<dyn Channel>,
    passive: Box<dyn Channel>,
    from: Node,
    to: Node,
    device: SoftDevice,
    passive_device: SoftDevice,
}

impl Path {
    fn new(mode: Mode, caps: &str) -> Self {
        let [device, passive_device] = ["mover", "passive"].map(SoftDevice::new);
        device.set("caps", caps);
        let [mover, other] =
            [&device, &passive_device].map(|it| node(&UrmaSettings { mode: Some(mode), ..on(it) }));
        let (channel, passive) = join(&mover, &other);
        let (from, to) = match mode.delivery() {
            Delivery::Written => (mover, other),
            Delivery::Read => (other, mover),
        };
        Self { channel, passive, from, to, device, passive_device }
    }

    async fn carry(&self, payload: Payload, offset: usize) -> io::Result<()> {
        match self.channel.delivery() {
            Delivery::Written => self.channel.write(payload, offset).await,
            Delivery::Read => {
                self.channel.read(&payload.extents_in(&self.from.arena), offset).await
            }
        }
    }

    fn request_lengths(&self) -> Vec<usize> {
        let lines = [self.device.log("write length="), self.device.log("read length=")].concat();
        lines.iter().map(|line| line.split(' ').next().unwrap().parse().unwrap()).collect()
    }
}

#[test]
fn a_device_is_described_with_its_first_active_port_first_eid_and_best_mode() {
    let device = SoftDevice::new("ub");
    device
        .set("eids", &format!("7 {:032x}\n3 {:032x}\n", fastrand::u128(..), 0xfd_u128 << 120 | 3));
    device.set("caps", "port_cnt 3\nport0_state 1\n");
    let described = node(&on(&device)).nic.device();
    let expected = format!("{} (ub), port 1, fd00::3 at index 3, mode rc, MTU 4096", device.name());
    assert_eq!((described.to_string(), described.up), (expected, true));

    let chosen = UrmaSettings { port: Some(0), eid_index: Some(7), ..on(&device) };
    let described = node(&chosen).nic.device();
    assert_eq!((described.port, described.address_index, described.up), (0, Some(7), false));

    for (caps, priorities, mode) in [
        ("trans_mode 1", "0 0 rtp", "rm"),
        ("rc_tp_cap 2\nrm_tp_cap 2", "0 0 rtp\n1 0 ctp", "rc-ctp"),
        ("trans_mode 1", "6 2 ctp", "rm-ctp"),
    ] {
        device.set("caps", caps);
        device.set("priorities", priorities);
        assert_eq!(node(&on(&device)).nic.device().mode.unwrap(), mode);
    }
}

#[test]
fn wrong_settings_are_named_beside_the_right_ones() {
    let device = SoftDevice::new("ub");
    device.set("caps", "trans_mode 1");
    for (settings, cause) in [
        (UrmaSettings { devices: vec!["udma9".into()], ..on(&device) }, "--ub-devices can name "),
        (
            UrmaSettings { port: Some(1), ..on(&device) },
            "it has no port 1: --ub-port must be below 1",
        ),
        (UrmaSettings { eid_index: Some(1), ..on(&device) }, "index 1: --ub-eid-index can be 0"),
        (UrmaSettings { mode: Some(Mode::Rc), ..on(&device) }, "--ub-mode can be rm, rm-ctp"),
    ] {
        let error = refusal(&settings);
        assert!(error.contains(cause), "{error}");
    }
    device.set("priorities", "2 4 rtp\n3 5 ctp\n9 6 rtp");
    let marks = Marks { service_level: Some(5), traffic_class: None };
    let error = node(&on(&device)).nic.open(marks).err().unwrap().to_string();
    assert!(error.contains("no priority for rm has service level 5: choose from 4, 6"), "{error}");
    device.set("caps", "trans_mode 4");
    assert!(refusal(&on(&device)).contains("no reliable mode"));
}

#[test]
fn a_device_whose_eid_has_changed_is_down() {
    let device = SoftDevice::new("ub");
    let node = node(&on(&device));
    assert!(node.nic.device().up);
    device.set("eids", &format!("0 {:032x}", fastrand::u128(..)));
    wait_until("it is down", || !node.nic.device().up);
    assert_eq!(node.nic.open(Marks::default()).err().unwrap().kind(), ErrorKind::NetworkDown);
}

#[test]
fn memory_is_registered_once_with_random_tokens_and_the_least_access() {
    for (mode, local, offered) in [
        (Mode::Rc, ARENA_BYTES, (BOUNCE_REGION.len(), 6)),
        (Mode::Rm, BOUNCE_REGION.len(), (ARENA_BYTES, 2)),
    ] {
        let path = Path::new(mode, "");
        let _more = join(&path.from, &path.to);
        let lines = [path.device.log("register"), path.passive_device.log("register")].concat();
        let (ranges, mut tokens): (Vec<_>, Vec<_>) =
            lines.iter().map(|line| line.split_once(" token_policy=1 token=").unwrap()).unzip();
        let expected =
            [(local, 1), offered].map(|(len, access)| format!("length={len} access={access}"));
        assert_eq!(ranges, [&expected[..], &expected].concat());
        tokens.iter_mut().for_each(|token| *token = token.split(' ').next().unwrap());
        assert_eq!(tokens.iter().collect::<std::collections::HashSet<_>>().len(), 4);
    }
}

#[tokio::test]
async fn transfers_are_cut_to_the_devices_limits_and_wait_for_room() {
    let caps = "max_read_size 5000\nmax_write_size 5000\nmax_jfs_depth 7\nmax_jfs_sge 2";
    for mode in Mode::ALL {
        let path = Path::new(mode, caps);
        let (value, mut transfers, mut expected) = (path.from.value(&pattern(MIB)), vec![], vec![]);
        for (start, piece_bytes) in (0..MIB).step_by(MIB / 16).zip([1024, MIB / 16].repeat(8)) {
            let (payload, bytes) = scatter(&value, start..start + MIB / 16, piece_bytes);
            transfers.push(path.carry(payload, start + 3));
            expected.extend(bytes);
        }
        join_all(transfers).await.into_iter().for_each(Result::unwrap);
        path.to.assert_holds(3, &expected);
        assert_eq!(path.request_lengths().into_iter().max(), Some(5000));
        assert_eq!((path.device.log("full").len(), Arc::strong_count(&value)), (0, 1));
    }
}

#[tokio::test]
async fn a_queue_that_is_full_before_its_depth_is_tried_again() {
    for mode in [Mode::Rc, Mode::Rm] {
        let (path, bytes) = (Path::new(mode, ""), pattern(MIB));
        path.device.set("full", "5");
        path.carry(path.from.payload(&bytes), 0).await.unwrap();
        path.to.assert_holds(0, &bytes);
        assert_eq!((path.device.log("full").len(), path.request_lengths().len()), (5, 16));
    }
}

#[tokio::test]
async fn a_transfer_beyond_the_offered_memory_or_with_another_token_is_refused() {
    let flaws: [(fn(&mut UrmaEndpointInfo), _, _); 2] = [
        (
            |info| info.segment.bytes[32..40].copy_from_slice(&(1u64 << 30).to_le_bytes()),
            ARENA_BYTES,
            "bounds",
        ),
        (|info| info.segment.token ^= 1, 0, "token"),
    ];
    for mode in [Mode::Rc, Mode::Rm] {
        for (defect, place, reason) in flaws {
            let path = Path::new(mode, "");
            let attempt = async |channel: &dyn Channel, place: usize| match channel.delivery() {
                Delivery::Written => channel.write(path.from.payload(b"ab"), place).await,
                Delivery::Read => channel.read(std::slice::from_ref(&(place..place + 2)), 0).await,
            };
            let error = attempt(&*path.channel, ARENA_BYTES - 1).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);

            let mut channels = [path.from.channel(), path.to.channel()];
            channels.rotate_left(usize::from(mode == Mode::Rm));
            let [mut mover, mut passive] = channels;
            let mut info = UrmaEndpointInfo::decode(&passive.endpoint_info()).unwrap();
            defect(&mut info);
            mover.connect(&info.encode()).unwrap();
            passive.connect(&mover.endpoint_info()).unwrap();
            let error = attempt(&*mover, place).await.unwrap_err().to_string();
            assert!(error.contains("the peer refused access (status 8)"), "{error}");
            assert!(
                path.passive_device.log("refused")[0].starts_with(&format!("reason={reason} "))
            );
            path.to.assert_holds(0, &[]);
        }
    }
}

#[tokio::test]
async fn each_error_completion_ends_its_channel_and_the_payload_is_kept_until_that_is_drained() {
    for status in 1..=16 {
        let path = Path::new(Mode::Rc, "");
        let buffer = path.from.buffer(&pattern(MIB));
        path.device.set("inject", &status.to_string());
        let error =
            path.carry(Payload::of_buffer(buffer.clone()), 0).await.unwrap_err().to_string();
        // Statuses 12 to 14 only ever follow a request that has ended with another status.
        let is_named =
            (12..=14).contains(&status) || error.ends_with(&format!("(status {status})"));
        assert!(error.starts_with("a UB transfer failed: ") && is_named, "{error}");
        assert_eq!(path.carry(path.from.payload(b"x"), 0).await.unwrap_err().to_string(), error);
        assert_eq!(Arc::strong_count(&buffer), 2);
        path.channel.close().unwrap();
        assert_eq!(Arc::strong_count(&buffer), 1);
    }
}

#[tokio::test]
async fn nothing_lands_once_the_receiving_end_is_closed() {
    for mode in Mode::ALL {
        let (path, payload_of) =
            (Path::new(mode, ""), |path: &Path, bytes| path.from.payload(bytes));
        path.carry(payload_of(&path, b"early"), 0).await.unwrap();
        let held = path.device.switch_on("hold");
        let mut late = Box::pin(path.carry(payload_of(&path, b"later"), 0));
        assert!((&mut late).now_or_never().is_none());
        match mode.delivery() {
            Delivery::Written => path.passive.close().unwrap(),
            Delivery::Read => path.channel.close().unwrap(),
        }
        drop(held);
        late.await.unwrap_err();
        std::thread::sleep(std::time::Duration::from_millis(150));
        path.to.assert_holds(0, b"early");
    }
}

#[tokio::test]
async fn a_jetty_that_does_not_drain_is_not_closed_and_keeps_its_payload() {
    let path = Path::new(Mode::Rc, "");
    let (buffer, faults) =
        (path.from.buffer(b"kept"), ["hold", "stuck"].map(|it| path.device.switch_on(it)));
    assert!(path.carry(Payload::of_buffer(buffer.clone()), 0).now_or_never().is_none());
    assert_eq!(path.channel.close().unwrap_err().to_string(), "a UB jetty has not drained in 2s");
    assert_eq!(Arc::strong_count(&buffer), 2);
    drop(faults);
    wait_until("it drains", || path.channel.close().is_ok());
    assert_eq!(Arc::strong_count(&buffer), 1);
}

#[tokio::test]
async fn a_device_that_says_nothing_fails_the_transfer() {
    let path = Path::new(Mode::Rm, "");
    let _held = path.device.switch_on("hold");
    let error = path.carry(path.from.payload(b"x"), 0).await.unwrap_err();
    assert_eq!(error.to_string(), "no UB transfer completed in 5s");
}

#[test]
fn the_stand_in_enforces_what_its_readme_says() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tools/soft-urma/selftest.sh");
    let run = std::process::Command::new(script).output().unwrap();
    let log = String::from_utf8_lossy(&run.stdout) + String::from_utf8_lossy(&run.stderr);
    assert!(run.status.success(), "{log}");
}
