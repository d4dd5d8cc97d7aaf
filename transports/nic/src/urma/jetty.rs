//! The send queue of one channel, and the peer's jetty and segment as we have imported them.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::completions::{Completions, POLL_ENTRIES};
use super::context::UrmaContext;
use super::device::DeviceConfig;
use super::endpoint_info::{UrmaDescriptor, UrmaEndpointInfo};
use super::library::{created, succeeded};
use super::memory::{UrmaMemory, remote_access};
use super::sys::*;
use crate::Fabric;
use crate::driver::errors::explain;
use crate::driver::queue::SendQueue;
use crate::driver::requests::{QueueLimits, WorkRequest};
use crate::fabric::Delivery;

/// The acknowledgement timeout is 4.096 µs times two to this power, which is 0.54 s.
const TYPICAL_ERR_TIMEOUT: u8 = 17;
const TYPICAL_RNR_RETRY: u8 = 7;
const DRAIN_LIMIT: Duration = Duration::from_secs(2);
const PAUSE_WHILE_DRAINING: Duration = Duration::from_millis(1);

/// What a jetty points to. It is leaked if the jetty cannot be deleted.
struct JettyResources {
    completions: Completions,
    memory: Arc<UrmaMemory>,
    context: Arc<UrmaContext>,
}

/// Each pointer is null until its object is made, and once it is deleted.
pub struct Jetty {
    resources: ManuallyDrop<JettyResources>,
    device_config: DeviceConfig,
    raw: *mut urma_jetty_t,
    peer: *mut urma_target_jetty_t,
    peer_segment: *mut urma_target_seg_t,
    is_bound: bool,
    draining_since: Option<Instant>,
}

// SAFETY: liburma may be called from any thread.
unsafe impl Send for Jetty {}

impl Jetty {
    pub fn new(
        context: &Arc<UrmaContext>,
        memory: &Arc<UrmaMemory>,
        device_config: DeviceConfig,
        priority: u8,
    ) -> io::Result<Self> {
        let depth = u32::try_from(device_config.limits.requests).expect("a queue is short");
        let completions = Completions::new(context, depth)?;
        let is_multi_path = context.device.is_bonding() && device_config.mode.tp_type() == URMA_CTP;
        let mut config = urma_jetty_cfg_t {
            flag: JETTY_SHARE_JFR,
            jfs_cfg: urma_jfs_cfg_t {
                depth,
                flag: if is_multi_path { JFS_MULTI_PATH } else { 0 },
                trans_mode: device_config.mode.trans_mode(),
                priority,
                max_sge: u8::try_from(device_config.limits.pieces).expect("pieces are few"),
                max_rsge: 1,
                rnr_retry: TYPICAL_RNR_RETRY,
                err_timeout: TYPICAL_ERR_TIMEOUT,
                jfc: completions.raw,
                ..Default::default()
            },
            shared_jfr: context.receive_queue,
            shared_jfc: context.receive_completions,
            ..Default::default()
        };
        // SAFETY: the device is open, and the queues outlive the jetty.
        let raw = created(|| unsafe {
            (context.library.urma_create_jetty)(context.raw, &raw mut config)
        })?;
        let resources =
            JettyResources { completions, memory: memory.clone(), context: context.clone() };
        let (resources, peer, peer_segment) =
            (ManuallyDrop::new(resources), null_mut(), null_mut());
        let mut jetty = Self {
            resources,
            device_config,
            raw,
            peer,
            peer_segment,
            is_bound: false,
            draining_since: None,
        };
        jetty.ask_for_event()?;
        Ok(jetty)
    }

    pub fn id(&self) -> usize {
        self.resources.completions.raw.addr()
    }

    pub fn endpoint_info(&self) -> io::Result<UrmaEndpointInfo> {
        let (context, mut raw, mut len) = (&self.resources.context, null_mut(), 0);
        // SAFETY: the jetty is live, and its description is freed once it is copied.
        let jetty = unsafe {
            succeeded((context.library.urma_get_rjetty)(self.live()?, &raw mut raw, &raw mut len))?;
            let descriptor = UrmaDescriptor::copy(raw, len, context.token);
            (context.library.urma_put_rjetty)(raw);
            descriptor
        };
        Ok(UrmaEndpointInfo {
            mode: self.device_config.mode,
            jetty,
            segment: self.resources.memory.offered.describe()?,
        })
    }

    fn live(&self) -> io::Result<*mut urma_jetty_t> {
        if self.raw.is_null() { Err(ErrorKind::NotConnected.into()) } else { Ok(self.raw) }
    }

    /// Blocks while it imports the peer's jetty and memory.
    pub fn connect(&mut self, mut peer: UrmaEndpointInfo) -> io::Result<()> {
        let (raw, mode) = (self.live()?, self.device_config.mode);
        if !self.peer.is_null() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        let UrmaContext { library, raw: context, .. } = *self.resources.context;
        let (mut jetty, mut segment) = (peer.jetty.aligned(), peer.segment.aligned());
        jetty[0].tp_type = mode.tp_type();
        let access = remote_access(mode.delivery()) << IMPORT_SEG_ACCESS_SHIFT;
        let (jetty_token, segment_token) = (&raw mut peer.jetty.token, &raw mut peer.segment.token);
        // SAFETY: the device is open, and the descriptors are as long as they say.
        unsafe {
            self.peer =
                created(|| (library.urma_import_jetty)(context, jetty.as_mut_ptr(), jetty_token))
                    .map_err(|error| explain("cannot import the peer's jetty", &error))?;
            if mode.trans_mode() == URMA_TM_RC {
                succeeded((library.urma_bind_jetty)(raw, self.peer))
                    .map_err(|error| explain("cannot bind to the peer's jetty", &error))?;
                self.is_bound = true;
            }
            self.peer_segment = created(|| {
                (library.urma_import_seg)(context, segment.as_mut_ptr(), segment_token, 0, access)
            })
            .map_err(|error| explain("cannot import the peer's memory", &error))?;
        }
        Ok(())
    }

    /// Once it has succeeded, the device has let go of every request.
    fn drain(&mut self) -> io::Result<()> {
        let (library, completions) =
            (self.resources.context.library, &mut self.resources.completions);
        // Failed completions are expected here, and only the flush marker among them matters.
        drop(completions.take_finished());
        if completions.are_all_in() {
            return Ok(());
        }
        let since = *self.draining_since.get_or_insert_with(|| {
            let (mask, state) = (JETTY_STATE, URMA_JETTY_STATE_ERROR);
            let mut change = urma_jetty_attr_t { mask, state, ..Default::default() };
            // SAFETY: the jetty is live. It may refuse because it is in that state already.
            unsafe { (library.urma_modify_jetty)(self.raw, &raw mut change) };
            Instant::now()
        });
        while !completions.is_flushed {
            if since.elapsed() > DRAIN_LIMIT {
                let why = format!("a UB jetty has not drained in {DRAIN_LIMIT:?}");
                return Err(io::Error::new(ErrorKind::TimedOut, why));
            }
            std::thread::sleep(PAUSE_WHILE_DRAINING);
            drop(completions.take_finished());
        }
        let mut untouched = [urma_cr_t::default(); POLL_ENTRIES];
        let most = i32::try_from(POLL_ENTRIES.min(self.device_config.limits.requests))
            .expect("they are few");
        // SAFETY: the jetty is live, and there is room for the entries.
        while unsafe { (library.urma_flush_jetty)(self.raw, most, untouched.as_mut_ptr()) } > 0 {}
        Ok(())
    }

    fn delete(&mut self) -> io::Result<()> {
        let library = self.resources.context.library;
        // SAFETY: each is live, is idle since the drain, and is forgotten once it is released.
        unsafe {
            if self.is_bound {
                succeeded((library.urma_unbind_jetty)(self.raw))?;
                self.is_bound = false;
            }
            if !self.peer_segment.is_null() {
                succeeded((library.urma_unimport_seg)(self.peer_segment))?;
                self.peer_segment = null_mut();
            }
            if !self.peer.is_null() {
                succeeded((library.urma_unimport_jetty)(self.peer))?;
                self.peer = null_mut();
            }
            succeeded((library.urma_delete_jetty)(self.raw))?;
        }
        self.raw = null_mut();
        Ok(())
    }

    /// The remote range comes first among `entries`, and then the local ones.
    fn work(&self, entries: &mut [urma_sge_t], number: u64) -> urma_jfs_wr_t {
        let (remote, local) = entries.split_at_mut(1);
        let [remote, local] = [remote, local].map(|entries| urma_sg_t {
            num_sge: u32::try_from(entries.len()).expect("pieces are few"),
            sge: entries.as_mut_ptr(),
        });
        let (opcode, src, dst) = match self.device_config.mode.delivery() {
            Delivery::Written => (URMA_OPC_WRITE, local, remote),
            Delivery::Read => (URMA_OPC_READ, remote, local),
        };
        let (flag, tjetty) = (WR_COMPLETE_ENABLE, self.peer);
        urma_jfs_wr_t { opcode, flag, tjetty, user_ctx: number, src, dst, ..Default::default() }
    }
}

impl SendQueue for Jetty {
    const FABRIC: Fabric = Fabric::Ub;

    fn limits(&self) -> QueueLimits {
        self.device_config.limits
    }

    unsafe fn post(&mut self, requests: &[WorkRequest]) -> io::Result<usize> {
        // The driver would check neither that the peer is imported nor that a connection is bound.
        if self.peer_segment.is_null() {
            return Err(ErrorKind::NotConnected.into());
        }
        let (own, peers) = (self.resources.memory.local.raw, self.peer_segment);
        let entry = |addr, len, tseg| urma_sge_t { addr, len, tseg, ..Default::default() };
        let mut entries = Vec::new();
        for WorkRequest { remote_address, pieces, bytes, registration_key } in requests {
            let segment = |key| std::ptr::with_exposed_provenance_mut(tierio_io::to_usize(key));
            let own = registration_key.map_or(own, segment);
            entries.push(entry(*remote_address, *bytes, peers));
            entries.extend(pieces.iter().map(|piece| entry(piece.address, piece.length, own)));
        }
        let mut rest = &mut entries[..];
        let describe = |(request, number): (&WorkRequest, u64)| {
            let entries = rest.split_off_mut(..=request.pieces.len()).expect("they are there");
            self.work(entries, number)
        };
        let numbers = self.resources.completions.next_number()..;
        let mut list: Vec<_> = requests.iter().zip(numbers).map(describe).collect();
        let (first, mut refused) = (list.as_mut_ptr(), null_mut());
        // SAFETY: the links stay within the list, which the driver copies before it returns.
        let status = unsafe {
            for index in 1..requests.len() {
                (*first.add(index - 1)).next = first.add(index);
            }
            (self.resources.context.library.urma_post_jetty_send_wr)(
                self.raw,
                first,
                &raw mut refused,
            )
        };
        let taken = (0..requests.len()).find(|&index| first.wrapping_add(index) == refused);
        let taken = taken.filter(|_| status != 0);
        self.resources.completions.expect(taken.unwrap_or(requests.len()));
        match (status, taken) {
            (URMA_ENOMEM, Some(taken)) => Ok(taken),
            _ => succeeded(status)
                .map(|()| requests.len())
                .map_err(|error| explain("cannot post a UB transfer", &error)),
        }
    }

    fn ask_for_event(&mut self) -> io::Result<()> {
        self.resources.completions.ask_for_event()
    }

    fn take_finished(&mut self) -> io::Result<usize> {
        self.resources.completions.take_finished()
    }

    fn destroy(&mut self) -> io::Result<()> {
        if self.raw.is_null() {
            return Ok(());
        }
        self.drain()?;
        self.delete().map_err(|error| explain("cannot delete a UB jetty", &error))
    }
}

impl Drop for Jetty {
    fn drop(&mut self) {
        if self.destroy().is_ok() {
            // SAFETY: they are not used again.
            unsafe { ManuallyDrop::drop(&mut self.resources) };
        }
    }
}
