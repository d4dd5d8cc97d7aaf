//! Values as people write them. An error finishes a sentence that starts with the value.

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use tierio_cache::MIN_MEMORY_BYTES;
use tierio_transports::wire::WriteMode;

use crate::text;

const MIN_DISK_BYTES: u64 = 2 << 20;
const MAX_SIZE_BYTES: u64 = 1 << 60;
const MAX_TIME: Duration = Duration::from_secs(100 * 366 * 24 * 3600);
const MAX_CONNECTIONS: usize = 1024;

/// `source` says where `text` was given, to begin the error with.
pub fn read<T>(source: &str, text: &str, parse: fn(&str) -> Result<T>) -> Result<T> {
    parse(text.trim()).map_err(|problem| anyhow!("{source}: {text:?} {problem}"))
}

/// A bare letter is a power of 1024, as it is for `dd`, Docker and systemd. `GB` is one of 1000.
fn size(text: &str) -> Result<u64> {
    let is_bare = text.ends_with(|c| "KMGTPkmgtp".contains(c));
    match format!("{text}{}", if is_bare { "iB" } else { "" }).parse() {
        Ok(bytesize::ByteSize(bytes)) if bytes <= MAX_SIZE_BYTES => Ok(bytes),
        Ok(_) => bail!("is more than the limit of 1 EiB"),
        Err(_) => bail!("is not a size; write one such as 512M, 8G or 1.5TB"),
    }
}

pub fn exact_size(bytes: u64) -> String {
    let units = [(40, "T"), (30, "G"), (20, "M"), (10, "K")];
    let unit = units.into_iter().find(|(shift, _)| bytes > 0 && bytes.trailing_zeros() >= *shift);
    unit.map_or(bytes.to_string(), |(shift, letter)| format!("{}{letter}", bytes >> shift))
}

fn at_least(bytes: u64, least: u64) -> Result<u64> {
    let (given, minimum) = (text::size(bytes), exact_size(least));
    ensure!(bytes >= least, "is only {given}; give at least {minimum}");
    Ok(bytes)
}

pub fn memory(text: &str) -> Result<u64> {
    at_least(size(text)?, MIN_MEMORY_BYTES)
}

pub fn disk(text: &str) -> Result<u64> {
    match size(text)? {
        0 => Ok(0),
        bytes => at_least(bytes, MIN_DISK_BYTES).map_err(|error| anyhow!("{error}, or 0 for none")),
    }
}

pub fn quota(text: &str) -> Result<Option<u64>> {
    if text.eq_ignore_ascii_case("none") { Ok(None) } else { size(text).map(Some) }
}

/// A bare number is seconds.
pub fn time(text: &str) -> Result<Duration> {
    let unit = if text.ends_with(|c: char| c.is_ascii_digit()) && text.parse::<f64>().is_ok() {
        "s"
    } else {
        ""
    };
    // In lower case `5M` is minutes, as people mean it, and not months.
    match humantime::parse_duration(&format!("{}{unit}", text.to_lowercase())) {
        Ok(time) if time <= MAX_TIME => Ok(time),
        Ok(_) => bail!("is more than the limit of 100 years"),
        Err(_) => bail!("is not a time; write one such as 90s, 5m or 12h"),
    }
}

pub fn period(text: &str) -> Result<Duration> {
    let time = time(text)?;
    ensure!(time >= Duration::from_secs(1), "is too short; give at least 1s");
    Ok(time)
}

pub fn connections(text: &str) -> Result<usize> {
    let count = text.parse().ok().filter(|count| (1..=MAX_CONNECTIONS).contains(count));
    count.ok_or_else(|| anyhow!("is not a number from 1 to {MAX_CONNECTIONS}"))
}

pub fn verify(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "always" => Ok(true),
        "auto" => Ok(false),
        _ => bail!("is neither always nor auto"),
    }
}

pub fn write(text: &str) -> Result<Option<WriteMode>> {
    match text.to_lowercase().as_str() {
        "through" => Ok(Some(WriteMode::Through)),
        "back" => Ok(Some(WriteMode::Back)),
        "off" => Ok(None),
        _ => bail!("is not through, back or off"),
    }
}

pub fn switch(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => bail!("is neither true nor false"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for text in ["8G", "8g", "8 GiB", "8Gi", "8gib", "8192M", "8589934592"] {
            assert_eq!(size(text).unwrap(), 8 << 30, "{text}");
        }
        assert_eq!(size("1.5tb").unwrap(), 1_500_000_000_000);
        for text in ["", "G", "-1G", "lots", "8Q", "1,5G", "8G8", "nan", "1e30", "99999999999T"] {
            assert!(size(text).is_err(), "{text}");
        }
        for bytes in [0, 1000, 3 << 20, 5 << 40] {
            assert_eq!(size(&exact_size(bytes)).unwrap(), bytes);
        }
    }

    #[test]
    fn times_are_read_as_people_write_them() {
        for text in ["90s", "90", "90 S", "1m30s", "1.5m", "1.5M", "1 min 30 sec", "90000ms"] {
            assert_eq!(time(text).unwrap(), Duration::from_secs(90), "{text}");
        }
        for text in ["", "soon", "-1s", "1m30", "999years"] {
            assert!(time(text).is_err(), "{text}");
        }
    }
}
