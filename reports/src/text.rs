//! What goes to the terminal.

use std::fmt;
use std::io::{self, Write};

use anyhow::{Context, Result};

/// The error for output whose reader has gone, which ends the command with success.
#[derive(Debug)]
pub struct ClosedPipe;

impl fmt::Display for ClosedPipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the output was closed")
    }
}

impl std::error::Error for ClosedPipe {}

/// Escapes control characters. Names come from origins, and must not be able to steer a terminal or
/// start a line.
pub fn printable(text: &str) -> String {
    let escape =
        |c: char| if steers_terminal(c) { c.escape_default().to_string() } else { c.into() };
    text.chars().map(escape).collect()
}

/// Whether `c` is a control character, or one that changes the direction of the text around it.
pub fn steers_terminal(c: char) -> bool {
    let is_mark = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}');
    c.is_control() || is_mark || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn print(text: &str) -> Result<()> {
    print_bytes(format!("{text}\n").as_bytes())
}

pub fn print_bytes(bytes: &[u8]) -> Result<()> {
    let mut output = io::stdout();
    match output.write_all(bytes).and_then(|()| output.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ClosedPipe.into()),
        other => other.context("cannot write the output"),
    }
}

pub fn complain(message: &str) {
    let _ = writeln!(io::stderr(), "tierio: {}", printable(message));
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn rate(bytes_per_second: u64) -> String {
    format!("{}/s", size(bytes_per_second))
}

pub fn time(us: u64) -> String {
    match us {
        ..1000 => format!("{us} µs"),
        1000..9950 => format!("{:.1} ms", us as f64 / 1e3),
        9950..999_500 => format!("{:.0} ms", us as f64 / 1e3),
        _ => format!("{:.1} s", us as f64 / 1e6),
    }
}

/// Formats a share, without ever rounding a part to none or all.
pub fn percent(part: u64, whole: u64) -> String {
    match part as f64 * 100.0 / whole as f64 {
        _ if whole == 0 => "-".into(),
        share if part > 0 && share < 1.0 => "<1%".into(),
        share if part < whole && share > 99.0 => ">99%".into(),
        share => format!("{share:.0}%"),
    }
}

/// Formats `text` after `lead`, wrapped to fit a terminal. Other output gets one line.
pub fn wrapped(lead: &str, text: &str) -> String {
    let columns = rustix::termios::tcgetwinsize(io::stdout()).map_or(0, |size| size.ws_col.into());
    let room = usize::checked_sub(columns, lead.len()).filter(|&room| room >= 20);
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if room.is_none_or(|room| line.len() + word.len() < room) => {
                line.extend([" ", word]);
            }
            _ => lines.push(word.into()),
        }
    }
    format!("{lead}{}", lines.join(&format!("\n{:1$}", "", lead.len())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_and_times_are_short_and_honest() {
        let shares =
            [(0, 0), (0, 9), (1, 999), (1, 3), (998, 999), (9, 9)].map(|(a, b)| percent(a, b));
        assert_eq!(shares, ["-", "0%", "<1%", "33%", ">99%", "100%"]);
        let times = [999, 1250, 9999, 999_999].map(time);
        assert_eq!(times, ["999 µs", "1.2 ms", "10 ms", "1.0 s"]);
    }
}
