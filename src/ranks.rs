//! Who holds each rank: one implementation for the queue, the KV store and the graph store.
//!
//! A rank has one holder at a time. A claim on a rank that is held succeeds only if the holder turns
//! out to be gone, which lets a restarted process take its own place and stops a second live one.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use tokio::sync::OwnedMutexGuard;

use crate::{Error, ErrorKind, Result, pipe::Watch, sync::lock};

/// What a server keeps of whoever holds a rank.
pub(crate) trait Holder: Clone {
    /// Whether it is still there. Finding out may take a few seconds.
    fn is_live(&self) -> impl Future<Output = bool> + Send;

    /// Who it is, for the error that a rival gets.
    fn describe(&self) -> String;
}

/// The ranks `0..size`.
#[derive(Debug)]
pub(crate) struct Ranks<H> {
    size: u32,
    /// The last holder of each rank that has had one, live or not.
    holders: Mutex<BTreeMap<u32, H>>,
    /// Claims on one rank take turns.
    turns: Mutex<BTreeMap<u32, Arc<tokio::sync::Mutex<()>>>>,
}

/// The right to take a rank. Other claims on that rank wait until it is dropped.
pub(crate) struct Claim<'a, H> {
    ranks: &'a Ranks<H>,
    rank: u32,
    _turn: OwnedMutexGuard<()>,
}

impl<H: Holder> Ranks<H> {
    pub(crate) fn new(size: u32) -> Self {
        Self { size, holders: Mutex::default(), turns: Mutex::default() }
    }

    /// Fails with `AlreadyExists` if `rank` has a live holder, unless that holder `is_claimant`.
    pub(crate) async fn claim(
        &self,
        rank: u32,
        is_claimant: impl Fn(&H) -> bool,
    ) -> Result<Claim<'_, H>> {
        check_rank(rank, self.size)?;
        let turn = lock(&self.turns).entry(rank).or_default().clone();
        let turn = turn.lock_owned().await;
        let holder = lock(&self.holders).get(&rank).cloned();
        if let Some(holder) = holder.filter(|holder| !is_claimant(holder))
            && holder.is_live().await
        {
            let text = format!("rank {rank} is held by a live {}", holder.describe());
            return Err(Error::new(ErrorKind::AlreadyExists, text));
        }
        Ok(Claim { ranks: self, rank, _turn: turn })
    }

    /// The last holder of each rank that has had one.
    #[cfg(feature = "graph")]
    pub(crate) fn holders(&self) -> BTreeMap<u32, H> {
        lock(&self.holders).clone()
    }
}

impl<H> Claim<'_, H> {
    /// Gives the rank to `holder`, and returns its last holder.
    pub(crate) fn grant(&self, holder: H) -> Option<H> {
        lock(&self.ranks.holders).insert(self.rank, holder)
    }
}

/// A queue's sender, by its pipe.
impl Holder for Watch {
    fn is_live(&self) -> impl Future<Output = bool> + Send {
        Watch::is_live(self)
    }

    fn describe(&self) -> String {
        format!("sender, {}", self.peer())
    }
}

pub(crate) fn check_rank(rank: u32, size: u32) -> Result<()> {
    if rank < size {
        return Ok(());
    }
    Err(Error::invalid(match size.checked_sub(1) {
        Some(last) => format!("rank {rank} is not expected: ranks are 0 to {last}"),
        None => format!("rank {rank} is not expected: the server was started with no ranks"),
    }))
}
