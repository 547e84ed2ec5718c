//! Moves frames between the pipes' streams and the session.
//!
//! Reading and decoding happen outside the session's lock. What they give is kept as a list of
//! arrivals, which one visit to the lock delivers.

use std::{collections::VecDeque, sync::Arc, task::Context};

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::reorder::Reorder;
use crate::{
    Error, ErrorKind, Limits, Result,
    pipe::{
        proto::{MemoryUsage, OutsideCredit, PipeTable},
        session::{Request, Session},
    },
    transport::{Connection, Read, Stream, Written},
    wire::{CreditNotice, Decoder, Frame, Marker},
};

/// The two-way streams of a connection, one for each pipe, by the pipe's number.
pub(super) struct FrameStreams {
    streams: FxHashMap<u64, FrameStream>,
    /// How many streams have been opened, by either end.
    opened: u64,
    /// Pipes that have output but could not write it: their stream was not open, or full.
    blocked: Vec<u64>,
    /// Pipes whose frames were taken in this turn.
    to_flush: VecDeque<u64>,
    arrivals: Vec<(u64, Arrival)>,
    limits: Limits,
    /// How many more bytes may wait out of order, over all streams.
    reorder_room: u64,
    /// The frames that ask and have not come whole. A descriptor may have megabytes.
    partial_asks: OutsideCredit,
}

struct FrameStream {
    reorder: Reorder,
    decoder: Decoder,
    reading: Reading,
    was_read: bool,
    /// Output that QUIC has not taken.
    chunks: VecDeque<Bytes>,
    writing: Writing,
}

#[derive(PartialEq)]
enum Reading {
    Marker,
    Frames,
    /// After an error, the rest is dropped unread.
    Broken,
    Ended,
}

#[derive(PartialEq)]
enum Writing {
    Frames,
    /// The stream ends after the chunks that wait.
    LastChunks,
    Ended,
}

/// Something that was read, for the session to hear of.
enum Arrival {
    Opened,
    Marker(Marker),
    Frame(Frame),
    Broken(Error),
    Ended,
}

impl FrameStreams {
    pub(super) fn new(limits: Limits, reorder_room: u64, endpoint: Arc<MemoryUsage>) -> Self {
        Self {
            streams: FxHashMap::default(),
            opened: 0,
            blocked: Vec::new(),
            to_flush: VecDeque::new(),
            arrivals: Vec::new(),
            limits,
            reorder_room,
            partial_asks: OutsideCredit::new(endpoint),
        }
    }

    /// Adds a stream that the peer opened. They come in order.
    pub(super) fn accept(&mut self, stream: Stream) {
        self.add(Reading::Marker);
        self.arrivals.push((stream.index(), Arrival::Opened));
    }

    pub(super) fn awaits_marker(&self, id: u64) -> bool {
        self.streams.get(&id).is_some_and(|stream| stream.reading == Reading::Marker)
    }

    /// Stops decoding pipe `id`, and has it aborted with `error`.
    pub(super) fn abort(&mut self, id: u64, error: Error) {
        if let Some(stream) = self.streams.get_mut(&id) {
            if stream.reading != Reading::Ended {
                stream.reading = Reading::Broken;
            }
            self.arrivals.push((id, Arrival::Broken(error)));
        }
    }

    /// The peer wants no more of a pipe's stream, which our own implementation never says.
    pub(super) fn stopped(&mut self, conn: &mut Connection, stream: Stream) {
        conn.reset(stream);
        self.abort(stream.index(), Error::new(ErrorKind::Aborted, "the peer stopped the stream"));
        self.blocked.push(stream.index());
    }

    /// Decodes all that has arrived on `stream`. An error ends the connection.
    pub(super) fn read(&mut self, conn: &mut Connection, stream: Stream) -> Result<()> {
        let id = stream.index();
        let Some(this) = self.streams.get_mut(&id).filter(|s| s.reading != Reading::Ended) else {
            return Ok(());
        };
        let mut arrive = |arrival| self.arrivals.push((id, arrival));
        let FrameStream { reorder, decoder, reading, was_read, .. } = this;
        let counted = decoder.partial_ask_bytes();
        let mut ordered = !std::mem::replace(was_read, true);
        let mut take = |offset, chunk| {
            reorder.push(offset, chunk, &mut self.reorder_room, |chunk| {
                if let Err(error) = decode(decoder, reading, chunk, &mut arrive) {
                    *reading = Reading::Broken;
                    arrive(Arrival::Broken(error));
                }
            })
        };
        // The first unordered read has quinn copy all that it holds of the stream. Reading in order
        // before it leaves nothing to copy as a rule, and a short stream ends there.
        let read = loop {
            match conn.read(stream, ordered, &mut take)? {
                Read::Blocked if ordered => ordered = false,
                read => break read,
            }
        };
        self.partial_asks.remove(counted);
        match read {
            Read::Blocked => {
                if let Err(error) = self.partial_asks.try_add(decoder.partial_ask_bytes()) {
                    *decoder = Decoder::new(self.limits);
                    *reading = Reading::Broken;
                    arrive(Arrival::Broken(error));
                }
                return Ok(());
            }
            Read::Reset => {
                arrive(Arrival::Broken(Error::new(ErrorKind::Aborted, "the peer reset the stream")))
            }
            Read::Finished if decoder.is_between_frames() => {}
            Read::Finished => {
                arrive(Arrival::Broken(Error::protocol("the stream ended inside a frame")))
            }
        }
        arrive(Arrival::Ended);
        reorder.clear(&mut self.reorder_room);
        *decoder = Decoder::new(self.limits);
        *reading = Reading::Ended;
        if this.writing == Writing::Ended {
            self.streams.remove(&id);
        }
        Ok(())
    }

    pub(super) fn has_arrivals(&self) -> bool {
        !self.arrivals.is_empty()
    }

    /// Gives what was read to the pipes. `new_pipes` gets those whose marker came, with their
    /// handles counted.
    pub(super) fn deliver(&mut self, table: &mut PipeTable, new_pipes: &mut Vec<(u64, Marker)>) {
        let mut arrivals = self.arrivals.drain(..).peekable();
        while let Some((id, arrival)) = arrivals.next() {
            match arrival {
                Arrival::Opened => drop(table.accept()),
                Arrival::Marker(marker) => {
                    if table.add_handles(id) {
                        new_pipes.push((id, marker));
                    }
                }
                Arrival::Frame(frame) => {
                    // A run of frames for one pipe costs one look-up and one scheduling.
                    let same_run = |(next, arrival): &(u64, Arrival)| {
                        *next == id && matches!(arrival, Arrival::Frame(_))
                    };
                    table.change(id, |pipe, connection| {
                        pipe.on_frame(frame, connection);
                        while let Some((_, Arrival::Frame(frame))) = arrivals.next_if(same_run) {
                            pipe.on_frame(frame, connection);
                        }
                    });
                }
                Arrival::Broken(error) => {
                    table.change(id, |pipe, connection| pipe.abort_for(error, connection));
                }
                Arrival::Ended => {
                    table.change(id, |pipe, connection| pipe.on_stream_end(connection));
                }
            }
        }
        table.retry_waiting_stripes();
    }

    /// Writes the pipes' frames, and asks to be woken when there are more. The same visit to the
    /// session's lock fetches any request and any notice, and says whether the connection `has_stripes`
    /// under way.
    pub(super) fn write(
        &mut self,
        conn: &mut Connection,
        session: &Session,
        has_stripes: bool,
        cx: &Context<'_>,
    ) -> (Option<Request>, Option<CreditNotice>) {
        // Left-overs go first, since a pipe's new frames are taken only after its old ones.
        let mut ids = std::mem::take(&mut self.blocked);
        ids.sort_unstable();
        ids.dedup();
        for &id in &ids {
            self.flush(conn, id);
        }
        // The loop below lists again each one that is still blocked.
        self.blocked.clear();

        let path = conn.stats();
        let fetched = session.with(|state| {
            state.set_path(path, has_stripes);
            state.table.pipes_with_frames(&mut ids);
            for &id in &ids {
                self.take_frames(conn, &mut state.table, id);
            }
            state.register_driver(cx);
            (state.take_request(), state.table.connection.take_notice())
        });
        while let Some(id) = self.to_flush.pop_front() {
            self.flush(conn, id);
        }
        fetched
    }

    /// Whether every pipe's stream has ended in both directions.
    pub(super) fn is_empty(&self) -> bool {
        self.streams.is_empty()
    }

    /// Whether every pipe has written all that it will.
    pub(super) fn all_ended(&self) -> bool {
        let ended = |stream: &FrameStream| stream.writing == Writing::Ended;
        self.blocked.is_empty() && self.streams.values().all(ended)
    }

    fn add(&mut self, reading: Reading) {
        let stream = FrameStream {
            reorder: Reorder::default(),
            decoder: Decoder::new(self.limits),
            reading,
            was_read: false,
            chunks: VecDeque::new(),
            writing: Writing::Frames,
        };
        self.streams.insert(self.opened, stream);
        self.opened += 1;
    }

    /// Takes the frames of pipe `id`, if its stream can be opened and has nothing left over.
    fn take_frames(&mut self, conn: &mut Connection, table: &mut PipeTable, id: u64) {
        // A pipe's number is its stream's, and QUIC opens streams in order.
        while id >= self.opened && conn.open_two_way().is_some() {
            self.add(Reading::Frames);
        }
        match self.streams.get_mut(&id) {
            Some(stream) if stream.chunks.is_empty() => {
                let last = table.take_frames(id, &mut stream.chunks) == Some(true);
                if last && stream.writing == Writing::Frames {
                    stream.writing = Writing::LastChunks;
                }
                self.to_flush.push_back(id);
            }
            // The stream has ended both ways.
            None if id < self.opened => {}
            _ => self.blocked.push(id),
        }
    }

    /// Hands a pipe's chunks to QUIC, and ends its stream if they are the last.
    fn flush(&mut self, conn: &mut Connection, id: u64) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        match conn.write(Stream::two_way(id), &mut stream.chunks) {
            Written::All => {}
            Written::Blocked => return self.blocked.push(id),
            Written::Stopped => stream.chunks.clear(),
        }
        if stream.writing == Writing::LastChunks {
            stream.writing = Writing::Ended;
            conn.finish(Stream::two_way(id));
            if stream.reading == Reading::Ended {
                self.streams.remove(&id);
            }
        }
    }
}

fn decode(
    decoder: &mut Decoder,
    reading: &mut Reading,
    mut chunk: Bytes,
    arrive: &mut impl FnMut(Arrival),
) -> Result<()> {
    if *reading == Reading::Marker
        && let Some(marker) = decoder.marker(&mut chunk)?
    {
        *reading = Reading::Frames;
        arrive(Arrival::Marker(marker));
    }
    while *reading == Reading::Frames
        && let Some(frame) = decoder.frame(&mut chunk)?
    {
        arrive(Arrival::Frame(frame));
    }
    Ok(())
}
