//! A CA for tests, and the certificates and revocation lists that it issues.
#![allow(missing_docs, missing_debug_implementations)]

use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer, DnType,
    IsCa, KeyIdMethod, KeyPair, RevokedCertParams, SanType, date_time_ymd,
};
use tensorduct::Credentials;

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A node's certificate and private key, in PEM.
pub struct Issued {
    pub cert: String,
    pub key: String,
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// Each of `names` is a host name or a URI. It is valid `until` that year.
    pub fn issue_until(&self, names: &[&str], serial: u64, until: i32) -> Issued {
        let name = |&name: &&str| match name.contains("://") {
            true => SanType::URI(name.try_into().unwrap()),
            false => SanType::DnsName(name.try_into().unwrap()),
        };
        let mut params = CertificateParams::default();
        params.subject_alt_names = names.iter().map(name).collect();
        params.serial_number = Some(serial.into());
        params.not_after = date_time_ymd(until, 1, 1);
        let key = KeyPair::generate().unwrap();
        Issued { cert: params.signed_by(&key, &self.0).unwrap().pem(), key: key.serialize_pem() }
    }

    pub fn issue(&self, name: &str, serial: u64) -> Issued {
        self.issue_until(&[name], serial, 4000)
    }

    /// Credentials that trust this CA alone.
    pub fn node(&self, name: &str, serial: u64) -> Credentials {
        self.issue(name, serial).trusting(&[self])
    }

    /// The list of this `number`, which revokes `serials`.
    pub fn revoke(&self, number: u64, serials: &[u64]) -> rcgen::CertificateRevocationList {
        let revoked = |&serial: &u64| RevokedCertParams {
            serial_number: serial.into(),
            revocation_time: date_time_ymd(2020, 1, 1),
            reason_code: None,
            invalidity_date: None,
        };
        let params = CertificateRevocationListParams {
            this_update: date_time_ymd(2020, 1, 1),
            next_update: date_time_ymd(2021, 1, 1),
            crl_number: number.into(),
            issuing_distribution_point: None,
            revoked_certs: serials.iter().map(revoked).collect(),
            key_identifier_method: KeyIdMethod::Sha256,
        };
        params.signed_by(&self.0).unwrap()
    }
}

impl Issued {
    pub fn trusting(&self, authorities: &[&Authority]) -> Credentials {
        let roots: String = authorities.iter().map(|authority| authority.pem()).collect();
        Credentials::from_pem(&self.cert, &self.key, roots).unwrap()
    }
}
