//! An endpoint's open sessions, and what becomes of each when its credentials change.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use super::shared::EndpointContext;
use crate::{
    Error, ErrorKind, Identity,
    pipe::session::{Request, Session},
    sync::lock,
    tls::{LOG_TARGET, Proof, Standing},
    transport::{Connection, Tls},
};

/// By the address of the entry.
#[derive(Default)]
pub(super) struct OpenSessions(Mutex<BTreeMap<usize, Arc<Entry>>>);

struct Entry {
    session: Arc<Session>,
    is_client: bool,
    /// The credentials of its handshake.
    tls: Arc<Tls>,
    /// Locked while it is judged, so that the newest credentials have the last word.
    proof: Mutex<Proof>,
}

/// Keeps a session in the list until it is dropped.
pub(in crate::pipe) struct Listed {
    context: Arc<EndpointContext>,
    entry: Arc<Entry>,
}

impl EndpointContext {
    /// Lists the `session` of `conn`. A client passes the name that it expected of the server.
    pub(in crate::pipe) fn list(
        self: &Arc<Self>,
        session: &Arc<Session>,
        conn: &Connection,
        server_name: Option<&str>,
    ) -> Listed {
        let entry = Arc::new(Entry {
            session: session.clone(),
            is_client: server_name.is_some(),
            tls: conn.tls().clone(),
            proof: Mutex::new(Proof::new(conn.peer_chain(), server_name)),
        });
        lock(&self.open_sessions.0).insert(Arc::as_ptr(&entry).addr(), entry.clone());
        // The credentials may have changed during the handshake.
        if !Arc::ptr_eq(&entry.tls, &self.transport.tls()) {
            self.review(&entry);
        }
        Listed { context: self.clone(), entry }
    }

    /// Judges every peer by the credentials as they are now.
    pub(super) async fn review_sessions(&self) {
        for entry in self.entries() {
            self.review(&entry);
            // Each takes a signature's check, and there may be thousands.
            tokio::task::yield_now().await;
        }
    }

    /// Ends the session of each peer that is `unwanted`, and returns how many those are.
    pub(in crate::pipe) fn disconnect(&self, mut unwanted: impl FnMut(&Identity) -> bool) -> usize {
        let mut entries = self.entries();
        entries.retain(|entry| entry.session.is_open() && unwanted(entry.session.peer.identity()));
        for entry in &entries {
            entry.disconnect(ErrorKind::Refused, "the application has shut out");
        }
        entries.len()
    }

    fn entries(&self) -> Vec<Arc<Entry>> {
        lock(&self.open_sessions.0).values().cloned().collect()
    }

    fn review(&self, entry: &Entry) {
        let proof = lock(&entry.proof);
        let now = &self.transport.tls().material;
        let session = &entry.session;
        match proof.standing(now) {
            Standing::Revoked => {
                entry.disconnect(ErrorKind::Authentication, "a revocation list has withdrawn");
            }
            Standing::Untrusted if self.config.disconnect_untrusted => {
                entry.disconnect(ErrorKind::Authentication, "the credentials no longer trust");
            }
            Standing::Untrusted if entry.is_client => session.retire(),
            Standing::Untrusted => session.set_distrusted(true),
            Standing::Trusted if !entry.is_client => session.set_distrusted(false),
            Standing::Trusted if now.presents_same_as(&entry.tls.material) => {}
            Standing::Trusted => session.outdated.cancel(),
        }
    }
}

impl Entry {
    /// Both ends get the text, which is `why` and then the peer's identity.
    fn disconnect(&self, kind: ErrorKind, why: &str) {
        let peer = &self.session.peer;
        let error = Error::new(kind, format!("disconnected: {why} {}", peer.identity()));
        tracing::warn!(target: LOG_TARGET, %peer, %error, "disconnecting a peer");
        // Its task may read a new pipe before it sees the request.
        if self.is_client {
            self.session.retire();
        } else {
            self.session.set_distrusted(true);
        }
        self.session.request(Request::Disconnect(error));
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        lock(&self.context.open_sessions.0).remove(&Arc::as_ptr(&self.entry).addr());
    }
}
