//! Credentials that change while connections are open.

use tensorduct::{Address, ClusterKey, Config, Credentials, Endpoint, ErrorKind, Listener, Pipe};
use tokio::time::sleep;

use crate::{
    Pair,
    authority::Authority,
    common::{Cluster, fails, ms},
    expect, numbered,
};

fn keys(presented: &ClusterKey, trusted: &ClusterKey) -> Credentials {
    Credentials::from_key(presented.clone()).trust(trusted.clone()).unwrap()
}

fn new_key() -> ClusterKey {
    ClusterKey::generate().unwrap()
}

/// A server and a client that start with `credentials`.
async fn pair(credentials: Credentials, server: Config, client: Config) -> (Cluster, Pair) {
    let mut cluster = Cluster::simulated(1, 0.0);
    cluster.credentials = credentials;
    let pair = Pair::with(&cluster, server, client).await;
    (cluster, pair)
}

async fn assert_carries((near, far): &mut (Pipe, Pipe)) {
    let message = numbered(1, 300_000);
    near.send(message.clone()).await.unwrap();
    expect(far, &message).await;
}

#[tokio::test(start_paused = true)]
async fn a_rotation_of_the_key_ends_no_pipe_and_moves_new_ones_to_the_new_key() {
    let (old, new) = (new_key(), new_key());
    let (cluster, mut pair) = pair(keys(&old, &old), Config::default(), Config::default()).await;
    let mut first = pair.pipe().await;
    for step in [keys(&old, &new), keys(&new, &old), keys(&new, &new)] {
        for end in [pair.client.clone(), pair.server.clone()] {
            end.set_credentials(step.clone()).unwrap();
            assert_carries(&mut pair.pipe().await).await;
            sleep(ms(20_000)).await;
            assert_carries(&mut first).await;
        }
    }
    let (near, far) = pair.pipe().await;
    for end in [near, far] {
        assert_eq!(end.peer().identity().key_fingerprint(), Some(new.fingerprint()));
    }
    drop(first);
    sleep(ms(11_000)).await;
    assert_eq!(cluster.network().sockets().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_client_whose_new_key_is_not_trusted_yet_keeps_its_connection_until_it_is() {
    let (old, new) = (new_key(), new_key());
    let (_, mut pair) = pair(keys(&old, &old), Config::default(), Config::default()).await;
    let _first = pair.pipe().await;
    pair.client.set_credentials(keys(&new, &old)).unwrap();
    for key in [&old, &new] {
        sleep(ms(5000)).await;
        let (_near, far) = pair.pipe().await;
        assert_eq!(far.peer().identity().key_fingerprint(), Some(key.fingerprint()));
        pair.server.set_credentials(keys(&old, &new)).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_peer_whose_key_is_withdrawn_gets_no_new_pipe_or_is_disconnected_at_once() {
    for disconnects in [false, true] {
        let (old, new) = (new_key(), new_key());
        let config = Config::default().disconnect_untrusted(disconnects);
        let (_, mut pair) = pair(keys(&old, &new), config, Config::default()).await;
        let mut first = pair.pipe().await;
        pair.server.set_credentials(keys(&new, &new)).unwrap();
        sleep(ms(100)).await;
        if disconnects {
            fails(first.1.recv().await, ErrorKind::Authentication, &["no longer trust"]);
            fails(first.0.recv().await, ErrorKind::Aborted, &[old.fingerprint()]);
        } else {
            let refused = pair.client.ping(pair.listener.local_addr()).await;
            fails(refused, ErrorKind::Refused, &["no longer trusts"]);
            assert_carries(&mut first).await;
            drop(first);
            sleep(ms(6000)).await;
        }
        let again = pair.client.ping(pair.listener.local_addr()).await;
        fails(again, ErrorKind::Authentication, &["different cluster key"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_replaced_connection_stays_until_its_last_receipt_has_arrived() {
    let (old, new) = (new_key(), new_key());
    let (cluster, mut pair) = pair(keys(&old, &new), Config::default(), Config::default()).await;
    let (mut near, mut far) = pair.pipe().await;
    pair.client.set_credentials(keys(&new, &old)).unwrap();
    sleep(ms(1000)).await;

    let set_cut = |cut| cluster.network().set_cut(cluster.ip(2), cluster.ip(1), cut);
    set_cut(true);
    let message = numbered(1, 100);
    far.send(message.clone()).await.unwrap();
    let taking = async {
        expect(&mut near, &message).await;
        assert!(near.recv().await.unwrap().is_none());
        drop(near);
        // Long enough for the client to notice that the connection has no pipe.
        sleep(ms(6000)).await;
        assert_eq!(cluster.network().sockets().len(), 3);
        set_cut(false);
    };
    tokio::join!(far.close(), taking).0.unwrap();
    sleep(ms(11_000)).await;
    assert_eq!(cluster.network().sockets().len(), 2);
}

async fn open(client: &Endpoint, listener: &mut Listener) -> (Pipe, Pipe) {
    let address = Address::from(listener.local_addr()).expect_name("server.test").unwrap();
    (client.connect(address).await.unwrap(), listener.accept().await.unwrap())
}

#[tokio::test(start_paused = true)]
async fn only_the_peers_that_are_revoked_or_named_are_disconnected() {
    let ca = Authority::new("ours");
    let server = ca.node("server.test", 1);
    let (cluster, mut pair) = pair(server.clone(), Config::default(), Config::default()).await;
    let mut pipes = Vec::new();
    for host in [2, 3, 4] {
        let client = cluster.endpoint(host);
        client.set_credentials(ca.node(&format!("client-{host}.test"), host.into())).unwrap();
        pipes.push(open(&client, &mut pair.listener).await);
    }
    pair.server.set_credentials(server.with_crl(ca.revoke(1, &[2]).der()).unwrap()).unwrap();
    fails(pipes[0].1.recv().await, ErrorKind::Authentication, &["revocation", "client-2.test"]);

    assert_eq!(pair.server.disconnect(|peer| peer.has_name("client-3.test")), 1);
    fails(pipes[1].0.recv().await, ErrorKind::Refused, &["disconnected"]);
    assert_carries(&mut pipes[2]).await;
}

#[tokio::test(start_paused = true)]
async fn a_lane_joins_again_after_the_server_has_renewed_its_certificate() {
    let ca = Authority::new("ours");
    let lanes = Config::default().lanes(2);
    let (cluster, mut pair) = pair(ca.node("server.test", 1), Config::default(), lanes).await;
    let mut pipe = open(&pair.client, &mut pair.listener).await;
    sleep(ms(1000)).await;
    pair.server.set_credentials(ca.node("server.test", 2)).unwrap();
    cluster.network().darken_port(*cluster.network().sockets().last().unwrap());
    sleep(ms(30_000)).await;
    assert_eq!(pipe.0.stats().lanes(), 2);
    assert_carries(&mut pipe).await;
}

#[tokio::test(start_paused = true)]
async fn a_client_leaves_a_renewed_certificate_behind_before_that_is_revoked() {
    let ca = Authority::new("ours");
    let client = ca.node("client.test", 9);
    let (_, mut pair) = pair(client.clone(), Config::default(), Config::default()).await;
    pair.server.set_credentials(ca.node("server.test", 1)).unwrap();
    let mut before = open(&pair.client, &mut pair.listener).await;
    pair.server.set_credentials(ca.node("server.test", 2)).unwrap();
    sleep(ms(1000)).await;
    let mut after = open(&pair.client, &mut pair.listener).await;
    assert_carries(&mut before).await;

    pair.client.set_credentials(client.with_crl(ca.revoke(1, &[1]).der()).unwrap()).unwrap();
    fails(before.0.recv().await, ErrorKind::Authentication, &["revocation"]);
    assert_carries(&mut after).await;
}

#[tokio::test(start_paused = true)]
async fn a_lane_that_joined_with_a_certificate_that_is_then_revoked_ends_its_connection() {
    let ca = Authority::new("ours");
    let client = ca.node("client.test", 9);
    let (cluster, mut pair) =
        pair(client.clone(), Config::default(), Config::default().lanes(2)).await;
    pair.server.set_credentials(ca.node("server.test", 1)).unwrap();
    let mut pipe = open(&pair.client, &mut pair.listener).await;
    sleep(ms(1000)).await;
    cluster.network().darken_port(*cluster.network().sockets().last().unwrap());
    pair.server.set_credentials(ca.node("server.test", 2)).unwrap();
    sleep(ms(30_000)).await;
    pair.client.set_credentials(client.with_crl(ca.revoke(1, &[2]).der()).unwrap()).unwrap();
    fails(pipe.0.recv().await, ErrorKind::Authentication, &["revocation"]);
}

#[tokio::test(start_paused = true)]
async fn two_cas_of_one_name_each_have_their_own_revocation_list() {
    let cas = [Authority::new("ours"), Authority::new("ours")];
    let lists = [cas[0].revoke(1, &[]), cas[0].revoke(2, &[1]), cas[1].revoke(3, &[2])];
    let lists: String = lists.iter().map(|list| list.pem().unwrap()).collect();
    let node =
        |ca: usize, serial| cas[ca].issue("server.test", serial).trusting(&[&cas[0], &cas[1]]);
    let server = node(0, 7).with_crl(lists).unwrap();
    let (cluster, pair) = pair(server, Config::default(), Config::default()).await;
    let address = Address::from(pair.listener.local_addr()).expect_name("server.test").unwrap();
    for (ca, serial, is_revoked) in [(0, 1, true), (0, 2, false), (1, 1, false), (1, 2, true)] {
        let client = cluster.endpoint(3);
        client.set_credentials(node(ca, serial)).unwrap();
        match client.ping(&address).await {
            refused if is_revoked => drop(fails(refused, ErrorKind::Authentication, &["revoked"])),
            answered => drop(answered.unwrap()),
        };
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_restarts_after_a_rotation_is_noticed_at_once() {
    let (old, new) = (new_key(), new_key());
    let (mut cluster, mut pair) =
        pair(keys(&old, &new), Config::default(), Config::default()).await;
    cluster.credentials = keys(&new, &old);
    pair.server.set_credentials(keys(&new, &old)).unwrap();
    let (mut near, _far) = pair.pipe().await;
    cluster.set_dark(1, true);
    pair.server.shutdown().await;
    let _restarted = cluster.endpoint(1).listen(pair.listener.local_addr()).await.unwrap();
    cluster.set_dark(1, false);
    near.send(numbered(0, 100)).await.unwrap();
    fails(near.recv().await, ErrorKind::PeerLost, &["restarted"]);
}

#[test]
fn a_ca_file_with_a_list_that_cannot_be_used_still_loads() {
    let (ca, namesake) = (Authority::new("ours"), Authority::new("ours"));
    let (node, list) = (ca.issue("node.test", 1), namesake.revoke(1, &[]).pem().unwrap());
    let credentials = Credentials::from_pem(node.cert, node.key, ca.pem() + &list).unwrap();
    fails(credentials.with_crl(list), ErrorKind::InvalidInput, &["does not vouch"]);
}
