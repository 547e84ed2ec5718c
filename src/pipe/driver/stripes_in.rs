//! Reads a connection's stripes straight into the messages that they belong to.

use std::{
    sync::{Arc, Weak},
    task::Poll,
    time::Duration,
};

use rustc_hash::FxHashMap;
use tokio::time::Instant;

use crate::{
    Error, Result,
    pipe::{
        proto::{AssemblyPlan, Destination},
        session::Session,
    },
    transport::{Connection, Read, Stream},
    wire::{Assembly, Notice, StripeHeader, StripeReader},
};

/// How many stripes a peer may have under way on one connection.
pub(in crate::pipe) const MAX_STRIPES: u32 = 1024;

#[derive(Default)]
pub(super) struct StripeReceiver {
    streams: FxHashMap<Stream, Receiving>,
    /// Stripes that came before their descriptor. Their bytes wait in QUIC, within their credit.
    waiting: Vec<(Stream, StripeHeader, Instant)>,
}

enum Receiving {
    Header(Vec<u8>),
    Body(Body),
}

struct Body {
    pipe: u64,
    /// Gone once the message is no longer wanted.
    assembly: Weak<Assembly>,
    reader: StripeReader,
    order: Order,
}

/// How a stripe's stream is read. QUIC does less work for each packet while that is in order.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Order {
    /// Only the header has been read.
    Fresh,
    Sequential,
    /// A packet is missing, and those after it do not wait for it.
    AsItComes,
}

impl StripeReceiver {
    pub(super) fn accept(&mut self, stream: Stream) {
        self.streams.insert(stream, Receiving::Header(Vec::new()));
    }

    /// Reads what has arrived on `stream`. If that turns out to be a notice and not a stripe, it is
    /// returned. An error ends the connection.
    pub(super) fn read(
        &mut self,
        conn: &mut Connection,
        session: &Session,
        stream: Stream,
    ) -> Result<Option<Notice>> {
        match self.streams.remove(&stream) {
            None => {}
            Some(Receiving::Body(body)) => self.read_body(conn, session, stream, body),
            Some(Receiving::Header(bytes)) => return self.read_header(conn, stream, bytes),
        }
        Ok(None)
    }

    /// `bytes` is what has been read of the stream so far.
    fn read_header(
        &mut self,
        conn: &mut Connection,
        stream: Stream,
        mut bytes: Vec<u8>,
    ) -> Result<Option<Notice>> {
        let mut read = conn.read_to(stream, StripeHeader::BYTES, &mut bytes);
        let is_notice = bytes.first().copied().is_some_and(Notice::starts_with);
        // A notice is read to the end of its stream, or one byte too far.
        let len = if is_notice { Notice::MAX_BYTES + 1 } else { StripeHeader::BYTES };
        if is_notice && read == Read::Blocked {
            read = conn.read_to(stream, len, &mut bytes);
        }
        match read {
            Read::Reset => {}
            Read::Blocked if bytes.len() < len => {
                self.streams.insert(stream, Receiving::Header(bytes));
            }
            _ if is_notice => return Notice::decode(&bytes).map(Some),
            _ => self.waiting.push((stream, StripeHeader::decode(&bytes)?, Instant::now())),
        }
        Ok(None)
    }

    pub(super) fn is_idle(&self) -> bool {
        !self.streams.values().any(|stream| matches!(stream, Receiving::Body(_)))
    }

    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Starts on each stripe whose descriptor has come, and drops those that are not wanted.
    /// One that has waited longer than `patience` ends the connection.
    pub(super) fn start_waiting(
        &mut self,
        conn: &mut Connection,
        session: &Arc<Session>,
        patience: Duration,
    ) -> Result<()> {
        for (stream, header, since) in std::mem::take(&mut self.waiting) {
            match locate(session, &header) {
                Poll::Pending if since.elapsed() > patience => return Err(no_descriptor(&header)),
                Poll::Pending => self.waiting.push((stream, header, since)),
                Poll::Ready(None) => conn.stop(stream),
                Poll::Ready(Some((assembly, reader))) => {
                    let assembly = Arc::downgrade(&assembly);
                    let body = Body { pipe: header.pipe, assembly, reader, order: Order::Fresh };
                    self.read_body(conn, session, stream, body);
                }
            }
        }
        Ok(())
    }

    /// Writes what has arrived of a stripe to its place. It holds no lock but the stripe's own.
    fn read_body(
        &mut self,
        conn: &mut Connection,
        session: &Session,
        stream: Stream,
        mut body: Body,
    ) {
        let Some(assembly) = body.assembly.upgrade() else { return conn.stop(stream) };
        let pipe = body.pipe;
        let ended = match fill(conn, stream, &mut body, &assembly) {
            Ok(Read::Blocked) => {
                self.streams.insert(stream, Receiving::Body(body));
                return;
            }
            Ok(Read::Finished) => assembly.end(body.reader),
            Ok(Read::Reset) => Err(Error::protocol("the sender abandoned a stripe")),
            Err(error) => {
                conn.stop(stream);
                Err(error)
            }
        };
        if ended.is_err() || assembly.is_complete() {
            report(session, pipe, ended);
        }
    }
}

/// The message that a stripe is for, or `None` if the stripe is not wanted. While the descriptor has
/// not come it is pending, and all the session's tasks are woken when one does.
pub(super) fn locate(
    session: &Arc<Session>,
    header: &StripeHeader,
) -> Poll<Option<(Arc<Assembly>, StripeReader)>> {
    let assembly = match session.with(|state| state.table.locate_stripe(header)) {
        Destination::Here(assembly) => Some(assembly),
        Destination::Prepare(plan) => prepare(session, header, plan),
        Destination::NotYetKnown => return Poll::Pending,
        Destination::Gone => None,
    };
    Poll::Ready(assembly.and_then(|assembly| {
        let reader = assembly.reader(header.index);
        Some((assembly, reader.map_err(|error| report(session, header.pipe, Err(error))).ok()?))
    }))
}

pub(super) fn no_descriptor(header: &StripeHeader) -> Error {
    Error::protocol(format!("no descriptor came for {header:?}"))
}

/// Gives a message its memory, at its first stripe. `None` if there is none to be had.
fn prepare(
    session: &Arc<Session>,
    header: &StripeHeader,
    plan: AssemblyPlan,
) -> Option<Arc<Assembly>> {
    let assembly = plan.carry_out(&session.copy_waker(header.pipe)).map(Arc::new);
    session.with(|state| {
        state.table.change(header.pipe, |pipe, connection| match &assembly {
            Ok(assembly) => pipe.install(header.message, assembly),
            Err(error) => pipe.lack_memory(header.message, error.clone(), connection),
        });
        state.table.retry_waiting_stripes();
    });
    assembly.ok()
}

/// Tells a pipe that a message is whole, or that a stripe was bad.
pub(super) fn report(session: &Session, id: u64, result: Result<()>) {
    session.with(|state| {
        state.table.change(id, |pipe, connection| match result {
            Ok(()) => pipe.on_whole(connection),
            Err(error) => pipe.abort_for(error, connection),
        })
    });
}

/// Writes all that has arrived, unless it lies behind a gap that has only now opened.
fn fill(
    conn: &mut Connection,
    stream: Stream,
    body: &mut Body,
    assembly: &Assembly,
) -> Result<Read> {
    let mut writer = assembly.writer(&mut body.reader)?;
    let mut read = |ordered| {
        let mut any = false;
        let read = conn.read(stream, ordered, |offset, chunk| {
            any = true;
            writer.write(offset.saturating_sub(StripeHeader::BYTES as u64), &chunk)
        });
        read.map(|read| (read, any))
    };
    if body.order != Order::AsItComes {
        let (read, any) = read(true)?;
        // News of a stream with nothing to read in order shows a gap.
        if read != Read::Blocked || any || body.order == Order::Fresh {
            body.order = Order::Sequential;
            return Ok(read);
        }
        body.order = Order::AsItComes;
    }
    Ok(read(false)?.0)
}
