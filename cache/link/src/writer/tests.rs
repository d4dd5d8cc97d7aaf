//! Uploads and changes, against a directory.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use chrono::DateTime;
use rustix::io::Errno;
use tempfile::TempDir;
use tierio_io::checksum::{checksum, digest};
use tierio_origin::{Address, Environment, Use};
use tierio_types::attributes::{Attributes, Change};
use tierio_types::counter::Counter;
use tierio_types::entry::{Access, Entry, Kind};
use tierio_types::object::BLOCK_BYTES;

use super::*;
use crate::RequestSlots;

struct BytesBody(Bytes);

#[async_trait]
impl UploadBody for BytesBody {
    fn size(&self) -> u64 {
        self.0.len() as u64
    }

    async fn digest(&self) -> Result<u64> {
        let sums: Vec<_> = self.0.chunks(BLOCK_BYTES).map(|block| checksum(&[block])).collect();
        Ok(digest(self.size(), &sums))
    }

    async fn block(&self, index: usize) -> Result<Bytes> {
        match self.0.chunks(BLOCK_BYTES).nth(index).unwrap() {
            b"damaged" => Err(Error::unavailable("the local disk failed")),
            block => Ok(self.0.slice_ref(block)),
        }
    }
}

fn upload_body(bytes: &[u8]) -> Arc<BytesBody> {
    Arc::new(BytesBody(Bytes::copy_from_slice(bytes)))
}

fn access(mode: u16) -> Access {
    let (uid, gid) = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
    Access { mode, uid, gid }
}

fn attributes() -> Attributes {
    Attributes::at(DateTime::from_timestamp(1_000_000_000, 5).unwrap(), access(0o640))
}

fn whole<'a>(path: &'a Path, upload_body: Arc<BytesBody>, id: u64) -> Upload<'a> {
    Upload {
        path,
        upload_body,
        id,
        attributes: attributes(),
        in_place_from: None,
        sent: Arc::default(),
    }
}

fn with_mode(mode: u16) -> Attributes {
    Attributes { access: access(mode), ..attributes() }
}

fn expecting(entry: &Entry) -> Expected {
    let version = entry.version().expect("it is a file");
    Expected { tag: Some(version.tag.clone()), ..Expected::default() }
}

fn errno<T>(result: Result<T>) -> Option<Errno> {
    if let Err(Error::Refused { errno, .. }) = result { Some(errno) } else { None }
}

pub(crate) async fn open() -> (TempDir, Arc<Link>) {
    let root = TempDir::new().unwrap();
    let (address, usage) =
        (Address::Directory(root.path().into()), Use { private: true, writable: true });
    let origin =
        tierio_origin::open(&address, &Environment::default(), usage, "".as_ref()).await.unwrap();
    let link =
        Link::new("test".into(), origin, RequestSlots::new(Some(4), 64), Duration::from_secs(60));
    (root, Arc::new(link))
}

async fn open_writer() -> (TempDir, Arc<OriginWriter>) {
    let (root, link) = open().await;
    (root, OriginWriter::new(link))
}

/// Uploads on a task of its own, as a mount does.
async fn upload(
    writer: &Arc<OriginWriter>,
    path: &str,
    bytes: &[u8],
    expected: &Expected,
) -> Result<Committed> {
    let (writer, path, upload_body, expected) =
        (writer.clone(), PathBuf::from(path), upload_body(bytes), expected.clone());
    let task = tokio::spawn(async move {
        let sent = writer.send(whole(&path, upload_body, 7), &drop).await?;
        let committed = sent.commit(&expected, attributes(), None).await?;
        let later = writer.link.origin.stat(committed.aside.as_ref().unwrap_or(&path)).await?;
        assert_eq!(later.unwrap().kind, committed.entry.kind);
        Ok(committed)
    });
    task.await.unwrap()
}

#[tokio::test]
async fn a_file_shows_only_when_whole_with_its_holes_and_attributes() {
    let (root, writer) = open_writer().await;
    let mut bytes = vec![0; 70 * BLOCK_BYTES + 1];
    (bytes[1], bytes[40 * BLOCK_BYTES]) = (1, 2);
    let counter = Arc::new(Counter::default());
    let sent = writer
        .send(
            Upload { sent: counter.clone(), ..whole("a/b/f".as_ref(), upload_body(&bytes), 1) },
            &drop,
        )
        .await
        .unwrap();
    let file = root.path().join("a/b/f");
    assert!(!file.exists());
    assert_eq!(counter.get(), bytes.len() as u64);
    sent.commit(&Expected::default(), attributes(), None).await.unwrap();
    let metadata = file.metadata().unwrap();
    assert_eq!((metadata.mode() & 0o7777, metadata.mtime()), (0o640, 1_000_000_000));
    assert!(metadata.blocks() * 512 < metadata.size() / 2);
    assert!(fs::read(file).unwrap() == bytes);
}

#[tokio::test]
async fn a_changed_or_deleted_file_is_not_replaced() {
    let (root, writer) = open_writer().await;
    let name = "é".repeat(127);
    let file = root.path().join(&name);
    let first = upload(&writer, &name, b"first", &Expected::default()).await.unwrap();
    let second = upload(&writer, &name, b"again", &expecting(&first.entry)).await.unwrap();
    assert_eq!(second.aside, None);

    fs::write(&file, b"other").unwrap();
    let aside = format!("{}.conflict-0000000000000007", "é".repeat(114));
    for is_deleted in [false, false, true] {
        if is_deleted {
            assert_eq!(fs::read(&file).unwrap(), b"other");
            fs::remove_file(&file).unwrap();
        }
        let third = upload(&writer, &name, b"third", &expecting(&second.entry)).await.unwrap();
        assert_eq!(third.aside, Some(aside.clone().into()));
    }
    assert_eq!(fs::read(root.path().join(aside)).unwrap(), b"third");
    assert_eq!(root.path().read_dir().unwrap().count(), 1);
}

#[tokio::test]
async fn our_own_uploads_are_no_conflict() {
    let (root, writer) = open_writer().await;
    let file = root.path().join("f");
    fs::write(&file, b"ours").unwrap();
    assert_eq!(upload(&writer, "f", b"ours", &Expected::default()).await.unwrap().aside, None);
    assert_eq!(file.metadata().unwrap().mtime(), 1_000_000_000);

    let expected = Expected {
        earlier: vec![(4, upload_body(b"ours").digest().await.unwrap())],
        ..Expected::default()
    };
    assert_eq!(upload(&writer, "f", b"newer", &expected).await.unwrap().aside, None);
    assert_eq!(fs::read(file).unwrap(), b"newer");
}

#[tokio::test]
async fn an_append_that_was_cut_short_is_finished_but_anothers_is_a_conflict() {
    for (appended, is_ours) in [("sec", true), ("SEC", false)] {
        let (root, writer) = open_writer().await;
        let first = upload(&writer, "f", b"first ", &Expected::default()).await.unwrap();
        let mut file = fs::File::options().append(true).open(root.path().join("f")).unwrap();
        std::io::Write::write_all(&mut file, appended.as_bytes()).unwrap();
        let append = Upload {
            in_place_from: Some(6),
            ..whole("f".as_ref(), upload_body(b"first second"), 1)
        };
        let sent = writer.send(append, &drop).await.unwrap();
        let committed = sent.commit(&expecting(&first.entry), attributes(), None).await.unwrap();
        assert_eq!(committed.aside.is_none(), is_ours);
        let place = root.path().join(committed.aside.unwrap_or("f".into()));
        assert_eq!(fs::read(&place).unwrap(), b"first second");
        assert_eq!(place.metadata().unwrap().ino() == file.metadata().unwrap().ino(), is_ours);
    }
}

#[tokio::test]
async fn a_local_failure_is_not_retried() {
    let (_root, writer) = open_writer().await;
    let error = upload(&writer, "f", b"damaged", &Expected::default()).await.unwrap_err();
    assert_eq!(error.to_string(), "the local disk failed");
    assert_eq!(writer.link.counters.retries.get(), 0);
}

#[tokio::test]
async fn names_change_as_on_the_file_system() {
    let (root, writer) = open_writer().await;
    let checks = async move {
        let [d, l, p, q] = ["d", "l", "d/p", "d/q"].map(Path::new);
        writer.make(d, &Kind::Directory, with_mode(0o2775)).await.unwrap();
        let inner = writer.make(q, &Kind::Directory, with_mode(0o755)).await.unwrap();
        assert_eq!(inner.access, Some(access(0o2755)));
        let pipe = Kind::Special { format: 0o010_000, device: 0 };
        let made = writer.make(p, &pipe, with_mode(0o666)).await.unwrap();
        assert_eq!((&made.kind, made.access), (&pipe, Some(access(0o666))));
        assert_eq!(
            errno(writer.rename(p, &made, q, Replace::Nothing, drop).await),
            Some(Errno::EXIST)
        );
        assert_eq!(errno(writer.remove(d, true).await), Some(Errno::NOTEMPTY));
        assert_eq!(writer.hard_link(p, "p".as_ref()).await.unwrap().details.unwrap().links, 2);

        let target = Kind::Symlink(root.path().join(d).into());
        writer.make(l, &target, with_mode(0o777)).await.unwrap();
        let changed =
            writer.change(l, &Change { mode: None, ..attributes().into() }).await.unwrap();
        assert_eq!((&changed.kind, changed.modified), (&target, Some(attributes().modified)));
        assert_eq!(writer.link.origin.stat(l).await.unwrap().unwrap().kind, target);
        assert_ne!(root.path().join(d).metadata().unwrap().mtime(), 1_000_000_000);
        assert_eq!(errno(writer.change(l, &attributes().into()).await), Some(Errno::NOTSUP));
        assert_eq!(errno(writer.remove("l/p".as_ref(), false).await), Some(Errno::NOTDIR));

        let draft = q.join(".tierio-0000000000000001.part");
        assert_eq!(errno(writer.link.check_name(&draft)), Some(Errno::INVAL));
        fs::write(root.path().join(draft), b"").unwrap();
        writer.remove(q, true).await.unwrap();
        writer.sync_directory(d).await.unwrap();
        writer.abandon(p, "p").await;
        writer.remove(p, false).await.unwrap();
    };
    tokio::spawn(checks).await.unwrap();
}
