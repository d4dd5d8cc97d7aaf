//! Where the address list is posted, with whatever keeps it from being current.

use std::sync::Arc;

use parking_lot::Mutex;
use tierio_net::PeerAddress;
use tokio::sync::watch;

use super::AddressList;

#[derive(Clone, Default)]
pub struct Board {
    address_list: watch::Sender<AddressList>,
    troubles: Arc<Mutex<Troubles>>,
}

#[derive(Default)]
struct Troubles {
    reading: Option<String>,
    registering: Option<String>,
}

impl Board {
    pub fn subscribe(&self) -> watch::Receiver<AddressList> {
        self.address_list.subscribe()
    }

    pub fn addresses(&self) -> Vec<PeerAddress> {
        self.address_list.borrow().addresses.clone()
    }

    /// Posts the addresses that an earlier run saved, which stand until the first answer.
    pub fn restore(&self, addresses: Vec<PeerAddress>) {
        self.change(|address_list, _| address_list.addresses = addresses);
    }

    pub fn post(&self, addresses: Vec<PeerAddress>) {
        self.change(|address_list, troubles| {
            (address_list.addresses, address_list.is_settled, troubles.reading) =
                (addresses, true, None);
        });
    }

    pub fn cannot_read(&self, error: String) {
        self.change(|address_list, troubles| {
            (address_list.is_settled, troubles.reading) = (true, Some(error))
        });
    }

    pub fn set_registration_error(&self, error: Option<String>) {
        self.change(|_, troubles| troubles.registering = error);
    }

    /// Wakes readers only for a difference, and logs only the start and the end of an outage.
    fn change(&self, change: impl FnOnce(&mut AddressList, &mut Troubles)) {
        let mut troubles = self.troubles.lock();
        let before = self.address_list.borrow().clone();
        let mut address_list = before.clone();
        change(&mut address_list, &mut troubles);
        address_list.addresses.sort();
        address_list.addresses.dedup();
        address_list.error = troubles.reading.clone().or_else(|| troubles.registering.clone());
        match (&before.error, &address_list.error) {
            (None, Some(error)) => tracing::warn!("{error}; going on with the members last known"),
            (Some(_), None) => tracing::info!("the pool's list of members is current again"),
            _ => {}
        }
        if address_list != before {
            self.address_list.send_replace(address_list);
        }
    }
}
