//! The `kv` commands.

use serde_json::json;
use tensorduct::{
    Credentials, DType, Endpoint, ErrorKind,
    kv::{Client, Init, Rule, TableSpec},
};

use crate::{all, apply, column, common::fails, process::Sandbox};

/// A client of rank 0 of the server at `address`.
async fn connect(sandbox: &Sandbox, address: &str) -> Client {
    let credentials = Credentials::from_key_file(sandbox.path("cluster.key")).unwrap();
    Client::connect(&Endpoint::new(credentials).unwrap(), 0, [address]).await.unwrap()
}

#[tokio::test]
async fn a_store_is_listed_saved_and_restored_onto_fewer_servers() {
    let sandbox = Sandbox::new();
    let serve = "kv serve --clients 1 --snapshot-dir snapshots --allow-shutdown";
    let ((first, a), (second, b)) = (sandbox.serve(serve).await, sandbox.serve(serve).await);
    std::fs::write(sandbox.path("hosts"), format!("{a}\n{b}\n")).unwrap();
    sandbox.run("kv list --hosts hosts").await.succeeds(&["no tables"]);

    let credentials = Credentials::from_key_file(sandbox.path("cluster.key")).unwrap();
    let endpoint = Endpoint::new(credentials).unwrap();
    let kv = Client::connect(&endpoint, 0, [&a, &b]).await.unwrap();
    let spec = TableSpec::new("em\nbed", DType::F32, &[4, 2]).init(Init::Constant(7.0));
    kv.create(spec).await.unwrap();
    kv.close().await.unwrap();

    sandbox.run("kv list --hosts hosts").await.succeeds(&["\"em\\nbed\"", "2..4 on 1"]);
    sandbox.run("kv save ../out --hosts hosts").await.fails(&["../out"]);
    sandbox.run("kv save first --hosts hosts").await.succeeds(&["first"]);
    sandbox.run("kv shutdown --hosts hosts").await.succeeds(&[]);
    first.wait().await.succeeds(&[]);
    second.wait().await.succeeds(&[]);

    let (_third, c) = sandbox.serve("kv serve --clients 1 --snapshot-dir snapshots").await;
    sandbox.run(&format!("kv restore other --connect {c}")).await.fails(&["other", "no snapshot"]);
    sandbox
        .run(&format!("kv restore first --connect {c}"))
        .await
        .succeeds(&["1 tables", "version 1, saved"]);
    let listed = sandbox.run(&format!("kv list --json --connect {c}")).await.json();
    assert_eq!(listed["tables"][0]["shape"], json!([4, 2]));
    sandbox.run(&format!("kv shutdown --connect {c}")).await.fails(&["shut"]);
}

/// Past its limit on the size of a file, a process is killed, or its write fails if it ignores that.
#[tokio::test]
async fn a_server_that_is_killed_or_out_of_space_amid_a_save_leaves_the_last_snapshot() {
    for killed in [true, false] {
        let (sandbox, serve) = (Sandbox::new(), "kv serve --clients 1 --snapshot-dir snapshots");
        let limit = "ulimit -c 0 && ulimit -f 100";
        let setup = if killed { limit.into() } else { format!("{limit} && trap '' XFSZ") };
        let (server, address) = sandbox.serve_after(&setup, serve).await;
        let kv = connect(&sandbox, &address).await;
        let small = kv.create(column("a", 2).init(Init::Constant(1.0))).await.unwrap();
        kv.save("s").await.unwrap();

        apply(&small, &[0, 1], &[1.0; 2]).await.unwrap();
        kv.create(column("b", 1_000_000)).await.unwrap();
        if killed {
            tokio::select! {
                saved = kv.save("s") => panic!("the server lived to answer {saved:?}"),
                outcome = server.wait() => assert_eq!(outcome.status.code(), None),
            }
        } else {
            fails(kv.save("s").await, ErrorKind::Io, &["too large"]);
            assert_eq!(all(&small).await, [2.0; 2]);
        }

        let (_server, address) = sandbox.serve(serve).await;
        let kv = connect(&sandbox, &address).await;
        let tables = kv.restore("s").await.unwrap();
        assert_eq!((tables.len(), all(&tables[0]).await), (1, vec![1.0; 2]));
        kv.save("s").await.unwrap();
    }
}

#[tokio::test]
async fn bench_reports_both_rates() {
    let bench = async |flags: &str| {
        Sandbox::new().run(&format!("kv bench --rows 100 --dim 4 --batch 7 {flags}")).await.json()
    };
    let reports = tokio::join!(bench("--json"), bench("--json --keyed"));
    for rate in ["pull_rows_per_s", "push_rows_per_s"] {
        for report in [&reports.0, &reports.1] {
            assert!(report[rate].as_f64().unwrap() > 0.0, "{report}");
        }
    }
}

#[tokio::test]
async fn a_listing_has_a_keyed_tables_rows_and_present_settings() {
    let sandbox = Sandbox::new();
    let (_server, address) = sandbox.serve("kv serve --clients 1").await;
    let spec = TableSpec::keyed("t", DType::F32, &[2]).rule(Rule::sgd(1.0)).max_rows_per_server(9);
    let table = connect(&sandbox, &address).await.create(spec).await.unwrap();
    table.set_rate(0.25).await.unwrap();
    table.pull(&[-1, 1 << 50]).await.unwrap();
    let list = format!("kv list --connect {address}");
    sandbox.run(&list).await.succeeds(&["keyed f32[2]", "0.25", "2 rows on 0; at most 9"]);
    let listed = &sandbox.run(&format!("{list} --json")).await.json()["tables"][0];
    assert_eq!((&listed["rows"], &listed["rule"]), (&json!(2), &json!({"sgd": {"rate": 0.25}})));
}

#[tokio::test]
async fn a_missed_restore_is_pointed_out_and_can_be_undone() {
    let sandbox = Sandbox::new();
    let serve = "kv serve --clients 1 --snapshot-dir snapshots --keep-snapshots 1 --allow-shutdown";
    let mut logs = Vec::new();
    for first_value in [7.0, 0.0] {
        let (server, address) = sandbox.serve(serve).await;
        let kv = connect(&sandbox, &address).await;
        kv.create(column("t", 2).init(Init::Constant(first_value))).await.unwrap();
        let saved = sandbox.run(&format!("kv save s --connect {address}")).await;
        assert!(saved.status.success(), "{saved:?}");
        kv.shutdown_servers().await.unwrap();
        logs.push((server.wait().await.stderr, saved.stderr));
    }
    assert_eq!(logs[0], (String::new(), String::new()));
    assert!(logs[1].0.contains("holds snapshots: \"s\"") && logs[1].0.contains("did not come"));
    assert!(logs[1].1.contains("did not come from versions [1]"), "{logs:?}");

    let offline = async |line: &str| {
        sandbox.run(&format!("kv snapshots {line} --snapshot-dir snapshots")).await
    };
    offline("list").await.succeeds(&["\"s\" version 1, saved", "\"s\" version 2 (newest)"]);
    offline("verify s --version 1").await.succeeds(&["version 1", "is whole"]);
    let (_server, address) = sandbox.serve(&format!("{serve} --restore s --version 1")).await;
    assert_eq!(all(&connect(&sandbox, &address).await.table("t").await.unwrap()).await, [7.0; 2]);
    let online = async |line: &str| sandbox.run(&format!("kv {line} --connect {address}")).await;
    online("snapshots delete s --version 2").await.succeeds(&["deleted"]);
    online("restore s --version 2").await.fails(&["whole manifest: 1"]);
    assert_eq!(online("snapshots list --json").await.json()["versions"][0]["newest"], true);

    let shard = sandbox.path("snapshots/s/1/table0-rows0-2.safetensors");
    let mut bytes = std::fs::read(&shard).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(shard, bytes).unwrap();
    let words = ["table0-rows0-2.safetensors", "damaged"];
    offline("verify s").await.fails(&words);
    sandbox.run(&format!("{serve} --restore s --listen 127.0.0.1:0")).await.fails(&words);
}

#[tokio::test]
async fn a_log_that_cannot_be_written_stops_nothing() {
    // A full disk, a pipe whose reader has gone, and one whose reader does not read.
    let setups = [
        "exec 2>/dev/full",
        "mkfifo log && exec 3<>log 2>log 3<&-",
        "mkfifo log && exec 2<>log && { dd if=/dev/zero of=log bs=1 oflag=nonblock 2>/dev/null; true; }",
    ];
    for setup in setups {
        let sandbox = Sandbox::new();
        let (_server, address) = sandbox.serve_after(setup, "kv serve --clients 1 -v").await;
        for _ in 0..3 {
            sandbox.run(&format!("kv list --connect {address}")).await.succeeds(&["no tables"]);
        }
    }
    let sandbox = Sandbox::new();
    let failed = sandbox.start_after(setups[0], "kv list --hosts none").wait().await;
    assert_eq!(failed.status.code(), Some(1));
}
