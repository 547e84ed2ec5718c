//! What a node presents and trusts at one time, and the rustls configurations that follow from it.

use std::{fmt, net::Ipv4Addr, path::Path, sync::Arc};

use rustls::{
    ClientConfig, ServerConfig,
    client::Resumption,
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::{NoServerSessionStorage, danger::ClientCertVerifier},
    sign::{CertifiedKey, SingleCertAndKey},
    version::TLS13,
};
use x509_parser::prelude::{FromDer, Validity, X509Certificate};
use zeroize::Zeroizing;

use super::{
    ClusterKey, Identity, LOG_TARGET,
    cipher::provider,
    derive, explain, file, pem,
    revocation::RevocationList,
    verify::{ServerCheck, Trust},
};
use crate::{Error, ErrorKind, Result, uri};

const ALPN: &[u8] = b"tensorduct";
/// Several times the size of a system's whole CA bundle.
const MAX_PEM_BYTES: usize = 1 << 20;

/// Clones are cheap, and `Debug` shows no secret.
#[derive(Clone)]
pub(crate) struct Material {
    presented: Presented,
    pub(super) trust: Arc<Trust>,
}

#[derive(Clone)]
enum Presented {
    Key(ClusterKey),
    Certificate { certified: Arc<CertifiedKey>, secret: Arc<Zeroizing<[u8; 32]>> },
}

/// What to do if the CA's input holds a revocation list that cannot be used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BadLists {
    /// At the start, since the first release took such an input.
    Ignore,
    /// At a change, which would otherwise let in the peers that earlier lists keep out.
    Fail,
}

/// Making it.
impl Material {
    pub(super) fn from_key(key: ClusterKey) -> Self {
        Self { trust: Arc::new(Trust::Keys(vec![key.clone()])), presented: Presented::Key(key) }
    }

    pub(super) fn from_key_file(path: &Path) -> Result<Self> {
        let (first, others) = ClusterKey::load_all(path)?;
        others.into_iter().try_fold(Self::from_key(first), Self::trusting)
    }

    pub(super) fn from_pem_files([cert, key, ca]: [&Path; 3], bad_lists: BadLists) -> Result<Self> {
        let read = |path: &Path, what| {
            let bytes = file::read(path, what, MAX_PEM_BYTES)?;
            pem::Input::new(format!("the {what} file {path:?}"), &bytes)
        };
        Self::from_pem(
            read(cert, "certificate")?,
            read(key, "private key")?,
            read(ca, "CA")?,
            bad_lists,
        )
    }

    pub(super) fn from_pem(
        chain: pem::Input,
        key: pem::Input,
        ca: pem::Input,
        bad_lists: BadLists,
    ) -> Result<Self> {
        let (certified, secret) = pem::certified_key(&chain, &key, &ca, &provider())?;
        let material = Self {
            presented: Presented::Certificate {
                certified: certified.into(),
                secret: secret.into(),
            },
            trust: Arc::new(Trust::authorities(ca.roots()?.into(), Vec::new())?),
        };
        let with_lists = RevocationList::all_in(&ca).and_then(|lists| match lists.is_empty() {
            true => Ok(material.clone()),
            false => material.clone().revoking(ca.name(), lists),
        });
        if bad_lists == BadLists::Fail {
            return with_lists;
        }
        Ok(with_lists.unwrap_or_else(|error| {
            tracing::warn!(target: LOG_TARGET, %error, "the CA's revocation lists are ignored");
            material
        }))
    }

    pub(super) fn trusting(mut self, key: ClusterKey) -> Result<Self> {
        let Trust::Keys(keys) = Arc::make_mut(&mut self.trust) else {
            return Err(Error::invalid(
                "certificate credentials cannot trust a cluster key; use one kind on all nodes",
            ));
        };
        if keys.iter().all(|known| known.public_key() != key.public_key()) {
            keys.push(key);
        }
        Ok(self)
    }

    /// `name` is what errors call the input that `more` came from.
    pub(super) fn revoking(mut self, name: &str, more: Vec<RevocationList>) -> Result<Self> {
        let Trust::Authorities { roots, lists, .. } = &*self.trust else {
            return Err(Error::invalid(
                "a revocation list is for certificates; to withdraw a cluster key, remove it from \
                 the key file",
            ));
        };
        self.trust = Arc::new(Trust::authorities(roots.clone(), [lists.clone(), more].concat())?);
        // A list that its CA has not signed would keep out every peer under that CA.
        if let Some((leaf, rest)) = self.chain().split_first()
            && let Err(rustls::Error::InvalidCertRevocationList(error)) =
                self.trust.verify_client_cert(leaf, rest, UnixTime::now())
        {
            return Err(Error::invalid(format!(
                "{name} holds a revocation list that has the name of this node's CA, but that this \
                 CA does not vouch for ({error:?}); remove it if it is an earlier CA's"
            )));
        }
        Ok(self)
    }
}

/// Comparing it.
impl Material {
    pub(crate) fn presents_same_as(&self, other: &Self) -> bool {
        match (&self.presented, &other.presented) {
            (Presented::Key(ours), Presented::Key(theirs)) => {
                ours.public_key() == theirs.public_key()
            }
            _ => self.chain() == other.chain(),
        }
    }

    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        let trusts_same =
            Arc::ptr_eq(&self.trust, &other.trust) || self.trust.is_same_as(&other.trust);
        trusts_same && self.presents_same_as(other)
    }

    /// When the presented certificate is valid, unless it is a cluster key's.
    pub(crate) fn validity(&self) -> Option<Validity> {
        let (_, leaf) = X509Certificate::from_der(self.chain().first()?).ok()?;
        Some(leaf.validity().clone())
    }

    /// The certificates that are presented, unless it is a cluster key.
    pub(crate) fn chain(&self) -> &[CertificateDer<'static>] {
        match &self.presented {
            Presented::Key(_) => &[],
            Presented::Certificate { certified, .. } => &certified.cert,
        }
    }
}

/// Using it.
impl Material {
    /// How to check a server that is to have `name`, and the name to give rustls for it.
    pub(crate) fn server_check(&self, name: &str) -> (ServerCheck, ServerName<'static>) {
        let check = ServerCheck { trust: self.trust.clone(), uri: uri::canonical(name) };
        // An address stands in for a URI, since rustls sends no address to the server.
        let stand_in = ServerName::from(std::net::IpAddr::from(Ipv4Addr::UNSPECIFIED));
        (check, ServerName::try_from(name.to_owned()).unwrap_or(stand_in))
    }

    /// For any server that is known by a host name or an address.
    pub(crate) fn client_config(&self) -> Result<ClientConfig> {
        self.client_config_with(ServerCheck { trust: self.trust.clone(), uri: None })
    }

    pub(crate) fn client_config_with(&self, check: ServerCheck) -> Result<ClientConfig> {
        let mut config = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(unusable)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(check))
            .with_client_cert_resolver(self.resolver()?);
        config.alpn_protocols = vec![ALPN.to_vec()];
        // A resumed session would skip the check of a key or certificate that is no longer good.
        config.resumption = Resumption::disabled();
        config.enable_early_data = false;
        Ok(config)
    }

    pub(crate) fn server_config(&self) -> Result<ServerConfig> {
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(unusable)?
            .with_client_cert_verifier(self.trust.clone())
            .with_cert_resolver(self.resolver()?);
        config.alpn_protocols = vec![ALPN.to_vec()];
        config.ignore_client_order = true;
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        config.max_early_data_size = 0;
        Ok(config)
    }

    /// Who presented `chain`, which a handshake has already verified.
    pub(crate) fn identify(&self, chain: &[CertificateDer<'_>]) -> Result<Identity> {
        let refused = |why| Error::new(ErrorKind::Authentication, why);
        let leaf = chain.first().ok_or_else(|| refused("the peer presented no certificate"))?;
        match &*self.trust {
            Trust::Keys(keys) => super::verify::member(keys, leaf)
                .map(|key| Identity::member(key.fingerprint(), leaf))
                .map_err(|_| refused("the peer holds no trusted cluster key")),
            Trust::Authorities { .. } => {
                Identity::named(leaf).map_err(|_| refused("the peer's certificate is malformed"))
            }
        }
    }

    /// A secret that depends only on the presented key, `label` and `context`, and so survives a
    /// restart. All holders of a cluster key derive the same one.
    pub(crate) fn derive_secret(&self, label: &str, context: &[u8]) -> Zeroizing<[u8; 32]> {
        let secret: &[u8; 32] = match &self.presented {
            Presented::Key(key) => key.secret(),
            Presented::Certificate { secret, .. } => secret,
        };
        // The length keeps ("ab", "c") apart from ("a", "bc").
        let length = (label.len() as u64).to_be_bytes();
        derive::hkdf(secret, &[b"secret", &length, label.as_bytes(), context])
    }

    /// Explains a failed handshake from its TLS alert and the text of the rustls error.
    /// `by_peer` says that the other end rejected this one.
    pub(crate) fn explain_failure(&self, alert: u8, detail: &str, by_peer: bool) -> Error {
        let keys = match &*self.trust {
            Trust::Keys(keys) => keys.as_slice(),
            Trust::Authorities { .. } => &[],
        };
        Error::new(ErrorKind::Authentication, explain::failure(keys, alert, detail, by_peer))
    }

    /// The size of the chain of certificates that a handshake sends, unless it is a cluster key's.
    pub(crate) fn chain_bytes(&self) -> usize {
        // Each has five bytes of framing.
        self.chain().iter().map(|cert| cert.len() + 5).sum()
    }

    pub(super) fn resolver(&self) -> Result<Arc<SingleCertAndKey>> {
        let certified = match &self.presented {
            Presented::Certificate { certified, .. } => certified.clone(),
            Presented::Key(key) => {
                let (certificate, key) = derive::certificate(key.secret())?;
                CertifiedKey::from_der(vec![certificate], key, &provider())
                    .map_err(unusable)?
                    .into()
            }
        };
        Ok(Arc::new(certified.into()))
    }
}

impl fmt::Debug for Material {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("Credentials");
        match &self.presented {
            Presented::Key(key) => out.field("presents", key),
            Presented::Certificate { certified, .. } => match self.identify(&certified.cert) {
                Ok(identity) => out.field("presents", &identity),
                Err(_) => &mut out,
            },
        };
        if let Trust::Keys(keys) = &*self.trust {
            out.field("trusts", keys);
        }
        out.finish_non_exhaustive()
    }
}

fn unusable(error: rustls::Error) -> Error {
    Error::caused(ErrorKind::InvalidInput, "cannot configure TLS", error)
}
