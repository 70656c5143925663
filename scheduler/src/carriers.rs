//! The connections that carry streams to and from one host.
//!
//! A stream that nobody reads keeps its part of its connection's window. So a connection carries no
//! more streams than its window has room for, and the next stream opens another.

use std::sync::{Arc, Mutex};

use berth_proto::host::host_client::HostClient;
use berth_proto::transport::STREAMS_PER_CONNECTION;
use berth_telemetry::Traced;
use tonic::transport::Channel;

use crate::{Error, lock};

type Client = HostClient<Traced<Channel>>;

#[derive(Clone, Default)]
pub(crate) struct Carriers(Arc<Mutex<Vec<Arc<Client>>>>);

/// A place on a connection. Keep it for as long as the stream may hold anything unread.
pub(crate) struct Carrier(Arc<Client>);

impl Carriers {
    pub(crate) fn take(
        &self,
        connect: impl FnOnce() -> Result<Client, Error>,
    ) -> Result<Carrier, Error> {
        let mut all = lock(&self.0);
        let streams = |client: &Arc<Client>| Arc::strong_count(client) - 1;
        // Those that a burst needed are closed after it.
        while all.len() > 1 && all.last().is_some_and(|last| streams(last) == 0) {
            all.pop();
        }
        let has_room = |client: &&Arc<Client>| streams(client) < STREAMS_PER_CONNECTION;
        if let Some(client) = all.iter().find(has_room) {
            return Ok(Carrier(client.clone()));
        }
        let client = Arc::new(connect()?);
        all.push(client.clone());
        Ok(Carrier(client))
    }
}

impl Carrier {
    pub(crate) fn client(&self) -> Client {
        Client::clone(&self.0)
    }
}
