//! Lays an artifact's layers over one another, as a container's runtime does.
//!
//! No name leads outside the result. One with `..` is left out, and a symbolic link is followed as if
//! the artifact were the root, and shown as a plain path to where it ends.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use tierio_types::entry::MAX_NAME_BYTES;

use super::archive::{ArchiveMember, MemberKind};

const MAX_LINKS_FOLLOWED: usize = 40;
const MAX_PATH_BYTES: usize = 4096;
/// A member whose name begins with this removes the rest of its name from the layers below.
const WHITEOUT: &[u8] = b".wh.";
/// This member removes all that the layers below have in its directory.
const OPAQUE: &[u8] = b".wh..wh..opq";

#[derive(Clone, Debug, PartialEq)]
pub enum TreeNode {
    Directory,
    File { layer: usize, offset: u64, size: u64 },
    Symlink(PathBuf),
}

#[derive(Default)]
pub struct Flattened(BTreeMap<PathBuf, TreeNode>);

/// The member's path from the root, unless it climbs or is too long.
pub fn inside(name: &OsStr) -> Option<PathBuf> {
    let step = |part| match part {
        Component::RootDir | Component::CurDir => None,
        Component::Normal(name)
            if name.len() <= MAX_NAME_BYTES && !name.as_bytes().contains(&0) =>
        {
            Some(Some(name))
        }
        _ => Some(None),
    };
    let path = Path::new(name).components().filter_map(step).collect::<Option<PathBuf>>();
    path.filter(|_| name.len() <= MAX_PATH_BYTES)
}

impl Flattened {
    pub fn add(&mut self, layer: usize, members: &[ArchiveMember]) {
        let mut added = Vec::new();
        for ArchiveMember { name, kind } in members {
            let Some(path) = inside(name) else {
                tracing::warn!(key = ?name, "skipping a file whose name cannot be a path");
                continue;
            };
            let Some((parent, name)) = path.parent().zip(path.file_name()) else { continue };
            match name.as_bytes() {
                OPAQUE => self.remove_under(parent),
                name if let Some(name) = name.strip_prefix(WHITEOUT) => {
                    let removed = parent.join(OsStr::from_bytes(name));
                    self.remove_under(&removed);
                    self.0.remove(&removed);
                }
                _ => added.push((path, kind)),
            }
        }
        for (path, kind) in added {
            let node = match kind {
                MemberKind::Directory => Some(TreeNode::Directory),
                &MemberKind::File { offset, size } => Some(TreeNode::File { layer, offset, size }),
                MemberKind::Symlink(target) => Some(TreeNode::Symlink(target.into())),
                MemberKind::HardLink(target) => {
                    inside(target).and_then(|it| self.0.get(&it).cloned())
                }
            };
            node.into_iter().for_each(|node| self.insert(&path, node));
        }
    }

    fn insert(&mut self, path: &Path, node: TreeNode) {
        for above in path.ancestors().skip(1).filter(|it| it.parent().is_some()) {
            if self.0.insert(above.into(), TreeNode::Directory) == Some(TreeNode::Directory) {
                break;
            }
        }
        if node != TreeNode::Directory {
            self.remove_under(path);
        }
        self.0.insert(path.into(), node);
    }

    fn remove_under(&mut self, directory: &Path) {
        let from = self.0.range(directory.to_owned()..).map(|(path, _)| path);
        let under = from.take_while(|it| it.starts_with(directory)).filter(|it| *it != directory);
        for path in Vec::from_iter(under.cloned()) {
            self.0.remove(&path);
        }
    }

    /// Where the link at `path` ends, as a path from its own directory.
    fn follow(&self, path: &Path) -> Option<PathBuf> {
        let directory = path.parent()?;
        let (mut reached, mut rest, mut links) =
            (directory.to_owned(), PathBuf::from(path.file_name()?), 0);
        while let Some(part) = rest.components().next() {
            let mut after: PathBuf = rest.components().skip(1).collect();
            match part {
                Component::RootDir => reached.clear(),
                Component::ParentDir => drop(reached.pop()),
                Component::Normal(name) => match self.0.get(&reached.join(name))? {
                    TreeNode::Symlink(_) if links == MAX_LINKS_FOLLOWED => return None,
                    TreeNode::Symlink(target) => (links, after) = (links + 1, target.join(after)),
                    _ => reached.push(name),
                },
                _ => {}
            }
            rest = after;
        }
        let shared = directory.iter().zip(&reached).take_while(|(a, b)| a == b).count();
        let up = directory.iter().skip(shared).map(|_| OsStr::new(".."));
        let target: PathBuf = up.chain(reached.iter().skip(shared)).collect();
        Some(if target.as_os_str().is_empty() { ".".into() } else { target })
    }

    /// Leaves out the links that lead to nothing in the artifact.
    pub fn nodes(&self) -> impl Iterator<Item = (&Path, TreeNode)> {
        self.0.iter().filter_map(|(path, node)| match node {
            TreeNode::Symlink(_) => Some((&**path, TreeNode::Symlink(self.follow(path)?))),
            other => Some((&**path, other.clone())),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A member is `NAME`, `NAME>TARGET` for a symbolic link, or `NAME=TARGET` for a hard one.
    fn flattened(layers: &[&str]) -> String {
        let member = |text: &str| match (text.split_once('>'), text.split_once('=')) {
            (Some((name, to)), _) => {
                ArchiveMember { name: name.into(), kind: MemberKind::Symlink(to.into()) }
            }
            (_, Some((name, to))) => {
                ArchiveMember { name: name.into(), kind: MemberKind::HardLink(to.into()) }
            }
            _ => ArchiveMember { name: text.into(), kind: MemberKind::File { offset: 0, size: 0 } },
        };
        let mut all = Flattened::default();
        for (layer, members) in layers.iter().enumerate() {
            all.add(layer, &Vec::from_iter(members.split(' ').map(member)));
        }
        let shown = all.nodes().map(|(path, node)| match node {
            TreeNode::Directory => format!("{}/", path.display()),
            TreeNode::File { layer, .. } => format!("{}:{layer}", path.display()),
            TreeNode::Symlink(target) => format!("{}>{}", path.display(), target.display()),
        });
        Vec::from_iter(shown).join(" ")
    }

    #[test]
    fn later_layers_replace_and_remove() {
        assert_eq!(
            flattened(&["a b d/x e/x f/x", "a .wh.b d/y d/.wh..wh..opq .wh.e f"]),
            "a:1 d/ d/y:1 f:1"
        );
        assert_eq!(flattened(&["a", "b=./a a"]), "a:1 b:0");
    }

    #[test]
    fn no_name_leads_outside() {
        assert_eq!(flattened(&["../a b/../../c /d e=../../etc/passwd"]), "d:0");
        assert_eq!(flattened(&["a>/etc/passwd b>../../etc c>c"]), "");
        assert_eq!(flattened(&["x d/a>/x d/b>../../../x"]), "d/ d/a>../x d/b>../x x:0");
        assert_eq!(flattened(&["here>. up>here/.."]), "here>. up>.");
        assert_eq!(flattened(&["a>/etc a/passwd"]), "a/ a/passwd:0");
    }
}
