//! Decides whether a peer's certificate is trusted, in both directions.

use std::sync::{Arc, LazyLock};

use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError,
    PeerIncompatible, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor,
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::{
        ParsedCertificate, VerifierBuilderError, WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
};
use webpki::EndEntityCert;

use super::{ClusterKey, Identity, cipher::provider, derive, revocation::RevocationList};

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
    Authorities {
        roots: Arc<RootCertStore>,
        lists: Vec<RevocationList>,
        /// See [`first_verdict`].
        verifiers: Vec<Verifiers>,
    },
}

/// webpki's checks, under some of the revocation lists.
#[derive(Debug, Clone)]
pub(super) struct Verifiers {
    servers: Arc<WebPkiServerVerifier>,
    clients: Arc<dyn ClientCertVerifier>,
}

/// What a client checks a server with.
#[derive(Debug)]
pub(crate) struct ServerCheck {
    pub(super) trust: Arc<Trust>,
    /// Stands in for the name that rustls passes, which cannot be a URI.
    pub(crate) uri: Option<String>,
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
    #[error("expected the name {expected}, but the certificate has {has:?}")]
    NotValidForName { expected: String, has: Vec<String> },
}

impl From<Mismatch> for Error {
    fn from(mismatch: Mismatch) -> Self {
        CertificateError::Other(OtherError(Arc::new(mismatch))).into()
    }
}

impl Trust {
    pub(super) fn authorities(
        roots: Arc<RootCertStore>,
        mut lists: Vec<RevocationList>,
    ) -> crate::Result<Self> {
        // webpki reads only the first list of each issuer.
        lists.sort_by_key(|list| std::cmp::Reverse(list.age_order()));
        lists.dedup();
        let has_namesakes = |list: &RevocationList| {
            roots.roots.iter().filter(|root| list.names_as_issuer(&root.subject)).count() > 1
        };
        let mut left: Vec<_> = lists.iter().collect();
        let mut verifiers = vec![Verifiers::new(&roots, &left)?];
        while let Some(place) = left.iter().position(|list| has_namesakes(list)) {
            left.remove(place);
            verifiers.push(Verifiers::new(&roots, &left)?);
        }
        Ok(Self::Authorities { roots, lists, verifiers })
    }

    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Keys(ours), Self::Keys(theirs)) => ours
                .iter()
                .map(ClusterKey::public_key)
                .eq(theirs.iter().map(ClusterKey::public_key)),
            (
                Self::Authorities { roots, lists, .. },
                Self::Authorities { roots: their_roots, lists: their_lists, .. },
            ) => roots.roots == their_roots.roots && lists == their_lists,
            _ => false,
        }
    }
}

impl Verifiers {
    fn new(roots: &Arc<RootCertStore>, lists: &[&RevocationList]) -> crate::Result<Self> {
        let encoded = || lists.iter().map(|list| list.der());
        let unusable = |error: VerifierBuilderError| {
            crate::Error::caused(crate::ErrorKind::InvalidInput, "unusable CA", error)
        };
        // A CA that has no list has revoked nothing.
        let servers = WebPkiServerVerifier::builder_with_provider(roots.clone(), provider())
            .with_crls(encoded())
            .allow_unknown_revocation_status();
        let clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider())
            .with_crls(encoded())
            .allow_unknown_revocation_status();
        Ok(Self {
            servers: servers.build().map_err(unusable)?,
            clients: clients.build().map_err(unusable)?,
        })
    }
}

/// The verdict of the first of `verifiers` that has the right revocation list for a certificate.
///
/// webpki takes the first list that names the certificate's issuer, and fails if that CA has not signed
/// it. A CA that replaces another often has the same name. Each verifier therefore lacks one more of
/// such CAs' lists, from the newest on. With no such CAs there is only one.
fn first_verdict<T>(
    verifiers: &[Verifiers],
    verify: impl Fn(&Verifiers) -> Result<T, Error>,
) -> Result<T, Error> {
    use CertificateError::{BadSignature, UnsupportedSignatureAlgorithmForPublicKeyContext};
    let (last, earlier) = verifiers.split_last().expect("there is at least one");
    for verifiers in earlier {
        match verify(verifiers) {
            // The certificate does not match the namesake either, and webpki may report that.
            Err(
                Error::InvalidCertRevocationList(_)
                | Error::InvalidCertificate(
                    BadSignature | UnsupportedSignatureAlgorithmForPublicKeyContext { .. },
                ),
            ) => {}
            verdict => return verdict,
        }
    }
    verify(last)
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

fn is_wrong_name(error: &Error) -> bool {
    use CertificateError::{NotValidForName, NotValidForNameContext};
    matches!(error, Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }))
}

/// Replaces webpki's complaint when the real trouble is that the peer uses a cluster key.
fn refine(error: Error, certificate: &CertificateDer<'_>) -> Error {
    if looks_derived(certificate) { Mismatch::ExpectedCaCertificate.into() } else { error }
}

impl ServerCertVerifier for ServerCheck {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let (roots, verifiers) = match &*self.trust {
            Trust::Keys(keys) => {
                return member(keys, leaf).map(|_| ServerCertVerified::assertion());
            }
            Trust::Authorities { roots, verifiers, .. } => (roots, verifiers),
        };
        let verified = first_verdict(verifiers, |it| {
            it.servers.verify_server_cert(leaf, intermediates, name, ocsp, now)
        });
        let verified = verified.map_err(|error| refine(error, leaf));
        let is_only_the_name = verified.as_ref().err().is_none_or(is_wrong_name);
        let Some(uri) = self.uri.as_ref().filter(|_| is_only_the_name) else { return verified };
        // rustls looks at the name last. The chain is checked again so as not to depend on that.
        let parsed = ParsedCertificate::try_from(leaf)?;
        verify_server_cert_signed_by_trust_anchor(
            &parsed,
            roots,
            intermediates,
            now,
            ALGORITHMS.all,
        )?;
        let identity = Identity::named(leaf).map_err(|_| CertificateError::BadEncoding)?;
        if identity.has_name(uri) {
            return Ok(ServerCertVerified::assertion());
        }
        Err(Mismatch::NotValidForName { expected: uri.clone(), has: identity.names().to_vec() }
            .into())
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
            Self::Authorities { verifiers, .. } => first_verdict(verifiers, |it| {
                it.clients.verify_client_cert(leaf, intermediates, now)
            })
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
