//! Tracks the metadata requests that an origin has not answered, to detect an outage.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::Mutex;
use tierio_types::clock::Instant;

/// A request that has neither failed nor lasted this long may be merely slow.
const SLOW_ANSWER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct OutstandingRequests(Mutex<RequestTable>);

#[derive(Default)]
struct RequestTable {
    /// The unanswered requests by sequence number, so oldest first.
    open: BTreeMap<u64, Unanswered>,
    asked: u64,
    last_answer: Option<Instant>,
}

struct Unanswered {
    path: PathBuf,
    since: Instant,
    has_failed: bool,
}

/// A request that counts as outstanding until this guard is dropped.
pub struct OutstandingRequest<'a> {
    outstanding: &'a OutstandingRequests,
    number: u64,
}

impl OutstandingRequests {
    pub fn open(&self, path: &Path) -> OutstandingRequest<'_> {
        let mut state = self.0.lock();
        state.asked += 1;
        let number = state.asked;
        state.open.insert(
            number,
            Unanswered { path: path.into(), since: Instant::now(), has_failed: false },
        );
        OutstandingRequest { outstanding: self, number }
    }

    /// For how long the origin has been failing to answer about `path`.
    ///
    /// Older requests count too, so that not every name has to prove an outage anew. They count
    /// only once this path's own request is failing or slow, so that one hung path says nothing of
    /// the others.
    pub fn silence_about(&self, path: &Path) -> Duration {
        let state = self.0.lock();
        let own = state.open.values().find(|open| open.path == path);
        let in_trouble = own.filter(|own| own.has_failed || own.since.elapsed() >= SLOW_ANSWER);
        let (Some(own), Some(oldest)) = (in_trouble, state.open.values().next()) else {
            return Duration::ZERO;
        };
        let all_silent_since = state.last_answer.map_or(oldest.since, |at| at.max(oldest.since));
        own.since.min(all_silent_since).elapsed()
    }
}

impl OutstandingRequest<'_> {
    pub fn failed(&self) {
        self.outstanding.0.lock().open.entry(self.number).and_modify(|open| open.has_failed = true);
    }

    pub fn answered(self) {
        self.outstanding.0.lock().last_answer = Some(Instant::now());
    }
}

impl Drop for OutstandingRequest<'_> {
    fn drop(&mut self) {
        self.outstanding.0.lock().open.remove(&self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: Duration = Duration::from_secs(20);

    fn hang<'a>(outstanding: &'a OutstandingRequests, path: &str) -> OutstandingRequest<'a> {
        let request = outstanding.open(path.as_ref());
        outstanding.0.lock().open.get_mut(&request.number).unwrap().since -= LONG;
        request
    }

    #[test]
    fn a_hung_path_says_nothing_of_another_until_that_fails_too() {
        let outstanding = OutstandingRequests::default();
        let _hung = hang(&outstanding, "hung");
        let other = outstanding.open("other".as_ref());
        assert_eq!(outstanding.silence_about("other".as_ref()), Duration::ZERO);
        other.failed();
        assert!(outstanding.silence_about("other".as_ref()) >= LONG);
    }

    #[test]
    fn an_answer_ends_the_outage_for_all_but_the_hung_path() {
        let outstanding = OutstandingRequests::default();
        let _hung = hang(&outstanding, "hung");
        outstanding.open("healthy".as_ref()).answered();
        let other = outstanding.open("other".as_ref());
        other.failed();
        assert!(outstanding.silence_about("other".as_ref()) < LONG);
        assert!(outstanding.silence_about("hung".as_ref()) >= LONG);
    }
}
