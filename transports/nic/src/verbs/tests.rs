//! NICs and channels on Soft-RoCE, below the calls that use them.

use std::cell::RefCell;
use std::io::ErrorKind;
use std::process::Command;
use std::time::Instant;

use futures::FutureExt;
use futures::future::join_all;
use rustix::process::{Resource, getrlimit};

use super::endpoint_info::VerbsEndpointInfo;
use super::memory::VerbsMemory;
use super::sys::*;
use super::*;
use crate::driver::endpoint_info::EndpointInfo as _;
use crate::driver::numa::NumaPlacement;
use crate::driver::queue;
use crate::driver::selection::PinningPlan;
use crate::testing::guest::{Change, assert_tests_passed};
use crate::testing::{ARENA_BYTES, BOUNCE_REGION, MIB, Node, join, pattern, scatter, wait_until};
use crate::{Marks, Payload};

fn node_on(device: &str) -> Node {
    node_with(&VerbsSettings { devices: vec![device.into()], ..VerbsSettings::default() })
}

fn node_with(settings: &VerbsSettings) -> Node {
    Node::new(|arena| open(settings, arena, BOUNCE_REGION))
}

fn refusal(settings: &VerbsSettings) -> String {
    open(settings, &Arena::new(ARENA_BYTES).unwrap(), BOUNCE_REGION).err().unwrap().to_string()
}

#[test]
#[ignore = "needs tools/rxe-vm"]
fn in_guest_devices_are_described_and_wrong_settings_are_named() {
    let any = VerbsSettings::default;
    let nics = open(&any(), &Arena::new(ARENA_BYTES).unwrap(), BOUNCE_REGION).unwrap();
    let devices: Vec<_> = nics.iter().map(|nic| nic.device()).collect();
    assert_eq!(
        devices.iter().map(|device| &device.name).collect::<Vec<_>>(),
        ["rxe0", "rxe1", "rxe2", "rxe3"]
    );
    let second = &devices[1];
    assert_eq!(second.address.to_string(), "::ffff:192.0.2.2");
    assert_eq!((second.port, second.address_index, second.mtu_bytes), (1, Some(1), 4096));
    assert!(second.up && second.near);
    assert!(nics[0].open(Marks { service_level: Some(16), traffic_class: None }).is_err());

    for (settings, cause) in [
        (VerbsSettings { devices: vec!["mlx5_0".into()], ..any() }, "can name rxe0, rxe1"),
        (VerbsSettings { port: Some(2), ..any() }, "rxe2, rxe3: it has no port 2"),
        (VerbsSettings { gid_index: Some(9), ..any() }, "no GID at index 9"),
        (VerbsSettings { pkey_index: Some(1), ..any() }, "--ib-pkey-index must be below 1"),
        (VerbsSettings { mtu_bytes: Some(1500), ..any() }, "--ib-mtu is 512"),
    ] {
        let error = refusal(&settings);
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
#[ignore = "needs tools/rxe-vm"]
fn in_guest_an_unusable_device_is_skipped_unless_it_was_named() {
    let _small = Change::new("eth0", "mtu 1500", "mtu 9000");
    let mut settings = VerbsSettings { mtu_bytes: Some(4096), ..VerbsSettings::default() };
    assert_eq!(node_with(&settings).nic.device().name, "rxe1");
    settings.devices = vec!["rxe0".into(), "rxe1".into()];
    assert!(refusal(&settings).starts_with("RDMA device rxe0: port 1 has an MTU of 1024"));
}

#[tokio::test]
#[ignore = "needs tools/rxe-vm"]
async fn in_guest_scattered_bytes_arrive_intact_between_ends_of_different_mtu() {
    let small = VerbsSettings {
        devices: vec!["rxe1".into()],
        mtu_bytes: Some(2048),
        ..VerbsSettings::default()
    };
    let (from, to) = (node_on("rxe0"), node_with(&small));
    let (near, far) = join(&from, &to);
    // The payload has more pieces than a whole send queue takes.
    let (payload, bytes) = scatter(&from.value(&pattern(MIB)), 0..MIB, 512);
    near.write(payload, MIB).await.unwrap();
    to.assert_holds(MIB, &bytes);

    far.write(to.payload(b"back"), 3).await.unwrap();
    far.write(Payload::default(), 0).await.unwrap();
    from.assert_holds(3, b"back");
}

#[tokio::test]
#[ignore = "needs tools/rxe-vm"]
async fn in_guest_more_writes_than_the_queues_hold_all_arrive() {
    let (from, to) = (node_on("rxe0"), node_on("rxe1"));
    let channels: Vec<_> = (0..3).map(|_| join(&from, &to)).collect();
    let value = from.value(&pattern(MIB));
    let (mut writes, mut expected) = (Vec::new(), Vec::new());
    for (start, (near, _)) in (0..MIB).step_by(4096).zip(channels.iter().cycle()) {
        let (payload, bytes) = scatter(&value, start..start + 4096, 128);
        writes.push(near.write(payload, start));
        expected.extend(bytes);
    }
    join_all(writes).await.into_iter().for_each(Result::unwrap);
    to.assert_holds(0, &expected);
    assert_eq!(Arc::strong_count(&value), 1);
}

#[tokio::test]
#[ignore = "needs tools/rxe-vm"]
async fn in_guest_a_write_outside_the_bounce_region_is_refused_by_both_ends() {
    let (from, to) = (node_on("rxe0"), node_on("rxe1"));
    let (near, _far) = join(&from, &to);
    let error = near.write(from.payload(b"ab"), BOUNCE_REGION.end - 1).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);

    let (mut near, mut far) = (from.channel(), to.channel());
    let mut overstated = VerbsEndpointInfo::decode(&far.endpoint_info()).unwrap();
    overstated.bounce_region.span.bytes *= 2;
    near.connect(&overstated.encode()).unwrap();
    far.connect(&near.endpoint_info()).unwrap();
    for offset in [BOUNCE_REGION.end, 0] {
        let error = near.write(from.payload(b"ab"), offset).await.unwrap_err();
        assert!(error.to_string().contains("remote access error"), "{error}");
    }
    to.assert_holds(0, &[]);
}

#[tokio::test]
#[ignore = "needs tools/rxe-vm"]
async fn in_guest_nothing_lands_through_a_closed_channel() {
    let (from, to) = (node_on("rxe0"), node_on("rxe1"));
    let (near, far) = join(&from, &to);
    near.write(from.payload(b"early"), 0).await.unwrap();
    far.close().unwrap();
    far.close().unwrap();

    let late = from.buffer(b"later");
    let writes = (0..100).map(|_| near.write(Payload::of_buffer(late.clone()), 0));
    for result in join_all(writes).await {
        let error = result.unwrap_err().to_string();
        assert!(error.contains("retry counter exceeded"), "{error}");
    }
    near.close().unwrap();
    assert_eq!(Arc::strong_count(&late), 1);
    to.assert_holds(0, b"early");
    let error = far.write(to.payload(b"x"), 0).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionAborted);
}

/// Soft-RoCE forgets the service level and ignores the partition, so the calls are watched.
#[test]
#[ignore = "needs tools/rxe-vm"]
#[allow(unsafe_code)]
fn in_guest_every_setting_is_handed_to_ibv_modify_qp() {
    thread_local!(static HANDED: RefCell<Vec<(ibv_qp_attr, u32)>> = RefCell::default());
    unsafe extern "C" fn watch(pair: *mut ibv_qp, attributes: *mut ibv_qp_attr, mask: i32) -> i32 {
        // SAFETY: the arguments are meant for the function that they are passed on to.
        unsafe {
            HANDED.with_borrow_mut(|handed| handed.push((*attributes, mask.cast_unsigned())));
            (VerbsDeviceList::new().unwrap().library.ibv_modify_qp)(pair, attributes, mask)
        }
    }
    let mut list = VerbsDeviceList::new().unwrap();
    list.library = Box::leak(Box::new(Library { ibv_modify_qp: watch, ..*list.library }));
    let (port, gid_index, mtu_bytes) = (Some(1), Some(1), Some(2048));
    let settings = VerbsSettings { port, gid_index, mtu_bytes, ..VerbsSettings::default() };
    let (context, port) = open_port(&list, "rxe0", &settings).unwrap();
    // The index is set only now, since the port's table has a single entry and would refuse it.
    let settings = VerbsSettings { pkey_index: Some(1), ..settings };
    let arena = Arena::new(ARENA_BYTES).unwrap();
    let placement = NumaPlacement::of(&arena);
    let pinning =
        PinningPlan { arena: &arena, bounce_region: BOUNCE_REGION, placement, locked_bytes: 0 };
    let nic = VerbsNic::new(context, port, &settings, &pinning).unwrap();
    HANDED.take();

    let mut channel = nic.open(Marks { service_level: Some(5), traffic_class: Some(104) }).unwrap();
    let far = node_on("rxe1").channel();
    channel.connect(&far.endpoint_info()).unwrap();
    let [(init, init_mask), (ready, ready_mask), _] = HANDED.take()[..] else {
        panic!("a pair takes three transitions")
    };
    assert_eq!((init.port_num, init.pkey_index), (1, 1));
    assert_eq!(!init_mask & (IBV_QP_PORT | IBV_QP_PKEY_INDEX), 0);
    let (path, route) = (ready.ah_attr, ready.ah_attr.grh);
    assert_eq!((path.sl, path.port_num, route.traffic_class, route.sgid_index), (5, 1, 104, 1));
    assert_eq!(ready.path_mtu, port::mtu_code(2048));
    assert_eq!(!ready_mask & (IBV_QP_AV | IBV_QP_PATH_MTU), 0);
}

/// The queue has no poller, so it is as if the NIC reported nothing.
#[test]
#[ignore = "needs tools/rxe-vm"]
fn in_guest_a_silent_nic_keeps_an_abandoned_payload_until_its_pair_is_destroyed() {
    let (from, to, settings) = (node_on("rxe0"), node_on("rxe1"), VerbsSettings::default());
    let (context, port) = open_port(&VerbsDeviceList::new().unwrap(), "rxe0", &settings).unwrap();
    let memory = VerbsMemory::register(&context, &from.arena, BOUNCE_REGION).unwrap();
    let mut pair = nic::initialised_pair(&context, 0, &port, &settings).unwrap();
    let far = to.channel();
    let [ours, peer] = [from.channel().endpoint_info(), far.endpoint_info()]
        .map(|info| VerbsEndpointInfo::decode(&info).unwrap());
    let gid_index = port.gid.unwrap().index;
    let source = transitions::LocalPath { port: 1, gid_index, marks: Marks::default() };
    pair.modify(transitions::to_receiving(source, &ours, &peer)).unwrap();
    pair.modify(transitions::to_sending(&ours)).unwrap();
    pair.keys =
        queue_pair::MemoryKeys { local: memory.local_key(), remote: peer.bounce_region.key };
    let queue = queue::TransferQueue::new(pair);
    let overdue = || Instant::now() + queue::STALL_LIMIT;
    assert!(!queue.is_stalled(overdue()));

    let (buffer, before) = (from.buffer(b"kept"), Instant::now());
    let write = queue.write(Payload::of_buffer(buffer.clone()), peer.bounce_region.span, 0);
    assert!(write.now_or_never().is_none());
    assert_eq!(Arc::strong_count(&buffer), 2);
    assert!(!queue.is_stalled(before) && queue.is_stalled(overdue()));
    queue.close().unwrap();
    assert_eq!(Arc::strong_count(&buffer), 1);
}

#[tokio::test]
#[ignore = "needs tools/rxe-vm"]
async fn in_guest_a_pulled_cable_fails_its_channels_and_new_ones_work_once_it_is_back() {
    let (from, to) = (node_on("rxe0"), node_on("rxe1"));
    let (near, far) = join(&from, &to);
    let pulled = Change::pull_cable(1);
    wait_until("the port is down", || !to.nic.device().up);
    near.write(from.payload(b"lost"), 100).await.unwrap_err();
    far.write(to.payload(b"lost"), 100).await.unwrap_err();
    assert_eq!(to.nic.open(Marks::default()).err().unwrap().kind(), ErrorKind::NetworkDown);
    let started_down = node_on("rxe1");
    assert!(!started_down.nic.device().up);

    drop((far, pulled));
    for node in [&to, &started_down] {
        wait_until("the port is up", || node.nic.device().up);
        let (near, _far) = join(&from, node);
        near.write(from.payload(b"found"), 0).await.unwrap();
        node.assert_holds(0, b"found");
    }
    near.write(from.payload(b"dead"), 0).await.unwrap_err();
}

#[test]
#[ignore = "needs tools/rxe-vm"]
fn in_guest_too_little_locked_memory_says_how_much_is_needed() {
    if getrlimit(Resource::Memlock).current == Some(MIB as u64) {
        let error = refusal(&VerbsSettings::default());
        let cause = "`ulimit -l` is 1024 KiB and RDMA needs more than 32768 KiB";
        return assert!(error.contains(cause), "{error}");
    }
    // The limit belongs to the process and does not bind root, so run this test again without both.
    let run = Command::new("prlimit")
        .args([&format!("--memlock={MIB}"), "setpriv", "--bounding-set", "-ipc_lock"])
        .arg(std::env::current_exe().unwrap())
        .args(["--ignored", "in_guest_too_little_locked_memory"])
        .output();
    assert_tests_passed(&run.unwrap());
}
