//! The part of a map of paths that lies in a directory.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

/// `directory` itself too.
pub fn under<'a, T>(
    by_path: &'a BTreeMap<PathBuf, T>,
    directory: &'a Path,
) -> impl Iterator<Item = (&'a PathBuf, &'a T)> {
    by_path.range(directory.to_owned()..).take_while(move |(path, _)| path.starts_with(directory))
}

pub fn names_in<'a, T>(
    by_path: &'a BTreeMap<PathBuf, T>,
    directory: &'a Path,
) -> impl Iterator<Item = &'a OsStr> {
    let children =
        under(by_path, directory).filter(move |(path, _)| path.parent() == Some(directory));
    children.filter_map(|(path, _)| path.file_name())
}
