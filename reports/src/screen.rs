//! What `top` draws. A small terminal loses columns and rows, the least telling first.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::Result;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, RenderDirection, Row, Sparkline, Table};
use tierio_local::report::{BusyFile, Stats};

use crate::stats::{self, tiers};
use crate::text::{printable, rate, size};
use crate::trends::{KV_GETS, KV_PUTS, PASSTHROUGH, SENT, Trends};

const NOW_COLUMN: usize = 5;
/// For each of the tiers' columns, its width and how wide the terminal must be to have it.
const TIER_COLUMNS: [(u16, u16); 8] =
    [(7, 0), (22, 64), (5, 42), (5, 42), (10, 110), (12, 0), (7, 90), (7, 76)];
const MAX_TROUBLES: usize = 3;
/// Narrower terminals show only the name and the rate of a file.
const FILE_TOTALS_FROM_WIDTH: u16 = 72;
const FILES_KEPT: usize = 5;

pub struct Screen {
    stats: Stats,
    trends: Trends,
    /// Says what is wrong with a node, a line each.
    troubles: fn(&Stats) -> Vec<String>,
    /// Why `stats` is out of date.
    failure: Option<String>,
}

fn heading() -> Style {
    Style::new().reversed()
}

fn height(lines: usize) -> u16 {
    lines.try_into().unwrap_or(u16::MAX)
}

fn fits(text: &str, width: usize) -> bool {
    Line::raw(text).width() <= width
}

fn clipped(text: &str, width: usize) -> String {
    let text = printable(text);
    if fits(&text, width) {
        return text;
    }
    let starts = text.char_indices().map(|(at, _)| &text[..at]);
    format!(
        "{}…",
        starts.take_while(|start| fits(start, width.saturating_sub(1))).last().unwrap_or_default()
    )
}

/// Shortens a name to `width` by dropping its start, since the end tells one file from the next.
fn shortened(name: &str, width: usize) -> String {
    let name = printable(name);
    if fits(&name, width) {
        return name;
    }
    let mut ends = name.char_indices().map(|(at, _)| &name[at..]);
    format!("…{}", ends.find(|end| fits(end, width.saturating_sub(1))).unwrap_or_default())
}

impl Screen {
    pub fn new(stats: Stats, troubles: fn(&Stats) -> Vec<String>) -> Self {
        Self { trends: Trends::new(&stats), stats, troubles, failure: None }
    }

    pub fn update(&mut self, at: Instant, sample: Result<Stats>) {
        self.failure = sample.as_ref().err().map(|error| format!("{error:#}"));
        if let Ok(stats) = sample {
            self.trends.add(at, &stats);
            self.stats = stats;
        }
    }

    pub fn note_silence(&mut self) {
        let seconds = self.trends.last_sampled().elapsed().as_secs();
        self.failure = Some(format!("no answer for {seconds} s, so these figures are old"));
    }

    pub fn draw(&self, frame: &mut Frame) {
        let width = usize::from(frame.area().width);
        let (top, tiers) = (self.top_lines(width), self.tier_rows());
        let details = stats::summary(&self.stats);
        let left = usize::from(frame.area().height).saturating_sub(top.len() + tiers.len() + 3);
        let files_kept = 1 + self.stats.files.busiest.len().min(FILES_KEPT).min(left / 2);
        let detail_lines = details.len().min(left.saturating_sub(files_kept));
        let [top_area, tier_area, detail_area, file_area] = Layout::vertical([
            Constraint::Length(height(top.len())),
            Constraint::Length(height(tiers.len() + 2)),
            Constraint::Length(height(detail_lines + usize::from(detail_lines > 0))),
            Constraint::Fill(1),
        ])
        .areas(frame.area());
        frame.render_widget(Paragraph::new(top), top_area);
        self.draw_tiers(frame, tier_area, &tiers);
        let line = |(label, text): &stats::Row| {
            Line::from(vec![
                format!("{label:8}").bold(),
                clipped(text, width.saturating_sub(8)).into(),
            ])
        };
        let details = Vec::from_iter(details.iter().take(detail_lines).map(line));
        frame.render_widget(Paragraph::new(details), detail_area);
        draw_files(frame, file_area, &self.stats.files.busiest);
    }

    fn top_lines(&self, width: usize) -> Vec<Line<'_>> {
        let node = shortened(&stats::describe_node(&self.stats.node), width.saturating_sub(17));
        let mut lines = vec![Line::from(vec!["tierio  ".bold(), node.into(), "  q quits".dim()])];
        let mut problems = Vec::from_iter(self.failure.clone());
        problems.extend((self.troubles)(&self.stats));
        if problems.len() > MAX_TROUBLES {
            let more = problems.split_off(MAX_TROUBLES - 1).len();
            problems.push(format!("{more} more; see `tierio doctor`"));
        }
        lines.extend(problems.iter().map(|text| clipped(&format!("! {text}"), width).red().into()));
        lines
    }

    /// The rows of the table of tiers, each with the index of the trend that it shows.
    fn tier_rows(&self) -> Vec<(usize, [String; 8])> {
        let latest = |trend: usize| self.trends.per_second[trend].front().copied();
        let mut rows = tiers::cells(&self.stats);
        for (trend, cells) in &mut rows {
            latest(*trend).into_iter().for_each(|now| cells[NOW_COLUMN] = rate(now));
        }
        let flows = [(PASSTHROUGH, "kernel", "by passthrough"), (SENT, "sent", "to other nodes")];
        for (trend, name, what) in flows.into_iter().filter(|flow| self.trends.total(flow.0) > 0) {
            let (all, now) = (size(self.trends.total(trend)), rate(latest(trend).unwrap_or(0)));
            rows.push((trend, [name, what, "", "", &all, &now, "", ""].map(String::from)));
        }
        let kv = &self.stats.kv;
        let calls = [(KV_GETS, "kv get", kv.get_latency), (KV_PUTS, "kv put", kv.put_latency)];
        for (trend, name, latency) in calls.into_iter().filter(|_| stats::uses_kv(kv)) {
            let [median, p99] = tiers::percentiles(latency);
            let now = format!("{} keys/s", latest(trend).unwrap_or(0));
            rows.push((trend, [name, "", "", "", "", &now, &median, &p99].map(String::from)));
        }
        rows
    }

    fn draw_tiers(&self, frame: &mut Frame, area: Rect, rows: &[(usize, [String; 8])]) {
        let shown = Vec::from_iter((0..8).filter(|&column| TIER_COLUMNS[column].1 <= area.width));
        let widths = Vec::from_iter(shown.iter().map(|&column| TIER_COLUMNS[column].0));
        let row = |cells: &[String; 8]| {
            Row::new(shown.iter().map(|&column| match Line::from(cells[column].clone()) {
                words if column < 2 => words,
                number => number.right_aligned(),
            }))
        };
        let start = widths.iter().map(|width| width + 1).sum::<u16>().min(area.width);
        let table = Table::new(rows.iter().map(|(_, cells)| row(cells)), widths);
        let headings = row(&tiers::HEADINGS.map(String::from)).style(heading());
        frame.render_widget(table.header(headings), area);
        for (line, (trend, _)) in area.rows().skip(1).zip(rows) {
            let place = Rect { x: line.x + start, width: line.width - start, ..line };
            frame.render_widget(sparkline(&self.trends.per_second[*trend], place.width), place);
        }
    }
}

fn sparkline(rates: &VecDeque<u64>, width: u16) -> Sparkline<'static> {
    let shown = || rates.iter().take(width.into());
    let most = shown().max().copied().unwrap_or(0);
    // Any traffic at all gets the lowest of the eight bars.
    let bars = shown().map(|&rate| if rate == 0 { 0 } else { rate.max(most.div_ceil(8)) });
    Sparkline::default().data(bars).direction(RenderDirection::RightToLeft).cyan()
}

fn draw_files(frame: &mut Frame, area: Rect, files: &[BusyFile]) {
    let number_widths: &[u16] =
        if area.width < FILE_TOTALS_FROM_WIDTH { &[12] } else { &[12, 10, 10] };
    let name_width = area.width.saturating_sub(number_widths.iter().map(|width| width + 1).sum());
    let row = |name: String, numbers: [String; 3]| {
        let numbers = numbers.into_iter().take(number_widths.len());
        Row::new([name.into()].into_iter().chain(numbers.map(|n| Line::from(n).right_aligned())))
    };
    let rows = files.iter().map(|file| {
        let numbers =
            [rate(file.bytes_per_second), size(file.served_bytes), size(file.fetched_bytes)];
        row(shortened(&file.name, name_width.into()), numbers)
    });
    let headings = row("BUSIEST FILES".into(), ["NOW", "READ", "FETCHED"].map(String::from));
    let widths = [name_width].into_iter().chain(number_widths.iter().copied());
    frame.render_widget(Table::new(rows, widths).header(headings.style(heading())), area);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_name_keeps_its_end_within_the_columns() {
        assert_eq!(shortened("s3://b/模型/f", 13), "s3://b/模型/f");
        assert_eq!(clipped("a模型", 4), "a模…");
        assert_eq!(shortened("s3://b/模型/f", 6), "…型/f");
        assert_eq!([shortened("a\x1bb", 20), shortened("ab", 0)], ["a\\u{1b}b", "…"]);
    }
}
