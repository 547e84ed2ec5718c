//! The `kv` commands.

use serde_json::json;
use tensorduct::{
    Credentials, DType, Endpoint,
    kv::{Client, Init, TableSpec},
};

use crate::process::Sandbox;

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

#[tokio::test]
async fn bench_reports_both_rates() {
    let report = Sandbox::new().run("kv bench --rows 100 --dim 4 --batch 7 --json").await.json();
    for rate in ["pull_rows_per_s", "push_rows_per_s"] {
        assert!(report[rate].as_f64().unwrap() > 0.0, "{report}");
    }
}
