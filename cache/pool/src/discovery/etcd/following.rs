//! Reads the members from etcd, and then follows their changes.

use std::pin::pin;
use std::sync::Arc;

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::registry::MemberRegistry;
use super::{Etcd, Gateway};

/// A watch whose connection is half open looks like a quiet one, so none is trusted for longer.
const WATCH_LEASES: f64 = 6.0;
/// How many lease periods members get to notice that etcd is back, and to register again.
const GRACE_LEASES: u32 = 2;

impl Etcd {
    pub async fn follow(self: Arc<Self>, is_member: bool) {
        let gateways = self.gateways();
        if is_member {
            // Registration goes first, so that the first address list has this node in it.
            let _ = timeout(self.beat() / 2, self.tried_to_register.notified()).await;
        }
        let mut registry = MemberRegistry::new(self.board.addresses(), self.lease * GRACE_LEASES);
        let mut failures = 0;
        for gateway in gateways.iter().cycle() {
            let cause = loop {
                match self.read_and_watch(gateway, &mut registry, &mut failures).await {
                    Ok(()) => self.pause_before_retry().await,
                    Err(cause) => break cause,
                }
            };
            registry.note_outage();
            failures += 1;
            if failures >= gateways.len() {
                let at = &gateway.endpoint;
                self.board
                    .cannot_read(format!("cannot read the members from etcd at {at}: {cause}"));
                self.pause_before_retry().await;
            }
        }
    }

    /// Lists the members and follows their changes. Returns `Ok` when it is time to list afresh.
    async fn read_and_watch(
        &self,
        gateway: &Gateway,
        registry: &mut MemberRegistry,
        failures: &mut usize,
    ) -> Result<(), String> {
        let listing = gateway.list(&self.prefix).await?;
        let next_revision = listing.header.revision.saturating_add(1);
        registry.replace(listing, Instant::now());
        let mut watch = gateway.watch(&self.prefix, next_revision).await?;
        let mut worn_out = pin!(sleep(self.lease.mul_f64(WATCH_LEASES + fastrand::f64())));
        let mut failure = pin!(self.first_failure(gateway));
        let began = Instant::now();
        loop {
            self.board.post(registry.addresses(Instant::now()));
            let grace_ends = registry.grace_ends();
            let ended = tokio::select! {
                // After a freeze, the failure must come before the deletions that the freeze
                // caused.
                biased;
                cause = &mut failure => Err(cause),
                changes = watch.next() => match changes {
                    Ok(changes) if !changes.canceled => {
                        registry.apply(changes.events, Instant::now());
                        continue;
                    }
                    other => other.map(drop),
                },
                () = sleep_until(grace_ends.unwrap_or(began)), if grace_ends.is_some() => continue,
                () = &mut worn_out => Ok(()),
            };
            // Servers that answer and at once hang up must not be gone round without a pause.
            if began.elapsed() > self.beat() {
                *failures = 0;
            }
            return ended;
        }
    }

    /// A frozen etcd keeps its connections open, so it is asked for a key that is not there.
    async fn first_failure(&self, gateway: &Gateway) -> String {
        loop {
            sleep(self.beat()).await;
            if let Err(cause) = gateway.get(&self.prefix).await {
                return cause;
            }
        }
    }
}
