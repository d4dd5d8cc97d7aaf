//! Following the keys of mounted namespaces, so that they show as files. See [`crate::mounts`].

use tierio_policy::{Group, Slot};
use tierio_types::attributes::Attributes;

use crate::mounts::{MountedNamespace, ValueStamp};
use crate::{KeyIndex, VersionedValue};
use tierio_folders::spelling::path_of;

impl KeyIndex {
    /// The caller then shows [`Self::list_key`] each key that the namespace has. With `keeps`, no
    /// key is evicted. Gives `None` if the node has too many namespaces.
    pub fn mount(&mut self, name: &str, keeps: bool) -> Option<Group> {
        let namespace = self.table.namespaces.find_or_add(name)?;
        self.table.namespaces[namespace].mounts += 1;
        self.mounts.get_or_add(namespace).keeping_mounts += usize::from(keeps);
        Some(namespace)
    }

    pub fn unmount(&mut self, namespace: Group, keeps: bool) {
        let mounted = self.mounted_mut(namespace);
        mounted.keeping_mounts -= usize::from(keeps);
        if !mounted.keeps_every_key() {
            let kept = std::mem::take(&mut mounted.kept);
            self.unpin_all(kept);
        }
        self.table.namespaces[namespace].mounts -= 1;
        if self.table.namespaces[namespace].mounts == 0 {
            self.mounts.remove(namespace);
            self.table.namespaces.drop_if_unused(namespace);
        }
    }

    pub fn is_mounted(&self, namespace: Group) -> bool {
        self.mounts.get(namespace).is_some()
    }

    pub fn mounted(&self, namespace: Group) -> &MountedNamespace {
        self.mounts.get(namespace).expect("the namespace is mounted")
    }

    pub fn mounted_mut(&mut self, namespace: Group) -> &mut MountedNamespace {
        self.mounts.get_mut(namespace).expect("the namespace is mounted")
    }

    /// Enters the key in its folder. Returns whether its namespace is mounted.
    pub fn list_key(&mut self, slot: Slot) -> bool {
        let namespace = self.table[slot].namespace;
        let Some(mounted) = self.mounts.get_mut(namespace) else { return false };
        mounted.folders.add_file(&path_of(self.table.key(slot)), slot);
        if mounted.keeps_every_key() {
            let mut kept = std::mem::take(&mut mounted.kept);
            self.pin_regardless(slot, &mut kept);
            self.mounted_mut(namespace).kept = kept;
        }
        true
    }

    pub(crate) fn unlist_key(&mut self, slot: Slot) {
        if let Some(mounted) = self.mounts.get_mut(self.table[slot].namespace) {
            mounted.folders.remove_file(&path_of(self.table.key(slot)), slot);
        }
    }

    pub(crate) fn note_new_value(&mut self, slot: Slot) {
        match self.list_key(slot) {
            true => self.mounts.renew_stamp(slot, self.backlog.flushes()),
            false => self.mounts.forget_stamp(slot),
        }
    }

    /// Gives a value that has come from another node the file metadata that it has there.
    pub fn stamp_as(&mut self, slot: Slot, found: &VersionedValue) {
        if found.value.file.is_some() || self.mounts.stamp(slot).is_some() {
            let flushes = self.backlog.flushes();
            self.mounts.set_stamp(slot, ValueStamp { flushes, ..ValueStamp::of(found) });
        }
    }

    /// The key's namespace must be mounted.
    pub fn stamp(&self, slot: Slot) -> ValueStamp {
        let default = || self.mounts.default_stamp(self.table[slot].namespace);
        self.mounts.stamp(slot).unwrap_or_else(default)
    }

    /// A value without a stamp of its own shows the time of the mount, which a restart changes.
    pub fn has_own_stamp(&self, slot: Slot) -> bool {
        self.mounts.stamp(slot).is_some()
    }

    pub fn set_attributes(&mut self, slot: Slot, change: impl FnOnce(&mut Attributes)) {
        let mut stamp = self.stamp(slot);
        change(&mut stamp.attributes);
        self.mounts.set_stamp(slot, stamp);
    }

    /// Whether a flush may have covered the file, so that it or what replaces it must survive a
    /// crash.
    pub fn is_flushed(&self, slot: Slot) -> bool {
        let stamp = self.stamp(slot);
        stamp.version == 0 || stamp.flushes != self.backlog.flushes()
    }
}
