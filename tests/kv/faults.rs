//! Broken connections, lost servers and dropped clients.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use tokio::time::Instant;

use super::*;

#[tokio::test(start_paused = true)]
async fn an_add_whose_reply_is_lost_is_not_repeated() {
    let (cluster, adds) = (Cluster::simulated(1, 0.0), Arc::new(AtomicU32::new(0)));
    let config = |_| {
        let (cluster, adds) = (cluster.clone(), adds.clone());
        ServerConfig::new(2).function("add", move |row: &mut [f32], update: &[f32]| {
            row[0] += update[0];
            if adds.fetch_add(1, SeqCst) == 0 {
                cluster.set_dark(CLIENT, true);
            }
        })
    };
    let rig = Rig::with(&cluster, 1, config).await;
    let (kv, witness) = tokio::join!(rig.client(0), rig.client(1));
    let table = kv.create(column("t", 1).rule(Rule::Function("add".into()))).await.unwrap();
    let ack = table.push(&[0], &floats(&[1.0])).await.unwrap();
    let (broken, ()) = tokio::join!(witness.barrier(), sleep(ms(BREAK)));
    fails(broken, ErrorKind::PeerLost, &["rank 0"]);
    assert_eq!(adds.load(SeqCst), 1);
    cluster.set_dark(CLIENT, false);
    ack.await.unwrap();
    apply(&table, &[0], &[10.0]).await.unwrap();
    assert_eq!(all(&table).await, [11.0]);
    // The barrier that failed for the witness fails for this member too, so they stay in step.
    fails(kv.barrier().await, ErrorKind::PeerLost, &["rank 0"]);
    tokio::try_join!(kv.barrier(), witness.barrier()).unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_silent_server_leaves_its_shard_unknown_and_is_used_again_when_it_is_back() {
    let rig = Rig::new(2, 1).await;
    let table = rig.client(0).await.create(column("t", 2)).await.unwrap();
    rig.cluster.set_dark(2, true);
    let began = Instant::now();
    let sent = apply(&table, &[0, 1], &[1.0; 2]).await.unwrap_err();
    assert!(began.elapsed() < ms(31_000));
    assert_eq!(outcomes(&sent), [(0, "applied"), (1, "unknown")]);
    let unsent = apply(&table, &[0, 1], &[10.0; 2]).await.unwrap_err();
    assert_eq!(outcomes(&unsent), [(0, "applied"), (1, "not applied")]);
    assert_eq!(table.pull(&[1]).await.unwrap_err().rank(), Some(1));

    rig.cluster.set_dark(2, false);
    apply(&table, &[0, 1], &[100.0; 2]).await.unwrap();
    assert_eq!(all(&table).await, [111.0, 100.0]);
}

#[tokio::test(start_paused = true)]
async fn pushes_outlive_their_client() {
    let rig = Rig::with(&Cluster::simulated(2, 0.02), 2, |_| ServerConfig::new(2)).await;
    let (kv, reader) = tokio::join!(rig.client(0), rig.client(1));
    let table = kv.create(column("t", 2).placement(Placement::Server(0))).await.unwrap();
    for _ in 0..500 {
        table.push(&[0, 1], &floats(&[1.0, 2.0])).await.unwrap();
    }
    drop((table, kv));
    fails(reader.barrier().await, ErrorKind::PeerLost, &["rank 0 has left"]);
    assert_eq!(all(&reader.table("t").await.unwrap()).await, [500.0, 1000.0]);
}

#[tokio::test(start_paused = true)]
async fn a_server_that_restarts_empty_is_an_error_and_never_zeros() {
    for lost in 0..2 {
        let mut rig = Rig::new(2, 2).await;
        let (kv, spec) = (rig.client(0).await, column("t", 2).init(Init::Constant(5.0)));
        let table = kv.create(spec.clone()).await.unwrap();
        rig.restart(lost, ServerConfig::new(2)).await;
        let pushed = apply(&table, &[lost.into()], &[1.0]).await;
        fails(pushed.map_err(Error::from), ErrorKind::PeerLost, &["restarted"]);
        fails(
            table.pull_all().await,
            ErrorKind::PeerLost,
            &["restarted", &format!("server {lost}")],
        );
        assert_eq!(values(&table.pull(&[(1 - lost).into()]).await.unwrap()), [5.0]);

        let fresh = rig.client(1).await;
        fails(fresh.table("t").await, ErrorKind::NotFound, &["restarted"]);
        fails(fresh.create(spec.clone()).await, ErrorKind::PeerLost, &["\"t\"", "restart"]);
        fresh.delete("t").await.unwrap();
        assert_eq!(all(&fresh.create(spec).await.unwrap()).await, [5.0; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_whose_endpoint_shuts_down_leaves_no_task_and_says_so() {
    let rig = Rig::new(1, 1).await;
    let endpoint = rig.cluster.endpoint(CLIENT);
    let kv = Client::connect(&endpoint, 0, rig.addresses()).await.unwrap();
    let table = kv.create(column("t", 1)).await.unwrap();
    rig.cluster.set_dark(1, true);
    let ack = table.push(&[0], &floats(&[1.0])).await.unwrap();
    tokio::join!(endpoint.shutdown(), rig.servers[0].0.shutdown());
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
    fails(ack.await.map_err(Error::from), ErrorKind::Closed, &["shut down"]);
    fails(table.pull_all().await, ErrorKind::Closed, &["shut down"]);
}

#[tokio::test(start_paused = true)]
async fn a_pushed_tensor_is_dropped_outside_the_clients_locks() {
    /// Takes the lock of the client's queue when it is dropped.
    struct Nosy(Client, Arc<AtomicU32>, Vec<f32>);

    impl AsRef<[u8]> for Nosy {
        fn as_ref(&self) -> &[u8] {
            bytemuck::cast_slice(&self.2)
        }
    }

    impl Drop for Nosy {
        fn drop(&mut self) {
            let _ = futures::FutureExt::now_or_never(self.0.flush());
            self.1.fetch_add(1, SeqCst);
        }
    }

    let rig = Rig::new(1, 1).await;
    let (kv, drops) = (rig.client(0).await, Arc::new(AtomicU32::new(0)));
    let table = kv.create(column("t", 1)).await.unwrap();
    for is_lost in [false, true] {
        rig.cluster.set_dark(1, is_lost);
        let owner = Nosy(kv.clone(), drops.clone(), vec![1.0]);
        let rows = Tensor::from_owner(DType::F32, &[1], owner).unwrap();
        let ack = table.push(&[0], &rows).await.unwrap();
        drop(rows);
        assert_eq!(ack.await.is_err(), is_lost);
    }
    assert_eq!(drops.load(SeqCst), 2);
}
