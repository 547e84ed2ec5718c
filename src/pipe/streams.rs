//! Moves frames between the pipes' streams and their state.

use std::{collections::VecDeque, task::Context};

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::{
    Pipe,
    reorder::Reorder,
    session::{Order, Session, State},
};
use crate::{
    Error, ErrorKind, Limits, Result,
    transport::{Connection, Read, Stream, Written},
    wire::{Decoder, Frame, Marker},
};

/// The two-way streams of a connection, one for each pipe.
pub(super) struct PipeStreams {
    streams: FxHashMap<u64, PipeStream>,
    /// How many streams have been opened, by either end.
    opened: u64,
    /// Pipes that have output but could not write it: their stream was not open, or full.
    waiting: Vec<u64>,
    writing: VecDeque<u64>,
    arrivals: Vec<(u64, Arrival)>,
    limits: Limits,
    /// For chunks that are out of order.
    room: u64,
}

struct PipeStream {
    reorder: Reorder,
    decoder: Decoder,
    reading: Reading,
    /// Output that QUIC has not taken, and whether the stream ends after it.
    chunks: VecDeque<Bytes>,
    ending: bool,
    ended: bool,
}

#[derive(PartialEq)]
enum Reading {
    Marker,
    Frames,
    /// After an error, the rest is dropped unread.
    Broken,
    Ended,
}

enum Arrival {
    Opened,
    Marker(Marker),
    Frame(Frame),
    Broken(Error),
    Closed,
}

impl PipeStreams {
    pub(super) fn new(limits: Limits, room: u64) -> Self {
        Self {
            streams: FxHashMap::default(),
            opened: 0,
            waiting: Vec::new(),
            writing: VecDeque::new(),
            arrivals: Vec::new(),
            limits,
            room,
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

    /// Gives up on pipe `id`.
    pub(super) fn break_off(&mut self, id: u64, error: Error) {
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
        self.break_off(
            stream.index(),
            Error::new(ErrorKind::Aborted, "the peer stopped the stream"),
        );
        self.waiting.push(stream.index());
    }

    /// Decodes all that has arrived on `stream`. An error ends the connection.
    pub(super) fn read(&mut self, conn: &mut Connection, stream: Stream) -> Result<()> {
        let id = stream.index();
        let Some(this) = self.streams.get_mut(&id).filter(|s| s.reading != Reading::Ended) else {
            return Ok(());
        };
        let mut arrive = |arrival| self.arrivals.push((id, arrival));
        let PipeStream { reorder, decoder, reading, .. } = this;
        let read = conn.read(stream, false, |offset, chunk| {
            reorder.push(offset, chunk, &mut self.room, |chunk| {
                if let Err(error) = decode(decoder, reading, chunk, &mut arrive) {
                    *reading = Reading::Broken;
                    arrive(Arrival::Broken(error));
                }
            })
        })?;
        match read {
            Read::Blocked => return Ok(()),
            Read::Reset => {
                arrive(Arrival::Broken(Error::new(ErrorKind::Aborted, "the peer reset the stream")))
            }
            Read::Finished if decoder.is_between_frames() => {}
            Read::Finished => {
                arrive(Arrival::Broken(Error::protocol("the stream ended inside a frame")))
            }
        }
        arrive(Arrival::Closed);
        reorder.clear(&mut self.room);
        *reading = Reading::Ended;
        if this.ended {
            self.streams.remove(&id);
        }
        Ok(())
    }

    /// Gives what was read to the pipes. `new` gets the pipes whose marker came, whose handles
    /// are counted already.
    pub(super) fn deliver(&mut self, state: &mut State, new: &mut Vec<(u64, Marker)>) {
        let mut arrivals = self.arrivals.drain(..).peekable();
        while let Some((id, first)) = arrivals.next() {
            if let Arrival::Opened = first {
                state.add_pipe();
                continue;
            }
            let rest = std::iter::from_fn(|| arrivals.next_if(|(next, _)| *next == id));
            state.update(id, |pipe, common| {
                for arrival in std::iter::once(first).chain(rest.map(|(_, arrival)| arrival)) {
                    match arrival {
                        Arrival::Opened => unreachable!("a pipe opens before all else"),
                        Arrival::Marker(marker) => {
                            pipe.handles = Pipe::HANDLES;
                            new.push((id, marker));
                        }
                        Arrival::Frame(frame) => pipe.receive(frame, common),
                        Arrival::Broken(error) => pipe.break_off(error, common),
                        Arrival::Closed => pipe.peer_closed(common),
                    }
                }
            });
        }
    }

    pub(super) fn has_arrivals(&self) -> bool {
        !self.arrivals.is_empty()
    }

    /// Writes the pipes' output, asks to be woken when there is more, and fetches any order.
    pub(super) fn write(
        &mut self,
        conn: &mut Connection,
        session: &Session,
        cx: &Context<'_>,
    ) -> Option<Order> {
        // Left-overs go first, since a pipe's new output is taken only after its old.
        let mut ids = std::mem::take(&mut self.waiting);
        ids.sort_unstable();
        ids.dedup();
        ids.iter().for_each(|&id| self.flush(conn, id));
        self.waiting.clear();

        let path = conn.stats();
        let order = session.with(|state| {
            state.set_path(path);
            ids.append(&mut state.dirty);
            for &id in &ids {
                while id >= self.opened && conn.open_two_way().is_some() {
                    self.add(Reading::Frames);
                }
                match self.streams.get_mut(&id) {
                    Some(stream) if stream.chunks.is_empty() => {
                        state.update(id, |pipe, _| {
                            pipe.dirty = false;
                            stream.ending = pipe.collect(&mut stream.chunks);
                        });
                        self.writing.push_back(id);
                    }
                    None if id < self.opened => {}
                    _ => self.waiting.push(id),
                }
            }
            state.driver.register(cx);
            state.order.take()
        });
        while let Some(id) = self.writing.pop_front() {
            self.flush(conn, id);
        }
        order
    }

    /// Whether every pipe has said all that it will.
    pub(super) fn is_ended(&self) -> bool {
        self.waiting.is_empty() && self.streams.values().all(|stream| stream.ended)
    }

    fn add(&mut self, reading: Reading) {
        let stream = PipeStream {
            reorder: Reorder::default(),
            decoder: Decoder::new(self.limits),
            reading,
            chunks: VecDeque::new(),
            ending: false,
            ended: false,
        };
        self.streams.insert(self.opened, stream);
        self.opened += 1;
    }

    fn flush(&mut self, conn: &mut Connection, id: u64) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        match conn.write(Stream::two_way(id), &mut stream.chunks) {
            Written::All => {}
            Written::Blocked => return self.waiting.push(id),
            Written::Stopped => stream.chunks.clear(),
        }
        if stream.ending && !std::mem::replace(&mut stream.ended, true) {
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
