//! Prometheus's text format, version 0.0.4.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{Display, Write};

use tierio_local::report::Latency;

use crate::text::printable;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub type MetricLabels<'a> = &'a [(&'static str, &'a str)];

/// Builds one scrape's text. Samples may be added in any order, and are grouped by family.
#[derive(Default)]
pub struct Exposition {
    families: BTreeMap<&'static str, String>,
    /// The series so far. Prometheus refuses a duplicate, and two mounts or devices can share a
    /// name for a while.
    series: BTreeSet<(&'static str, String)>,
}

fn spell(labels: MetricLabels) -> String {
    let pairs = labels.iter().map(|(name, value)| {
        format!("{name}=\"{}\"", printable(value).replace('\\', "\\\\").replace('"', "\\\""))
    });
    if labels.is_empty() {
        String::new()
    } else {
        format!("{{{}}}", Vec::from_iter(pairs).join(","))
    }
}

impl Exposition {
    /// Returns the family's text to append to, or `None` if it has that series already.
    fn family(
        &mut self,
        name: &'static str,
        kind: &str,
        help: &str,
        labels: MetricLabels,
    ) -> Option<&mut String> {
        let heading = || format!("# HELP tierio_{name} {help}.\n# TYPE tierio_{name} {kind}\n");
        let is_new = self.series.insert((name, spell(labels)));
        is_new.then(|| self.families.entry(name).or_insert_with(heading))
    }

    /// Adds a sample. A name that ends in `_total` is a counter, and any other a gauge.
    pub fn add(
        &mut self,
        name: &'static str,
        help: &str,
        labels: MetricLabels,
        value: impl Display,
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        if let Some(text) = self.family(name, kind, help, labels) {
            let _ = writeln!(text, "tierio_{name}{} {value}", spell(labels));
        }
    }

    /// Adds several samples, each given as a name, its help and its value.
    pub fn add_all(&mut self, labels: MetricLabels, samples: &[(&'static str, &str, u64)]) {
        samples.iter().for_each(|(name, help, value)| self.add(name, help, labels, value));
    }

    /// Adds one family, with a sample for each value of `label`.
    pub fn add_by(
        &mut self,
        name: &'static str,
        help: &str,
        label: &'static str,
        values: &[(&str, u64)],
    ) {
        values.iter().for_each(|(text, value)| self.add(name, help, &[(label, text)], value));
    }

    pub fn add_times(
        &mut self,
        name: &'static str,
        help: &str,
        labels: MetricLabels,
        of: Option<Latency>,
    ) {
        let Some(text) = self.family(name, "histogram", help, labels) else { return };
        let (all, seconds) = (of.map(|of| of.all).unwrap_or_default(), |us: u64| us as f64 / 1e6);
        let buckets = all.buckets().map(|(bound_us, count)| (seconds(bound_us).to_string(), count));
        for (bound, count) in buckets.chain([("+Inf".into(), all.count)]) {
            let labels = spell(&[labels, &[("le", &bound)]].concat());
            let _ = writeln!(text, "tierio_{name}_bucket{labels} {count}");
        }
        let _ = writeln!(text, "tierio_{name}_sum{} {}", spell(labels), seconds(all.sum_us));
        let _ = writeln!(text, "tierio_{name}_count{} {}", spell(labels), all.count);
    }

    pub fn finish(self) -> String {
        self.families.into_values().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_stay_text_and_a_series_comes_once() {
        let mut out = Exposition::default();
        out.add_by("a_total", "Help", "name", &[("\"\\\n}", 1), ("\"\\\n}", 2)]);
        let heading = "# HELP tierio_a_total Help.\n# TYPE tierio_a_total counter\n";
        assert_eq!(out.finish(), format!("{heading}{}\n", r#"tierio_a_total{name="\"\\\\n}"} 1"#));
    }
}
