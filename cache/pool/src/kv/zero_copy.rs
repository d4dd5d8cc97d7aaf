//! Values for a client that fetches them itself. Those of other members go straight into its
//! memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use tierio_kv::{Located, wanted_range};
use tierio_local::wire::direct::{Place, Want};
use tierio_local::wire::kv::{Batch, Refusal};
use tierio_store::lending::Descriptors;

use super::pull::{Incoming, pull_for_reader};
use super::querying::{is_cut_off, remote_len};
use super::{QueryPurpose, RemoteValue, ReplicatedKv, Resolution};
use crate::ClientBuffers;

/// Finds values for one client, whose registered memory is among `buffers`.
pub struct ValueLocator<'a> {
    pub kv: &'a Arc<ReplicatedKv>,
    pub buffers: &'a ClientBuffers,
}

impl ValueLocator<'_> {
    /// Says where each key's value is, and returns once nothing more can arrive in `buffers`.
    pub async fn locate(
        self,
        batch: &Batch,
        wants: &[Want],
        are_whole: bool,
        descriptors: &mut Descriptors,
    ) -> Result<Vec<Located>, Refusal> {
        batch.check()?;
        batch.check_one_each(wants.len(), "buffers")?;
        self.kv.local.closed_keys.wait_for_batch(batch).await;
        let mut resolutions = self.kv.query_batch_versions(batch, QueryPurpose::Look).await;
        if is_cut_off(&resolutions) {
            self.kv.local.events.misses.add(batch.count());
            return Ok(resolutions.iter().map(|_| None).collect());
        }
        let elsewhere = |position: usize, is_here: bool| {
            let resolution = resolutions.get_mut(position)?;
            resolution.remote.take_if(|_| is_here);
            remote_len(resolution)
        };
        let mut places = self.kv.local.locate(batch, wants, are_whole, descriptors, elsewhere)?;
        for position in self.pull_into_client(batch, wants, &resolutions).await {
            places[position].iter_mut().for_each(|(_, place)| *place = Place::Landed);
            if batch.is_immutable
                && self.kv.remote_reads.note(&batch.namespace, batch.key(position))
            {
                let remote = resolutions[position].remote.take().expect("it has come from there");
                self.keep_soon(batch.namespace.clone(), batch.key(position).into(), remote);
            }
        }
        Ok(places)
    }

    /// Fetches the value once more, since its bytes have passed this node by.
    fn keep_soon(&self, namespace: String, key: Vec<u8>, remote: RemoteValue) {
        let kv = self.kv.clone();
        tokio::spawn(async move {
            if let Some(value) = kv.pull_value(&namespace, &key, &remote).await {
                kv.keep_spare(&namespace, &key, &remote, value, |_| true).await;
            }
        });
    }

    /// Gives the keys whose values have arrived, once nothing more can.
    async fn pull_into_client(
        &self,
        batch: &Batch,
        wants: &[Want],
        resolutions: &[Resolution],
    ) -> Vec<usize> {
        let mut by_holders = BTreeMap::new();
        for (position, (want, resolution)) in wants.iter().zip(resolutions).enumerate() {
            let room = want.target.as_ref().and_then(|target| self.buffers.find(target));
            let (Some(room), Some(remote)) = (room, &resolution.remote) else { continue };
            let range = wanted_range(want, remote.found.value.len);
            if range.len() <= room.bytes() {
                let ids: Vec<_> = remote.holders.iter().map(|holder| holder.id).collect();
                let (_, positions, values) =
                    by_holders.entry(ids).or_insert((&remote.holders, Vec::new(), Vec::new()));
                let key = batch.key(position).to_vec().into();
                positions.push(position);
                values.push(Incoming::for_client(key, remote.found.version, range, room));
            }
        }
        let pulls = by_holders.into_values().map(|(holders, positions, mut values)| async move {
            pull_for_reader(&self.kv.local, holders, &batch.namespace, &mut values).await;
            positions.into_iter().zip(values).filter(|(_, value)| value.is_filled())
        });
        let arrived: Vec<_> =
            join_all(pulls).await.into_iter().flatten().map(|(at, _)| at).collect();
        self.kv.pool().map(|pool| pool.kv_hits.add(arrived.len()));
        arrived
    }
}
