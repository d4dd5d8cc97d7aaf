//! Values as people write them. An error finishes a sentence that starts with the value.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tierio_files::Verify;
use tierio_local::wire::WriteMode;
use tierio_reports::text;
use tierio_store::memory::MIN_MEMORY_BYTES;

use super::LogLevel;

const MIN_DISK_BYTES: u64 = 2 << 20;
const MAX_SIZE_BYTES: u64 = 1 << 60;
const MAX_TIME: Duration = Duration::from_secs(100 * 366 * 24 * 3600);
const MAX_CONNECTIONS: u32 = 1024;
const MIN_RATE_BYTES: u64 = 1 << 20;
const MIN_DAILY_WRITE_BYTES: u64 = 8 << 20;
const MIN_MOMENT: Duration = Duration::from_millis(100);
/// The rate that is written `none`.
pub const NO_LIMIT: u64 = u64::MAX;

/// Parses `text`. An error begins with `source`, which says where the text was given.
pub fn read<T>(source: &str, text: &str, parse: fn(&str) -> Result<T>) -> Result<T> {
    let has_user = text.split_once("://").is_some_and(|(_, rest)| rest.contains('@'));
    parse(text.trim()).map_err(|problem| match has_user {
        true => {
            anyhow!("{source}: an address takes no user or password; for etcd, use --etcd-user")
        }
        false => anyhow!("{source}: {text:?} {problem}"),
    })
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

pub fn daily_writes(text: &str) -> Result<u64> {
    let Some(bytes) = quota(text)? else { return Ok(NO_LIMIT) };
    at_least(bytes, MIN_DAILY_WRITE_BYTES).map_err(|error| anyhow!("{error}, or none"))
}

/// Parses a rate in bytes a second.
pub fn rate(text: &str) -> Result<u64> {
    if text.eq_ignore_ascii_case("none") {
        return Ok(NO_LIMIT);
    }
    // Letter case does not matter in a size, but whoever writes these units means bits.
    let is_bits = ["Kb/s", "Mb/s", "Gb/s", "Tb/s", "bps", "bit", "bit/s"]
        .iter()
        .any(|unit| text.ends_with(unit));
    ensure!(!is_bits, "is in bits; write bytes a second, such as 100MB/s");
    let bytes = size(text.to_lowercase().trim_end_matches("/s").trim_end())?;
    at_least(bytes, MIN_RATE_BYTES).map_err(|error| anyhow!("{error}, or none"))
}

pub fn exact_rate(bytes: u64) -> String {
    if bytes == NO_LIMIT { "none".into() } else { exact_size(bytes) }
}

/// Parses a duration. A bare number is seconds.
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

pub fn moment(text: &str) -> Result<Duration> {
    let time = time(text)?;
    ensure!(time >= MIN_MOMENT, "is too short; give at least {}", exact_time(MIN_MOMENT));
    Ok(time)
}

pub fn exact_time(time: Duration) -> String {
    humantime::format_duration(time).to_string()
}

pub fn between<T: TryFrom<u32>, const LEAST: u32, const MOST: u32>(text: &str) -> Result<T> {
    let number = text.parse().ok().filter(|number| (LEAST..=MOST).contains(number));
    let number = number.and_then(|number: u32| number.try_into().ok());
    number.ok_or_else(|| anyhow!("is not a number from {LEAST} to {MOST}"))
}

/// The highest number means "unchanged" to the kernel, and so is nobody's.
pub fn user_or_group(text: &str) -> Result<u32> {
    let id = text.parse().ok().filter(|&id| id != u32::MAX);
    id.ok_or_else(|| anyhow!("is not a numeric id; `id NAME` shows a user's and its groups'"))
}

pub fn owner(text: &str) -> Result<(u32, u32)> {
    let ids = text.split_once(':');
    let ids = ids.and_then(|(user, group)| user_or_group(user).ok().zip(user_or_group(group).ok()));
    ids.context("is not a numeric user and group; write one such as 1000:1000")
}

pub fn mtu(text: &str) -> Result<u16> {
    let bytes = text.parse().ok().filter(|bytes| [512, 1024, 2048, 4096].contains(bytes));
    bytes.ok_or_else(|| anyhow!("is not 512, 1024, 2048 or 4096"))
}

pub fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

pub fn devices(text: &str, example: &str) -> Result<Vec<String>> {
    let names: BTreeSet<_> = items(text).collect();
    let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
    ensure!(
        !names.is_empty() && names.iter().all(|name| name.chars().all(is_plain)),
        "is not a list of devices; write one such as {example}"
    );
    Ok(names.into_iter().map(String::from).collect())
}

pub fn connections(text: &str) -> Result<usize> {
    between::<_, 1, MAX_CONNECTIONS>(text)
}

pub fn verify(text: &str) -> Result<Verify> {
    let mut all = [Verify::Auto, Verify::Always, Verify::Scrub].into_iter();
    all.find(|&one| exact_verify(one) == text.to_lowercase())
        .context("is not auto, always or scrub")
}

pub fn log_level(text: &str) -> Result<LogLevel> {
    let mut all = [LogLevel::Error, LogLevel::Warn, LogLevel::Info, LogLevel::Debug].into_iter();
    all.find(|level| text.eq_ignore_ascii_case(level.name()))
        .context("is not error, warn, info or debug")
}

pub fn exact_verify(verify: Verify) -> String {
    match verify {
        Verify::Always => "always",
        Verify::Auto => "auto",
        Verify::Scrub => "scrub",
    }
    .into()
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
    fn rates_are_bytes_a_second() {
        for (text, spelling) in
            [("100M", "100M"), ("100 MiB/S", "100M"), ("1gb/s", "1000000000"), ("None", "none")]
        {
            assert_eq!(exact_rate(rate(text).unwrap()), spelling);
        }
        for text in ["0", "1023K", "/s", "fast", "10Gb/s", "10Gbps", "100M/h"] {
            assert!(rate(text).is_err(), "{text}");
        }
    }

    #[test]
    fn numbers_and_devices_have_their_limits() {
        let taken =
            ["0", "1", "255", "256", "-1", "x"].map(|text| between::<u8, 1, 255>(text).ok());
        assert_eq!(taken, [None, Some(1), Some(255), None, None, None]);
        assert_eq!(devices("mlx5_1, mlx5_0,mlx5_1,", "").unwrap(), ["mlx5_0", "mlx5_1"]);
        assert!(devices(",", "").is_err() && devices("mlx5_0:1", "").is_err());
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
