//! Metrics, replicas and credential files, as real processes on loopback.

#![cfg(all(feature = "cli", unix))]

#[path = "common/authority.rs"]
pub mod authority;
pub mod process;

use std::{fs, time::Duration};

use authority::Authority;
use process::{PATIENCE, Sandbox};
use rustix::process::Signal;
use tensorduct::{
    Address, Credentials, DType, Endpoint, ErrorKind, Tensor,
    kv::{Client, TableSpec},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};

/// Starts a server that serves metrics, and returns it with its address and theirs.
async fn serve(sandbox: &Sandbox, line: &str) -> (process::Process, String, String) {
    let (mut server, address) = sandbox.serve(&format!("{line} --metrics 127.0.0.1:0")).await;
    let line = server.error_line().await;
    let metrics =
        line.strip_prefix("metrics on http://").and_then(|it| it.strip_suffix("/metrics\n"));
    let metrics = metrics.unwrap().to_owned();
    (server, address, metrics)
}

async fn get(address: &str, path: &str) -> String {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: x\r\n\r\n").as_bytes()).await.unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await.unwrap();
    answer
}

async fn until(mut is_so: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !is_so().await {
            sleep(Duration::from_millis(50)).await;
        }
    };
    timeout(PATIENCE, wait).await.unwrap();
}

async fn until_served(metrics: &str, text: &str) {
    until(async || get(metrics, "/metrics").await.contains(text)).await;
}

async fn skipped(metrics: &str) -> u32 {
    let text = get(metrics, "/metrics").await;
    let (_, rest) = text.split_once("credential_reloads_total{outcome=\"skipped\"} ").unwrap();
    rest.lines().next().unwrap().parse().unwrap()
}

#[tokio::test]
async fn bench_spreads_its_calls_over_the_replicas_that_answer() {
    let sandbox = Sandbox::new();
    let (_a, a, a_metrics) = serve(&sandbox, "echo").await;
    let (_b, b, b_metrics) = serve(&sandbox, "echo").await;
    let connect = format!("--connect 127.0.0.1:1 --connect {a} --connect {b}");
    let report = sandbox
        .run(&format!("bench --via rpc --bytes 8 --rounds 5000 --json {connect}"))
        .await
        .json();
    assert!(report["max_us"].as_f64() >= report["p99_us"].as_f64(), "{report}");

    let mut counts = Vec::new();
    for metrics in [&a_metrics, &b_metrics] {
        let text = get(metrics, "/metrics").await;
        assert!(text.contains("# HELP tensorduct_rpc_server_call_duration_seconds"), "{text}");
        assert!(text.contains(r#"method="echo",le="0.001"}"#), "{text}");
        let line = text.lines().find(|line| line.starts_with("tensorduct_rpc_server_calls_total"));
        counts.push(line.unwrap().rsplit(' ').next().unwrap().parse::<u32>().unwrap());
    }
    // A call is sent twice only if this machine stalls a server.
    assert!((5000..5010).contains(&counts.iter().sum::<u32>()), "{counts:?}");
    assert!(get(&a_metrics, "/").await.starts_with("HTTP/1.1 404"));

    sandbox.run(&format!("bench {connect}")).await.fails(&["--via rpc"]);
    sandbox
        .run(&format!("echo --listen 127.0.0.1:0 --metrics {a_metrics}"))
        .await
        .fails(&[&a_metrics]);
    let nobody =
        "bench --via rpc --bytes 8 --timeout 0.2 --connect 127.0.0.1:1 --connect 127.0.0.1:2";
    sandbox.run(nobody).await.fails(&["no replica", "127.0.0.1:2"]);
}

#[tokio::test]
async fn a_kv_server_counts_its_rows() {
    let sandbox = Sandbox::new();
    let (_server, address, metrics) = serve(&sandbox, "kv serve --clients 1").await;
    let endpoint = Endpoint::new(Credentials::from_key_file(sandbox.path("cluster.key")).unwrap());
    let client = Client::connect(&endpoint.unwrap(), 0, [address]).await.unwrap();
    let table = client.create(TableSpec::new("t", DType::F32, &[9, 2])).await.unwrap();
    table.push(&[1, 2], &Tensor::zeros(DType::F32, &[2, 2]).unwrap()).await.unwrap();
    table.pull(&[1, 2, 3]).await.unwrap();
    until_served(&metrics, "tensorduct_kv_rows_total{operation=\"push\"} 2\n").await;
    until_served(&metrics, "tensorduct_kv_rows_total{operation=\"pull\"} 3\n").await;
}

#[tokio::test]
async fn a_server_skips_a_mismatched_pair_and_then_takes_up_its_renewed_files() {
    let sandbox = Sandbox::new();
    let write = |name, text: &str| fs::write(sandbox.path(name), text).unwrap();
    let (old_ca, new_ca) = (Authority::new("old"), Authority::new("new"));
    let (old, new) = (old_ca.issue("spiffe://t/kv", 1), new_ca.issue("spiffe://t/kv", 2));
    write("node.pem", &old.cert);
    write("node.key", &old.key);
    write("ca.pem", &old_ca.pem());
    write("ca.crl", &old_ca.revoke(1, &[]).pem().unwrap());
    let files = "--cert node.pem --cert-key node.key --ca ca.pem --crl ca.crl";
    let (server, address, metrics) =
        serve(&sandbox, &format!("kv serve --clients 1 {files}")).await;
    let address = address.parse::<Address>().unwrap().expect_name("spiffe://t/kv").unwrap();
    let ping = async |credentials| Endpoint::new(credentials).unwrap().ping(&address).await;
    let revoked = Endpoint::new(old_ca.node("client.test", 9)).unwrap();
    revoked.ping(&address).await.unwrap();

    write("node.pem", &new.cert);
    until_served(&metrics, "credential_reloads_total{outcome=\"skipped\"} 1\n").await;
    ping(old_ca.node("client.test", 3)).await.unwrap();

    // A revocation does not wait for the pair to be mended.
    write("ca.crl", &old_ca.revoke(2, &[9]).pem().unwrap());
    until(async || {
        revoked.ping(&address).await.is_err_and(|error| error.kind() == ErrorKind::Authentication)
    })
    .await;

    write("ca.pem", &(old_ca.pem() + &new_ca.pem()));
    write("node.key", &new.key);
    until(async || ping(new_ca.node("client.test", 3)).await.is_ok()).await;

    // A list in the CA file that cannot be used does not pass for no list.
    let forged = Authority::new("new").revoke(1, &[]).pem().unwrap();
    let before = skipped(&metrics).await;
    write("ca.pem", &(new_ca.pem() + &forged));
    until(async || skipped(&metrics).await > before).await;

    server.signal(Signal::TERM);
    let log = server.wait().await.stderr;
    assert!(log.contains("does not match") && log.contains("revocation list"), "{log}");
}
