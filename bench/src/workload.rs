//! What a client does and how it is timed, for any contender.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::peers::Peer;

/// Rounds of one pattern, repeated until both minimums are reached.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Workload {
    pub pattern: Pattern,
    /// The size of one message.
    pub bytes: usize,
    pub min_rounds: usize,
    pub min_time: Duration,
}

/// What one round is.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Pattern {
    /// The server takes one whole message, then sends it back.
    Echo,
    /// The client sends without waiting. After the last message the server sends a receipt: the
    /// bytes that it took, as a little-endian `u64`.
    OneWay { messages: usize },
}

impl Workload {
    /// The payload that crosses the network in one round, both ways together.
    pub fn bytes_per_round(&self) -> usize {
        match self.pattern {
            Pattern::Echo => 2 * self.bytes,
            Pattern::OneWay { messages } => messages * self.bytes,
        }
    }

    /// Cuts the work down to a fraction of a second.
    pub fn shrink(&mut self) {
        self.bytes = self.bytes.min(2_000_000);
        self.min_time = self.min_time.min(Duration::from_millis(100));
        if let Pattern::OneWay { messages } = &mut self.pattern {
            *messages = (*messages).min(500);
        }
    }

    /// Returns the time of every round. Replies are checked and freed outside that time.
    pub async fn run<P: Peer>(&self, peer: &mut P) -> Result<Vec<Duration>> {
        let payload = payload(self.bytes);
        let expected = match self.pattern {
            Pattern::Echo => payload.clone(),
            Pattern::OneWay { .. } => receipt(self.bytes_per_round()),
        };
        let mut rounds = Vec::new();
        let began = Instant::now();
        while rounds.len() < self.min_rounds || began.elapsed() < self.min_time {
            let start = Instant::now();
            let reply = match self.pattern {
                Pattern::Echo => peer.echo(&payload).await?,
                Pattern::OneWay { messages } => peer.burst(&payload, messages).await?,
            };
            rounds.push(start.elapsed());
            ensure!(P::bytes(&reply)? == expected, "round {} got a wrong reply", rounds.len());
        }
        Ok(rounds)
    }
}

/// The reply that ends a one-way round.
pub fn receipt(bytes: usize) -> Bytes {
    Bytes::copy_from_slice(&(bytes as u64).to_le_bytes())
}

/// No two words are alike, so a misplaced block shows, and every page is really in memory.
fn payload(len: usize) -> Bytes {
    let mut words = vec![[0; 8]; len.div_ceil(8)];
    for (word, index) in words.iter_mut().zip(1u64..) {
        *word = index.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes();
    }
    Bytes::from(words.into_flattened()).slice(..len)
}
