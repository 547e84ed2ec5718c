//! The command line, as real processes on loopback.

#![cfg(all(feature = "cli", unix))]

pub mod process;

use std::{fs, os::unix::fs::PermissionsExt};

use process::{PATIENCE, Process, Sandbox};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustix::process::Signal;
use tensorduct::{
    Credentials, DType, Endpoint, Tensor,
    safetensors::{self, Metadata},
};
use tokio::{net::UdpSocket, time::timeout};

/// Writes `model`, which takes several blocks and ends in a partial one.
fn write_model(sandbox: &Sandbox) -> Metadata {
    let mut weights = vec![0_u8; 9_000_001];
    SmallRng::seed_from_u64(1).fill(&mut weights[..]);
    let tensors = [
        ("weights", Tensor::from_vec(&[weights.len()], weights).unwrap()),
        ("scalar", Tensor::from_vec(&[], vec![f64::NAN]).unwrap()),
        ("empty", Tensor::zeros(DType::F32, &[0, 128]).unwrap()),
    ];
    let metadata = Metadata::from([("note".into(), "né \"7\"\n".into())]);
    safetensors::save(sandbox.path("model"), &tensors, &metadata).unwrap();
    metadata
}

/// Writes `NAME.ca`, and a certificate for `node.test` that it signed. Returns their flags.
fn write_pem(sandbox: &Sandbox, name: &str) -> String {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, name);
    let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let cert = CertificateParams::new(["node.test".into()]).unwrap().signed_by(&key, &ca).unwrap();
    for (ending, text) in [("ca", ca.pem()), ("crt", cert.pem()), ("pem", key.serialize_pem())] {
        fs::write(sandbox.path(&format!("{name}.{ending}")), text).unwrap();
    }
    format!("--cert {name}.crt --cert-key {name}.pem --ca {name}.ca")
}

#[tokio::test]
async fn keygen_writes_a_private_key_and_never_overwrites() {
    let sandbox = Sandbox::new();
    sandbox.run("keygen new.key").await.succeeds(&["new.key"]);
    let path = sandbox.path("new.key");
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    Credentials::from_key_file(&path).unwrap();

    let before = fs::read(&path).unwrap();
    sandbox.run("keygen new.key").await.fails(&["new.key", "exists"]);
    assert_eq!(fs::read(&path).unwrap(), before);
}

#[tokio::test]
async fn help_and_version_are_not_failures() {
    let sandbox = Sandbox::new();
    sandbox.run("--help").await.succeeds(&["keygen", "echo", "bench", "send", "recv", "ping"]);
    sandbox.run("--version").await.succeeds(&[env!("CARGO_PKG_VERSION")]);
}

#[tokio::test]
async fn each_mistake_gets_one_line_that_names_it() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("junk"), "neither a key nor a model").unwrap();
    for (line, word) in [
        ("", "command"),
        ("ecko", "ecko"),
        ("keygen", "FILE"),
        ("keygen absent/new.key", "absent/new.key"),
        ("echo", "--listen"),
        ("echo --listen 127.0.0.1:65536", "65536"),
        ("echo --listen 127.0.0.1:0 --key absent", "absent"),
        ("echo --listen 127.0.0.1:0 --key junk", "junk"),
        ("echo --listen 127.0.0.1:0 --cert junk", "--cert-key"),
        ("echo --listen 127.0.0.1:0 --cert junk --cert-key junk --ca junk", "junk"),
        ("echo --listen 127.0.0.1:0 --key junk --cert junk --cert-key junk --ca junk", "--key"),
        ("echo --listen 127.0.0.1:0 --liveness 0", "--liveness"),
        ("bench --bytes 7 --json", "multiple of 4"),
        ("bench --bytes 18446744073709551612", "4611686018427387903"),
        ("bench --rounds 0", "--rounds"),
        ("bench --via post", "post"),
        ("send absent --to 127.0.0.1:0", "absent"),
        ("send junk", "--to"),
        ("send junk --to 127.0.0.1:1 --listen 127.0.0.1:0", "--listen"),
        ("send junk --to 127.0.0.1:1 --to 127.0.0.1:1", "twice"),
        ("send junk --to 127.0.0.1:1 --base .", "the base is a folder"),
        ("send junk --listen 127.0.0.1:0 --receivers 0", "1 to 1024"),
        ("send /dev/null --to 127.0.0.1:1", "regular file"),
        ("recv --out copy", "--from"),
        ("recv --out copy --listen 127.0.0.1:0 --exec ./absent", "no program"),
        ("ping 127.0.0.1:1 --connect-over quic", "udp or tcp"),
        ("recv --listen 127.0.0.1:0 --out absent/copy", "absent/copy"),
        ("recv --listen 127.0.0.1:0 --out .", "directory"),
        ("ping", "ADDR"),
    ] {
        sandbox.run(line).await.fails(&[word]);
    }
    assert_eq!(sandbox.files(), ["cluster.key", "junk"]);
}

#[tokio::test]
async fn the_key_comes_from_the_flag_or_else_the_environment() {
    let sandbox = Sandbox::new();
    let (_server, address) = sandbox.serve("echo").await;
    let ping = |flags: &str, variable: &str| {
        let mut command = sandbox.command(&format!("ping {address} {flags}"));
        Process::start(command.env("TENSORDUCT_KEY_FILE", variable)).wait()
    };
    ping("", "cluster.key").await.succeeds(&[&address]);
    ping("--key cluster.key", "absent").await.succeeds(&[&address]);
    ping("", "absent").await.fails(&["absent"]);
    ping("", "").await.fails(&["keygen", "--key", "TENSORDUCT_KEY_FILE"]);
}

#[tokio::test]
async fn certificates_stand_in_for_the_key() {
    let sandbox = Sandbox::new();
    let (ours, theirs) = (write_pem(&sandbox, "ours"), write_pem(&sandbox, "theirs"));
    let (_server, address) = sandbox.serve(&format!("echo {ours}")).await;
    let named = format!("{address} --server-name node.test");
    sandbox.run(&format!("ping {named} {ours}")).await.succeeds(&["node.test"]);
    let bench = format!("bench --connect {named} {ours} --bytes 64 --rounds 2");
    sandbox.run(&bench).await.succeeds(&["verified"]);

    sandbox.run(&format!("ping {named} {theirs}")).await.fails(&["unknown CA"]);
    sandbox.run(&format!("ping {address} {ours}")).await.fails(&["wrong name", "--server-name"]);
    sandbox.run(&format!("ping {address}")).await.fails(&["cluster key", "certificates"]);
}

#[tokio::test]
async fn ping_reports_the_peer_and_the_path() {
    let sandbox = Sandbox::new();
    let (_server, address) = sandbox.serve("echo").await;
    let words = ["identity", "round trip", "MTU", "socket buffers"];
    sandbox.run(&format!("ping {address}")).await.succeeds(&words);
    let report = sandbox.run(&format!("ping {address} --json")).await.json();
    assert_eq!(report["address"], address);
    for field in ["round_trip_us", "mtu", "send_buffer", "receive_buffer"] {
        assert!(report[field].as_f64().unwrap() > 0.0, "{report}");
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn shared_memory_is_used_unless_either_end_forbids_it_or_cannot_have_it() {
    let sandbox = Sandbox::new();
    for (setup, server, client, path) in [
        ("true", "--threads 3", "--threads 2", "shared memory"),
        ("true", "--no-shared-memory --threads 3", "--threads 2 --lanes 3", "network"),
        ("true", "", "--no-shared-memory", "network"),
        // A file of the memory's size would get the server killed.
        ("ulimit -f 100", "", "", "network"),
    ] {
        let (_server, address) = sandbox.serve_after(setup, &format!("echo {server}")).await;
        sandbox.run(&format!("ping {address} {client}")).await.succeeds(&[path]);
        let line = format!("bench --connect {address} --bytes 4000000 --rounds 2 --json {client}");
        assert_eq!(sandbox.run(&line).await.json()["data_path"], path);
    }
    let own_server = sandbox.run("bench --bytes 400000 --rounds 1 --no-shared-memory").await;
    own_server.succeeds(&["encrypted"]);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_peer_that_dies_while_it_shares_memory_is_reported_and_its_memory_is_let_go() {
    let sandbox = Sandbox::new();
    let (server, address) = sandbox.serve("echo").await;
    let holds_memory = || {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", server.id())).unwrap();
        maps.contains("tensorduct-slots")
    };
    let client = sandbox.start(&format!("bench --connect {address} --rounds 1000000"));
    let until = async |held: bool| {
        while holds_memory() != held {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    };
    timeout(PATIENCE, until(true)).await.unwrap();
    client.signal(Signal::KILL);
    timeout(PATIENCE, until(false)).await.unwrap();

    let client = sandbox.start(&format!("bench --connect {address} --rounds 1000000"));
    timeout(PATIENCE, until(true)).await.unwrap();
    tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    server.signal(Signal::KILL);
    client.wait().await.fails(&[&address]);
}

#[tokio::test]
async fn bench_reports_a_rate_that_follows_from_its_median() {
    let sandbox = Sandbox::new();
    let (_server, address) = sandbox.serve("echo").await;
    for (flags, bytes) in [
        (format!("--connect {address} --via pipe --bytes 3000000 --rounds 3"), 3e6),
        (format!("--connect {address} --via rpc --bytes 3000000 --rounds 3"), 3e6),
        (format!("--connect {address} --bytes 64 --rounds 1"), 64.0),
        (format!("--connect {address} --bytes 3000000 --rounds 2 --encoding int8 --lanes 3"), 3e6),
        (format!("--connect {address} --via rpc --bytes 400 --rounds 2 --encoding bf16"), 400.0),
        ("--bytes 3000000 --rounds 2 --encoding f16 --cubic".to_owned(), 3e6),
        // Its own server needs no key of the user's.
        ("--key absent --rounds 2".to_owned(), 4e7),
    ] {
        let report = sandbox.run(&format!("bench {flags} --json")).await.json();
        let number = |field: &str| report[field].as_f64().unwrap();
        assert!((number("mb_per_s") * number("p50_us") / bytes - 2.0).abs() < 1e-6, "{report}");
        assert!(number("p99_us") >= number("p50_us"), "{report}");
        assert!(number("first_mb_per_s") > 0.0, "{report}");
    }
}

#[tokio::test]
async fn either_signal_stops_a_server_cleanly_and_fails_a_receiver_that_has_nothing() {
    let sandbox = Sandbox::new();
    for signal in [Signal::INT, Signal::TERM] {
        let (server, _) = sandbox.serve("echo").await;
        server.signal(signal);
        server.wait().await.succeeds(&[]);
        let (receiver, _) = sandbox.serve("recv --out copy").await;
        receiver.signal(signal);
        receiver.wait().await.fails(&["interrupted before a version was in place"]);
    }
    assert_eq!(sandbox.files(), ["cluster.key"]);
}

#[tokio::test]
async fn a_server_that_is_stopped_tells_its_clients() {
    let sandbox = Sandbox::new();
    let (server, address) = sandbox.serve("echo --liveness 3600").await;
    let credentials = Credentials::from_key_file(sandbox.path("cluster.key")).unwrap();
    let endpoint = Endpoint::new(credentials).unwrap();
    let mut pipe = endpoint.connect(&address).await.unwrap();
    pipe.send(tensorduct::Message::new()).await.unwrap();
    pipe.recv().await.unwrap().unwrap();

    server.signal(Signal::TERM);
    let error = pipe.recv().await.unwrap_err();
    assert_ne!(error.kind(), tensorduct::ErrorKind::PeerLost, "{error}");
    server.wait().await.succeeds(&[]);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_server_that_is_killed_is_known_by_its_closed_port() {
    let sandbox = Sandbox::new();
    let (server, address) = sandbox.serve("echo --liveness 3600").await;
    let credentials = Credentials::from_key_file(sandbox.path("cluster.key")).unwrap();
    let patient = tensorduct::Config::default().liveness_timeout(PATIENCE * 2);
    let endpoint = Endpoint::with_config(credentials, patient).unwrap();
    let mut pipe = endpoint.connect(&address).await.unwrap();
    pipe.send(tensorduct::Message::new()).await.unwrap();
    pipe.recv().await.unwrap().unwrap();

    server.signal(Signal::KILL);
    let error = timeout(PATIENCE, pipe.recv()).await.unwrap().unwrap_err();
    assert!(error.to_string().contains("process has ended"), "{error}");
}

#[tokio::test]
async fn a_client_that_is_one_file_descriptor_short_says_so() {
    let sandbox = Sandbox::new();
    let (_server, address) = sandbox.serve("echo").await;
    let mut last_failure = None;
    for limit in 4..100 {
        let line = format!("ping {address} --timeout 2");
        let outcome = sandbox.start_after(&format!("ulimit -n {limit}"), &line).wait().await;
        if outcome.status.success() {
            break;
        }
        last_failure = Some(outcome);
    }
    last_failure.unwrap().fails(&["Too many open files"]);
}

#[tokio::test]
async fn a_busy_port_is_named() {
    let sandbox = Sandbox::new();
    let (_server, address) = sandbox.serve("echo").await;
    sandbox.run(&format!("echo --listen {address}")).await.fails(&[&address, "in use"]);
}

#[tokio::test]
async fn a_closed_port_fails_every_client_with_advice() {
    let sandbox = Sandbox::new();
    write_model(&sandbox);
    // Connected to itself, the port is closed to others, and no other test can be given it.
    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let address = socket.local_addr().unwrap().to_string();
    socket.connect(&address).await.unwrap();
    for client in ["ping --json", "bench --bytes 4 --connect", "send model --to"] {
        sandbox.run(&format!("{client} {address} --timeout 0.2")).await.fails(&[&address, "UDP"]);
    }
}

#[tokio::test]
async fn a_wrong_key_fails_at_once_and_the_file_then_arrives_byte_for_byte() {
    let sandbox = Sandbox::new();
    let metadata = write_model(&sandbox);
    fs::write(sandbox.path("copy"), "an older file").unwrap();
    sandbox.run("keygen other.key").await.succeeds(&[]);
    let (receiver, address) = sandbox.serve("recv --out copy").await;
    for client in ["ping", "bench --bytes 4 --connect", "send model --to"] {
        let line = format!("{client} {address} --key other.key --timeout 3600");
        sandbox.run(&line).await.fails(&[&address, "different cluster key"]);
    }
    sandbox.run(&format!("ping {address}")).await.succeeds(&[]);

    sandbox.run(&format!("send model --to {address}")).await.succeeds(&["3 tensors"]);
    // The sender's success alone means that the file is in place.
    assert!(fs::read(sandbox.path("copy")).unwrap() == fs::read(sandbox.path("model")).unwrap());
    assert_eq!(safetensors::load(sandbox.path("copy")).unwrap().1, metadata);
    receiver.wait().await.succeeds(&["3 tensors", "copy"]);
    assert_eq!(sandbox.files(), ["cluster.key", "copy", "model", "other.key"]);
}

#[tokio::test]
async fn a_header_from_another_writer_keeps_its_spacing_and_order() {
    let sandbox = Sandbox::new();
    let header = br#"{ "__metadata__": {"z": "1", "a": "2"} }   "#;
    let file = [&(header.len() as u64).to_le_bytes()[..], header].concat();
    fs::write(sandbox.path("model"), &file).unwrap();
    let (receiver, address) = sandbox.serve("recv --out copy").await;
    sandbox.run(&format!("send model --to {address}")).await.succeeds(&["0 tensors"]);
    receiver.wait().await.succeeds(&[]);
    assert_eq!(fs::read(sandbox.path("copy")).unwrap(), file);
}
