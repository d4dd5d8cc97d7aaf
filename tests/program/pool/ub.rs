//! Pools over Unified Bus, on `tools/soft-urma`.

use std::process::Command;

use super::soft_urma::{self, MODE_VARIABLE};
use super::{Cluster, direct};
use crate::kv::{fill, hits};
use crate::support::*;
use crate::watch::doctor::doctor;

/// Their clusters wait until all members are reached over UB, so falling back passes none.
fn the_pools_tests_pass(mode: &str) {
    let mut tests = Command::new(std::env::current_exe().unwrap());
    tests.args(["pool::blocks::", "pool::kv::", "pool::kv_files::", "pool::faults::"]);
    let run = tests.args(["--test-threads", "3"]).env(MODE_VARIABLE, mode).output().unwrap();
    let log = String::from_utf8_lossy(&run.stdout) + String::from_utf8_lossy(&run.stderr);
    assert!(run.status.success() && !log.contains("ok. 0 passed"), "{log}");
}

#[test]
fn the_pools_tests_pass_with_writes_on_connections() {
    the_pools_tests_pass("rc");
}

#[test]
fn the_pools_tests_pass_with_reads_in_message_mode() {
    the_pools_tests_pass("rm");
}

#[test]
fn a_clients_buffer_is_filled_with_no_copy_in_the_modes_that_read() {
    let cluster = Cluster::on_loopback(2).over_ub(1);
    let mut buffer = tierio_sdk::SharedBuffer::allocate(direct::BUFFER_BYTES).unwrap();
    for mode in ["rc", "rm", "rc-ctp", "rm-ctp"] {
        let options = ["--ub-mode", mode, "--disk", "0"];
        cluster.start_members(0..1, &options);
        let user = cluster.start_user(1, 0..1, &options);
        let landed_bytes = direct::assert_files_and_values_land(&cluster, &mut buffer);
        assert!(user.received_by(0) >= landed_bytes - MIB / 2);
        assert_eq!(user.stat("/direct/relayed_bytes") > 0, mode == "rc");
        cluster.iter().for_each(|node| node.signal_node(rustix::process::Signal::TERM));
    }
}

#[test]
fn files_and_values_cross_in_their_lanes_in_every_mode() {
    let cluster = Cluster::on_loopback(2).over_ub(1);
    let (server, user) = (&cluster[0], &cluster[1]);
    for (round, (mode, event, first_priority)) in
        [("rc", "write", 0), ("rm", "read", 0), ("rc-ctp", "read", 8), ("rm-ctp", "read", 8)]
            .into_iter()
            .enumerate()
    {
        let options = ["--ub-mode", mode, "--disk", "0"];
        server.start(&[&options[..], &["--listen", &server.url()]].concat());
        // With no scheme, it takes the fabric that is offered.
        let lanes = ["--pool", &server.socket, "--ib-sl", "3", "--ib-background-sl", "6"];
        user.start(&[&options[..], &lanes].concat());
        user.await_members(1);
        let moved = |level: u8| {
            let line = format!("{event} length=65536 priority={}", first_priority + level);
            cluster.iter().map(|node| node.ub().log(&line).len()).sum::<usize>()
        };
        let before = [3, 6].map(moved);
        fill(&server.kv(), 0..2, MIB);
        fill(&user.kv(), 2..5, MIB);
        assert_eq!([hits(&user.kv(), 0..5, MIB), hits(&server.kv(), 0..5, MIB)], [5, 5]);
        assert_eq!([3, 6].map(moved), [before[0] + 2 * 16, before[1] + 3 * 16]);

        let name = format!("file{round}");
        let bytes = cluster.bucket.put(&name, 5 * MIB + 9000);
        for node in cluster.iter() {
            node.mount("s3://b", &[]);
            assert_holds(&node.mnt.join(&name), &bytes);
        }
        assert_eq!(user.stat("/mounts/0/origin/fetched_bytes"), 0);
        assert!(user.received_by(0) >= bytes.len() + 2 * MIB);
        let stats = user.run(&["stats"]);
        assert!(stats.contains("over ub") && stats.contains(&format!("mode {mode},")), "{stats}");
        doctor(user, &[]).says("ub", "ok", &format!("mode {mode},"));
        for node in cluster.iter() {
            node.unmount();
            node.signal_node(rustix::process::Signal::TERM);
        }
    }
}

#[test]
fn reads_go_on_as_cables_are_pulled() {
    let cluster = Cluster::on_loopback(2).over_ub(2).impatient();
    cluster[0].start(&["--listen", &cluster[0].url()]);
    let user = cluster.start_user(1, 0..1, &[]);
    fill(&cluster[0].kv(), 0..4, MIB);
    let received = |device| user.received_by(device);
    user.while_reading(4, || {
        eventually("both devices are used", || received(0) > 0 && received(1) > 0);
        user.ub().set_cable(0, false);
        let before = received(1);
        eventually("the other goes on", || received(1) > before + 8 * MIB);
        user.ub().set_cable(1, false);
        eventually("it falls back", || user.run(&["stats"]).contains("FALLING BACK to tcp"));
        (0..2).for_each(|device| user.ub().set_cable(device, true));
        user.await_members(1);
    });
    user.await_logged("falling back to TCP");
}

#[test]
fn a_missing_library_or_device_or_an_old_release_takes_one_line_and_tcp_serves() {
    let mut cluster = Cluster::on_loopback(2);
    let (folder, url) = (cluster[0].root.join("lib"), format!("ub://{}", cluster[0].socket));
    cluster.nodes[0].world.set("LD_LIBRARY_PATH", &folder);
    cluster[1].start(&["--pool", &url]);
    for (release, has_provider, cause) in [
        (None, false, "UB needs liburma.so.0"),
        (Some("24.12"), false, "UMDK 24.12 or older, which is not supported"),
        (Some("25.12.0"), false, "UMDK 25.12.0, which is not supported"),
        (Some("25.12.0.B081"), false, "UMDK 25.12.0.B081, which is not supported"),
        (Some("26.06"), false, "there is no UB device: liburma.so.0 finds no provider"),
        (None, true, "there is no UB device: check `urma_admin show`"),
    ] {
        release.inspect(|release| soft_urma::build(&folder, release));
        if has_provider {
            std::fs::create_dir(folder.join("devices")).unwrap();
        }
        cluster[0].start(&["--listen", &url, "--disk", "0"]);
        assert!(cluster[0].await_logged_once(cause).contains("falling back to TCP"));
        fill(&cluster[0].kv(), 0..4, MIB);
        eventually("it is reached", || hits(&cluster[1].kv(), 0..4, MIB) == 4);
        assert!(cluster[1].run(&["stats"]).contains("FALLING BACK to tcp: "));
        cluster[0].kill();
    }
}
