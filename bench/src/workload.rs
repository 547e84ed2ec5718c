//! What a client does and how it is timed, for any contender.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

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
    /// `tasks` callers on one connection each make `calls` echoes, one after another.
    Crowd { tasks: usize, calls: usize },
    /// Echoes, timed while another caller on the connection echoes `bulk` bytes without pause.
    Beside { bulk: usize },
}

impl Workload {
    /// The payload that crosses the network in one round, both ways together.
    pub fn bytes_per_round(&self) -> usize {
        match self.pattern {
            Pattern::Echo | Pattern::Beside { .. } => 2 * self.bytes,
            Pattern::Crowd { tasks, calls } => 2 * tasks * calls * self.bytes,
            Pattern::OneWay { messages } => messages * self.bytes,
        }
    }

    /// How many messages the client sends in one round.
    pub fn messages_per_round(&self) -> usize {
        match self.pattern {
            Pattern::Echo | Pattern::Beside { .. } => 1,
            Pattern::OneWay { messages } => messages,
            Pattern::Crowd { tasks, calls } => tasks * calls,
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
            Pattern::OneWay { .. } => receipt(self.bytes_per_round()),
            _ => payload.clone(),
        };
        let mut background = JoinSet::new();
        if let Pattern::Beside { bulk } = self.pattern {
            let (mut other, bulk) = (peer.fork().await?, self::payload(bulk));
            // The small calls meet the bulk at its full rate.
            other.echo(&bulk).await?;
            background.spawn(async move {
                loop {
                    let reply = other.echo(&bulk).await?;
                    // Comparing the bytes would hold up the small calls on this thread.
                    ensure!(P::bytes(&reply)?.len() == bulk.len(), "a bulk echo was cut short");
                }
            });
        }
        let mut rounds = Vec::new();
        let began = Instant::now();
        while rounds.len() < self.min_rounds || began.elapsed() < self.min_time {
            let start = Instant::now();
            let reply = match self.pattern {
                Pattern::Echo | Pattern::Beside { .. } => peer.echo(&payload).await?,
                Pattern::Crowd { tasks, calls } => crowd(peer, &payload, tasks, calls).await?,
                Pattern::OneWay { messages } => peer.burst(&payload, messages).await?,
            };
            rounds.push(start.elapsed());
            ensure!(P::bytes(&reply)? == expected, "round {} got a wrong reply", rounds.len());
            if let Pattern::Beside { .. } = self.pattern {
                // Evenly spaced, so that a burst of quick calls in a lull does not hide the rest.
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }
        background.try_join_next().unwrap_or(Ok(Ok(())))??;
        Ok(rounds)
    }
}

/// Returns the last reply, having checked the others.
async fn crowd<P: Peer>(
    peer: &mut P,
    payload: &Bytes,
    tasks: usize,
    calls: usize,
) -> Result<P::Reply> {
    let mut callers = JoinSet::new();
    for _ in 0..tasks {
        let (mut peer, payload) = (peer.fork().await?, payload.clone());
        callers.spawn(async move {
            for _ in 1..calls {
                let reply = peer.echo(&payload).await?;
                ensure!(P::bytes(&reply)? == payload, "a caller got a wrong reply");
            }
            peer.echo(&payload).await
        });
    }
    let replies = callers.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
    replies.into_iter().last().context("a crowd needs a caller")
}

/// The reply that ends a one-way round.
pub fn receipt(bytes: usize) -> Bytes {
    Bytes::copy_from_slice(&(bytes as u64).to_le_bytes())
}

/// Scattered whole `f32`s, so that a misplaced block shows and every page is really in memory.
/// Each run of 128 reaches 127, so that even int8 must bring them back exactly.
fn payload(len: usize) -> Bytes {
    let mut words = vec![[0; 4]; len.div_ceil(4)];
    for (word, index) in words.iter_mut().zip(0u64..) {
        let scattered = index.wrapping_mul(index).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 57;
        *word = (127.0 - if index % 128 == 0 { 0.0 } else { scattered as f32 }).to_le_bytes();
    }
    Bytes::from(words.into_flattened()).slice(..len)
}
