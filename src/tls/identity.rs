//! Who a peer proved to be.

use std::{fmt, net::IpAddr, sync::Arc};

use rustls::pki_types::DnsName;
use yasna::{ASN1Result, Tag, models::TaggedDerValue};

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
    /// The certificate's DNS and IP subject alternative names, in its order and in lower case.
    /// Empty under a cluster key.
    pub fn names(&self) -> &[String] {
        &self.0.names
    }

    /// The first of [`names`](Self::names).
    pub fn name(&self) -> Option<&str> {
        self.0.names.first().map(String::as_str)
    }

    /// Whether `name` is one of [`names`](Self::names), ignoring case, a final dot and the
    /// spelling of an IP address. A wildcard in the certificate matches only itself.
    pub fn has_name(&self, name: &str) -> bool {
        let name = match name.parse::<IpAddr>() {
            Ok(ip) => ip.to_string(),
            Err(_) => name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase(),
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
    pub(super) fn named(certificate: &[u8]) -> ASN1Result<Self> {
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

/// Walks to the subjectAltName extension (RFC 5280, sections 4.1 and 4.2.1.6), because webpki
/// lists DNS names but not IP addresses.
fn alternative_names(certificate: &[u8]) -> ASN1Result<Vec<String>> {
    const SUBJECT_ALT_NAME: &[u8] = &[0x55, 0x1d, 0x11];
    let parts = elements(certificate)?;
    let Some(signed) = parts.first() else { return Ok(Vec::new()) };
    let Some(extensions) = fields(signed)?.into_iter().find(|f| f.tag() == Tag::context(3)) else {
        return Ok(Vec::new());
    };
    for extension in elements(extensions.value())? {
        if let [id, .., value] = &fields(&extension)?[..]
            && id.value() == SUBJECT_ALT_NAME
        {
            return Ok(fields(value.value())?.iter().filter_map(general_name).collect());
        }
    }
    Ok(Vec::new())
}

fn general_name(name: &TaggedDerValue) -> Option<String> {
    let bytes = name.value();
    if name.tag() == Tag::context(2) {
        let name = std::str::from_utf8(bytes).ok()?;
        // Keeps out control characters, and DNS names that would pass for IP addresses.
        DnsName::try_from(name.strip_prefix("*.").unwrap_or(name)).ok()?;
        Some(name.to_ascii_lowercase())
    } else if name.tag() == Tag::context(7) {
        let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
        Some(v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()?.to_string())
    } else {
        None
    }
}

/// The members of a DER sequence, still encoded.
fn elements(der: &[u8]) -> ASN1Result<Vec<Vec<u8>>> {
    yasna::parse_der(der, |reader| reader.collect_sequence_of(|member| member.read_der()))
}

/// The members of a DER sequence, as tags and contents.
fn fields(der: &[u8]) -> ASN1Result<Vec<TaggedDerValue>> {
    yasna::parse_der(der, |reader| reader.collect_sequence_of(|member| member.read_tagged_der()))
}
