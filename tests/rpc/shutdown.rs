//! What `Endpoint::shutdown` does to servers and clients.

use std::{error::Error as _, io};

use tokio::{runtime::Handle, time::sleep};

use super::{
    CallError, Client, Cluster, Context, Endpoint, ErrorKind, Rig, Router, Sleep, ms, not_run,
};

fn tasks() -> usize {
    Handle::current().metrics().num_alive_tasks()
}

#[tokio::test(start_paused = true)]
async fn no_task_of_a_server_or_of_a_one_way_handler_outlives_its_endpoint() {
    let cluster = Cluster::simulated(1, 0.0);
    let Rig { counts, endpoint, server, .. } = Rig::new(&cluster, |router| router).await;
    let calling = cluster.endpoint(3);
    let client = Client::new(&calling, server.local_addr()).unwrap().with_timeout(ms(3_600_000));
    client.notify(Sleep(3_000_000)).await.unwrap();
    tokio::join!(endpoint.shutdown(), calling.shutdown());
    assert_eq!((tasks(), counts.get()), (0, [1, 0, 1]));
    not_run(client.call(Sleep(0)).await, ErrorKind::Closed, &["shut down"]);
}

#[tokio::test(start_paused = true)]
async fn a_handler_may_shut_its_own_endpoint_down() {
    let cluster = Cluster::simulated(2, 0.0);
    let (serving, calling) = (cluster.endpoint(1), cluster.endpoint(2));
    let (stopped, mut has_stopped) = tokio::sync::mpsc::channel(1);
    let router =
        Router::new(serving.clone()).method(move |context: Context<Endpoint>, Sleep(_)| {
            let stopped = stopped.clone();
            async move {
                context.state().shutdown().await;
                stopped.send(()).await.unwrap();
                Ok(0)
            }
        });
    let server = router.serve(&serving, cluster.any_port(1)).await.unwrap();
    Client::new(&calling, server.local_addr()).unwrap().notify(Sleep(0)).await.unwrap();
    assert_eq!(has_stopped.recv().await, Some(()));
    calling.shutdown().await;
    sleep(ms(1)).await;
    assert_eq!(tasks(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_cannot_leave_names_the_cause_and_keeps_it_as_its_source() {
    let cluster = Cluster::simulated(3, 0.0);
    let rig = Rig::new(&cluster, |router| router).await;
    cluster.network().set_send_error(cluster.ip(2), Some(io::ErrorKind::PermissionDenied));
    let error: CallError<String> =
        rig.client.with_timeout(ms(5000)).call(Sleep(0)).await.unwrap_err();
    assert!(error.to_string().contains("firewall"), "{error}");
    let cause = std::iter::successors(error.source(), |&error| error.source())
        .find_map(|error| error.downcast_ref::<io::Error>());
    assert_eq!(cause.map(io::Error::kind), Some(io::ErrorKind::PermissionDenied));
}
