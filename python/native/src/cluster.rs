//! Keys, host files, ranks and peers.

use std::path::PathBuf;

use pyo3::prelude::*;
use tensorduct::{Address, ClusterKey, Hosts, Identity, Peer, Rank};

use crate::error::OrRaise;

/// Writes a new key file, and returns the key's fingerprint.
#[pyfunction]
pub fn generate_key(path: PathBuf) -> PyResult<String> {
    let key = ClusterKey::generate().or_raise()?;
    key.save(path).or_raise()?;
    Ok(key.fingerprint().to_owned())
}

/// The addresses of the servers, and those of the clients.
#[pyfunction]
pub fn load_hosts(py: Python<'_>, path: PathBuf) -> PyResult<(Vec<String>, Vec<String>)> {
    let hosts = py.detach(|| Hosts::load(path)).or_raise()?;
    let texts = |addresses: &[Address]| addresses.iter().map(Address::to_string).collect();
    Ok((texts(hosts.servers()), texts(hosts.clients())))
}

/// The rank, the world size and the local rank.
#[pyfunction]
pub fn rank_from_env() -> PyResult<(u32, u32, Option<u32>)> {
    let rank = Rank::from_env().or_raise()?;
    Ok((rank.rank(), rank.world_size(), rank.local_rank()))
}

/// A peer's address, the names in its certificate, and the fingerprint of its cluster key.
pub type PeerFields = (String, Vec<String>, Option<String>);

pub fn peer_fields(peer: &Peer) -> PeerFields {
    let identity = peer.identity();
    let fingerprint = identity.key_fingerprint().map(str::to_owned);
    (peer.addr().to_string(), identity.names().to_vec(), fingerprint)
}

/// Where to connect, as Python gives it: an address, and the name that its certificate must have if
/// that is not the address's own.
#[derive(FromPyObject)]
pub struct Target(String, Option<String>);

impl Target {
    pub fn address(self) -> PyResult<Address> {
        let address: Address = self.0.parse().or_raise()?;
        match self.1 {
            Some(name) => address.expect_name(name).or_raise(),
            None => Ok(address),
        }
    }

    pub fn addresses(targets: Vec<Self>) -> PyResult<Vec<Address>> {
        targets.into_iter().map(Self::address).collect()
    }

    pub fn numbered(targets: Vec<(u32, Self)>) -> PyResult<Vec<(u32, Address)>> {
        targets.into_iter().map(|(id, target)| Ok((id, target.address()?))).collect()
    }
}

/// Whether `name` is in the peer's certificate, or is the fingerprint of its cluster key.
pub fn is_known_as(identity: &Identity, name: &str) -> bool {
    identity.has_name(name) || identity.key_fingerprint() == Some(name)
}
