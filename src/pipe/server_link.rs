//! A client's connection to one server, as a client of replicas watches it.

use std::{future::pending, sync::Arc, time::Duration};

use super::{
    connect::{HEALTH_PREFIX, Health, Node},
    duplex::Pipe,
    session::{NewPipe, Request, Session},
};
use crate::{
    Error, ErrorKind, Result,
    wire::{Hello, Marker},
};

/// A watch keeps one of the connection's pipes, so a server that allows fewer is not watched.
const FEWEST_PIPES: u32 = 4;

pub(crate) struct ServerLink {
    session: Arc<Session>,
    endpoint: Arc<Node>,
}

/// One service's health as it changes. Dropping it tells a server that has withdrawn the service
/// that this client has no more calls there.
pub(crate) enum HealthWatch {
    Told(Pipe),
    /// The server cannot tell, and so counts as ready.
    Untold {
        has_begun: bool,
    },
}

impl ServerLink {
    pub(super) fn new(session: Arc<Session>, endpoint: Arc<Node>) -> Self {
        Self { session, endpoint }
    }

    /// Runs `work` until the connection ends, or another takes its place.
    pub(crate) async fn while_current<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.session.while_open(self.session.until_retired(work)).await.flatten()
    }

    pub(crate) async fn watch_health(&self, service: &str) -> Result<HealthWatch> {
        let can_tell =
            self.session.peer_has(Hello::HEALTH) && self.session.most_pipes >= FEWEST_PIPES;
        let marker = Marker::new(&format!("{HEALTH_PREFIX}{service}"));
        let Some(marker) = marker.ok().filter(|_| can_tell) else {
            return Ok(HealthWatch::Untold { has_begun: false });
        };
        match NewPipe::open(self.session.clone(), &marker, true).await? {
            Some(pipe) => Ok(HealthWatch::Told(Pipe::new(pipe, &self.endpoint))),
            None => Err(Error::new(ErrorKind::Closed, "the connection has ended")),
        }
    }

    /// How many of our packets the server has acknowledged, and the smoothed round trip.
    pub(crate) fn signs(&self) -> (u64, Duration) {
        let path = self.session.with(|state| state.primary_path());
        (path.acks_received, path.rtt)
    }

    /// Makes the server acknowledge a packet.
    pub(crate) fn ping(&self) {
        self.session.request(Request::Ping);
    }
}

impl HealthWatch {
    /// The health at first, and then each change. `None` once the service is withdrawn.
    pub(crate) async fn next(&mut self) -> Result<Option<Health>> {
        match self {
            Self::Told(pipe) => Ok(pipe.recv().await?.as_ref().map(Health::from_message)),
            Self::Untold { has_begun: true } => pending().await,
            Self::Untold { has_begun } => {
                *has_begun = true;
                Ok(Some(Health::Ready))
            }
        }
    }
}
