//! Who a peer proved to be.

use std::{fmt, net::IpAddr, sync::Arc};

use rustls::pki_types::DnsName;
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate, X509Error};

use crate::uri;

/// What a peer proved in the handshake: the names in its certificate, or which cluster key it
/// holds. All holders of one cluster key have the same identity.
///
/// Clones are cheap, and the `Display` form is safe to log.
///
/// ```
/// fn is_trainer(identity: &tensorduct::Identity) -> bool {
///     identity.has_name("trainer-0.example")
/// }
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Identity(Arc<Inner>);

#[derive(PartialEq, Eq, Hash)]
struct Inner {
    names: Vec<String>,
    key_fingerprint: Option<String>,
    certificate: Vec<u8>,
}

impl Identity {
    /// The certificate's subject alternative names: its DNS names and IP addresses, in its order and
    /// in lower case, and then its URIs. Empty under a cluster key.
    pub fn names(&self) -> &[String] {
        &self.0.names
    }

    /// The first of [`names`](Self::names).
    pub fn name(&self) -> Option<&str> {
        self.0.names.first().map(String::as_str)
    }

    /// Whether `name` is one of [`names`](Self::names), ignoring case, a final dot and the
    /// spelling of an IP address. A wildcard in the certificate matches only itself. Of a URI, only
    /// the scheme and the host ignore case.
    pub fn has_name(&self, name: &str) -> bool {
        let name = match name.parse::<IpAddr>() {
            Ok(ip) => ip.to_string(),
            Err(_) => uri::canonical(name)
                .unwrap_or_else(|| name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase()),
        };
        self.0.names.contains(&name)
    }

    /// The [fingerprint](crate::ClusterKey::fingerprint) of the cluster key that the peer
    /// presented, or `None` under certificates.
    pub fn key_fingerprint(&self) -> Option<&str> {
        self.0.key_fingerprint.as_deref()
    }

    /// The peer's certificate, in DER. Under a cluster key, only its public key was verified.
    pub fn certificate(&self) -> &[u8] {
        &self.0.certificate
    }

    /// Whether `other` may be the same node, after a rotation of its key or certificate.
    pub(crate) fn is_same_party(&self, other: &Self) -> bool {
        let are_members = self.key_fingerprint().is_some() && other.key_fingerprint().is_some();
        let share_names = !self.names().is_empty() && self.names() == other.names();
        are_members || share_names || self == other
    }

    /// A holder of a cluster key. It could write any name into its certificate, so it has none.
    pub(super) fn member(fingerprint: &str, certificate: &[u8]) -> Self {
        let key_fingerprint = Some(fingerprint.to_owned());
        Self(Arc::new(Inner {
            names: Vec::new(),
            key_fingerprint,
            certificate: certificate.into(),
        }))
    }

    /// A holder of a certificate that a trusted CA issued.
    pub(super) fn named(certificate: &[u8]) -> Result<Self, X509Error> {
        let names = alternative_names(certificate)?;
        Ok(Self(Arc::new(Inner { names, key_fingerprint: None, certificate: certificate.into() })))
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.key_fingerprint(), self.name()) {
            (Some(fingerprint), _) => f.pad(&format!("cluster key {fingerprint}")),
            (None, Some(name)) => f.pad(name),
            (None, None) => f.pad("unnamed certificate"),
        }
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity")
            .field("names", &self.names())
            .field("key_fingerprint", &self.key_fingerprint())
            .finish_non_exhaustive()
    }
}

/// The names in the subjectAltName extension (RFC 5280, section 4.2.1.6).
fn alternative_names(certificate: &[u8]) -> Result<Vec<String>, X509Error> {
    let (_, certificate) = X509Certificate::from_der(certificate)?;
    let extension = certificate.subject_alternative_name()?;
    let all = extension.iter().flat_map(|names| &names.value.general_names);
    let uris = all.clone().filter_map(|name| match name {
        GeneralName::URI(text) => uri::canonical(text),
        _ => None,
    });
    Ok(all.filter_map(host_name).chain(uris).collect())
}

fn host_name(name: &GeneralName) -> Option<String> {
    match *name {
        GeneralName::DNSName(name) => {
            // Keeps out control characters, and DNS names that would pass for IP addresses.
            DnsName::try_from(name.strip_prefix("*.").unwrap_or(name)).ok()?;
            Some(name.to_ascii_lowercase())
        }
        GeneralName::IPAddress(bytes) => {
            let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            Some(v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()?.to_string())
        }
        _ => None,
    }
}
