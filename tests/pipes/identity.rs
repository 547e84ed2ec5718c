//! Who is let in, over real QUIC.

use tensorduct::{Address, ClusterKey, Config, Credentials, Endpoint, ErrorKind, Peer, Result};

use crate::{
    authority::Authority,
    common::{fails, ms},
};

const SPIFFE: &str = "spiffe://cluster.test/ns/Prod/scorer";

/// How the client sees the server, and the server the client. Retrying would take an hour.
async fn meet(server: &Credentials, client: &Credentials, config: Config) -> Result<(Peer, Peer)> {
    meet_as("server.test", server, client, config).await
}

/// The same, where the server is to have `name`.
async fn meet_as(
    name: &str,
    server: &Credentials,
    client: &Credentials,
    config: Config,
) -> Result<(Peer, Peer)> {
    let mut listener = Endpoint::with_config(server.clone(), config)?.listen("127.0.0.1:0").await?;
    let client =
        Endpoint::with_config(client.clone(), Config::default().connect_timeout(ms(3_600_000)))?;
    let near = client.connect(Address::from(listener.local_addr()).expect_name(name)?).await?;
    Ok((near.peer().clone(), listener.accept().await?.peer().clone()))
}

#[tokio::test]
async fn certificates_prove_each_name_and_the_application_may_refuse_one() {
    let ca = Authority::new("ours");
    let (server, client) = (ca.node("server.test", 1), ca.node("client.test", 1));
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
    let (server, client) = (ca.node("server.test", 1), ca.node("client.test", 1));
    let key = || Credentials::from_key(ClusterKey::generate().unwrap());
    let cases = [
        (key(), key(), "cluster key"),
        (server.clone(), key(), "cluster key"),
        (server.clone(), other.issue_until(&["client.test"], 1, 4000).trusting(&[&ca]), "CA"),
        (other.issue_until(&["server.test"], 1, 4000).trusting(&[&ca]), client.clone(), "CA"),
        (server, ca.issue_until(&["client.test"], 1, 2001).trusting(&[&ca]), "expired"),
        (ca.issue_until(&["server.test"], 1, 2001).trusting(&[&ca]), client.clone(), "expired"),
        (ca.node("wrong.test", 1), client, "name"),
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
            let all: Vec<String> = [name.to_owned()].into_iter().chain(more_names).collect();
            ca.issue_until(&all.iter().map(String::as_str).collect::<Vec<_>>(), 1, 4000)
                .trusting(&[&ca])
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

#[tokio::test]
async fn a_uri_is_a_name_for_dialling_and_for_authorize() {
    let ca = Authority::new("ours");
    let (server, client) = (ca.node(SPIFFE, 1), ca.node("spiffe://cluster.test/caller", 2));
    let picky = Config::default().authorize(|peer| peer.has_name("SPIFFE://Cluster.test/caller"));
    let (far, near) = meet_as(SPIFFE, &server, &client, picky.clone()).await.unwrap();
    assert_eq!(far.identity().to_string(), SPIFFE);
    assert!(!near.identity().has_name("spiffe://cluster.test/Caller"));
    fails(meet_as(SPIFFE, &server, &server, picky).await, ErrorKind::Refused, &[SPIFFE]);

    let revoking = client.clone().with_crl(ca.revoke(1, &[1]).der()).unwrap();
    let cases = [
        (SPIFFE.to_lowercase(), server.clone(), &client, SPIFFE),
        ("server.test".to_owned(), server.clone(), &client, "wrong name"),
        (
            SPIFFE.to_owned(),
            Authority::new("theirs").issue(SPIFFE, 1).trusting(&[&ca]),
            &client,
            "CA",
        ),
        (
            SPIFFE.to_owned(),
            ca.issue_until(&[SPIFFE], 1, 2001).trusting(&[&ca]),
            &client,
            "expired",
        ),
        (SPIFFE.to_owned(), server, &revoking, "revoked"),
    ];
    for (name, server, client, word) in cases {
        let met = meet_as(&name, &server, client, Config::default()).await;
        fails(met, ErrorKind::Authentication, &[word]);
    }
}

#[tokio::test]
async fn a_host_name_stays_the_first_name_of_a_certificate_that_has_a_uri_too() {
    let ca = Authority::new("ours");
    let both = ca.issue_until(&[SPIFFE, "server.test"], 1, 4000).trusting(&[&ca]);
    let (far, _) = meet(&both, &both, Config::default()).await.unwrap();
    assert_eq!(far.identity().names(), ["server.test", SPIFFE]);
}

#[tokio::test]
async fn the_newest_revocation_list_counts_however_it_is_saved() {
    let (ca, other) = (Authority::new("ours"), Authority::new("theirs"));
    let (server, client) = (ca.issue("server.test", 1), ca.node("client.test", 2));
    let [old, new] = [ca.revoke(255, &[]), ca.revoke(256, &[2])];
    let [old_pem, new_pem] = [old.pem().unwrap(), new.pem().unwrap()];
    let with = |lists: &[u8]| server.trusting(&[&ca, &other]).with_crl(lists);
    let cases = [
        with(new.der()),
        with(format!("{old_pem}{new_pem}").as_bytes()),
        with(format!("\u{feff}  {new_pem}{old_pem}").replace('\n', "\r\n").as_bytes()),
        Credentials::from_pem(&server.cert, &server.key, ca.pem() + &new_pem),
    ];
    for server in cases {
        let met = meet(&server.unwrap(), &client, Config::default()).await;
        fails(met, ErrorKind::Authentication, &["revoked"]);
    }
    let unlisted = other.issue("client.test", 2).trusting(&[&ca]);
    meet(&with(new.der()).unwrap(), &unlisted, Config::default()).await.unwrap();

    let forged = Authority::new("ours").revoke(1, &[]);
    for (lists, word) in [
        (&b""[..], "no revocation list"),
        (ca.pem().as_bytes(), "no revocation list"),
        (&new_pem.as_bytes()[..new_pem.len() / 2], "damaged"),
        (forged.der(), "does not vouch"),
    ] {
        fails(with(lists), ErrorKind::InvalidInput, &[word]);
    }
}
