//! The objects that have readers, and so are kept from eviction.

use std::collections::HashMap;

use tierio_types::object::ObjectId;

#[derive(Default)]
pub struct OpenObjects(HashMap<ObjectId, usize>);

impl OpenObjects {
    pub fn add_reader(&mut self, id: ObjectId) {
        *self.0.entry(id).or_default() += 1;
    }

    pub fn remove_reader(&mut self, id: ObjectId) {
        if let Some(count) = self.0.remove(&id).filter(|&count| count > 1) {
            self.0.insert(id, count - 1);
        }
    }

    pub fn ids(&self) -> impl Iterator<Item = ObjectId> {
        self.0.keys().copied()
    }

    pub fn contains(&self, id: ObjectId) -> bool {
        self.0.contains_key(&id)
    }
}
