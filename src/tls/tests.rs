//! Handshakes in memory, between every kind of good and bad credentials.

use std::{fs, sync::Arc, time::Duration};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, date_time_ymd,
};
use rustls::{
    CipherSuite, ClientConfig, HandshakeKind, ServerConfig, SignatureScheme,
    client::ResolvesClientCert,
    pki_types::UnixTime,
    quic::{ClientConnection, Connection, ServerConnection, Space, Version},
    sign::{CertifiedKey, SingleCertAndKey},
    time_provider::TimeProvider,
};

use super::*;
use crate::ErrorKind;

#[derive(Debug)]
struct Failure {
    by_server: bool,
    alert: u8,
    detail: String,
}

fn handshake(client: ClientConfig, server: ServerConfig) -> Result<[Connection; 2], Failure> {
    let name = "node.example".try_into().unwrap();
    let mut ends: [Connection; 2] = [
        ClientConnection::new(Arc::new(client), Version::V1, name, vec![]).unwrap().into(),
        ServerConnection::new(Arc::new(server), Version::V1, vec![]).unwrap().into(),
    ];
    let mut spaces = [Space::Initial; 2];
    for from in [0, 1, 0, 1] {
        loop {
            let mut flight = Vec::new();
            let space = spaces[from];
            if ends[from].write_hs(&mut flight).is_some() {
                spaces[from] = Space::Handshake;
            } else if flight.is_empty() {
                break;
            }
            let to = &mut ends[1 - from];
            if let Err(error) = to.read_hs_in_space(&flight, space) {
                let alert = to.alert().unwrap().into();
                return Err(Failure { by_server: from == 0, alert, detail: error.to_string() });
            }
        }
    }
    assert!(ends.iter().all(|end| !end.is_handshaking()));
    Ok(ends)
}

/// The server as the client sees it, and the client as the server sees it.
fn connect(client: &Credentials, server: &Credentials) -> Result<[Identity; 2], Failure> {
    let [a, b] = handshake(
        client.material().client_config().unwrap(),
        server.material().server_config().unwrap(),
    )?;
    Ok([(client, a), (server, b)]
        .map(|(own, end)| own.material().identify(end.peer_certificates().unwrap()).unwrap()))
}

#[track_caller]
fn assert_refused(client: &Credentials, server: &Credentials, hints: [&str; 2]) {
    let Failure { by_server, alert, detail } = connect(client, server).unwrap_err();
    for (own, by_peer, hint) in [(client, by_server, hints[0]), (server, !by_server, hints[1])] {
        let error = own.material().explain_failure(alert, &detail, by_peer);
        assert_eq!(error.kind(), ErrorKind::Authentication);
        assert!(error.to_string().contains(hint), "{error}");
    }
}

fn member() -> Credentials {
    Credentials::from_key(ClusterKey::generate().unwrap())
}

struct Ca(CertifiedIssuer<'static, KeyPair>);

impl Ca {
    fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn issue(&self, names: &[&str], edit: impl Fn(&mut CertificateParams)) -> (String, String) {
        let names: Vec<String> = names.iter().map(|name| name.to_string()).collect();
        let mut params = CertificateParams::new(names).unwrap();
        edit(&mut params);
        let key = KeyPair::generate().unwrap();
        (params.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem())
    }

    fn node(&self, names: &[&str], edit: impl Fn(&mut CertificateParams)) -> Credentials {
        let (certificate, key) = self.issue(names, edit);
        Credentials::from_pem(certificate, key, self.0.pem()).unwrap()
    }
}

const NODE: &[&str] = &["node.example"];

#[test]
fn a_cluster_key_works_at_any_time_with_a_full_aes_128_handshake() {
    #[derive(Debug)]
    struct Clock(u64);
    impl TimeProvider for Clock {
        fn current_time(&self) -> Option<UnixTime> {
            Some(UnixTime::since_unix_epoch(Duration::from_secs(self.0)))
        }
    }
    let own = member();
    let (mut client, mut server) =
        (own.material().client_config().unwrap(), own.material().server_config().unwrap());
    for seconds in [0, 1, 1 << 40] {
        client.time_provider = Arc::new(Clock(seconds));
        server.time_provider = Arc::new(Clock(seconds));
        for end in handshake(client.clone(), server.clone()).unwrap() {
            let suite = end.negotiated_cipher_suite().unwrap().suite();
            assert_eq!(suite, CipherSuite::TLS13_AES_128_GCM_SHA256);
            assert_eq!(end.alpn_protocol(), Some(&b"tensorduct"[..]));
            assert_eq!(end.handshake_kind(), Some(HandshakeKind::Full));
        }
    }
}

#[test]
fn neighbouring_steps_of_a_rotation_connect_and_others_say_why_not() {
    let directory = tempfile::tempdir().unwrap();
    let [(old, old_line), (new, new_line)] = ["old", "new"].map(|name| {
        let (key, path) = (ClusterKey::generate().unwrap(), directory.path().join(name));
        key.save(&path).unwrap();
        (key, fs::read_to_string(path).unwrap())
    });
    let steps = [old_line.clone(), old_line.clone() + &new_line, new_line.clone() + &old_line];
    let [before, trusting, presenting] = steps.map(|text| {
        fs::write(directory.path().join("keys"), text).unwrap();
        Credentials::from_key_file(directory.path().join("keys")).unwrap()
    });
    let after = Credentials::from_key(new.clone());
    for (a, b) in [(&before, &trusting), (&trusting, &presenting), (&presenting, &after)] {
        assert!(connect(a, b).is_ok() && connect(b, a).is_ok());
    }
    let [server, client] = connect(&trusting, &presenting).unwrap();
    assert_eq!(server.key_fingerprint(), Some(new.fingerprint()));
    assert_eq!(client.to_string(), format!("cluster key {}", old.fingerprint()));
    assert!(client.names().is_empty());

    assert_refused(&before, &after, ["different cluster key"; 2]);
    let ours = format!("this end's key {}", old.fingerprint());
    assert_refused(&trusting, &after, [&ours, &format!("presents {}", old.fingerprint())]);
}

#[test]
fn certificates_prove_names_in_both_directions() {
    let ca = Ca::new("ca");
    let client = ca.node(&["Worker.example", "10.0.0.1", "::1", "bad\nname", "*.pool"], |_| ());
    let [server, seen] = connect(&client, &ca.node(NODE, |_| ())).unwrap();
    assert_eq!(server.to_string(), "node.example");
    assert_eq!(seen.names(), ["worker.example", "10.0.0.1", "::1", "*.pool"]);
    assert!(seen.has_name("WORKER.example.") && seen.has_name("0::1") && !seen.has_name("a.pool"));
    assert_eq!(seen.key_fingerprint(), None);
    let [_, unnamed] = connect(&ca.node(&[], |_| ()), &ca.node(NODE, |_| ())).unwrap();
    assert_eq!(unnamed.name(), None);
    assert!(client.trust(ClusterKey::generate().unwrap()).is_err());
}

#[test]
fn each_bad_certificate_is_explained_to_both_ends_in_both_roles() {
    let ca = Ca::new("ca");
    let good = ca.node(NODE, |_| ());
    let foreign = |name| {
        let (certificate, key) = Ca::new(name).issue(NODE, |_| ());
        Credentials::from_pem(certificate, key, ca.0.pem()).unwrap()
    };
    let signing = ExtendedKeyUsagePurpose::CodeSigning;
    for (bad, hint) in [
        (foreign("other"), "is from an unknown CA"),
        (foreign("ca"), "has a bad signature"),
        (ca.node(NODE, |p| p.not_after = date_time_ymd(2001, 1, 1)), "has expired"),
        (ca.node(NODE, |p| p.not_before = date_time_ymd(4000, 1, 1)), "is not yet valid"),
        (ca.node(NODE, |p| p.extended_key_usages = vec![signing.clone()]), "is not allowed"),
        (ca.node(NODE, |p| p.is_ca = IsCa::Ca(BasicConstraints::Unconstrained)), "is a CA's"),
    ] {
        let [own, other] = ["this end", "the peer"].map(|e| format!("{e}'s certificate {hint}"));
        assert_refused(&bad, &good, [&own, &other]);
        assert_refused(&good, &bad, [&other, &own]);
    }
    assert_refused(&good, &ca.node(&["other.example"], |_| ()), ["has the wrong name"; 2]);

    let (own, other) = ("this end uses a cluster key", "the peer uses a cluster key");
    assert_refused(&member(), &good, [own, other]);
    assert_refused(&good, &member(), [other, own]);
}

#[test]
fn a_certificate_is_useless_without_its_private_key() {
    let certified =
        |own: &Credentials| own.material().resolver().unwrap().resolve(&[], &[]).unwrap();
    let ca = Ca::new("ca");
    for (own, other) in [(member(), member()), (ca.node(NODE, |_| ()), ca.node(NODE, |_| ()))] {
        let copied = CertifiedKey::new(certified(&own).cert.clone(), certified(&other).key.clone());
        let copied = Arc::new(SingleCertAndKey::from(copied));
        let (client, server) =
            (own.material().client_config().unwrap(), own.material().server_config().unwrap());
        let (mut bad_client, mut bad_server) = (client.clone(), server.clone());
        bad_client.client_auth_cert_resolver = copied.clone();
        bad_server.cert_resolver = copied;
        for result in [handshake(bad_client, server), handshake(client, bad_server)] {
            assert!(result.unwrap_err().detail.contains("BadSignature"));
        }
    }
}

#[test]
fn anonymous_clients_and_other_protocols_are_refused() {
    #[derive(Debug)]
    struct Anonymous;
    impl ResolvesClientCert for Anonymous {
        fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
            None
        }
        fn has_certs(&self) -> bool {
            false
        }
    }
    for own in [member(), Ca::new("ca").node(NODE, |_| ())] {
        let [mut anonymous, mut web] = [(); 2].map(|()| own.material().client_config().unwrap());
        anonymous.client_auth_cert_resolver = Arc::new(Anonymous);
        web.alpn_protocols = vec![b"h3".to_vec()];
        for (client, hint) in [(anonymous, "no client certificate"), (web, "not a tensorduct")] {
            let failure = handshake(client, own.material().server_config().unwrap()).unwrap_err();
            let error = own.material().explain_failure(failure.alert, &failure.detail, false);
            assert!(error.to_string().contains(hint), "{error}");
            // The kind that dialling does not retry.
            assert_eq!(error.kind(), crate::ErrorKind::Authentication);
        }
    }
}

#[test]
fn a_reason_from_the_peer_stays_one_short_line() {
    let error = member().material().explain_failure(255, &"é\n".repeat(5000), true).to_string();
    assert!(error.len() < 1000 && !error.contains('\n'));
}

/// PKCS #8 that names the algorithm, and has an empty key.
const RSA_PSS_WITHOUT_NUMBERS: &str =
    "-----BEGIN PRIVATE KEY-----\nMBICAQAwCwYJKoZIhvcNAQEKBAA=\n-----END PRIVATE KEY-----\n";

#[test]
fn mixed_up_pem_files_are_named_and_never_quoted() {
    let authority = Ca::new("ca");
    let ca = &authority.0.pem()[..];
    let ((cert, key), (_, other)) = (authority.issue(NODE, |_| ()), authority.issue(NODE, |_| ()));
    let (cert, key) = (&cert[..], &key[..]);
    let directory = tempfile::tempdir().unwrap();
    let [a, b, c] = ["a", "b", "c"].map(|name| directory.path().join(name));
    let load = |texts: [&str; 3]| {
        [&a, &b, &c].iter().zip(texts).for_each(|(path, text)| fs::write(path, text).unwrap());
        Credentials::from_pem_files(&a, &b, &c)
    };
    for (texts, hint) in [
        ([key, cert, ca], "no certificate, but a private key"),
        ([cert, ca, key], "no private key, but a certificate"),
        ([ca, key, cert], "it matches the CA file"),
        ([&format!("{ca}{cert}"), key, ca], "own certificate first"),
        ([cert, &other, ca], "does not match"),
        ([cert, &key.replace("PRIVATE", "ENCRYPTED PRIVATE"), ca], "is encrypted"),
        ([cert, &key[..100], ca], "damaged"),
        ([cert, key, "\n"], "is empty"),
        ([&cert.replace('\n', " "), key, ca], "damaged"),
        ([cert, &key.replace('\n', "\\n"), ca], "damaged"),
        ([&format!("cert: {cert}"), key, ca], "damaged"),
        ([cert, key, &ca.replace("CERTIFICATE", "TRUSTED CERTIFICATE")], "openssl x509 -in"),
        ([&(cert.replace("CERTIFICATE", "TRUSTED CERTIFICATE") + ca), key, ca], "openssl x509 -in"),
        ([cert, key, &ca.replace("CERTIFICATE", "PKCS7")], "openssl pkcs7"),
        ([cert, key, "LS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0t"], "base64 -d"),
        ([cert, &key.replace("PRIVATE", "PUBLIC"), ca], "a public key"),
        ([cert, RSA_PSS_WITHOUT_NUMBERS, ca], "an RSA-PSS key"),
    ] {
        let error = load(texts).unwrap_err().to_string();
        assert!(error.contains(hint) && !error.contains(&key[30..50]), "{error}");
    }
    let indented = |pem: &str| format!("pem: |\n{pem}").replace('\n', "\n \t  ");
    load([&indented(cert), &indented(key), &indented(ca)]).unwrap();
    let both = format!("\u{feff}{cert}{key}").replace('\n', "\r\n");
    let shown = format!("{:?}", load([&both, &both, ca]).unwrap());
    assert!(shown.contains("node.example") && shown.len() < 120, "{shown}");
}

#[test]
fn derived_secrets_depend_only_on_the_presented_key_label_and_context() {
    let ca = Ca::new("ca");
    let (certificate, key) = ca.issue(NODE, |_| ());
    let load = || Credentials::from_pem(&certificate, &key, ca.0.pem()).unwrap();
    let own = member();
    let rotating = own.clone().trust(ClusterKey::generate().unwrap()).unwrap();
    for (own, same, other) in [(own, rotating, member()), (load(), load(), ca.node(NODE, |_| ()))] {
        let secret = own.material().derive_secret("ab", b"c");
        assert_eq!(secret, same.material().derive_secret("ab", b"c"));
        assert_ne!(secret, other.material().derive_secret("ab", b"c"));
        assert_ne!(secret, own.material().derive_secret("a", b"bc"));
        assert_ne!(secret, own.material().derive_secret("ab", b"d"));
    }
}
