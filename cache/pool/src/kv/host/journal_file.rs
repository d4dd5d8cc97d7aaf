//! The file that keeps the journal of changes across restarts.
//!
//! It begins with `tierio journal` and a format version of 2 bytes. Then come pages, each as its
//! length in 4 bytes, its checksum in 8, and itself as postcard. Numbers are little-endian.
//! Whatever follows a page that is cut or damaged is passed over, and learnt again from other
//! nodes.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tierio_io::anchor::Anchor;
use tierio_io::checksum::checksum;
use tierio_io::on_thread;
use tierio_io::timeout::timeout_ignoring_pauses;
use tierio_replication::{Page, Saving};
use tierio_store::health::{Health, OVERDUE_AFTER};
use tierio_types::durable;
use tierio_types::error::newer_format;
use tokio::sync::Mutex;

const NAME: &str = "pool-journal";
const MAGIC: &[u8] = b"tierio journal";
const VERSION: u16 = 1;

struct OpenJournal {
    directory: Anchor,
    /// The file is open once it has been replaced.
    file: Option<File>,
}

pub struct JournalFile {
    /// A write keeps this locked until it ends, even if nobody waits for it any more.
    open: Arc<Mutex<OpenJournal>>,
    is_overdue: AtomicBool,
}

fn encode(pages: &[Page]) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for page in pages {
        let page = postcard::to_stdvec(page).map_err(io::Error::other)?;
        bytes.extend(u32::try_from(page.len()).map_err(io::Error::other)?.to_le_bytes());
        bytes.extend(checksum(&[&page]).to_le_bytes());
        bytes.extend(page);
    }
    Ok(bytes)
}

fn next_page(rest: &mut &[u8]) -> Option<Page> {
    let (len, after) = rest.split_first_chunk()?;
    let (sum, after) = after.split_first_chunk()?;
    let (page, after) = after.split_at_checked(u32::from_le_bytes(*len) as usize)?;
    *rest = after;
    (checksum(&[page]) == u64::from_le_bytes(*sum)).then(|| postcard::from_bytes(page).ok())?
}

fn decode(bytes: &[u8]) -> io::Result<Vec<Page>> {
    let Some((version, mut rest)) = bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk)
    else {
        return Ok(Vec::new());
    };
    match u16::from_le_bytes(*version) {
        ..=VERSION => Ok(std::iter::from_fn(|| next_page(&mut rest)).collect()),
        newer => Err(newer_format("its pool journal has", newer.into(), VERSION.into())),
    }
}

impl OpenJournal {
    fn write(&mut self, saving: Saving, must_sync: bool) -> io::Result<()> {
        match (saving, &mut self.file) {
            (Saving::Append(pages), Some(file)) => {
                file.write_all(&encode(&pages)?)?;
                if must_sync { file.sync_data() } else { Ok(()) }
            }
            (Saving::Append(_), None) => unreachable!("a journal's first save replaces its file"),
            (Saving::Replace(pages), file) => {
                let path = self.directory.path().join(NAME);
                durable::replace(
                    &path,
                    [MAGIC, &VERSION.to_le_bytes(), &encode(&pages)?].concat(),
                )?;
                *file = Some(OpenOptions::new().append(true).open(path)?);
                Ok(())
            }
        }
    }
}

impl JournalFile {
    /// Blocks. Also gives the pages, unless the node has never had a journal. A newer format gives
    /// `Unsupported`.
    pub fn open(directory: &Path) -> io::Result<(Self, Option<Vec<Page>>)> {
        let mut open = OpenJournal { directory: Anchor::open(directory)?, file: None };
        let pages = match std::fs::read(directory.join(NAME)) {
            Ok(bytes) => Some(decode(&bytes)?),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                // A disk that takes no writes is reported once there is a change to save.
                let _ = open.write(Saving::Replace(Vec::new()), true);
                None
            }
            Err(error) => {
                tracing::warn!("going on without {NAME}, which cannot be read: {error}");
                None
            }
        };
        Ok((Self { open: Arc::new(Mutex::new(open)), is_overdue: AtomicBool::new(false) }, pages))
    }

    /// While a write hangs, later ones fail at once.
    pub async fn save(&self, saving: Saving, must_sync: bool) -> io::Result<()> {
        if self.is_overdue.load(Ordering::Relaxed) && self.open.try_lock().is_err() {
            return Err(Health::hung_error());
        }
        let writing = async {
            let mut open = self.open.clone().lock_owned().await;
            on_thread(move || open.write(saving, must_sync)).await
        };
        let outcome = timeout_ignoring_pauses(OVERDUE_AFTER, writing).await;
        self.is_overdue.store(outcome.is_err(), Ordering::Relaxed);
        outcome.map_err(|_| Health::hung_error())?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file_of(pages: usize) -> Vec<u8> {
        let pages = encode(&vec![Page::default(); pages]).unwrap();
        [MAGIC, &VERSION.to_le_bytes(), &pages].concat()
    }

    #[test]
    fn a_cut_or_a_flip_costs_the_pages_from_there_on() {
        let (whole, start) = (file_of(3), file_of(0).len());
        let page_bytes = (whole.len() - start) / 3;
        for at in start..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            let counts = [&whole[..at], &flipped].map(|bytes| decode(bytes).unwrap().len());
            assert_eq!(counts, [(at - start) / page_bytes; 2], "at {at}");
        }
    }

    #[test]
    fn a_newer_format_is_refused_by_name() {
        let error = decode(&[MAGIC, &[2, 0]].concat()).err().unwrap();
        assert!(error.to_string().contains("format 2"), "{error}");
    }
}
