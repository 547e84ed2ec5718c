//! Who may read, write, administer and shut down.

use futures::FutureExt;
use tensorduct::{ClusterKey, Credentials};

use super::*;

#[tokio::test]
async fn the_hook_decides_by_identity_access_and_table() {
    let [chief, guest] = [(); 2].map(|()| ClusterKey::generate().unwrap());
    let fingerprint = chief.fingerprint().to_owned();
    let endpoint = |own: &ClusterKey, other: &ClusterKey| {
        Endpoint::new(Credentials::from_key(own.clone()).trust(other.clone()).unwrap()).unwrap()
    };
    let (chief, guest) = (endpoint(&chief, &guest), endpoint(&guest, &chief));
    let config = ServerConfig::new(2).allow_shutdown(true).authorize(move |who, access, table| {
        who.key_fingerprint() == Some(&fingerprint)
            || matches!(
                (access, table),
                (Access::Read, None | Some("read" | "write")) | (Access::Write, Some("write"))
            )
    });
    let server = Server::serve(&chief, "127.0.0.1:0", config).await.unwrap();
    let (address, denied) = ([server.local_addr()], ErrorKind::PermissionDenied);
    let chief = Client::connect(&chief, 0, address).await.unwrap();
    for name in ["read", "secret", "write"] {
        chief.create(column(name, 1).shared(true)).await.unwrap();
    }

    fails(Client::connect(&guest, 1, address).await, denied, &["Write"]);
    let guest = Client::connect_unranked(&guest, address).await.unwrap();
    let [read, write]: [Table; 2] = guest.tables().await.unwrap().try_into().unwrap();
    apply(&write, &[0], &[1.0]).await.unwrap();
    fails(apply(&read, &[0], &[1.0]).await.map_err(Error::from), denied, &["Write", "\"read\""]);
    fails(read.attach(0).await, denied, &["Write"]);
    fails(guest.table("secret").await, denied, &["Read", "\"secret\""]);
    fails(guest.create(column("write", 1)).await, denied, &["Admin"]);
    fails(guest.delete("write").await, denied, &["Admin"]);
    fails(guest.save("s").await, denied, &["Admin"]);
    fails(guest.restore("s").await, denied, &["Admin"]);
    fails(guest.shutdown_servers().await, denied, &["Admin"]);
    assert_eq!((all(&read).await, all(&write).await), (vec![0.0], vec![1.0]));

    assert!(server.shutdown_requested().now_or_never().is_none());
    chief.shutdown_servers().await.unwrap();
    assert!(server.shutdown_requested().now_or_never().is_some());
}

#[tokio::test(start_paused = true)]
async fn by_default_a_server_refuses_to_shut_down_and_outlives_its_clients() {
    let rig = Rig::new(1, 1).await;
    let kv = rig.client(0).await;
    apply(&kv.create(column("t", 1)).await.unwrap(), &[0], &[3.0]).await.unwrap();
    fails(kv.shutdown_servers().await, ErrorKind::PermissionDenied, &["shut it down"]);
    kv.close().await.unwrap();
    assert_eq!(all(&rig.client(0).await.table("t").await.unwrap()).await, [3.0]);
    assert!(rig.servers[0].1.shutdown_requested().now_or_never().is_none());
}
