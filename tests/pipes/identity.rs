//! Who is let in, over real QUIC.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair, date_time_ymd};
use tensorduct::{Address, ClusterKey, Config, Credentials, Endpoint, ErrorKind, Peer, Result};

use crate::common::{fails, ms};

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, name);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn issue(&self, name: &str, until: i32, trusting: &Self) -> Credentials {
        self.issue_for(vec![name.into()], until, trusting)
    }

    fn issue_for(&self, names: Vec<String>, until: i32, trusting: &Self) -> Credentials {
        let mut params = CertificateParams::new(names).unwrap();
        let key = KeyPair::generate().unwrap();
        params.not_after = date_time_ymd(until, 1, 1);
        let cert = params.signed_by(&key, &self.0).unwrap().pem();
        Credentials::from_pem(
            cert.as_bytes(),
            key.serialize_pem().as_bytes(),
            trusting.0.pem().as_bytes(),
        )
        .unwrap()
    }
}

/// How the client sees the server, and the server the client. Retrying would take an hour.
async fn meet(server: &Credentials, client: &Credentials, config: Config) -> Result<(Peer, Peer)> {
    let mut listener = Endpoint::with_config(server.clone(), config)?.listen("127.0.0.1:0").await?;
    let client =
        Endpoint::with_config(client.clone(), Config::default().connect_timeout(ms(3_600_000)))?;
    let near =
        client.connect(Address::from(listener.local_addr()).expect_name("server.test")?).await?;
    Ok((near.peer().clone(), listener.accept().await?.peer().clone()))
}

#[tokio::test]
async fn certificates_prove_each_name_and_the_application_may_refuse_one() {
    let ca = Authority::new("ours");
    let (server, client) = (ca.issue("server.test", 4000, &ca), ca.issue("client.test", 4000, &ca));
    let (far, near) = meet(&server, &client, Config::default()).await.unwrap();
    assert_eq!(
        (far.identity().name(), near.identity().name()),
        (Some("server.test"), Some("client.test"))
    );

    let picky = Config::default().authorize(|peer| peer.has_name("other.test"));
    fails(meet(&server, &client, picky).await, ErrorKind::Refused, &["client.test"]);
}

#[tokio::test]
async fn bad_credentials_fail_at_once_and_say_which() {
    let (ca, other) = (Authority::new("ours"), Authority::new("theirs"));
    let (server, client) = (ca.issue("server.test", 4000, &ca), ca.issue("client.test", 4000, &ca));
    let key = || Credentials::from_key(ClusterKey::generate().unwrap());
    let cases = [
        (key(), key(), "cluster key"),
        (server.clone(), key(), "cluster key"),
        (server.clone(), other.issue("client.test", 4000, &ca), "CA"),
        (other.issue("server.test", 4000, &ca), client.clone(), "CA"),
        (server, ca.issue("client.test", 2001, &ca), "expired"),
        (ca.issue("server.test", 2001, &ca), client.clone(), "expired"),
        (ca.issue("wrong.test", 4000, &ca), client, "name"),
    ];
    for (server, client, word) in cases {
        fails(
            meet(&server, &client, Config::default()).await,
            ErrorKind::Authentication,
            &[word, "127.0.0.1"],
        );
    }
}

#[tokio::test]
async fn nodes_halfway_through_a_key_rotation_still_meet() {
    let (old, new) = (ClusterKey::generate().unwrap(), ClusterKey::generate().unwrap());
    let behind = Credentials::from_key(old.clone()).trust(new.clone()).unwrap();
    let ahead = Credentials::from_key(new.clone()).trust(old).unwrap();
    let (_, near) = meet(&behind, &ahead, Config::default()).await.unwrap();
    assert_eq!(near.identity().key_fingerprint(), Some(&*new.fingerprint().to_string()));
}

#[tokio::test]
async fn certificates_of_ten_or_twenty_kilobytes_connect_on_loopback() {
    let ca = Authority::new("ours");
    for names in [180, 400] {
        let large = |name: &str| {
            let more_names = (0..names).map(|number| format!("{number}.{}.test", "a".repeat(42)));
            ca.issue_for([name.to_owned()].into_iter().chain(more_names).collect(), 4000, &ca)
        };
        let (far, near) =
            meet(&large("server.test"), &large("client.test"), Config::default()).await.unwrap();
        assert!(far.identity().has_name("server.test") && near.identity().has_name("client.test"));
    }
}

#[tokio::test]
async fn with_a_cluster_key_a_connection_on_loopback_sends_no_probes_for_its_mtu() {
    let mut pair = crate::Pair::new(&crate::Cluster::loopback()).await;
    let (near, _far) = pair.pipe().await;
    for _ in 0..20 {
        pair.client.ping(pair.listener.local_addr()).await.unwrap();
    }
    assert!(near.stats().bytes_sent() < 100_000, "{:?}", near.stats());
}
