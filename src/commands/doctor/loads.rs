//! Whether the readers of recent loads have waited for long, and why.

use std::time::{Duration, SystemTime};

use tierio_local::report::LoadReport;
use tierio_reports::text::{count, rate};

use super::{Check, CheckStatus};

const RECENT: Duration = Duration::from_secs(3600);
const LONG_WAIT_SECONDS: f64 = 5.0;

/// Warns of the latest load of each name, if its readers spent most of it waiting.
pub fn check(loads: &[LoadReport]) -> Vec<Check> {
    let is_recent = |load: &LoadReport| {
        let began = humantime::parse_rfc3339(&load.began).unwrap_or(SystemTime::UNIX_EPOCH);
        !load.ended || began + Duration::from_secs_f64(load.seconds) + RECENT > SystemTime::now()
    };
    let is_latest = |(place, load): &(usize, &LoadReport)| {
        loads[place + 1..].iter().all(|it| it.name != load.name)
    };
    let is_slow = |load: &LoadReport| {
        load.waited_seconds.total() >= LONG_WAIT_SECONDS.max(load.seconds / 2.0)
    };
    let latest = loads.iter().enumerate().filter(is_latest).map(|(_, load)| load);
    latest.filter(|load| is_recent(load) && is_slow(load)).map(explain).collect()
}

#[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
fn explain(load: &LoadReport) -> Check {
    let (waited, bytes) = (&load.waited_seconds, &load.bytes);
    let (cause, longest) = waited.longest();
    let giving =
        |bytes: u64| format!(", which gave {}", rate((bytes as f64 / load.seconds) as u64));
    let (detail, cure) = if longest == waited.disk {
        (
            giving(bytes.disk),
            "put --cache-dir on a faster disk, or add a --device; `tierio bench` measures it",
        )
    } else if longest == waited.pool {
        (
            giving(bytes.pool),
            "`tierio warm --all-members` beforehand; `tierio bench` measures the pool",
        )
    } else if load.origin_retries > 0 {
        let retries = count(load.origin_retries, "request");
        (format!(", and {retries} had to be made again"), "see node.log for the origin's errors")
    } else if longest == waited.origin {
        (
            giving(bytes.origin),
            "`tierio warm` or `tierio pin` the model beforehand, or share it through a --pool",
        )
    } else {
        (String::new(), "raise --ttl, so that the origin is asked less often")
    };
    let finding = format!(
        "the readers of {} waited {:.0} s of {:.0} s, most of it for {cause}{detail}",
        load.name,
        waited.total(),
        load.seconds
    );
    Check::new("loads", CheckStatus::Warning, finding).costs("programs start that much later", cure)
}
