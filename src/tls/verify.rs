//! Decides whether a peer's certificate is trusted, in both directions.

use std::sync::{Arc, LazyLock};

use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError,
    PeerIncompatible, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::{
        VerifierBuilderError, WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
};
use webpki::EndEntityCert;

use super::{ClusterKey, cipher::provider, derive};

/// All of them, even under a cluster key: a peer with another kind of key then gets as far as
/// showing its certificate, and both ends can say what is wrong.
static ALGORITHMS: LazyLock<WebPkiSupportedAlgorithms> =
    LazyLock::new(|| provider().signature_verification_algorithms);

/// Whom a node trusts.
#[derive(Debug, Clone)]
pub(super) enum Trust {
    /// Holders of these keys, of which this node presents the first.
    Keys(Vec<ClusterKey>),
    /// Holders of certificates under the user's CAs.
    Authorities { servers: Arc<WebPkiServerVerifier>, clients: Arc<dyn ClientCertVerifier> },
}

/// The rejections that TLS has no alert for. rustls prints the `Debug` form, which reaches the
/// peer as the reason for closing and is read back in `explain`, so these names must not change.
#[derive(Debug, thiserror::Error)]
enum Mismatch {
    #[error("cluster key {0} is not trusted")]
    UntrustedClusterKey(String),
    #[error("expected a cluster key")]
    ExpectedClusterKey,
    #[error("expected a certificate under a CA")]
    ExpectedCaCertificate,
}

impl From<Mismatch> for Error {
    fn from(mismatch: Mismatch) -> Self {
        CertificateError::Other(OtherError(Arc::new(mismatch))).into()
    }
}

impl Trust {
    pub(super) fn authorities(
        roots: RootCertStore,
        provider: Arc<CryptoProvider>,
    ) -> crate::Result<Self> {
        let roots = Arc::new(roots);
        let unusable = |error: VerifierBuilderError| {
            crate::Error::caused(crate::ErrorKind::InvalidInput, "unusable CA", error)
        };
        let servers = WebPkiServerVerifier::builder_with_provider(roots.clone(), provider.clone());
        let clients = WebPkiClientVerifier::builder_with_provider(roots, provider);
        Ok(Self::Authorities {
            servers: servers.build().map_err(unusable)?,
            clients: clients.build().map_err(unusable)?,
        })
    }
}

/// The key among `keys` that `certificate` carries the public key of. Nothing else in it counts:
/// the handshake's signature is what proves that the peer holds the secret.
pub(super) fn member<'a>(
    keys: &'a [ClusterKey],
    certificate: &CertificateDer<'_>,
) -> Result<&'a ClusterKey, Error> {
    let parsed = EndEntityCert::try_from(certificate).map_err(|_| Mismatch::ExpectedClusterKey)?;
    let public_key = parsed.subject_public_key_info();
    match keys.iter().find(|key| key.public_key() == &*public_key) {
        Some(key) => Ok(key),
        None if looks_derived(certificate) => {
            Err(Mismatch::UntrustedClusterKey(derive::fingerprint(&public_key)).into())
        }
        None => Err(Mismatch::ExpectedClusterKey.into()),
    }
}

fn looks_derived(certificate: &CertificateDer<'_>) -> bool {
    EndEntityCert::try_from(certificate)
        .is_ok_and(|parsed| parsed.issuer().ends_with(derive::COMMON_NAME.as_bytes()))
}

/// Replaces webpki's complaint when the real trouble is that the peer uses a cluster key.
fn refine(error: Error, certificate: &CertificateDer<'_>) -> Error {
    if looks_derived(certificate) { Mismatch::ExpectedCaCertificate.into() } else { error }
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self {
            Self::Keys(keys) => member(keys, leaf).map(|_| ServerCertVerified::assertion()),
            Self::Authorities { servers, .. } => servers
                .verify_server_cert(leaf, intermediates, name, ocsp, now)
                .map_err(|error| refine(error, leaf)),
        }
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(PeerIncompatible::Tls13RequiredForQuic.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, leaf, signature, &ALGORITHMS)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        ALGORITHMS.supported_schemes()
    }
}

impl ClientCertVerifier for Trust {
    fn client_auth_mandatory(&self) -> bool {
        true
    }

    // A client has one certificate, so there is no choice to help it with.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        match self {
            Self::Keys(keys) => member(keys, leaf).map(|_| ClientCertVerified::assertion()),
            Self::Authorities { clients, .. } => clients
                .verify_client_cert(leaf, intermediates, now)
                .map_err(|error| refine(error, leaf)),
        }
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(PeerIncompatible::Tls13RequiredForQuic.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, leaf, signature, &ALGORITHMS)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        ALGORITHMS.supported_schemes()
    }
}
