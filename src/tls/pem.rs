//! Loads PEM certificates and keys, and names the usual mix-ups.

use rustls::{
    RootCertStore,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};
use zeroize::Zeroizing;

use super::{derive, file, key::PREFIX};
use crate::{Error, Result};

const ORDER: &str = "the order is certificate, private key, CA";
// The parser's own errors quote the input, which may be a private key.
const DAMAGED: &str = "is damaged PEM; copy it again, with its line breaks";

/// PEM text, and what errors call it.
pub(super) struct Input {
    name: String,
    text: Zeroizing<String>,
}

impl Input {
    pub(super) fn new(name: impl Into<String>, bytes: &[u8]) -> Result<Self> {
        let name = name.into();
        match file::decode(bytes) {
            Ok(text) => Ok(Self { name, text }),
            Err(_) => Err(Error::invalid(format!(
                "{name} is not PEM text; convert DER or PKCS #12 to PEM with openssl"
            ))),
        }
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

    fn lacks(&self, wanted: &str) -> Error {
        let found = [
            (PREFIX, "a cluster key, which is used alone".to_owned()),
            ("CERTIFICATE REQUEST-----", "a signing request; have the CA sign it".to_owned()),
            ("OPENSSH PRIVATE KEY-----", "an SSH key; make a key with openssl".to_owned()),
            ("PRIVATE KEY-----", format!("a private key; {ORDER}")),
            ("BEGIN CERTIFICATE-----", format!("a certificate; {ORDER}")),
        ];
        match found.iter().find(|(marker, _)| self.text.contains(marker)) {
            Some((_, found)) => self.error(format!("holds no {wanted}, but {found}")),
            None if self.text.trim().is_empty() => {
                self.error(format!("is empty; it must hold a PEM {wanted}"))
            }
            None => self.error(format!("holds no PEM {wanted}; expected a \"-----BEGIN\" block")),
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
    let signer = provider.key_provider.load_private_key(private).map_err(|_| {
        key.error("is damaged or unsupported; use ECDSA, Ed25519, or RSA of at least 2048 bits")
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
