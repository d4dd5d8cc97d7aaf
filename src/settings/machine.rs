//! How much memory the node may count on.

use std::path::Path;

use anyhow::{Result, ensure};
use tierio_reports::text;
use tierio_store::memory::MIN_MEMORY_BYTES;

use super::limits;

/// The default budget is only an eighth, since the page cache is the hot tier for files and the
/// model needs the rest.
const DEFAULT_SHARE: u64 = 8;
const MAX_DEFAULT_BYTES: u64 = 8 << 30;
pub const WHOLE_MEBIBYTES: u64 = !((1 << 20) - 1);

/// What the machine and its cgroup allow.
pub fn available_bytes() -> u64 {
    let machine = rustix::system::sysinfo();
    let installed = machine.totalram.saturating_mul(machine.mem_unit.into());
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    installed.min(cgroup_limit(&groups, "/sys/fs/cgroup".as_ref()).unwrap_or(u64::MAX))
}

pub fn memory_budget(asked_bytes: Option<u64>) -> Result<u64> {
    let available = available_bytes();
    let addressable = limits::max_memory_bytes()?;
    let Some(asked) = asked_bytes else {
        let share = (available / DEFAULT_SHARE).clamp(MIN_MEMORY_BYTES, MAX_DEFAULT_BYTES);
        return Ok(share.min(addressable) & WHOLE_MEBIBYTES);
    };
    let (asked_text, available_text) = (text::size(asked), text::size(available));
    ensure!(
        asked <= available,
        "--memory {asked_text} is more than the {available_text} that the machine and its cgroup allow; give less"
    );
    ensure!(
        asked <= addressable,
        "--memory {asked_text} is more than the {} that the limit on address space leaves for it; give less, or raise `ulimit -v` and `ulimit -d`",
        text::size(addressable)
    );
    Ok(asked)
}

/// The lowest limit on this process's cgroup or any above it, in either version of cgroups.
fn cgroup_limit(groups: &str, root: &Path) -> Option<u64> {
    let mut files = Vec::new();
    for line in groups.lines() {
        let (root, names, group): (_, &[&str], _) = match line.splitn(3, ':').collect::<Vec<_>>()[..]
        {
            [_, "", group] => (root.to_owned(), &["memory.max", "memory.high"], group),
            [_, "memory", group] => (root.join("memory"), &["memory.limit_in_bytes"], group),
            _ => continue,
        };
        for level in Path::new(group.trim_start_matches('/')).ancestors() {
            files.extend(names.iter().map(|name| root.join(level).join(name)));
        }
    }
    files.iter().filter_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_cgroup_counts() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("pod/memory.max", "1000\n"),
            ("pod/app/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "500\n"),
        ] {
            let path = root.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, limit).unwrap();
        }
        assert_eq!(cgroup_limit("0::/pod/app\n", root.path()), Some(1000));
        assert_eq!(cgroup_limit("4:memory:/docker/unseen\n1:cpu:/\n", root.path()), Some(500));
        assert_eq!(cgroup_limit("0::/other\n", root.path()), None);
    }
}
