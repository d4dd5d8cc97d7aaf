//! The TTL, against a directory and on the test's clock.

use std::fs;

use tierio_origin::FileAt;

use super::*;

const TTL: Duration = Duration::from_secs(3600);
const MINUTE: Duration = Duration::from_secs(60);

/// The clock runs on afterwards, or waiting for the origin's threads would count as a timeout.
async fn skip(time: Duration) {
    tokio::time::pause();
    tokio::time::advance(time).await;
    tokio::time::resume();
}

fn catalog_of(link: &Arc<Link>, names: &Path) -> Arc<Catalog> {
    let remembered = Remembered::start(NamesFolder::of(names, "test"), None, link.stop.clone());
    Catalog::new(link.clone(), TTL, remembered)
}

fn saving_on_demand(names: &Path) -> Arc<Remembered> {
    let stopped = tokio_util::sync::CancellationToken::new();
    stopped.cancel();
    Remembered::start(NamesFolder::of(names, "test"), None, stopped)
}

#[tokio::test]
async fn lookups_and_listings_hold_for_the_ttl_and_no_longer() {
    let ((root, link), names) = (crate::writer::tests::open().await, tempfile::tempdir().unwrap());
    let catalog = catalog_of(&link, names.path());
    fs::create_dir(root.path().join("listed")).unwrap();
    let seen = async || {
        let looked_up = catalog.lookup("f".as_ref()).await.unwrap().value.is_some();
        (looked_up, catalog.list("listed".as_ref()).await.unwrap().value.len())
    };
    assert_eq!(seen().await, (false, 0));
    ["f", "listed/f"].iter().for_each(|name| fs::write(root.path().join(name), "new").unwrap());
    let requests = link.counters.requests.get();
    skip(TTL - MINUTE).await;
    assert_eq!((seen().await, link.counters.requests.get()), ((false, 0), requests));
    skip(MINUTE).await;
    assert_eq!(seen().await, (true, 1));
}

#[tokio::test]
async fn the_right_to_read_is_asked_for_again_after_the_ttl() {
    let ((root, link), names) = (crate::writer::tests::open().await, tempfile::tempdir().unwrap());
    let (catalog, path) = (catalog_of(&link, names.path()), Path::new("f"));
    fs::write(root.path().join(path), "bytes").unwrap();
    let entry = catalog.lookup(path).await.unwrap().value.unwrap();
    let file = FileAt { path, version: entry.version().unwrap(), size: entry.size };
    catalog.require_readable(file, clock::now()).await.unwrap();
    fs::remove_file(root.path().join(path)).unwrap();
    skip(TTL - MINUTE).await;
    catalog.require_readable(file, clock::now()).await.unwrap();
    skip(2 * MINUTE).await;
    assert!(catalog.require_readable(file, clock::now()).await.is_err());
}

#[tokio::test]
async fn a_successor_never_recalls_what_the_mount_has_changed_since() {
    let ((root, link), names) = (crate::writer::tests::open().await, tempfile::tempdir().unwrap());
    let start = || saving_on_demand(names.path());
    let (catalog, [gone, kept]) = (Catalog::new(link, TTL, start()), ["f", "g"].map(Path::new));
    for path in [gone, kept] {
        fs::write(root.path().join(path), "bytes").unwrap();
        catalog.lookup(path).await.unwrap();
    }
    catalog.remembered.save().await;
    assert!(matches!(start().entry(gone).await, Some(Some(_))));
    // As when a save comes between an earlier change and its withholding.
    catalog.remembered.withhold(Path::new("")).await;
    catalog.note(gone, None).await;
    assert!(start().entry(gone).await.is_none());
    assert!(matches!(catalog.remembered.entry(kept).await, Some(Some(_))));
    catalog.remembered.save().await;
    assert!(start().entry(gone).await.flatten().is_none());
    assert!(matches!(start().entry(kept).await, Some(Some(_))));
}

#[tokio::test]
async fn a_forgotten_tree_is_gone_at_once_even_where_no_record_leads_to_it() {
    let names = tempfile::tempdir().unwrap();
    let start = || saving_on_demand(names.path());
    let [saved, pending, beside] = ["a/b/c/f", "a/b/g", "ab/f"].map(Path::new);
    let (remembered, entry) = (start(), Some(Entry::directory()));
    for _generation in 0..2 {
        [saved, beside].iter().for_each(|path| remembered.note_entry(path, entry.clone()));
        remembered.save().await;
        assert!(start().entry(saved).await.is_some());
        remembered.note_entry(pending, entry.clone());
        remembered.forget_tree(Path::new("a")).await;
        for process in [remembered.clone(), start()] {
            assert!(process.entry(saved).await.is_none() && process.entry(pending).await.is_none());
            assert!(process.entry(beside).await.is_some());
        }
    }
}
