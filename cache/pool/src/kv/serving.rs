//! Answering other nodes' calls about keys.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tierio_index::{KeyIndex, Now};
use tierio_io::arena::Lease;
use tierio_kv::Getting;
use tierio_net::{Call, Payload, Reply};
use tierio_policy::Slot;
use tierio_replication::{Intact, Replicator, Taken};

use super::ReplicatedKv;
use super::host::{NodeHost, announce_losses};
use super::messages::{KeyBytes, KeyOffer, KvCall, QueryPurpose, ValuePart};
use super::pins::Guests;
use super::querying::await_closes_for;
use crate::messages::{malformed, reply};

const MAX_CLOSE_TIMEOUT: Duration = Duration::from_secs(60);

/// This node as a replica and a witness for the others.
pub struct Replica {
    pub(super) kv: Arc<ReplicatedKv>,
    pub(super) guests: Mutex<Guests>,
}

impl Replica {
    pub fn new(kv: Arc<ReplicatedKv>) -> Arc<Self> {
        Arc::new(Self { kv, guests: Mutex::default() })
    }

    pub async fn answer(self: &Arc<Self>, request: KvCall, call: &Call) -> io::Result<Reply> {
        if !request.is_sound() {
            return Err(malformed());
        }
        let (local, from) = (&self.kv.local, &call.from);
        let replicator = self.kv.replicator.get().expect("it starts before the node listens");
        Ok(match request {
            KvCall::Pull(pull) => reply(&replicator.answer_pull(from, pull).await),
            KvCall::Push(push) => reply(&replicator.answer_push(from, push).await),
            KvCall::Query { caller, .. } if !replicator.catch_up_with(from, caller).await => {
                reply(&None::<()>)
            }
            KvCall::Query { namespace, keys, purpose, .. } => {
                self.prepare_query(&namespace, &keys, purpose).await;
                let keys = Vec::from_iter(keys.iter().map(|key| &key[..]));
                reply(&Some(replicator.answer_query(&namespace, &keys, purpose).await))
            }
            KvCall::Offer(offer) => reply(&self.take_offer(replicator, call, &offer).await),
            KvCall::Read { parts, .. }
                if parts.iter().map(|part| part.len).sum::<usize>() != call.room_bytes =>
            {
                return Err(malformed());
            }
            KvCall::Read { caller: Some(caller), parts, .. }
                if !replicator.catch_up_with(from, caller).await =>
            {
                reply(&vec![false; parts.len()])
            }
            KvCall::Read { caller, namespace, parts } => {
                // A replica that takes a value has not used it.
                let is_use = caller.is_none();
                if is_use {
                    replicator.host().note_read();
                }
                self.read_parts(&namespace, &parts, is_use).await
            }
            KvCall::Flush(since) => reply(&self.flush_for_peer(replicator, since).await),
            KvCall::Pin { namespace, keys, client, action } => {
                reply(&self.pin_for_peer(&call.from, client, &namespace, &keys, action))
            }
            KvCall::EndPins { client } => {
                self.end_pins_for_peer(&call.from, client);
                reply(&())
            }
            KvCall::List { namespace, scope, from } => {
                local.closed_keys.wait_for(|other, _| other == namespace).await;
                reply(&self.list_for_peer(&namespace, &scope, from))
            }
            KvCall::Namespaces { after } => reply(&self.namespaces_for_peer(&after)),
        })
    }

    async fn prepare_query(&self, namespace: &str, keys: &[KeyBytes], purpose: QueryPurpose) {
        let local = &self.kv.local;
        if let (QueryPurpose::Closing { handle, timeout }, [key]) = (purpose, keys) {
            local.closed_keys.set(handle, namespace, key, timeout.min(MAX_CLOSE_TIMEOUT));
        }
        await_closes_for(local, purpose, namespace, keys).await;
    }

    async fn flush_for_peer(
        &self,
        replicator: &Replicator<NodeHost>,
        since: Intact,
    ) -> Result<(), String> {
        // The node's own clients hear of a loss from its disk, and other nodes from its count.
        let flushed = self.kv.local.flush_remaining().await;
        announce_losses(replicator);
        flushed.map_err(|refusal| refusal.cause().to_owned())?;
        replicator.check_nothing_lost(since)
    }

    async fn take_offer(
        &self,
        replicator: &Replicator<NodeHost>,
        call: &Call,
        offer: &KeyOffer,
    ) -> Vec<Taken> {
        let (local, taken) = (&self.kv.local, replicator.answer_offer(&call.from, offer).await);
        let has_formers = {
            local
                .events
                .refused_puts
                .add(taken.iter().filter(|&&one| one == Taken::NoRoom).count());
            let (index, now) = (local.index(), Now::read());
            let files = offer
                .writes
                .iter()
                .filter(|write| write.value.is_some_and(|one| one.file.is_some()));
            let mut slots =
                files.filter_map(|write| index.find_named(&offer.namespace, &write.key, now));
            slots.any(|slot| index.has_formers(slot))
        };
        // A disk that fails here is reported by the next flush.
        if has_formers {
            local.write_and_sync().await;
        }
        local.stall_if_handed_over().await;
        taken
    }

    async fn read_parts(&self, namespace: &str, parts: &[ValuePart], is_use: bool) -> Reply {
        let (mut values, mut on_disk) = (Vec::with_capacity(parts.len()), Vec::new());
        {
            let (mut index, now) = (self.kv.local.index(), Now::read());
            for part in parts {
                let slot = find_part(&index, namespace, part, now);
                let value = slot.and_then(|slot| index.lend(slot)).map(Arc::new);
                match slot {
                    Some(_) if value.is_none() => on_disk.push(values.len()),
                    Some(slot) if part.offset == 0 && is_use => index.note_get(slot, now),
                    _ => {}
                }
                values.push(value);
            }
        }
        let loads = on_disk.iter().map(|&place| self.load_part(namespace, &parts[place], is_use));
        for (&place, value) in on_disk.iter().zip(join_all(loads.collect::<Vec<_>>()).await) {
            values[place] = value;
        }
        let (mut present, mut payload) = (Vec::with_capacity(parts.len()), Payload::default());
        for (value, part) in values.into_iter().zip(parts) {
            let range = part.offset..part.offset + part.len;
            let sent = match value {
                Some(value) => self.kv.local.out_of_reach(value, range).await,
                None => None,
            };
            present.push(sent.map(|(value, range)| payload.push_value(&value, range)).is_some());
        }
        if present.contains(&false) {
            payload = Payload::default();
        }
        Reply { payload, ..reply(&present) }
    }

    async fn load_part(
        &self,
        namespace: &str,
        part: &ValuePart,
        is_use: bool,
    ) -> Option<Arc<Lease>> {
        let value = match is_use {
            true => Getting::own_value(&self.kv.local, namespace, &part.key).await?,
            false => Getting::own_value_unnoticed(&self.kv.local, namespace, &part.key).await?,
        };
        // A key's versions only rise, so if it still has this one, that is what was read.
        find_part(&self.kv.local.index(), namespace, part, Now::read()).map(|_| value)
    }
}

fn find_part(index: &KeyIndex, namespace: &str, part: &ValuePart, now: Now) -> Option<Slot> {
    index.find_named(namespace, &part.key, now).filter(|&slot| {
        index.versions().tag(slot).version == part.version
            && part.offset + part.len <= index[slot].len()
    })
}
