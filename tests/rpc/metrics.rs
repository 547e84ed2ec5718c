//! What is counted. Each test has a recorder for its own thread.

use std::collections::BTreeMap;

use futures::future::join_all;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tensorduct::{
    ErrorKind,
    metrics::set_default_local_recorder,
    rpc::{CallError, Client},
};
use tokio::time::{sleep, timeout};

use crate::{
    Echo, Rig, Sleep,
    common::{Cluster, ms},
};

/// The value of each series of `metric`, by its labels.
fn series(recorder: &PrometheusHandle, metric: &str) -> BTreeMap<String, f64> {
    let text = recorder.render().replace(r#"service="tensorduct.rpc","#, "").replace('"', "");
    let values = text.lines().filter_map(|line| {
        let (labels, value) = line.strip_prefix(metric)?.rsplit_once(' ')?;
        Some((labels.trim_matches(['{', '}']).to_owned(), value.parse().ok()?))
    });
    values.collect()
}

#[tokio::test(start_paused = true)]
async fn both_ends_count_every_call_as_its_caller_saw_it() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = set_default_local_recorder(&recorder);
    let rig = Rig::new(&Cluster::simulated(3, 0.0), |router| router.max_calls(20)).await;
    rig.client.call(Sleep(0)).await.unwrap();

    let hasty = rig.client.with_timeout(ms(300));
    let calls = (0..206).map(|number| hasty.call(Sleep(if number % 2 == 0 { 100 } else { 1000 })));
    let mut own = BTreeMap::from([("method=sleep,outcome=ok".to_owned(), 1.0)]);
    for result in join_all(calls).await {
        let outcome = match result.as_ref().err().and_then(CallError::kind) {
            None => "ok",
            Some(ErrorKind::Overloaded) => "overloaded",
            Some(ErrorKind::TimedOut) => "timed_out",
            Some(other) => panic!("{other:?}"),
        };
        *own.entry(format!("method=sleep,outcome={outcome}")).or_default() += 1.0;
    }
    assert_eq!(own.len(), 3);
    timeout(ms(100), rig.client.call(Sleep(1000))).await.unwrap_err();
    own.insert("method=sleep,outcome=cancelled".to_owned(), 1.0);
    sleep(ms(100)).await;
    assert_eq!(series(&recorder.handle(), "tensorduct_rpc_client_calls_total"), own);

    for number in 0..300 {
        let client = Client::new(&rig.endpoint, rig.server.local_addr()).unwrap();
        client.with_method_name(&format!("made up {number}")).call(Sleep(0)).await.unwrap_err();
    }
    own.insert("method=unknown,outcome=not_found".to_owned(), 300.0);
    let recorder = recorder.handle();
    assert_eq!(series(&recorder, "tensorduct_rpc_server_calls_total"), own);
    assert!(series(&recorder, "tensorduct_rpc_client_calls_total").len() < 270);
    for gauge in ["tensorduct_rpc_server_calls_in_flight", "tensorduct_rpc_client_calls_in_flight"]
    {
        assert_eq!(series(&recorder, gauge)["method=sleep"], 0.0);
    }
}

#[tokio::test(start_paused = true)]
async fn bytes_losses_and_round_trips_are_reported_while_a_connection_is_open() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = set_default_local_recorder(&recorder);
    let rig = Rig::new(&Cluster::simulated(3, 0.02), |router| router).await;
    rig.client.call(Echo(vec![1u8; 1_000_000].into())).await.unwrap();
    sleep(ms(3000)).await;

    let recorder = recorder.handle();
    for bytes in ["tensorduct_sent_bytes_total", "tensorduct_received_bytes_total"] {
        assert!((2e6..2.6e6).contains(&series(&recorder, bytes)["path=network"]), "{bytes}");
    }
    assert!(series(&recorder, "tensorduct_lost_packets_total")[""] > 10.0);
    let round_trips = series(&recorder, "tensorduct_round_trip_seconds");
    assert!((0.02..0.1).contains(&(round_trips["_sum"] / round_trips["_count"])));
    assert!(series(&recorder, "tensorduct_connections{")["role=server"] >= 1.0);
    assert!(series(&recorder, "tensorduct_memory_budget_bytes")["budget=rpc_requests"] >= 4e9);
}
