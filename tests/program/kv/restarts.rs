//! What is there after the node has stopped or been killed, and what is not.

use super::*;

#[test]
fn fill_kill_restart_and_fill_again_hits_old_keys_within_the_budget() {
    for tiers in [["--memory", "32M", "--disk", "128M"], ["--memory", "512M", "--disk", "128M"]] {
        let (world, kv) = served(&tiers);
        for start in (0..400).step_by(50) {
            fill(&kv, start..start + 50, MIB);
            kv.flush().unwrap();
            fill(&kv, 1000 + start..1010 + start, MIB);
            world.restart(Signal::KILL, &tiers);
            assert_eq!(kv.list("key-").unwrap().len(), world.stat("/kv/keys"));
            assert!(world.stat("/kv/keys") >= 50.min(start + 50));
            assert!(allocated_bytes(&world) <= 128 * MIB);
        }
        assert_eq!(hits(&kv, 380..400, MIB), 20, "{tiers:?}");
        assert_eq!(hits(&kv, 0..2000, MIB), world.stat("/kv/keys"));
        assert_eq!(world.stat("/disk/damage_found"), 0);
    }
}

#[test]
fn a_replaced_or_deleted_value_does_not_come_back() {
    let (world, kv) = served(&[]);
    for round in 0..10 {
        kv.put_many(&["replaced", "deleted", "kept"], &[b"old"; 3], &PutOptions::default())
            .unwrap();
        kv.flush().unwrap();
        if round % 2 == 0 {
            kv.put("replaced", b"new").unwrap();
            kv.delete("deleted").unwrap();
        } else {
            kv.delete("deleted").unwrap();
            kv.put("replaced", b"new").unwrap();
        }
        world.restart(Signal::KILL, &[]);
        assert_ne!(kv.get("replaced").unwrap().as_deref(), Some(&b"old"[..]));
        assert_eq!(kv.exists_many(&["deleted", "kept"]).unwrap(), [false, true]);
    }
}

#[test]
fn nor_does_one_that_was_evicted_first_or_changed_by_a_node_without_a_disk() {
    let (world, kv) = served(&[]);
    fill(&kv, 0..2, 100);
    kv.flush().unwrap();
    kv.set_quota(Some(100)).unwrap();
    kv.set_quota(None).unwrap();
    assert!(!kv.delete("key-0").unwrap());
    world.restart(Signal::KILL, &[]);
    assert_eq!(kv.exists_many(&keys(0..2)).unwrap(), [false, true]);

    // Looking changes nothing.
    world.restart(Signal::TERM, &["--disk", "0"]);
    assert!(!kv.exists("key-1").unwrap());
    world.signal_node(Signal::TERM);
    world.run(&["ls"]);
    world.serve(&[]);
    assert!(kv.exists("key-1").unwrap());

    world.restart(Signal::TERM, &["--disk", "0"]);
    kv.put("key-1", b"new").unwrap();
    world.restart(Signal::KILL, &[]);
    assert!(!kv.exists("key-1").unwrap());
}

#[test]
fn overwriting_reclaims_space_with_little_rewriting_and_loses_nothing() {
    let tiers = ["--memory", "32M", "--disk", "200M"];
    let (world, kv) = served(&tiers);
    let len_of = |number: usize| [100, 3000, 70_000, 300_000, 1_500_000][number % 5];
    let mut rng = fastrand::Rng::with_seed(1);
    let mut put_bytes = 0;
    for number in (0..250).chain((0..2000).map(|_| rng.usize(..250))) {
        fill(&kv, number..number + 1, len_of(number));
        put_bytes += len_of(number);
    }
    kv.flush().unwrap();
    let rewritten = world.stat("/kv/rewritten_bytes");
    assert!(rewritten > 0 && rewritten < put_bytes * 3 / 10, "{rewritten} of {put_bytes}");
    world.restart(Signal::KILL, &tiers);
    assert!((0..250).all(|number| hits(&kv, number..number + 1, len_of(number)) == 1));
    assert!(allocated_bytes(&world) <= 200 * MIB);
}

#[test]
fn a_lower_budget_is_met_at_start_and_the_newest_values_stay() {
    let (world, kv) = served(&["--memory", "32M"]);
    fill(&kv, 0..100, MIB);
    world.restart(Signal::TERM, &["--memory", "32M", "--disk", "40M"]);
    assert!(allocated_bytes(&world) <= 40 * MIB);
    assert_eq!((hits(&kv, 0..50, MIB), hits(&kv, 80..100, MIB)), (0, 20));
}

#[test]
fn a_value_too_large_for_a_lower_memory_is_a_miss_alone() {
    let (world, kv) = served(&["--memory", "64M"]);
    fill(&kv, 0..1, 100);
    fill(&kv, 1..2, 32 * MIB);
    world.restart(Signal::TERM, &["--memory", "32M"]);
    assert_eq!(kv.lengths(&keys(0..2)).unwrap(), [Some(100), None]);
}

#[test]
fn a_flush_fails_once_the_cache_directory_is_deleted() {
    let (world, kv) = served(&[]);
    std::fs::remove_dir_all(&world.cache).unwrap();
    fill(&kv, 0..1, 100);
    assert!(kv.flush().unwrap_err().to_string().contains("has been deleted"));
}

#[test]
fn a_store_of_a_newer_format_is_refused_by_name_and_left_alone() {
    let (world, kv) = served(&[]);
    kv.set_quota(Some(1 << 30)).unwrap();
    fill(&kv, 0..1, 100);
    world.signal_node(Signal::TERM);
    let (path, newer) = (world.cache.join("kv/quotas.json"), br#"{"version": 2}"#);
    let current = std::fs::read(&path).unwrap();
    write(&path, newer);
    world.refused(&["serve"], &["format 2", "knows 1"]);
    write(&path, &current);
    world.serve(&[]);
    assert_eq!(hits(&kv, 0..1, 100), 1);
}
