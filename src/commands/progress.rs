//! How far a long command has got.

use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tierio_local::socket::Client;
use tierio_local::wire::Response;
use tierio_reports::text;

use super::{receive, unexpected};

const BAR: &str = "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";
const LINES_APART: Duration = Duration::from_secs(5);

/// A progress bar, which shows only on a terminal.
pub struct ProgressMeter {
    bar: ProgressBar,
    /// If progress is also printed as lines: what is being done, and when the last line was
    /// printed.
    lines: Option<(&'static str, Option<Instant>)>,
}

impl ProgressMeter {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template(BAR).expect("the template is valid");
        let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        Self { bar, lines: None }
    }

    /// Also prints lines when there is no terminal, for a wait that would otherwise look like a
    /// hang.
    pub fn also_in_logs(doing: &'static str) -> Self {
        Self { lines: Some((doing, None)), ..Self::new() }
    }

    pub fn show(&mut self, done_bytes: u64, total_bytes: u64) {
        if let Some((doing, last)) = &mut self.lines
            && last.is_none_or(|at| self.bar.is_hidden() && at.elapsed() > LINES_APART)
        {
            text::complain(&format!(
                "{doing}, {} of {} done",
                text::size(done_bytes),
                text::size(total_bytes)
            ));
            *last = Some(Instant::now());
        }
        self.bar.set_length(total_bytes);
        self.bar.set_position(done_bytes);
    }
}

/// Shows how far a drain has got until it ends, and gives the bytes moved and dropped.
pub fn await_drain(client: &mut Client) -> Result<[u64; 2]> {
    let mut progress = ProgressMeter::new();
    loop {
        match receive(client)? {
            Response::Progress { done_bytes, total_bytes } => {
                progress.show(done_bytes, total_bytes)
            }
            Response::Drained { moved_bytes, dropped_bytes } => {
                return Ok([moved_bytes, dropped_bytes]);
            }
            other => return Err(unexpected(&other)),
        }
    }
}
