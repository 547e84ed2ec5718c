//! Puts the chunks of a pipe's stream in order.
//!
//! quinn would do so too, but it closes the connection at 1,024 gaps in one stream, and a run of
//! small messages on a long, lossy link has more.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::{Error, Result};

/// What an early chunk costs beyond its bytes.
const OVERHEAD: u64 = 96;

#[derive(Debug, Default)]
pub(super) struct Reorder {
    next: u64,
    early: BTreeMap<u64, Bytes>,
}

impl Reorder {
    /// Adds a chunk that overlaps no other, and gives `take` all that is now in order. Early
    /// chunks use up `room`, which all streams of a connection share.
    pub(super) fn push(
        &mut self,
        offset: u64,
        chunk: Bytes,
        room: &mut u64,
        mut take: impl FnMut(Bytes),
    ) -> Result<()> {
        if chunk.is_empty() {
            return Ok(());
        }
        if offset != self.next {
            *room = room
                .checked_sub(cost(&chunk))
                .ok_or_else(|| Error::protocol("more bytes are out of order than credit allows"))?;
            // A copy, so that a few bytes do not keep a whole batch of packets alive.
            self.early.insert(offset, Bytes::copy_from_slice(&chunk));
            return Ok(());
        }
        self.next += chunk.len() as u64;
        take(chunk);
        while let Some(chunk) = self.early.remove(&self.next) {
            self.next += chunk.len() as u64;
            *room += cost(&chunk);
            take(chunk);
        }
        Ok(())
    }

    /// Drops the early chunks of a stream that has ended.
    pub(super) fn clear(&mut self, room: &mut u64) {
        *room += std::mem::take(&mut self.early).values().map(cost).sum::<u64>();
    }
}

fn cost(chunk: &Bytes) -> u64 {
    chunk.len() as u64 + OVERHEAD
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thousands_of_gaps_close_in_order_and_give_their_room_back() {
        let (mut reorder, mut room, mut out) = (Reorder::default(), 1 << 20, Vec::new());
        for offset in (1..6000).step_by(2).chain((0..3000).rev().map(|half| half * 2)) {
            let chunk = Bytes::from(vec![offset as u8]);
            reorder.push(offset, chunk, &mut room, |chunk| out.extend(chunk)).unwrap();
        }
        assert!(out.into_iter().eq((0..6000).map(|offset| offset as u8)));
        assert_eq!(room, 1 << 20);
    }

    #[test]
    fn early_chunks_past_the_room_are_an_error() {
        let (mut reorder, mut room) = (Reorder::default(), OVERHEAD + 1);
        reorder.push(1, Bytes::from("a"), &mut room, drop).unwrap();
        assert!(reorder.push(2, Bytes::from("b"), &mut room, drop).is_err());
    }
}
