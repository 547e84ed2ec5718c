//! The `kv` commands.

use serde_json::json;
use tensorduct::{
    Credentials, DType, Endpoint, ErrorKind,
    kv::{Client, Init, TableSpec},
};

use crate::{all, apply, column, common::fails, process::Sandbox};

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
    sandbox.run(&format!("kv restore other --connect {c}")).await.fails(&["other"]);
    sandbox.run(&format!("kv restore first --connect {c}")).await.succeeds(&["1 tables"]);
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
        let credentials = Credentials::from_key_file(sandbox.path("cluster.key")).unwrap();
        let endpoint = Endpoint::new(credentials).unwrap();
        let kv = Client::connect(&endpoint, 0, [address]).await.unwrap();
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
        let kv = Client::connect(&endpoint, 0, [address]).await.unwrap();
        let tables = kv.restore("s").await.unwrap();
        assert_eq!((tables.len(), all(&tables[0]).await), (1, vec![1.0; 2]));
        kv.save("s").await.unwrap();
    }
}

#[tokio::test]
async fn bench_reports_both_rates() {
    let report = Sandbox::new().run("kv bench --rows 100 --dim 4 --batch 7 --json").await.json();
    for rate in ["pull_rows_per_s", "push_rows_per_s"] {
        assert!(report[rate].as_f64().unwrap() > 0.0, "{report}");
    }
}
