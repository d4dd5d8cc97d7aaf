//! The page of `tierio loads`.

use tierio_local::report::LoadReport;

use crate::text::{count, printable, size};

pub fn page(loads: &[LoadReport]) -> String {
    match loads {
        [] => "no loads since the serving process started".into(),
        loads => Vec::from_iter(loads.iter().map(describe)).join("\n\n"),
    }
}

fn listed(parts: impl Iterator<Item = String>, otherwise: &str) -> String {
    parts.reduce(|all, part| format!("{all}, {part}")).unwrap_or(otherwise.into())
}

fn describe(load: &LoadReport) -> String {
    let (bytes, state) = (&load.bytes, if load.ended { "" } else { " so far" });
    let tiers = [
        ("memory", bytes.memory),
        ("disk", bytes.disk),
        ("pool", bytes.pool),
        ("origin", bytes.origin),
    ];
    let tiers =
        tiers.iter().filter(|it| it.1 > 0).map(|(tier, bytes)| format!("{tier} {}", size(*bytes)));
    let waits = load.waited_seconds.by_cause().into_iter().filter(|it| it.1 >= 0.05);
    let waits = waits.map(|(cause, seconds)| format!("{seconds:.1} s for {cause}"));
    let mut lines = vec![
        printable(&load.name),
        format!("  began    {}", load.began),
        format!(
            "  read     {} of {} in {:.1} s{state}",
            size(bytes.total()),
            count(load.files, "file"),
            load.seconds
        ),
        format!("  from     {}", listed(tiers, "nowhere yet")),
        format!("  waited   {}", listed(waits, "for nothing")),
    ];
    if load.origin_retries > 0 {
        lines.push(format!("  retried  {} to the origin", count(load.origin_retries, "request")));
    }
    if load.passthrough_bytes > 0 {
        lines.push(format!(
            "  untimed  {}, which the kernel reads by passthrough",
            size(load.passthrough_bytes)
        ));
    }
    lines.join("\n")
}
