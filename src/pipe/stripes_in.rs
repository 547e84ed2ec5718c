//! Reads a connection's stripes straight into the messages that they belong to.

use bytes::Buf;
use rustc_hash::FxHashMap;

use super::{
    inbound::{Landing, Place},
    session::Session,
};
use crate::{
    Error, Result,
    sync::lock,
    transport::{Connection, Read, Stream},
    wire::{Assembly, StripeHeader, StripeReader},
};

/// How many stripes a peer may have under way on one connection.
pub(super) const MAX_STRIPES: u32 = 1024;

#[derive(Default)]
pub(super) struct StripeReceiver {
    streams: FxHashMap<Stream, Receiving>,
    /// Stripes that came before their descriptor. Their bytes wait in QUIC, within their credit.
    early: Vec<(Stream, StripeHeader)>,
}

enum Receiving {
    Header(Vec<u8>),
    Body { pipe: u64, landing: Landing, reader: StripeReader },
}

impl StripeReceiver {
    pub(super) fn accept(&mut self, stream: Stream) {
        self.streams.insert(stream, Receiving::Header(Vec::new()));
    }

    /// Reads what has arrived on `stream`. An error ends the connection.
    pub(super) fn read(
        &mut self,
        conn: &mut Connection,
        session: &Session,
        stream: Stream,
    ) -> Result<()> {
        match self.streams.remove(&stream) {
            None => {}
            Some(Receiving::Body { pipe, landing, reader }) => {
                self.read_body(conn, session, stream, pipe, landing, reader);
            }
            Some(Receiving::Header(mut bytes)) => {
                match conn.read_to(stream, StripeHeader::BYTES, &mut bytes) {
                    Read::Reset => {}
                    Read::Blocked if bytes.len() < StripeHeader::BYTES => {
                        self.streams.insert(stream, Receiving::Header(bytes));
                    }
                    _ => self.early.push((stream, StripeHeader::decode(&bytes)?)),
                }
            }
        }
        Ok(())
    }

    /// Starts on each stripe whose descriptor has come, and drops those that are not wanted.
    pub(super) fn place(&mut self, conn: &mut Connection, session: &Session) {
        if self.early.is_empty() {
            return;
        }
        let early = std::mem::take(&mut self.early);
        let places: Vec<_> =
            session.with(|state| early.iter().map(|(_, header)| state.place(header)).collect());
        for ((stream, header), place) in early.into_iter().zip(places) {
            let landing = match place {
                Place::Here(landing) => landing,
                Place::Wait => {
                    self.early.push((stream, header));
                    continue;
                }
                Place::Gone => {
                    conn.stop(stream);
                    continue;
                }
            };
            let reader = lock(&landing).as_ref().map(|assembly| assembly.reader(header.index));
            match reader {
                Some(Ok(reader)) => {
                    self.read_body(conn, session, stream, header.pipe, landing, reader)
                }
                Some(Err(error)) => {
                    conn.stop(stream);
                    session.with(|state| state.landed(header.pipe, Err(error)));
                }
                None => conn.stop(stream),
            }
        }
    }

    fn read_body(
        &mut self,
        conn: &mut Connection,
        session: &Session,
        stream: Stream,
        pipe: u64,
        landing: Landing,
        mut reader: StripeReader,
    ) {
        let mut guard = lock(&landing);
        let Some(assembly) = guard.as_mut() else { return conn.stop(stream) };
        let whole = match fill(conn, stream, assembly, &mut reader) {
            Ok(Read::Blocked) => {
                drop(guard);
                self.streams.insert(stream, Receiving::Body { pipe, landing, reader });
                return;
            }
            Ok(Read::Finished) => assembly.end(reader).map(|()| assembly.is_complete()),
            Ok(Read::Reset) => Err(Error::protocol("the sender abandoned a stripe")),
            Err(error) => {
                conn.stop(stream);
                Err(error)
            }
        };
        // The session's lock is never taken under a landing's.
        drop(guard);
        if !matches!(whole, Ok(false)) {
            session.with(|state| state.landed(pipe, whole.map(drop)));
        }
    }
}

fn fill(
    conn: &mut Connection,
    stream: Stream,
    assembly: &mut Assembly,
    reader: &mut StripeReader,
) -> Result<Read> {
    const START: u64 = StripeHeader::BYTES as u64;
    conn.read_unordered(stream, |offset, mut chunk| {
        // A resent first packet can repeat the header, which was read in order.
        chunk.advance((START.saturating_sub(offset) as usize).min(chunk.len()));
        assembly.write(reader, offset.saturating_sub(START), &chunk)
    })
}
