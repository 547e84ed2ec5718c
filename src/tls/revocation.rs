//! Reads certificate revocation lists.

use rustls::pki_types::CertificateRevocationListDer;
use x509_parser::prelude::{CertificateRevocationList, FromDer};

use super::pem;
use crate::{Error, Result};

/// The certificates that one CA had withdrawn at one time.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct RevocationList {
    der: CertificateRevocationListDer<'static>,
    /// The contents of its issuer's name, as a trust anchor has its own.
    issuer: Vec<u8>,
    issued: i64,
    /// Its CRL number, in bytes from the most significant, after their count.
    number: (usize, Vec<u8>),
}

impl RevocationList {
    /// One list in DER, or at least one in PEM. `name` is what errors call the input.
    pub(super) fn read(name: &str, bytes: &[u8]) -> Result<Vec<Self>> {
        if CertificateRevocationList::from_der(bytes).is_ok_and(|(rest, _)| rest.is_empty()) {
            return Ok(vec![Self::new(name, bytes.to_vec().into())?]);
        }
        let input = pem::Input::new(name, bytes)?;
        let lists = Self::all_in(&input)?;
        if lists.is_empty() {
            return Err(Error::invalid(format!(
                "{name} holds no revocation list; expected a \"-----BEGIN X509 CRL-----\" line, \
                 or DER"
            )));
        }
        Ok(lists)
    }

    /// Those among whatever else `input` holds.
    pub(super) fn all_in(input: &pem::Input) -> Result<Vec<Self>> {
        input.revocation_lists()?.into_iter().map(|der| Self::new(input.name(), der)).collect()
    }

    pub(super) fn der(&self) -> CertificateRevocationListDer<'static> {
        self.der.clone()
    }

    pub(super) fn names_as_issuer(&self, subject: &[u8]) -> bool {
        self.issuer == subject
    }

    /// Greater for the newer of one CA's lists.
    pub(super) fn age_order(&self) -> (i64, (usize, Vec<u8>)) {
        (self.issued, self.number.clone())
    }

    fn new(name: &str, der: CertificateRevocationListDer<'static>) -> Result<Self> {
        let (_, list) = CertificateRevocationList::from_der(&der)
            .map_err(|_| Error::invalid(format!("{name} holds a damaged revocation list")))?;
        let usable = webpki::BorrowedCertRevocationList::from_der(&der).map_err(|error| {
            Error::invalid(format!(
                "{name} holds a revocation list that cannot be used ({error}); it must be a whole \
                 list of version 2, which OpenSSL writes if its configuration names a crlnumber file"
            ))
        })?;
        let number = list.crl_number().map(|number| number.to_bytes_be()).unwrap_or_default();
        let issued = list.last_update().timestamp();
        let issuer = webpki::CertRevocationList::from(usable).issuer().to_vec();
        Ok(Self { issuer, issued, number: (number.len(), number), der })
    }
}
