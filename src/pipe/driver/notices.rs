//! Carries notices between the peer, the session and the endpoint's budget.

use std::{collections::VecDeque, task::Context};

use bytes::Bytes;

use crate::{
    Result,
    pipe::{context::Lease, session::Session},
    transport::{Connection, Stream, Written},
    wire::{CreditNotice, Notice},
};

pub(super) struct Notices {
    lease: Lease,
    /// The newest notice for the peer, until a stream can be opened for it.
    unsent: Option<CreditNotice>,
    /// Whether the client has yet to be asked for a new connection.
    owes_renew: bool,
    /// A notice that QUIC has not taken all of.
    writing: Option<(Stream, VecDeque<Bytes>)>,
    /// The stream of the peer's newest notice. Streams are numbered in the order of sending.
    newest_read: Option<Stream>,
    unapplied: Option<CreditNotice>,
}

impl Notices {
    pub(super) fn new(lease: Lease) -> Self {
        Self {
            lease,
            unsent: None,
            owes_renew: false,
            writing: None,
            newest_read: None,
            unapplied: None,
        }
    }

    /// Takes in a notice that came on `stream`. One of credit that a later one has overtaken is void.
    pub(super) fn on_notice(&mut self, session: &Session, stream: Stream, notice: Notice) {
        match notice {
            Notice::Renew => session.outdated.cancel(),
            Notice::Credit(_) if self.newest_read.is_some_and(|newest| newest > stream) => {}
            Notice::Credit(notice) => {
                self.newest_read = Some(stream);
                self.unapplied = Some(notice);
            }
        }
    }

    /// Has the next `write` ask the client for a new connection.
    pub(super) fn ask_to_renew(&mut self) {
        self.owes_renew = true;
    }

    /// Acts on the newest notice. That visits every pipe and connection, so it is done once in a
    /// turn however many came. An error ends the connection.
    pub(super) fn apply(&mut self, session: &Session) -> Result<()> {
        if let Some(notice) = self.unapplied.take() {
            let demand = session.with(|state| state.table.on_notice(notice))?;
            self.lease.set_demand(demand);
        }
        Ok(())
    }

    /// Gives the session any new terms from the endpoint's budget.
    pub(super) fn fetch_terms(&self, session: &Session, cx: &Context<'_>) {
        if let Some(terms) = self.lease.changed_terms(cx) {
            session.with(|state| state.table.connection.set_terms(terms));
        }
    }

    /// Lets both ends' credit follow what has been needed lately.
    pub(super) fn age(&self, session: &Session) {
        session.with(|state| state.table.age_credit());
        self.lease.top_up();
    }

    /// Sends `notice`, if there is one, or else an earlier one that could not leave.
    pub(super) fn write(&mut self, conn: &mut Connection, notice: Option<CreditNotice>) {
        self.unsent = notice.or(self.unsent);
        loop {
            if let Some((stream, chunks)) = &mut self.writing {
                if conn.write(*stream, chunks) == Written::Blocked {
                    return;
                }
                conn.finish(*stream);
                self.writing = None;
            }
            if self.unsent.is_none() && !self.owes_renew {
                return;
            }
            let Some(stream) = conn.open_one_way() else { return };
            let notice = self.unsent.take().map_or(Notice::Renew, Notice::Credit);
            self.owes_renew &= notice != Notice::Renew;
            self.writing = Some((stream, VecDeque::from([notice.encode()])));
        }
    }
}
