//! A batch of puts: room is lent for some values, the client fills it, and they are published.
//!
//! The caller takes turns at [`Putting::plan`] and [`Putting::publish`] until the batch is
//! finished, and has the client copy in between. No key changes before its value is whole.

use std::sync::Arc;

use tierio_index::{
    Flag, KEYS_PER_STEP, KeyIndex, Lack, Need, Now, Parent, charge, too_many_namespaces,
};
use tierio_io::arena::{Draft, Heap, Runs};
use tierio_local::wire::kv::{PutOutcome, PutRequest, Refusal};
use tierio_local::wire::tenant::split_stored_name;
use tierio_policy::Slot;

use crate::memory::RoomWait;
use crate::{Kv, window_bytes};

enum PutPlan {
    Copy(Draft),
    Skip(PutOutcome),
}

/// A key that has just got its value.
pub struct StoredKey {
    /// The key's position in the batch.
    pub position: usize,
    pub slot: Slot,
    pub replaces: bool,
}

pub struct Putting {
    kv: Arc<Kv>,
    request: PutRequest,
    /// Room is lent in this heap, which is the one that the client has mapped.
    heap: Arc<Heap>,
    /// How many keys have their outcome. `planned` are the next.
    done: usize,
    planned: Vec<PutPlan>,
    /// What the planned values will be charged, unless one of their keys is there already.
    growth_bytes: Option<usize>,
    /// A chain has lost a key, so the rest would be useless.
    is_broken: bool,
    room_wait: RoomWait,
    /// Whether other nodes have each key. Outside a pool the list is empty.
    present_elsewhere: Vec<bool>,
}

impl Putting {
    pub fn begin(kv: Arc<Kv>, request: PutRequest) -> Result<Self, Refusal> {
        let heap = Self::check(&kv, &request)?;
        let (planned, room_wait, present_elsewhere) = Default::default();
        Ok(Self {
            kv,
            request,
            heap,
            done: 0,
            planned,
            growth_bytes: None,
            is_broken: false,
            room_wait,
            present_elsewhere,
        })
    }

    pub fn request(&self) -> &PutRequest {
        &self.request
    }

    /// With `if_absent`, a key that other nodes have is skipped too.
    pub fn set_present_elsewhere(&mut self, flags: Vec<bool>) {
        self.present_elsewhere = flags;
    }

    /// Gives the heap that the values belong in.
    fn check(kv: &Kv, request: &PutRequest) -> Result<Arc<Heap>, Refusal> {
        request.check()?;
        let limit_name = || "what KV can have of the node's --memory".into();
        request.check_lengths(kv.memory.values.limit_bytes(), limit_name)?;
        let (index, name) = (kv.index(), &request.batch.namespace);
        let (namespaces, heap) = (&index.table().namespaces, index.heap_for(name));
        request.check_lengths(heap.limit_bytes(), || "the tenant's --memory".into())?;
        let budget = namespaces.accounts[namespaces.home_named(name)].budget.as_ref();
        if let Some(budget) = budget.filter(|budget| budget.disk_bytes > 0) {
            request.check_lengths(budget.disk_bytes, || "the tenant's --disk".into())?;
        }
        if !namespaces.has_room_for(name) {
            return Err(too_many_namespaces(name));
        }
        if let Some(quota) = namespaces.find(name).and_then(|id| namespaces[id].quota_bytes) {
            request
                .check_lengths(quota, || format!("the quota of {:?}", split_stored_name(name).1))?;
        }
        Ok(heap.clone())
    }

    pub fn is_finished(&self) -> bool {
        self.done == self.request.lengths.len()
    }

    /// Gives the room for each of the next keys, or `None` for one whose value is not wanted.
    pub async fn plan(&mut self) -> Vec<Option<Runs>> {
        self.plan_or_wait().await;
        let room: Vec<Option<Runs>> = (self.planned.iter())
            .map(|plan| if let PutPlan::Copy(draft) = plan { Some(draft.runs()) } else { None })
            .collect();
        self.kv.back(&self.heap, room.iter().flatten().flatten().copied()).await;
        room
    }

    /// The room that the last plan has given, for the caller to fill in the client's place.
    pub fn drafts(&mut self) -> impl Iterator<Item = &mut Draft> {
        let draft =
            |plan| if let &mut PutPlan::Copy(ref mut draft) = plan { Some(draft) } else { None };
        self.planned.iter_mut().filter_map(draft)
    }

    /// Makes room in a tenant's budget while its client copies, or publishing would have to.
    pub fn evict_ahead(&mut self) {
        let Some(bytes) = self.growth_bytes.take().filter(|_| self.heap.is_untrusted()) else {
            return;
        };
        let (mut index, now) = (self.kv.index(), Now::read());
        let parent = self.parent(&index, now);
        let chained_keys = if self.request.chain { self.done } else { 0 };
        // Orphans displace one another.
        if parent != Parent::Lost {
            let need = Need { now, spared: [None, parent.slot()], chained_keys };
            index.evict_ahead(&self.request.batch.namespace, bytes, need);
        }
    }

    /// Frees the room of the last plan, which the client has not been given.
    pub fn take_step_back(&mut self) {
        self.planned.clear();
    }

    async fn plan_or_wait(&mut self) {
        let (kv, heap, mut turn) = (self.kv.clone(), self.heap.clone(), None);
        while let Err(lack) = self.try_plan(turn.is_some()) {
            // Puts wait in turn, or small values would take each freed page before a large one.
            if lack == Lack::Disk && turn.is_none() {
                turn = Some(heap.line.lock().await);
                continue;
            }
            turn.take_if(|_| lack != Lack::Disk);
            if !kv.wait_for_room(&heap, lack, &mut self.room_wait).await {
                let namespace = &self.request.batch.namespace;
                tracing::debug!(?namespace, "refusing a put, since {}", lack.cause());
                return self.planned.push(PutPlan::Skip(PutOutcome::NoRoom));
            }
        }
    }

    /// Plans at least one key, or says why not.
    fn try_plan(&mut self, has_turn: bool) -> Result<(), Lack> {
        let (kv, request, now) = (&self.kv, &self.request, Now::read());
        let (heap, window_bytes) = (&self.heap, window_bytes(&self.heap));
        let may_pass = has_turn || heap.line.try_lock().is_ok();
        // If a value does not fit beside the old one, that has to go before this is copied in.
        let fits_beside =
            |old_len, room_bytes| Heap::room_for(old_len) + room_bytes <= heap.limit_bytes();
        let mut index = kv.index();
        let home = index.home_of(&request.batch.namespace);
        // The tenant has been given other memory, which this client has not mapped.
        self.is_broken |= !Arc::ptr_eq(index.heap_at(home), heap);
        let (mut parent, mut planned_bytes) = (self.parent(&index, now).slot(), 0);
        index.end_holds_up_to(parent);
        let (mut is_all_new, mut charged_bytes) = (true, 0);
        for position in (self.done..request.lengths.len()).take(KEYS_PER_STEP) {
            let namespace = index.namespace(&request.batch.namespace);
            let existing = index.find(namespace, request.batch.key(position), now);
            let room_bytes = Heap::room_for(request.lengths[position]);
            is_all_new &= existing.is_none();
            if self.is_broken {
                self.planned.push(PutPlan::Skip(PutOutcome::NoRoom));
            } else if let Some(slot) = existing.filter(|_| request.if_absent) {
                index.note_put(slot);
                parent = existing.filter(|&slot| request.chain && !index[slot].is(Flag::Orphan));
                self.planned.push(PutPlan::Skip(PutOutcome::Present));
            } else if request.if_absent && self.present_elsewhere.get(position) == Some(&true) {
                self.planned.push(PutPlan::Skip(PutOutcome::Present));
            } else if planned_bytes > 0 && planned_bytes + room_bytes > window_bytes {
                break;
            } else {
                let chained_keys = if request.chain { position } else { 0 };
                let replaced = existing.filter(|&slot| fits_beside(index[slot].len(), room_bytes));
                let need = Need { now, spared: [replaced, parent], chained_keys };
                let is_behind = !may_pass || index.is_behind(home, planned_bytes + room_bytes);
                let allocated = match is_behind {
                    true => Err(Lack::Disk),
                    false => index.try_allocate(home, request.lengths[position], need),
                };
                match allocated {
                    Ok(draft) => {
                        self.room_wait = RoomWait::default();
                        self.planned.push(PutPlan::Copy(draft));
                    }
                    Err(lack) if self.planned.is_empty() => return Err(lack),
                    Err(_) => break,
                }
                planned_bytes += room_bytes;
                charged_bytes += charge(request.lengths[position]);
            }
        }
        self.growth_bytes = Some(charged_bytes).filter(|&bytes| bytes > 0 && is_all_new);
        Ok(())
    }

    /// The key that the next to be published follows, if the batch is a chain.
    pub fn preceding_key(&self) -> Option<&[u8]> {
        let PutRequest { batch, after, .. } = &self.request;
        self.done.checked_sub(1).map(|position| batch.key(position)).or(after.as_deref())
    }

    fn parent(&self, index: &KeyIndex, now: Now) -> Parent {
        let (PutRequest { batch, chain, .. }, key) = (&self.request, self.preceding_key());
        match key.filter(|_| *chain).map(|key| index.parent_named(&batch.namespace, key, now)) {
            // This very batch has put it, and no other node can have taken it.
            Some(Parent::None) if self.done > 0 && self.present_elsewhere.is_empty() => {
                Parent::Lost
            }
            parent => parent.unwrap_or(Parent::None),
        }
    }

    /// Publishes what was planned, and adds its outcomes. `on_stored` is called under the index's
    /// lock. The caller then wakes the writer, and makes the changes last.
    pub fn publish(
        &mut self,
        outcomes: &mut Vec<PutOutcome>,
        mut on_stored: impl FnMut(&mut KeyIndex, StoredKey),
    ) {
        if self.planned.is_empty() {
            return;
        }
        let (kv, now) = (self.kv.clone(), Now::read());
        let (mut index, mut stored) = (kv.index(), 0);
        self.is_broken |= !Arc::ptr_eq(index.heap_for(&self.request.batch.namespace), &self.heap);
        for plan in std::mem::take(&mut self.planned) {
            let outcome = match plan {
                PutPlan::Skip(outcome) => outcome,
                PutPlan::Copy(_) if self.is_broken => PutOutcome::NoRoom,
                PutPlan::Copy(draft) => self.publish_one(&mut index, draft, now, &mut on_stored),
            };
            stored += usize::from(outcome == PutOutcome::Stored);
            if outcome == PutOutcome::NoRoom {
                let batch = &self.request.batch;
                kv.events.refused_puts.add(1);
                self.is_broken |= self.request.chain;
                // The next put of the chain can only follow this one's last key.
                if self.done + 1 == batch.count() {
                    index.note_refused(&batch.namespace, batch.key(self.done));
                }
            }
            self.done += 1;
            outcomes.push(outcome);
        }
        drop(index);
        kv.events.puts.add(stored);
    }

    fn publish_one(
        &self,
        index: &mut KeyIndex,
        mut value: Draft,
        now: Now,
        on_stored: &mut impl FnMut(&mut KeyIndex, StoredKey),
    ) -> PutOutcome {
        let PutRequest { batch, chain, ttl, if_absent, .. } = &self.request;
        let key = batch.key(self.done);
        let existing = index.find_to_replace(&batch.namespace, key, now);
        if let Some(slot) = existing.filter(|_| *if_absent) {
            index.note_put(slot);
            return PutOutcome::Present;
        }
        let parent = self.parent(index, now);
        let chained_keys = if *chain { self.done } else { 0 };
        let need = Need { now, spared: [existing, parent.slot()], chained_keys };
        let Some(slot) = index.admit(&batch.namespace, key, value.bytes(), parent, need) else {
            let cause = "its quota, its tenant's budget or the index is full of keys that may not be evicted";
            let (namespace, key) = (&batch.namespace, key.escape_ascii());
            tracing::debug!(?namespace, %key, "refusing a put, since {cause}");
            return PutOutcome::NoRoom;
        };
        value.clear_padding();
        index.set_value(slot, value, ttl.map(|ttl| now.epoch_ms_after(ttl)));
        on_stored(index, StoredKey { position: self.done, slot, replaces: existing.is_some() });
        PutOutcome::Stored
    }
}
