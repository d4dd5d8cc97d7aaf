//! Reading a file's blocks from wherever its mount's node says that they are.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{LazyLock, Mutex};

use tierio_io::arena::{Runs, slice_runs};
use tierio_io::copy::Copier;
use tierio_io::disk::scatter::{Part, Reads};
use tierio_io::lock;
use tierio_local::report::DirectTraffic;
use tierio_local::socket::handle_token::HandleToken;
use tierio_local::wire::direct::{
    DirectRequest, DirectResponse, MAX_BLOCKS_PER_REQUEST, MountedFile, Place, Stretch,
};

use super::blocks::{PendingRead, bytes_of};
use super::disk::{self, LentFiles};
use super::stopper::StopPoller;
use super::zero_copy::ZeroCopyTargets;
use crate::node::WeakNode;
use crate::per_process::PerProcess;
use crate::session::{NodeSession, SessionError, SessionResult, protocol_error};
use crate::{Node, Options, Result, Sink};

/// The nodes of open files by instance, so that those files share connections. The references are
/// weak, since a node that `mount` started ends with its last client.
static FOUND_NODES: LazyLock<PerProcess<Mutex<HashMap<u64, WeakNode>>>> =
    LazyLock::new(PerProcess::new);

pub struct NodeReader {
    pub node: Node,
    file: MountedFile,
    size: u64,
}

/// One attempt at a read.
struct ReadAttempt<'a> {
    node_reader: &'a NodeReader,
    session: &'a mut NodeSession,
    descriptors: LentFiles,
    stopper: StopPoller,
    traffic: DirectTraffic,
}

impl NodeReader {
    pub fn find(
        handle_token: HandleToken,
        size: u64,
        known: Option<&Node>,
        options: &Options,
    ) -> Option<Self> {
        let is_it = |node: &Node| {
            node.call(|session| Ok(session.instance))
                .is_ok_and(|its| its == handle_token.node.instance)
        };
        let node = known.filter(|node| is_it(node)).cloned().or_else(|| {
            let (found, instance) = (FOUND_NODES.get(), handle_token.node.instance);
            let shared = lock(&found).get(&instance).and_then(WeakNode::upgrade);
            shared.or_else(|| {
                let connect = |cache_dir| {
                    Node::connect(Options { cache_dir, start: false, ..options.clone() })
                };
                // In a container, the node's directory may not be where the node itself has it, and
                // a tenant has only its socket.
                let directories = [Some(handle_token.node.cache_dir.clone().into()), None];
                let node = directories.into_iter().flat_map(connect).find(is_it)?;
                let mut found = lock(&found);
                found.retain(|_, other| other.upgrade().is_some());
                found.insert(instance, node.downgrade());
                Some(node)
            })
        })?;
        Some(Self { node, file: handle_token.file, size })
    }

    /// Reads what the node can provide. The blocks that are still lacking are for the kernel to
    /// read.
    pub fn read(&self, wanted: &mut PendingRead<'_, impl Sink>) -> Result<()> {
        self.node.call(|session| {
            let stopper = StopPoller::new(self.node.options().should_stop);
            let (descriptors, traffic) = Default::default();
            let mut reading =
                ReadAttempt { node_reader: self, session, descriptors, stopper, traffic };
            let outcome = reading.run(wanted);
            if !matches!(outcome, Err(SessionError::Broken(_))) {
                reading.session.report(reading.traffic);
            }
            outcome
        })
    }

    #[cfg(feature = "accelerators")]
    pub fn unchecked(&self) -> Result<Option<std::fs::File>> {
        self.node.call(|session| {
            let request = DirectRequest::Unchecked { file: self.file, size: self.size };
            let DirectResponse::Lent(number) = session.ask_direct(&self.node, request)? else {
                return Ok(None);
            };
            let file = disk::borrow(session, number)?;
            session.report(DirectTraffic::default());
            Ok(file)
        })
    }
}

impl ReadAttempt<'_> {
    fn run(&mut self, wanted: &mut PendingRead<'_, impl Sink>) -> SessionResult<()> {
        self.read_from_pool(wanted)?;
        if self.fetch(wanted, true)? && !wanted.lacking.is_empty() {
            let before = self.traffic.memory_bytes;
            self.fetch(wanted, false)?;
            self.traffic.retried_bytes += self.traffic.memory_bytes - before;
        }
        Ok(())
    }

    /// Has the node write the pool's blocks straight into shared buffers, for the blocks that are
    /// wanted whole and only once.
    fn read_from_pool(&mut self, wanted: &mut PendingRead<'_, impl Sink>) -> SessionResult<()> {
        let NodeReader { node, file, size } = self.node_reader;
        let Some(mut targets) = ZeroCopyTargets::begin(node, self.session) else { return Ok(()) };
        let mut blocks = Vec::new();
        for (index, mut parts) in wanted.cut().0 {
            parts.sort_unstable_by_key(|part| part.at);
            let follow = |end, part: &Part<'_>| (part.at == end).then(|| end + part.into.len());
            let end = parts.iter().try_fold(0, follow);
            blocks.push((index, end, targets.target(parts.iter().map(|part| &*part.into))?));
        }
        let whole =
            blocks.into_iter().filter(|(index, end, _)| *end == Some(wanted.block_len(*index)));
        let blocks: Vec<_> =
            whole.filter_map(|(index, _, target)| Some((index, target?))).collect();
        if !targets.are_disjoint() {
            return Ok(());
        }
        for blocks in blocks.chunks(MAX_BLOCKS_PER_REQUEST) {
            let request = DirectRequest::Land { file: *file, size: *size, blocks: blocks.into() };
            let DirectResponse::Landed(flags) = targets.ask(self.session, request)? else { break };
            for ((index, _), _) in blocks.iter().zip(flags).filter(|(_, has_arrived)| *has_arrived)
            {
                wanted.lacking.remove(index);
                self.traffic.pool_bytes += wanted.block_len(*index) as u64;
            }
        }
        Ok(())
    }

    /// Reads the lacking blocks, and returns whether the node serves this file directly. If it
    /// does, any blocks that are still lacking failed on disk.
    fn fetch(
        &mut self,
        wanted: &mut PendingRead<'_, impl Sink>,
        may_lend_disk: bool,
    ) -> SessionResult<bool> {
        let (blocks, lacking) = wanted.cut();
        let (mut blocks, mut taken) = (blocks.into_iter().collect::<Vec<_>>(), Vec::new());
        let (outcome, tally) = disk::read(|reads| {
            while taken.len() < blocks.len() {
                let rest = &mut blocks[taken.len()..];
                let count = self.step(rest, may_lend_disk, reads)?;
                taken.extend(rest[..count].iter().map(|(index, _)| *index));
                if count == 0 {
                    return Ok(false);
                }
            }
            Ok(true)
        })
        .map_err(SessionError::Refused)?;
        self.traffic.disk_bytes += tally.bytes;
        self.traffic.bounced_bytes += tally.bounced_bytes;
        if outcome.is_ok() {
            taken.iter().for_each(|index| _ = lacking.remove(index));
            lacking.extend(tally.failures.iter().map(|(index, _)| index));
        }
        outcome
    }

    /// Locates a batch of blocks, and returns how many have been copied or are being read.
    fn step<'a>(
        &mut self,
        blocks: &mut [(usize, Vec<Part<'a>>)],
        may_lend_disk: bool,
        reads: &mut Reads<'_, 'a>,
    ) -> SessionResult<usize> {
        let NodeReader { node, file, size } = self.node_reader;
        let indexes = blocks.iter().take(MAX_BLOCKS_PER_REQUEST).map(|(index, _)| *index).collect();
        let request =
            DirectRequest::Locate { file: *file, size: *size, blocks: indexes, may_lend_disk };
        let places = match self.session.ask_direct(node, request)? {
            DirectResponse::Blocks(places) if places.len() <= blocks.len() => places,
            DirectResponse::UseKernel => return Ok(0),
            _ => return Err(protocol_error()),
        };
        // Blocks in memory are copied first, since asking for a descriptor releases them.
        for ((_, parts), place) in blocks.iter_mut().zip(&places) {
            if let Place::Memory(runs) = place {
                self.copy(runs, parts)?;
            }
        }
        for ((index, parts), place) in blocks.iter_mut().zip(&places) {
            self.stopper.check().map_err(SessionError::Refused)?;
            match place {
                Place::Memory(_) => {}
                Place::Disk { start: 0, stretches } => {
                    self.read(stretches, std::mem::take(parts), *index, reads)?;
                }
                _ => return Err(protocol_error()),
            }
        }
        Ok(places.len())
    }

    fn copy(&mut self, runs: &Runs, parts: &mut [Part<'_>]) -> SessionResult<()> {
        require_within(parts, self.session.measure(runs)?)?;
        let bytes = bytes_of(parts);
        self.traffic.memory_bytes += bytes;
        let mut copier = Copier::for_value(tierio_io::to_usize(bytes));
        for Part { at, into } in parts {
            let mut into = &mut **into;
            for run in slice_runs(runs, *at..*at + into.len()) {
                let bytes = into.split_off_mut(..run.len).expect("the runs add up to the part");
                copier.copy(bytes, self.session.memory().read(run));
            }
        }
        Ok(())
    }

    fn read<'a>(
        &mut self,
        stretches: &[Stretch],
        mut parts: Vec<Part<'a>>,
        index: usize,
        reads: &mut Reads<'_, 'a>,
    ) -> SessionResult<()> {
        if !self.descriptors.fetch(self.session, stretches)? {
            reads.fail(index, rustix::io::Errno::MFILE.into());
            return Ok(());
        }
        require_within(&parts, stretches.iter().map(|stretch| stretch.len).sum())?;
        let mut start = 0;
        for stretch in stretches {
            let within = split_off_front(&mut parts, start..start + stretch.len);
            if !within.is_empty() {
                reads.push(self.descriptors.read(stretch, within, index));
            }
            start += stretch.len;
        }
        Ok(())
    }
}

fn require_within(parts: &[Part<'_>], len: usize) -> SessionResult<()> {
    if parts.iter().all(|part| part.at + part.into.len() <= len) {
        Ok(())
    } else {
        Err(protocol_error())
    }
}

/// Splits off the parts that lie in `range`. Nothing may be left before it.
fn split_off_front<'a>(parts: &mut [Part<'a>], range: Range<usize>) -> Vec<Part<'a>> {
    let front = |part: &mut Part<'a>| {
        let len = range.end.saturating_sub(part.at).min(part.into.len());
        let into = part.into.split_off_mut(..len).filter(|_| len > 0)?;
        part.at += len;
        Some(Part { at: part.at - len - range.start, into })
    };
    parts.iter_mut().filter_map(front).collect()
}
