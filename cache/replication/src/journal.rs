//! The changes that this node knows of, whoever made them.
//!
//! Each start of a node is a new *writer*, whose changes are numbered. A journal has each writer's
//! from the first up to a *head*, without a hole, so two nodes can tell from their heads what
//! either lacks. Changes are kept in two generations, and the older is forgotten when the newer is
//! full. What remains of a writer's is a *horizon* for each group of namespaces: a node that turns
//! out to lack forgotten changes drops its copies there that are older.
//!
//! Writers are bounded too. When there are too many, those that have been quiet for longest are
//! replaced by a *floor*, below which every version is void.

use std::collections::{BTreeMap, HashMap, VecDeque};

use serde::{Deserialize, Serialize};
use tierio_types::fingerprint::{fingerprint_in, fingerprint_of_namespace};
use tierio_types::version::KvVersion;

use crate::safeguards::Safeguard;
use crate::voids::{Group, Voids, raise};

/// The most that a change takes of a message, and that a writer's head takes in the first 2^49 of
/// its changes.
pub const MAX_CHANGE_BYTES: usize = 25;
pub const MAX_WRITER_BYTES: usize = 15;
/// A run's own fields take as much of a message as this many changes.
const RUN_COST: usize = 2;

#[derive(Clone, Copy)]
pub struct Limits {
    /// How many changes make a generation.
    pub generation: usize,
    /// How many changes one message may have.
    pub page: usize,
    pub writers: usize,
}

/// Voids the older versions of a key, or of all keys in a namespace.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct JournalChange {
    #[serde(with = "postcard::fixint::le")]
    pub fingerprint: u64,
    pub version: KvVersion,
    pub group: Group,
    pub is_clear: bool,
}

impl JournalChange {
    pub fn of_key(namespace: &str, key: &[u8], version: KvVersion) -> Self {
        let (fingerprint, group) = (fingerprint_in(namespace, key), Group::of(namespace));
        Self { fingerprint, version, group, is_clear: false }
    }
}

/// A writer, and how many of its changes a journal has.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Head(#[serde(with = "postcard::fixint::le")] u64, u64);

/// All that a journal has, in brief.
#[derive(Serialize, Deserialize)]
pub struct Heads {
    writers: Vec<Head>,
    floor: KvVersion,
}

/// What is left of a writer's forgotten changes in one group of namespaces.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Horizon {
    /// A journal that has so many of the writer's changes has all of these.
    count: u64,
    newest: KvVersion,
}

/// Consecutive changes of one writer.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ChangeRun {
    pub writer: u64,
    /// How many changes come before these.
    pub after: u64,
    /// The writer's newest version, so that it does not pass for quiet while its first pages come.
    newest: KvVersion,
    /// What the sender has forgotten of the earlier changes, if the run starts later than was asked
    /// for.
    horizons: BTreeMap<Group, Horizon>,
    changes: Vec<JournalChange>,
}

impl ChangeRun {
    /// A run without changes, which only says whose they would be.
    pub(crate) fn naming(writer: u64) -> Self {
        Self { writer, ..Self::default() }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Page {
    runs: Vec<ChangeRun>,
    floor: KvVersion,
}

impl Page {
    /// The run must not start beyond its writer's head.
    pub(crate) fn of_run(run: ChangeRun) -> Self {
        Self { runs: vec![run], ..Self::default() }
    }

    pub(crate) fn newest(&self) -> KvVersion {
        let changes = self.runs.iter().flat_map(|run| &run.changes).map(|change| change.version);
        let horizons = self.runs.iter().flat_map(|run| run.horizons.values());
        changes.chain(horizons.map(|horizon| horizon.newest)).fold(self.floor, KvVersion::max)
    }
}

/// What to write to the journal's file, which is a row of pages.
pub enum Saving {
    Append(Vec<Page>),
    Replace(Vec<Page>),
}

#[derive(Default)]
struct WriterLog {
    forgotten_count: u64,
    horizons: BTreeMap<Group, Horizon>,
    changes: VecDeque<JournalChange>,
    /// How many of `changes` are of the older generation.
    older_count: usize,
    newest: KvVersion,
}

impl WriterLog {
    fn head(&self) -> u64 {
        self.forgotten_count + self.changes.len() as u64
    }

    /// Up to `most` changes after the first `after`, or after the forgotten ones if that is later.
    fn run(&self, writer: u64, after: u64, most: usize) -> ChangeRun {
        let lacked = self.horizons.iter().filter(|(_, horizon)| horizon.count > after);
        let horizons = lacked.map(|(&group, &horizon)| (group, horizon)).collect();
        let after = after.max(self.forgotten_count);
        let skipped = usize::try_from(after - self.forgotten_count).unwrap_or(usize::MAX);
        let changes = self.changes.iter().skip(skipped).take(most).copied().collect();
        ChangeRun { writer, after, newest: self.newest, horizons, changes }
    }

    fn raise(&mut self, group: Group, Horizon { count, newest }: Horizon) {
        let horizon = self.horizons.entry(group).or_default();
        *horizon = Horizon { count: count.max(horizon.count), newest: newest.max(horizon.newest) };
        self.newest = newest.max(self.newest);
    }

    fn forget(&mut self, count: usize) {
        for _ in 0..count {
            let JournalChange { group, version, .. } =
                self.changes.pop_front().expect("there are so many");
            self.forgotten_count += 1;
            self.raise(group, Horizon { count: self.forgotten_count, newest: version });
        }
        self.older_count = self.changes.len();
    }

    /// Counts the changes before the run as known and forgotten.
    fn skip_to(&mut self, run: &ChangeRun) {
        self.forget(self.changes.len());
        (self.forgotten_count, self.newest) = (run.after, run.newest.max(self.newest));
        run.horizons.iter().for_each(|(&group, &horizon)| self.raise(group, horizon));
    }
}

pub struct Journal {
    limits: Limits,
    own_writer: u64,
    writers: BTreeMap<u64, WriterLog>,
    /// The newest version for each fingerprint, in the older generation and in the newer.
    latest: [HashMap<u64, KvVersion>; 2],
    newer_count: usize,
    floor: KvVersion,
    /// Whatever was learnt two epochs ago may have been forgotten.
    epoch: u64,
    /// What the file lacks, or `None` if it has to be written anew.
    unsaved: Option<Vec<Page>>,
}

impl Journal {
    /// `saved` is what the file had. It may end at any page.
    pub fn recover(limits: Limits, own_writer: u64, saved: Vec<Page>) -> Self {
        let (writers, latest, newer_count, floor, epoch, unsaved) = Default::default();
        let mut journal =
            Self { limits, own_writer, writers, latest, newer_count, floor, epoch, unsaved };
        for (number, page) in saved.into_iter().enumerate() {
            journal.learn(page);
            // The first page is the older generation.
            if number == 0 && journal.newer_count > 0 {
                journal.rotate();
            }
        }
        journal
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(crate) fn newest(&self) -> KvVersion {
        self.writers.values().map(|writer| writer.newest).fold(self.floor, KvVersion::max)
    }

    pub(crate) fn latest(&self, fingerprint: u64) -> Option<KvVersion> {
        self.latest.iter().filter_map(|generation| generation.get(&fingerprint)).max().copied()
    }

    /// Whether it has this change, or a later one of the same key.
    pub(crate) fn has(&self, change: &JournalChange) -> bool {
        self.latest(change.fingerprint) >= Some(change.version)
    }

    /// Older versions than this are void, for every key of the namespace.
    pub(crate) fn cleared(&self, namespace: &str) -> KvVersion {
        self.latest(fingerprint_of_namespace(namespace)).unwrap_or_default().max(self.floor)
    }

    pub(crate) fn head(&self, writer: u64) -> u64 {
        self.writers.get(&writer).map_or(0, WriterLog::head)
    }

    pub(crate) fn heads(&self) -> Heads {
        let writers = self.writers.iter().map(|(&id, writer)| Head(id, writer.head())).collect();
        Heads { writers, floor: self.floor }
    }

    pub(crate) fn is_behind(&self, heads: &Heads) -> bool {
        heads.floor > self.floor
            || heads.writers.iter().any(|&Head(writer, head)| head > self.head(writer))
    }

    /// The first page of what a journal with these heads lacks, and whether that is all.
    pub(crate) fn page_after(&self, heads: &Heads) -> (Page, bool) {
        let floor = self.floor.max(heads.floor);
        let heads: BTreeMap<_, _> =
            heads.writers.iter().map(|&Head(id, head)| (id, head)).collect();
        let (mut page, mut room) =
            (Page { floor: self.floor, ..Page::default() }, self.limits.page);
        for (&id, writer) in self.writers.iter().filter(|(_, writer)| writer.newest > floor) {
            let after = heads.get(&id).copied().unwrap_or(0);
            if after >= writer.head() {
                continue;
            }
            let horizon_count = writer.horizons.values().filter(|one| one.count > after).count();
            let left = room.saturating_sub(RUN_COST + horizon_count);
            if left == 0 && !page.runs.is_empty() {
                return (page, false);
            }
            let run = writer.run(id, after, left.max(1));
            let is_whole = run.after + run.changes.len() as u64 == writer.head();
            room = left.saturating_sub(run.changes.len());
            page.runs.push(run);
            if !is_whole {
                return (page, false);
            }
        }
        (page, true)
    }

    /// This node's latest changes after the first `after`, as many as fit one message.
    pub(crate) fn own_run(&self, after: u64) -> ChangeRun {
        let (id, most) = (self.own_writer, self.limits.page.saturating_sub(RUN_COST).max(1));
        let Some(own) = self.writers.get(&id) else { return ChangeRun::naming(id) };
        own.run(
            id,
            after.max(own.forgotten_count).max(own.head().saturating_sub(most as u64)),
            most,
        )
    }

    pub(crate) fn page_of_own(&self, changes: Vec<JournalChange>) -> Page {
        let (writer, after) = (self.own_writer, self.head(self.own_writer));
        Page::of_run(ChangeRun { writer, after, changes, ..ChangeRun::default() })
    }

    /// A page that raises the floor, if there are too many writers.
    pub(crate) fn retirement(&self) -> Option<Page> {
        let count = self.writers.len();
        (count > self.limits.writers).then(|| {
            let mut newest = Vec::from_iter(self.writers.values().map(|writer| writer.newest));
            newest.sort_unstable();
            // Several go at once, since each new floor has every node scan its keys.
            let floor = newest[count - 1 - self.limits.writers * 7 / 8];
            let least = KvVersion { time_us: self.floor.time_us.saturating_add(1), writer: 0 };
            Page { floor: floor.max(least), ..Page::default() }
        })
    }

    fn unknown_changes<'a>(&self, run: &'a ChangeRun) -> &'a [JournalChange] {
        let known = usize::try_from(self.head(run.writer).saturating_sub(run.after));
        run.changes.get(known.unwrap_or(usize::MAX)..).unwrap_or_default()
    }

    /// What has to be dropped before the page is [learnt](Self::learn).
    pub(crate) fn voids_of(&self, page: &Page) -> Voids {
        let Voids { mut keys, mut namespaces } = Voids::default();
        namespaces.floor = if page.floor > self.floor { page.floor } else { KvVersion::default() };
        for run in &page.runs {
            for (&group, horizon) in &run.horizons {
                if horizon.count > self.head(run.writer) && Safeguard::DropWhatIsInDoubt.applies() {
                    raise(&mut namespaces.in_doubt, group, horizon.newest);
                }
            }
            for &JournalChange { fingerprint, version, is_clear, .. } in self.unknown_changes(run) {
                match is_clear {
                    true => raise(&mut namespaces.cleared, fingerprint, version),
                    false => keys.push((fingerprint, version)),
                }
            }
        }
        Voids { keys, namespaces }
    }

    /// Returns whether the page had anything new.
    pub(crate) fn learn(&mut self, Page { runs, floor }: Page) -> bool {
        let mut news = Page::default();
        let mut has_forgotten = floor > self.floor;
        if has_forgotten {
            self.floor = floor;
            self.writers.retain(|&id, writer| writer.newest > floor || id == self.own_writer);
        }
        for run in runs {
            if run.after > self.head(run.writer) {
                self.writers.entry(run.writer).or_default().skip_to(&run);
                self.epoch += 2;
                has_forgotten = true;
            }
            let changes = self.unknown_changes(&run).to_vec();
            if changes.is_empty() {
                continue;
            }
            let writer = self.writers.entry(run.writer).or_default();
            let after = writer.head();
            writer.newest = run.newest.max(writer.newest);
            for change in &changes {
                let latest = self.latest[1].entry(change.fingerprint).or_default();
                *latest = change.version.max(*latest);
                writer.newest = change.version.max(writer.newest);
            }
            writer.changes.extend(&changes);
            self.newer_count += changes.len();
            news.runs.push(ChangeRun {
                writer: run.writer,
                after,
                changes,
                ..ChangeRun::default()
            });
        }
        let has_news = !news.runs.is_empty();
        match &mut self.unsaved {
            _ if has_forgotten => self.unsaved = None,
            Some(unsaved) if has_news => unsaved.push(news),
            _ => {}
        }
        if self.newer_count >= self.limits.generation {
            self.rotate();
        }
        has_news || has_forgotten
    }

    fn rotate(&mut self) {
        self.writers.values_mut().for_each(|writer| writer.forget(writer.older_count));
        self.latest.swap(0, 1);
        self.latest[1].clear();
        (self.newer_count, self.epoch, self.unsaved) = (0, self.epoch + 1, None);
    }

    /// The caller writes this, or else calls [`Self::note_unsaved`].
    pub(crate) fn take_unsaved(&mut self) -> Saving {
        if let Some(pages) = self.unsaved.replace(Vec::new()) {
            return Saving::Append(pages);
        }
        let (mut older, mut newer) =
            (Page { runs: Vec::new(), floor: self.floor }, Page::default());
        for (&id, writer) in &self.writers {
            let boundary = writer.forgotten_count + writer.older_count as u64;
            older.runs.push(writer.run(id, 0, writer.older_count));
            newer.runs.push(writer.run(id, boundary, usize::MAX));
        }
        Saving::Replace(vec![older, newer])
    }

    pub(crate) fn note_unsaved(&mut self) {
        self.unsaved = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits { generation: 100, page: 5, writers: 4 };

    fn change(journal: &mut Journal, writer: u64, time_us: u64) {
        let (version, group) = (KvVersion { time_us, writer: 0 }, Group::of("n"));
        let changes = vec![JournalChange { fingerprint: time_us, version, group, is_clear: false }];
        let run =
            ChangeRun { writer, after: journal.head(writer), changes, ..ChangeRun::default() };
        journal.learn(Page::of_run(run));
        journal.retirement().map(|page| journal.learn(page));
    }

    #[test]
    fn a_pull_ends_though_a_writers_first_pages_lie_below_the_floor() {
        let [mut old, mut new] = [1, 2].map(|own| Journal::recover(LIMITS, own, Vec::new()));
        (1..=20).for_each(|time_us| change(&mut old, 10, time_us));
        change(&mut old, 10, 1000);
        (11..=20).for_each(|writer| change(&mut old, writer, 100 + writer));
        assert!(old.floor.time_us > 20 && old.writers.len() <= LIMITS.writers);

        let is_done = (0..20).any(|_| {
            let (page, is_last) = old.page_after(&new.heads());
            new.learn(page);
            is_last
        });
        assert!(is_done && new.head(10) == 21);
    }
}
