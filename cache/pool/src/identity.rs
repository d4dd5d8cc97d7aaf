//! The id and weight that place data on this node. They are kept in the cache directory, with that
//! data, as the id in hexadecimal and the weight in bytes.

use std::io::ErrorKind;
use std::path::Path;

use tierio_net::Identity;
use tierio_replication::placement::MemberWeight;

const FILE: &str = "node-id";

pub fn of(directory: &Path, capacity_bytes: u64) -> Identity {
    let path = directory.join(FILE);
    let saved = match std::fs::read_to_string(&path).map(|text| parse(&text)) {
        Ok(Some(member_weight)) => Some(member_weight),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        _ => {
            tracing::warn!("{FILE} cannot be read, so the node joins the pool as a new member");
            None
        }
    };
    // The default --disk follows the free space, and its drift must not move data at each start.
    let is_near = |weight: &u64| weight.abs_diff(capacity_bytes) <= capacity_bytes / 4;
    let weight =
        saved.map(|member_weight| member_weight.weight).filter(is_near).unwrap_or(capacity_bytes);
    let id = saved.map_or_else(|| fastrand::u64(..), |member_weight| member_weight.id);
    if saved != Some(MemberWeight { id, weight })
        && let Err(error) = tierio_types::durable::replace(&path, format!("{id:016x} {weight}\n"))
    {
        tracing::warn!("cannot save {FILE}, so a restart may make this a new member: {error}");
    }
    Identity { node: id, instance: fastrand::u64(..), capacity_bytes: weight }
}

pub fn is_saved(directory: &Path) -> bool {
    directory.join(FILE).exists()
}

fn parse(text: &str) -> Option<MemberWeight> {
    let (id, weight) = text.trim().split_once(' ')?;
    Some(MemberWeight { id: u64::from_str_radix(id, 16).ok()?, weight: weight.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_keeps_its_id_and_all_but_large_changes_of_weight() {
        let directory = tempfile::tempdir().unwrap();
        let starts = [1000, 900, 1200, 2000, 1900].map(|bytes| of(directory.path(), bytes));
        assert_eq!(starts.map(|one| one.capacity_bytes), [1000, 1000, 1000, 2000, 2000]);
        assert!(starts.iter().all(|one| one.node == starts[0].node));
    }
}
