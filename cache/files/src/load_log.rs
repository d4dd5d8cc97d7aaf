//! What recent loads have read and waited for. Nothing here steers the cache.
//!
//! A model is more than the shards that prefetch follows, so here a load is all reading in one
//! directory of a mount, until it has paused for a while.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use chrono::{SecondsFormat, Utc};
use parking_lot::Mutex;
use tierio_link::Link;
use tierio_local::report::LoadReport;
use tierio_types::object::{Object, ObjectId};
use tierio_types::usage::{Served, Tier};

const OVER_AFTER: Duration = Duration::from_secs(5);
const KEPT_LOADS: usize = 64;
const MAX_COUNTED_FILES: usize = 1 << 16;
/// Reading less than this, without waiting for long, is no load.
const LEAST_BYTES: u64 = 16 << 20;
const NOTABLE_WAIT_SECONDS: f64 = 1.0;

/// What a reader waits for.
#[derive(Clone, Copy)]
pub enum WaitCause {
    Block(Tier),
    /// The origin's word that the mount may read the file.
    Access,
}

#[derive(Default)]
pub struct LoadLog {
    meters: Mutex<HashMap<(u64, PathBuf), Weak<LoadMeter>>>,
    ended: Mutex<VecDeque<LoadReport>>,
}

/// Follows the loads of one directory.
pub struct LoadMeter {
    log: Arc<LoadLog>,
    link: Arc<Link>,
    directory: PathBuf,
    current: Mutex<Option<CurrentLoad>>,
}

struct CurrentLoad {
    report: LoadReport,
    began: Instant,
    last_used: Instant,
    retries_before: u64,
    files: HashSet<ObjectId>,
    waiters: usize,
    /// Time before this has been put down to a cause, so waits that overlap count once.
    waiting_since: Instant,
}

/// A reader's wait, which lasts until this is dropped.
pub struct Wait<'a> {
    meter: &'a LoadMeter,
    pub cause: WaitCause,
}

impl LoadLog {
    pub fn meter(self: &Arc<Self>, link: &Arc<Link>, directory: &Path) -> Arc<LoadMeter> {
        let mut meters = self.meters.lock();
        if meters.len() == meters.capacity() {
            meters.retain(|_, meter| meter.strong_count() > 0);
        }
        let known = meters.entry((link.id, directory.into())).or_default();
        let meter = known.upgrade().unwrap_or_else(|| {
            let (log, link, directory) = (self.clone(), link.clone(), directory.into());
            Arc::new(LoadMeter { log, link, directory, current: None.into() })
        });
        *known = Arc::downgrade(&meter);
        meter
    }

    /// The loads that have ended lately and those under way, oldest first.
    pub fn recent(&self) -> Vec<LoadReport> {
        let meters = Vec::from_iter(self.meters.lock().values().filter_map(Weak::upgrade));
        let mut all = Vec::from(self.ended.lock().clone());
        all.extend(meters.iter().filter_map(|it| it.describe(it.current.lock().as_ref()?)));
        all.sort_by(|a, b| a.began.cmp(&b.began));
        all
    }
}

impl LoadMeter {
    fn update(self: &Arc<Self>, object: &Object, change: impl FnOnce(&mut CurrentLoad)) {
        let (now, mut current) = (Instant::now(), self.current.lock());
        let load = current.get_or_insert_with(|| {
            tokio::spawn(self.clone().end_when_idle());
            let began = Utc::now().to_rfc3339_opts(SecondsFormat::Millis, true);
            CurrentLoad {
                report: LoadReport { name: object.name.clone(), began, ..LoadReport::default() },
                began: now,
                last_used: now,
                retries_before: self.link.counters.retries.get(),
                files: HashSet::new(),
                waiters: 0,
                waiting_since: now,
            }
        });
        if load.files.len() < MAX_COUNTED_FILES {
            load.files.insert(object.id);
        }
        load.last_used = now;
        change(load);
    }

    pub fn note_served(self: &Arc<Self>, object: &Object, served: Served, is_passthrough: bool) {
        self.update(object, |CurrentLoad { report, .. }| {
            let (bytes, [memory, disk, pool, origin]) = (&mut report.bytes, served);
            (bytes.memory, bytes.disk) = (bytes.memory + memory, bytes.disk + disk);
            (bytes.pool, bytes.origin) = (bytes.pool + pool, bytes.origin + origin);
            report.passthrough_bytes += if is_passthrough { served.iter().sum() } else { 0 };
        });
    }

    pub fn begin_wait(self: &Arc<Self>, object: &Object, cause: WaitCause) -> Wait<'_> {
        self.update(object, |load| {
            if load.waiters == 0 {
                load.waiting_since = load.last_used;
            }
            load.waiters += 1;
        });
        Wait { meter: self, cause }
    }

    /// Gives `None` for reading that is too slight to report.
    fn describe(&self, load: &CurrentLoad) -> Option<LoadReport> {
        let mut report = load.report.clone();
        let end = if load.waiters > 0 { Instant::now() } else { load.last_used };
        if load.waiters > 0 {
            // The other tiers time out within seconds, so a wait that lasts is for the origin.
            report.waited_seconds.origin += (end - load.waiting_since).as_secs_f64();
        }
        (report.seconds, report.files) =
            ((end - load.began).as_secs_f64(), load.files.len() as u64);
        report.origin_retries = self.link.counters.retries.get() - load.retries_before;
        if report.files > 1 {
            report.name = self.link.origin.name_of(&self.directory).trim_end_matches('/').into();
        }
        let is_slight = report.bytes.total() < LEAST_BYTES
            && report.waited_seconds.total() < NOTABLE_WAIT_SECONDS;
        (!is_slight).then_some(report)
    }

    async fn end_when_idle(self: Arc<Self>) {
        let (mut due, stop) = (Instant::now() + OVER_AFTER, &self.link.stop);
        let report = loop {
            stop.run_until_cancelled(tokio::time::sleep_until(due.into())).await;
            let (now, mut current) = (Instant::now(), self.current.lock());
            let Some(load) = current.as_ref() else { return };
            due = if load.waiters > 0 { now } else { load.last_used } + OVER_AFTER;
            if due <= now || stop.is_cancelled() {
                break current.take().and_then(|load| self.describe(&load));
            }
        };
        let Some(report) = report else { return };
        let (bytes, waited) = (&report.bytes, &report.waited_seconds);
        let sizes = [bytes.memory, bytes.disk, bytes.pool, bytes.origin].map(ByteSize);
        let [memory, disk, pool, origin] = sizes;
        tracing::info!(
            name = ?report.name,
            "loaded in {:.1} s: {memory} from memory, {disk} from disk, {pool} from the pool and {origin} from the origin; readers waited {:.1} s, most of it for {}",
            report.seconds,
            waited.total(),
            waited.longest().0,
        );
        let mut ended = self.log.ended.lock();
        if ended.len() == KEPT_LOADS {
            ended.pop_front();
        }
        ended.push_back(LoadReport { ended: true, ..report });
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        let (now, mut current) = (Instant::now(), self.meter.current.lock());
        let Some(load) = current.as_mut().filter(|load| load.waiters > 0) else { return };
        let waited = &mut load.report.waited_seconds;
        *match self.cause {
            WaitCause::Block(Tier::Memory | Tier::Disk) => &mut waited.disk,
            WaitCause::Block(Tier::Pool) => &mut waited.pool,
            WaitCause::Block(Tier::Origin) => &mut waited.origin,
            WaitCause::Access => &mut waited.access,
        } += (now - load.waiting_since).as_secs_f64();
        (load.waiters, load.waiting_since, load.last_used) = (load.waiters - 1, now, now);
    }
}
