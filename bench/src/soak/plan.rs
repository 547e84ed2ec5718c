//! What each process of the soak is told to do.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    /// A KV server and an RPC service, on one port.
    Server,
    /// Takes subgraphs, adds to both servers' tables, and meets the other trainer.
    Trainer,
    Sampler,
    /// Calls both servers. It also calls them as replicas. Rank 1 uses lanes.
    Caller,
    /// Receives versions of a folder.
    Mirror,
    /// Sends versions of a folder to both mirrors.
    Publisher,
    /// A member of the elastic group.
    Member,
    /// `python/soak_role.py`: a member too, which also uses a keyed table and the replicas.
    Python,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    pub kind: Kind,
    pub rank: u32,
    /// How often it has been restarted.
    pub life: u32,
    pub key: PathBuf,
    pub store: String,
    /// Each add has a cell of its own, which follows from its trainer and the time since this.
    pub began: SystemTime,
    pub cells: usize,
    pub listen: SocketAddr,
    pub servers: Vec<SocketAddr>,
    pub trainers: Vec<SocketAddr>,
    pub mirrors: Vec<SocketAddr>,
    pub members: Vec<SocketAddr>,
    /// A directory for the folders of transfers.
    pub scratch: PathBuf,
}

impl Plan {
    pub fn name(&self) -> String {
        format!("{:?} {}", self.kind, self.rank)
    }
}
