//! Everything that is derived from a secret. docs/security.md specifies it, and changing it
//! would split a cluster of mixed versions.

use aws_lc_rs::{
    digest::{SHA256, digest},
    hkdf::{HKDF_SHA256, Salt},
};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, PublicKeyData};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use zeroize::Zeroizing;

use crate::{Error, ErrorKind, Result};

const SALT: &[u8] = b"tensorduct v1";

/// The common name of a derived certificate. It picks an error message and proves nothing.
pub(super) const COMMON_NAME: &str = "tensorduct cluster key";

/// The PKCS #8 encoding of an Ed25519 key, up to its seed (RFC 8410, section 7).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// HKDF-SHA-256, with the parts of `info` joined.
pub(super) fn hkdf(secret: &[u8], info: &[&[u8]]) -> Zeroizing<[u8; 32]> {
    let mut output = Zeroizing::new([0; 32]);
    Salt::new(HKDF_SHA256, SALT)
        .extract(secret)
        .expand(info, HKDF_SHA256)
        .and_then(|material| material.fill(&mut *output))
        .expect("the output is one SHA-256 block long");
    output
}

/// The public key of a cluster key, as a DER `SubjectPublicKeyInfo`.
pub(super) fn public_key(secret: &[u8; 32]) -> Result<Vec<u8>> {
    Ok(key_pair(secret)?.subject_public_key_info())
}

/// The short name of a DER `SubjectPublicKeyInfo`.
pub(super) fn fingerprint(public_key: &[u8]) -> String {
    hex::encode(&digest(&SHA256, public_key).as_ref()[..8])
}

/// The self-signed certificate of a cluster key, and its private key.
pub(super) fn certificate(
    secret: &[u8; 32],
) -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>)> {
    let key = key_pair(secret)?;
    let mut params = CertificateParams::default();
    params.serial_number = Some(1.into());
    params.not_before = rcgen::date_time_ymd(2000, 1, 1);
    params.not_after = rcgen::date_time_ymd(9999, 1, 1);
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, COMMON_NAME);
    let certificate = params.self_signed(&*key).map_err(failed)?;
    Ok((certificate.into(), PrivatePkcs8KeyDer::from(key.serialize_der()).into()))
}

fn key_pair(secret: &[u8; 32]) -> Result<Zeroizing<KeyPair>> {
    let seed = hkdf(secret, &[b"ed25519 seed"]);
    let pkcs8 = Zeroizing::new([PKCS8_PREFIX, &*seed].concat());
    KeyPair::from_pkcs8_der_and_sign_algo(&pkcs8.as_slice().into(), &rcgen::PKCS_ED25519)
        .map(Zeroizing::new)
        .map_err(failed)
}

fn failed(error: rcgen::Error) -> Error {
    Error::caused(ErrorKind::Io, "cannot derive a certificate from the cluster key", error)
}
