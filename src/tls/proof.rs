//! What a peer showed in its handshake, to be judged again when the credentials change.

use rustls::{
    CertificateError,
    client::danger::ServerCertVerifier,
    pki_types::{CertificateDer, UnixTime},
    server::danger::ClientCertVerifier,
};

use super::Material;

#[derive(Debug)]
pub(crate) struct Proof {
    chain: Vec<CertificateDer<'static>>,
    /// The name that was expected, if the peer is a server.
    server_name: Option<String>,
    /// It is judged as of the handshake, since a connection outlives its certificate's expiry.
    time: UnixTime,
}

/// What credentials make of a peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Standing {
    Trusted,
    /// Its cluster key or its CA is not listed.
    Untrusted,
    Revoked,
}

impl Proof {
    pub(crate) fn new(chain: Vec<CertificateDer<'static>>, server_name: Option<&str>) -> Self {
        Self { chain, server_name: server_name.map(str::to_owned), time: UnixTime::now() }
    }

    pub(crate) fn standing(&self, material: &Material) -> Standing {
        let Some((leaf, rest)) = self.chain.split_first() else { return Standing::Untrusted };
        let verdict = match &self.server_name {
            Some(name) => {
                let (check, name) = material.server_check(name);
                check.verify_server_cert(leaf, rest, &name, &[], self.time).map(drop)
            }
            None => material.trust.verify_client_cert(leaf, rest, self.time).map(drop),
        };
        match verdict {
            Ok(()) => Standing::Trusted,
            Err(rustls::Error::InvalidCertificate(CertificateError::Revoked)) => Standing::Revoked,
            Err(_) => Standing::Untrusted,
        }
    }
}
