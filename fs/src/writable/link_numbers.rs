//! The inode number that `stat` shows for all names of a file.
//!
//! A file that is linked through the mount keeps the number that it had, which git checks.

use std::collections::{HashMap, HashSet};

use fuser::INodeNo;

use crate::attributes::number_for;

const REMEMBERED: usize = 65_536;

#[derive(Default)]
pub struct LinkNumbers {
    by_identity: HashMap<u64, INodeNo>,
    taken: HashSet<INodeNo>,
}

impl LinkNumbers {
    /// For a file that has just got its second name.
    pub fn keep(&mut self, identity: u64, number: INodeNo) {
        if self.taken.len() == REMEMBERED {
            *self = Self::default();
        }
        self.by_identity.insert(identity, number);
        self.taken.insert(number);
    }

    pub fn of(&self, identity: u64) -> INodeNo {
        self.by_identity.get(&identity).copied().unwrap_or_else(|| number_for(identity))
    }

    /// A new file under the old name must not pass for the linked one.
    pub fn is_taken(&self, number: INodeNo) -> bool {
        self.taken.contains(&number)
    }
}
