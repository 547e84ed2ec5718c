//! What a node presents and trusts, and the rustls configurations that follow from it.

use std::{fmt, path::Path, sync::Arc};

use rustls::{
    ClientConfig, ServerConfig,
    client::Resumption,
    pki_types::CertificateDer,
    server::NoServerSessionStorage,
    sign::{CertifiedKey, SingleCertAndKey},
    version::TLS13,
};
use zeroize::Zeroizing;

use super::{ClusterKey, Identity, cipher::provider, derive, explain, file, pem, verify::Trust};
use crate::{Error, ErrorKind, Result};

const ALPN: &[u8] = b"tensorduct";
/// Several times the size of a system's whole CA bundle.
const MAX_PEM_BYTES: usize = 1 << 20;

/// What this node proves to its peers, and what it demands of them.
///
/// A [`ClusterKey`] needs no set-up and proves membership only. Certificates under your own CA
/// prove each node's name. Both ends must use the same kind. Clones are cheap, and `Debug` shows
/// no secret.
///
/// ```
/// use tensorduct::{ClusterKey, Credentials};
///
/// let credentials = Credentials::from_key(ClusterKey::generate()?);
/// # Ok::<(), tensorduct::Error>(())
/// ```
#[derive(Clone)]
pub struct Credentials {
    presented: Presented,
    trust: Arc<Trust>,
}

#[derive(Clone)]
enum Presented {
    Key(ClusterKey),
    Certificate { certified: Arc<CertifiedKey>, secret: Arc<Zeroizing<[u8; 32]>> },
}

impl Credentials {
    /// Presents `key`, and trusts peers that hold it.
    pub fn from_key(key: ClusterKey) -> Self {
        Self { trust: Arc::new(Trust::Keys(vec![key.clone()])), presented: Presented::Key(key) }
    }

    /// Reads a file of cluster keys, one a line. The first is presented, and all are trusted.
    ///
    /// ```no_run
    /// let credentials = tensorduct::Credentials::from_key_file("cluster.key")?;
    /// # Ok::<(), tensorduct::Error>(())
    /// ```
    pub fn from_key_file(path: impl AsRef<Path>) -> Result<Self> {
        let (first, others) = ClusterKey::load_all(path.as_ref())?;
        others.into_iter().try_fold(Self::from_key(first), Self::trust)
    }

    /// Also trusts peers that present `key`, for rotation. Fails on certificate credentials.
    ///
    /// ```
    /// # use tensorduct::{ClusterKey, Credentials};
    /// let (old, new) = (ClusterKey::generate()?, ClusterKey::generate()?);
    /// let credentials = Credentials::from_key(old).trust(new)?;
    /// # Ok::<(), tensorduct::Error>(())
    /// ```
    pub fn trust(mut self, key: ClusterKey) -> Result<Self> {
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

    /// Presents a certificate, and trusts peers whose certificates a CA in `ca` issued.
    ///
    /// All three are PEM: this node's certificate followed by any intermediates, its unencrypted
    /// private key (PKCS #8, PKCS #1 or SEC1), and one or more CA certificates.
    ///
    /// ```no_run
    /// # let (chain, key, ca) = (String::new(), String::new(), String::new());
    /// let credentials = tensorduct::Credentials::from_pem(chain, key, ca)?;
    /// # Ok::<(), tensorduct::Error>(())
    /// ```
    pub fn from_pem(
        cert_chain: impl AsRef<[u8]>,
        key: impl AsRef<[u8]>,
        ca: impl AsRef<[u8]>,
    ) -> Result<Self> {
        Self::from_inputs(
            pem::Input::new("the certificate chain", cert_chain.as_ref())?,
            pem::Input::new("the private key", key.as_ref())?,
            pem::Input::new("the CA", ca.as_ref())?,
        )
    }

    /// Reads the three arguments of [`from_pem`](Self::from_pem) from files.
    ///
    /// ```no_run
    /// let credentials = tensorduct::Credentials::from_pem_files("a.pem", "a.key", "ca.pem")?;
    /// # Ok::<(), tensorduct::Error>(())
    /// ```
    pub fn from_pem_files(
        cert: impl AsRef<Path>,
        key: impl AsRef<Path>,
        ca: impl AsRef<Path>,
    ) -> Result<Self> {
        let read = |path: &Path, what| {
            let bytes = file::read(path, what, MAX_PEM_BYTES)?;
            pem::Input::new(format!("the {what} file {path:?}"), &bytes)
        };
        Self::from_inputs(
            read(cert.as_ref(), "certificate")?,
            read(key.as_ref(), "private key")?,
            read(ca.as_ref(), "CA")?,
        )
    }

    fn from_inputs(chain: pem::Input, key: pem::Input, ca: pem::Input) -> Result<Self> {
        let provider = provider();
        let (certified, secret) = pem::certified_key(&chain, &key, &ca, &provider)?;
        Ok(Self {
            presented: Presented::Certificate {
                certified: certified.into(),
                secret: secret.into(),
            },
            trust: Arc::new(Trust::authorities(ca.roots()?, provider)?),
        })
    }

    pub(crate) fn client_config(&self) -> Result<ClientConfig> {
        let mut config = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(unusable)?
            .dangerous()
            .with_custom_certificate_verifier(self.trust.clone())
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
        let Presented::Certificate { certified, .. } = &self.presented else { return 0 };
        // Each has five bytes of framing.
        certified.cert.iter().map(|cert| cert.len() + 5).sum()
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

impl fmt::Debug for Credentials {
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
