//! An endpoint's open sessions, and what becomes of each when its credentials change.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use super::shared::EndpointContext;
use crate::{
    Address, Error, ErrorKind, Identity,
    pipe::session::{Request, Session},
    sync::lock,
    tls::{LOG_TARGET, Proof, Standing},
    transport::{Connection, Tls},
    wire::Hello,
};

/// By the address of the entry.
#[derive(Default)]
pub(super) struct OpenSessions(Mutex<BTreeMap<usize, Arc<Entry>>>);

struct Entry {
    session: Arc<Session>,
    role: Role,
    /// The credentials of its handshake.
    tls: Arc<Tls>,
    /// Locked while it is judged, so that the newest credentials have the last word.
    proof: Mutex<Proof>,
}

/// What a listed connection is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Client,
    Server,
    /// It may have joined with other credentials than its session's first connection.
    Lane,
}

/// Keeps a session in the list until it is dropped.
pub(in crate::pipe) struct Listed {
    context: Arc<EndpointContext>,
    entry: Arc<Entry>,
}

impl EndpointContext {
    /// Lists the `session` whose first connection is `conn`.
    pub(in crate::pipe) fn list(
        self: &Arc<Self>,
        session: &Arc<Session>,
        conn: &Connection,
    ) -> Listed {
        let role = if session.peer.dialled_as().is_some() { Role::Client } else { Role::Server };
        self.list_as(role, session, conn)
    }

    pub(in crate::pipe) fn list_lane(
        self: &Arc<Self>,
        session: &Arc<Session>,
        conn: &Connection,
    ) -> Listed {
        self.list_as(Role::Lane, session, conn)
    }

    /// The sessions with the server that was dialled as `address`.
    #[cfg(feature = "kv")]
    pub(in crate::pipe) fn sessions_with(&self, address: &Address) -> Vec<Arc<Session>> {
        let entries = lock(&self.open_sessions.0);
        let clients = entries.values().filter(|entry| entry.role == Role::Client);
        let sessions = clients.map(|entry| &entry.session);
        sessions.filter(|session| session.peer.dialled_as() == Some(address)).cloned().collect()
    }

    fn list_as(self: &Arc<Self>, role: Role, session: &Arc<Session>, conn: &Connection) -> Listed {
        let server_name = session.peer.dialled_as().map(Address::server_name);
        let entry = Arc::new(Entry {
            session: session.clone(),
            role,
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
        entries.retain(|entry| entry.role != Role::Lane && entry.session.is_open());
        entries.retain(|entry| unwanted(entry.session.peer.identity()));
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
        let standing = proof.standing(now);
        match (standing, entry.role) {
            (Standing::Revoked, _) => {
                return entry
                    .disconnect(ErrorKind::Authentication, "a revocation list has withdrawn");
            }
            (Standing::Untrusted, _) if self.config.disconnect_untrusted => {
                return entry
                    .disconnect(ErrorKind::Authentication, "the credentials no longer trust");
            }
            (Standing::Untrusted, Role::Client) => session.retire(),
            (_, Role::Server) => session.set_distrusted(standing == Standing::Untrusted),
            _ => {}
        }
        // The peer may soon stop trusting what this end presented in the handshake.
        match entry.role {
            _ if now.presents_same_as(&entry.tls.material) => {}
            Role::Client => session.outdated.cancel(),
            Role::Server if session.peer_has(Hello::RENEWAL) => {
                session.request(Request::AskToRenew)
            }
            Role::Server | Role::Lane => {}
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
        if peer.dialled_as().is_some() {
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
