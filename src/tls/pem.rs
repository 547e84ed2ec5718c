//! Loads PEM certificates and keys, and names the usual mix-ups.

use rustls::{
    RootCertStore,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};
use x509_parser::{
    asn1_rs::Sequence,
    oid_registry::{OID_KEY_TYPE_DSA, OID_PKCS1_RSASSAPSS, OID_SIG_ED448},
    prelude::{AlgorithmIdentifier, FromDer, X509Error},
};
use zeroize::Zeroizing;

use super::{derive, file};
use crate::{Error, Result, secrets::CLUSTER_KEY_PREFIX};

const ORDER: &str = "the order is certificate, private key, CA";
// The parser's own errors quote the input, which may be a private key.
const DAMAGED: &str = "is damaged PEM; copy it again, with its line breaks";
const NOT_TEXT: &str = "is not PEM text; convert DER or PKCS #12 to PEM with openssl";
/// OpenSSL's own kind of certificate, with settings that may say that it is *not* to be trusted.
const TRUSTED: &str = "BEGIN TRUSTED CERTIFICATE";
const UNTRUST: &str = "a TRUSTED CERTIFICATE, whose trust settings would be ignored; make a plain one of it with \
                       `openssl x509 -in OLD -out NEW`";

/// PEM text, and what errors call it.
pub(super) struct Input {
    name: String,
    text: Zeroizing<String>,
}

impl Input {
    pub(super) fn new(name: impl Into<String>, bytes: &[u8]) -> Result<Self> {
        let name = name.into();
        let Ok(saved) = file::decode(bytes) else {
            return Err(Error::invalid(format!("{name} {NOT_TEXT}")));
        };
        // YAML and mail indent PEM, and joining files leaves byte order marks inside. There is room
        // for all of it, because growing would leave a copy of a secret in freed memory.
        let mut text = Zeroizing::new(String::with_capacity(saved.len() + 1));
        for line in saved.lines() {
            text.extend([line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}'), "\n"]);
        }
        Ok(Self { name, text })
    }

    pub(super) fn roots(&self) -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        for certificate in self.certificates()? {
            roots
                .add(certificate)
                .map_err(|error| self.error(format!("holds an unusable certificate ({error})")))?;
        }
        Ok(roots)
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn revocation_lists(&self) -> Result<Vec<CertificateRevocationListDer<'static>>> {
        CertificateRevocationListDer::pem_slice_iter(self.text.as_bytes())
            .collect::<Result<_, _>>()
            .map_err(|_| self.error(DAMAGED))
    }

    /// At least one certificate.
    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>> {
        let certificates: Vec<_> = CertificateDer::pem_slice_iter(self.text.as_bytes())
            .collect::<Result<_, _>>()
            .map_err(|_| self.error(DAMAGED))?;
        if certificates.is_empty() {
            return Err(self.lacks("certificate"));
        }
        Ok(certificates)
    }

    fn private_key(&self) -> Result<PrivateKeyDer<'static>> {
        if self.text.contains("BEGIN ENCRYPTED") || self.text.contains("Proc-Type: 4,ENCRYPTED") {
            return Err(self.error("is encrypted; decrypt it with `openssl pkey -in OLD -out NEW`"));
        }
        match PrivateKeyDer::pem_slice_iter(self.text.as_bytes()).next() {
            Some(key) => key.map_err(|_| self.error(DAMAGED)),
            None => Err(self.lacks("private key")),
        }
    }

    /// Says what the text holds, given that the parser found no `wanted` in it.
    fn lacks(&self, wanted: &str) -> Error {
        let private_key = format!("a private key; {ORDER}");
        let certificate = format!("a certificate; {ORDER}");
        let kinds = [
            (CLUSTER_KEY_PREFIX, "a cluster key, which is used alone"),
            (TRUSTED, if wanted == "certificate" { UNTRUST } else { &certificate }),
            ("BEGIN X509 CERTIFICATE", "an old label; remove X509 from its BEGIN and END lines"),
            ("CERTIFICATE REQUEST-----", "a signing request; have the CA sign it"),
            (
                "BEGIN PKCS7",
                "a PKCS #7 bundle; convert it with `openssl pkcs7 -print_certs -in OLD -out NEW`",
            ),
            ("OPENSSH PRIVATE KEY-----", "an SSH key; make a key with openssl"),
            ("DSA PRIVATE KEY-----", "a DSA key, which TLS 1.3 cannot use; make an ECDSA key"),
            ("PRIVATE KEY-----", &private_key),
            ("BEGIN CERTIFICATE-----", &certificate),
            ("PUBLIC KEY-----", "a public key alone"),
            ("BEGIN X509 CRL", "a revocation list"),
            // "-----BEGIN" in base64, as a Kubernetes Secret holds it.
            ("LS0tLS1CRUdJT", "PEM inside base64; decode it with `base64 -d`"),
        ];
        let mut found =
            kinds.iter().filter(|(marker, _)| self.text.contains(marker)).map(|(_, found)| found);
        // It is there, but the parser did not see it, as when its line breaks became spaces or `\n`.
        if found.clone().any(|found| found.starts_with(&format!("a {wanted};"))) {
            return self.error(DAMAGED);
        }
        match found.next() {
            Some(found) => self.error(format!("holds no {wanted}, but {found}")),
            None if self.text.contains(char::REPLACEMENT_CHARACTER) => self.error(NOT_TEXT),
            None if self.text.trim().is_empty() => {
                self.error(format!("is empty; it must hold a PEM {wanted}"))
            }
            None => self.error(format!(
                "holds no PEM {wanted}; expected a \"-----BEGIN {}-----\" line",
                wanted.to_uppercase()
            )),
        }
    }

    fn error(&self, what: impl AsRef<str>) -> Error {
        Error::invalid(format!("{} {}", self.name, what.as_ref()))
    }
}

/// Pairs a chain with its private key, and derives from that key the root of other secrets.
pub(super) fn certified_key(
    chain: &Input,
    key: &Input,
    ca: &Input,
    provider: &CryptoProvider,
) -> Result<(CertifiedKey, Zeroizing<[u8; 32]>)> {
    let certificates = chain.certificates()?;
    let private = key.private_key()?;
    let secret = derive::hkdf(private.secret_der(), &[b"private key"]);
    let problem =
        unsupported_kind(&private).unwrap_or("damaged, or of a kind or size that is not supported");
    let signer = provider.key_provider.load_private_key(private).map_err(|_| {
        key.error(format!(
            "is {problem}; use ECDSA on P-256, P-384 or P-521, Ed25519, or a key of 2048 to 8192 bits from \
             `openssl genpkey -algorithm RSA`"
        ))
    })?;
    let check = |certificate: &CertificateDer<'static>| {
        CertifiedKey::new(vec![certificate.clone()], signer.clone()).keys_match()
    };
    match check(&certificates[0]) {
        Ok(()) => Ok((CertifiedKey::new(certificates, signer), secret)),
        Err(rustls::Error::InconsistentKeys(_)) => {
            let holds_match = |list: &[_]| list.iter().any(|other| check(other).is_ok());
            let fix = if holds_match(&certificates) {
                "put this node's own certificate first in the chain".to_owned()
            } else if ca.certificates().is_ok_and(|list| holds_match(&list)) {
                format!("it matches {}; {ORDER}", ca.name)
            } else if chain.text.contains(TRUSTED) {
                format!("that holds {UNTRUST}")
            } else {
                "use the key that the certificate was issued for".to_owned()
            };
            Err(key.error(format!("does not match {}; {fix}", chain.name)))
        }
        Err(error) => Err(chain.error(format!(
            "is unusable ({error}); it must be X.509 version 3, with a subjectAltName"
        ))),
    }
}

/// Names the kind of a key that OpenSSL makes and rustls cannot sign with.
fn unsupported_kind(key: &PrivateKeyDer) -> Option<&'static str> {
    // PKCS #8 starts with a version and the algorithm (RFC 5208, section 5).
    let (_, info) = Sequence::from_der(key.secret_der()).ok()?;
    let (after_version, _) = u8::from_der(&info.content).ok()?;
    let (_, kind) = <AlgorithmIdentifier as FromDer<X509Error>>::from_der(after_version).ok()?;
    let kinds = [
        (OID_PKCS1_RSASSAPSS, "an RSA-PSS key, which is not supported"),
        (OID_SIG_ED448, "an Ed448 key, which is not supported"),
        (OID_KEY_TYPE_DSA, "a DSA key, which is not supported"),
    ];
    kinds.into_iter().find(|(oid, _)| *oid == kind.algorithm).map(|(_, name)| name)
}
