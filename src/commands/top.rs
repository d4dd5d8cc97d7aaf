//! `top`: `stats`, live.

use std::io::{IsTerminal, stdout};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{RecvTimeoutError, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ratatui::crossterm::event::{self, KeyCode, KeyEvent, KeyModifiers};
use tierio_local::report::Stats;
use tierio_reports::screen::Screen;

use super::{doctor, stats};
use crate::node::StopSignals;
use crate::settings::values;

const DEFAULT_INTERVAL: Duration = Duration::from_secs(1);

const LATE_AFTER: Duration = Duration::from_secs(1);

enum TopEvent {
    Sample(Instant, Result<Box<Stats>>),
    Resized,
    Quit,
}

pub fn run(cache_dir: &Path, interval: Option<&str>) -> Result<()> {
    let interval = interval.map(|text| values::read("--interval", text, values::moment));
    let interval = interval.transpose()?.unwrap_or(DEFAULT_INTERVAL);
    ensure!(stdout().is_terminal(), "top needs a terminal; use `tierio stats` or `stats --json`");
    let troubles = |stats: &_| doctor::troubles(stats).into_iter().map(|it| it.finding).collect();
    let mut screen = Screen::new(stats::fetch(cache_dir)?, troubles);

    // Sampling and keys each have a thread, so that keys work while the node hangs.
    let (sender, events) = sync_channel(0);
    quit_on_signal(sender.clone())?;
    let mut terminal = ratatui::try_init().context("cannot use the terminal")?;
    let (directory, samples) = (cache_dir.to_owned(), sender.clone());
    std::thread::spawn(move || keep_sampling(directory, interval, &samples));
    std::thread::spawn(move || keep_reading_keys(&sender));
    let outcome = loop {
        if let Err(error) = terminal.draw(|frame| screen.draw(frame)) {
            break Err(error).context("cannot draw on the terminal");
        }
        match events.recv_timeout(interval + LATE_AFTER) {
            Err(RecvTimeoutError::Timeout) => screen.note_silence(),
            Ok(TopEvent::Sample(at, sample)) => screen.update(at, sample.map(|stats| *stats)),
            Ok(TopEvent::Resized) => {}
            Ok(TopEvent::Quit) | Err(_) => break Ok(()),
        }
    };
    // Errors are ignored and the terminal is not dropped, since either would print to a terminal
    // that may have closed.
    let _ = (terminal.show_cursor(), ratatui::try_restore());
    std::mem::forget(terminal);
    outcome
}

fn keep_sampling(cache_dir: PathBuf, interval: Duration, events: &SyncSender<TopEvent>) {
    loop {
        std::thread::sleep(interval);
        let sample = stats::fetch(&cache_dir).map(Box::new);
        if events.send(TopEvent::Sample(Instant::now(), sample)).is_err() {
            return;
        }
    }
}

fn keep_reading_keys(events: &SyncSender<TopEvent>) {
    let quits = |key: KeyEvent| match key.code {
        KeyCode::Char('c') => key.modifiers.contains(KeyModifiers::CONTROL),
        code => matches!(code, KeyCode::Char('q' | 'Q') | KeyCode::Esc),
    };
    loop {
        match event::read() {
            Ok(event::Event::Resize(..)) => drop(events.send(TopEvent::Resized)),
            Ok(event) if !event.as_key_event().is_some_and(quits) => {}
            _ => return drop(events.send(TopEvent::Quit)),
        }
    }
}

/// Turns a stop signal into a `Quit` event, so that the terminal is restored.
fn quit_on_signal(events: SyncSender<TopEvent>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut signals = runtime.block_on(async { StopSignals::listen() })?;
    std::thread::spawn(move || {
        runtime.block_on(signals.received());
        let _ = events.send(TopEvent::Quit);
    });
    Ok(())
}
