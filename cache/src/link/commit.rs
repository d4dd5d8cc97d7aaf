//! Makes an upload visible, unless that would destroy somebody else's write.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::effort::Effort;
use super::send::{MAX_RESTARTS, Sent, State};
use crate::attributes::Attributes;
use crate::entry::Entry;
use crate::error::{Error, Result};
use crate::origin::sink::{Condition, Found, Sink, Source};

/// A name for our file is taken only if somebody edited the one that an earlier attempt left.
const ASIDE_NAMES: u64 = 8;

/// What the origin may hold for an upload to replace it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Expected {
    /// `None` if there should be no file.
    pub tag: Option<String>,
    /// The size and digest of our own earlier uploads that may have landed.
    pub earlier: Vec<(u64, u64)>,
    /// We have asked for its removal, so finding no file is no conflict.
    #[serde(default)]
    pub may_be_removed: bool,
}

#[derive(Debug)]
pub struct Landed {
    pub entry: Entry,
    /// Where ours was kept because the origin's file had changed. `entry` is then of this path.
    pub aside: Option<PathBuf>,
}

enum Attempt {
    Landed(Entry),
    Unexpected(Option<Found>),
    Unsent,
    Lost(Error),
}

impl Sent {
    /// Makes the file visible, at once and whole. Safe to repeat after a failure or a crash.
    pub async fn commit(mut self, expected: &Expected, attributes: &Attributes) -> Result<Landed> {
        if let Some(entry) = self.land(expected.clone(), attributes).await? {
            return Ok(Landed { entry, aside: None });
        }
        let wanted = self.path.clone();
        for number in 0..ASIDE_NAMES {
            self.path = aside_path(self.link.sink()?, &wanted, self.id.wrapping_add(number));
            // A store's parts belong to their key.
            if !self.link.is_file_system() && matches!(self.state, State::Parts { .. }) {
                self.forget_parts();
            }
            if let Some(entry) = self.land(Expected::default(), attributes).await? {
                return Ok(Landed { entry, aside: Some(self.path) });
            }
        }
        Err(Error::refused(Errno::EXIST, "every name for the conflicting file is taken"))
    }

    /// `None` if the path holds what somebody else left there.
    async fn land(
        &mut self,
        mut expected: Expected,
        attributes: &Attributes,
    ) -> Result<Option<Entry>> {
        let link = self.link.clone();
        let (mut effort, mut restarts) = (Effort::new(&link), 0);
        loop {
            let attempt = self.attempt(&mut effort, expected.tag.as_deref(), attributes).await;
            effort.check_parcel()?;
            let error = match attempt {
                Ok(Attempt::Landed(entry)) => return Ok(Some(entry)),
                Ok(Attempt::Unexpected(None)) if expected.may_be_removed => {
                    expected.tag = None;
                    continue;
                }
                Ok(Attempt::Unexpected(None)) => return Ok(None),
                Ok(Attempt::Unexpected(Some(found))) => {
                    match self.author(&found, &expected).await {
                        Ok(Author::Other) => return Ok(None),
                        Ok(Author::Earlier) => {
                            expected.tag = found.tag().map(String::from);
                            effort.progressed();
                            continue;
                        }
                        Ok(Author::This) => {
                            match link
                                .once(link.sink()?.adopt(&self.path, &found, attributes))
                                .await
                            {
                                Ok(entry) => return Ok(Some(entry)),
                                Err(error) => error,
                            }
                        }
                        Err(error) => error,
                    }
                }
                Ok(Attempt::Unsent) => {
                    self.send_parts(&drop).await?;
                    effort.progressed();
                    continue;
                }
                Ok(Attempt::Lost(error)) if restarts == MAX_RESTARTS => return Err(error),
                Ok(Attempt::Lost(_)) => {
                    restarts += 1;
                    self.forget_parts();
                    continue;
                }
                Err(error) => error,
            };
            effort
                .pause(match error {
                    Error::Changed => Error::unavailable("the file changed during its upload"),
                    other => other,
                })
                .await?;
        }
    }

    /// Looks first, since some servers ignore conditions, and keeps its turn so that little time
    /// passes between the look and the write.
    async fn attempt(
        &self,
        effort: &mut Effort<'_>,
        tag: Option<&str>,
        attributes: &Attributes,
    ) -> Result<Attempt> {
        let (link, path, size) = (&self.link, &self.path, self.cargo.parcel.size());
        let (sink, _turn) = (link.sink()?, effort.turn().await?);
        let found = effort.watch(link.patience(), sink.look(path)).await?;
        let condition = match (&found, tag) {
            (None, None) => Condition::Absent,
            (Some(found), Some(tag)) if found.tag().is_some_and(|t| sink.same_content(tag, t)) => {
                Condition::Holds(found)
            }
            _ => return Ok(Attempt::Unexpected(found)),
        };
        match (&self.state, sink.object_store()) {
            (State::Parts { draft, receipts }, _) => {
                let commit = draft.commit(path, receipts, condition, Some(attributes));
                match effort.watch(link.patience_with_work(size), commit).await {
                    Err(lost @ Error::NotFound(_)) => Ok(Attempt::Lost(lost)),
                    other => other.map(Attempt::Landed),
                }
            }
            (State::Whole, Some(store)) => {
                let body = Source::Bytes(self.cargo.body(0..size, &effort.pulse));
                let put = store.put(path, size, body, condition);
                effort.watch(link.patience(), put).await.map(Attempt::Landed)
            }
            _ => Ok(Attempt::Unsent),
        }
    }

    async fn author(&self, found: &Found, expected: &Expected) -> Result<Author> {
        let own = (self.cargo.parcel.size(), self.cargo.parcel.digest());
        let has_our_size = |size| expected.earlier.iter().chain([&own]).any(|ours| ours.0 == size);
        let Some(file) = found.file(&self.path).filter(|file| has_our_size(file.size)) else {
            return Ok(Author::Other);
        };
        match self.link.digest_of(file).await.map(|digest| (file.size, digest)) {
            Ok(held) if held == own => Ok(Author::This),
            Ok(held) if expected.earlier.contains(&held) => Ok(Author::Earlier),
            // What cannot be proved ours is kept.
            Ok(_) | Err(Error::Denied(_)) => Ok(Author::Other),
            Err(error) => Err(error),
        }
    }
}

/// Who wrote the file that a path holds.
enum Author {
    This,
    Earlier,
    Other,
}

/// Beside `path`, or further up if its directory leaves no room in a key.
fn aside_path(sink: &dyn Sink, path: &Path, id: u64) -> PathBuf {
    let ending = format!(".conflict-{id:016x}");
    let mut directories = path.ancestors().skip(1);
    let directory = directories.find(|directory| sink.name_room(directory) > ending.len());
    let directory = directory.unwrap_or(Path::new(""));
    let name = path.file_name().unwrap_or_default();
    let room = sink.name_room(directory).saturating_sub(ending.len()).min(name.len());
    let cut = name.to_str().map_or(room, |name| name.floor_char_boundary(room));
    directory.join(OsStr::from_bytes(&[&name.as_bytes()[..cut], ending.as_bytes()].concat()))
}
