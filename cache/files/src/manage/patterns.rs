//! The patterns that choose among a directory's files, as those of `hf download` do.

use std::path::Path;

use glob::Pattern;
use tierio_local::wire::Patterns;
use tierio_types::error::{Error, Result};

pub struct NameFilter {
    included: Vec<Pattern>,
    excluded: Vec<Pattern>,
}

/// A `*` also matches slashes, and a pattern that ends in one stands for all that is under it.
fn parse(patterns: &[String]) -> Result<Vec<Pattern>> {
    let parse = |text: &String| {
        let whole = if text.ends_with('/') { format!("{text}*") } else { text.clone() };
        Pattern::new(&whole)
            .map_err(|error| Error::Invalid(format!("{text:?} is no pattern: {}", error.msg)))
    };
    patterns.iter().map(parse).collect()
}

impl NameFilter {
    pub fn new(patterns: &Patterns) -> Result<Self> {
        Ok(Self { included: parse(&patterns.include)?, excluded: parse(&patterns.exclude)? })
    }

    /// Whether the file at `path` is wanted. Patterns see its path from `top`, or its name if it is
    /// `top` itself.
    pub fn admits(&self, top: &Path, path: &Path) -> bool {
        let below = path.strip_prefix(top).ok().filter(|it| !it.as_os_str().is_empty());
        let name =
            below.map(Path::as_os_str).or(path.file_name()).unwrap_or_default().to_string_lossy();
        let matches = |all: &[Pattern]| all.iter().any(|pattern| pattern.matches(&name));
        (self.included.is_empty() || matches(&self.included)) && !matches(&self.excluded)
    }
}
