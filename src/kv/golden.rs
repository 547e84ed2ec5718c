//! The bytes of the KV messages, which later releases must read and write alike.

use std::time::Duration;

use serde::{Serialize, de::DeserializeOwned};

use super::{
    Expiry, Init, Rule, TableSpec, WeightDecay, protocol::*, rule::Setting, snapshot::Manifest,
    spec::Definition,
};
use crate::{
    DType, Error, Tensor,
    rpc::{Method, StreamingMethod, body},
};

/// Each line of `golden.txt` is a name and a body in hex. Lines are only ever added.
fn check<T: Serialize + DeserializeOwned>(name: &str, value: T) {
    let now = body::encode(Vec::new(), &value).unwrap();
    let line = include_str!("golden.txt")
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    let old =
        hex::decode(line.unwrap_or_else(|| panic!("add: {name} {}", hex::encode(now.metadata()))));
    assert_eq!(now.metadata()[..], old.unwrap(), "{name}");
    let read: T = body::decode(now.clone(), 0).unwrap();
    assert_eq!(body::encode(Vec::new(), &read).unwrap(), now, "{name}");
}

fn addressed<T>(request: T) -> Addressed<T> {
    Addressed { incarnation: 1, client: [2, 3], after: 4, request }
}

fn call<T>(case: &str, request: T)
where
    Addressed<T>: Method,
{
    check(&format!("{}{case}", Addressed::<T>::NAME), addressed(request));
}

#[test]
fn messages_are_those_of_the_first_release() {
    assert_eq!(super::SERVICE, "tensorduct.kv");
    let (table, ids) =
        (|| TableRef { name: "t".into(), generation: 5 }, || Tensor::from(vec![0_i64]));
    let definition = |rule| Definition { rule, ..Definition::new("t".into(), DType::F32, &[4, 2]) };
    let manifest = || Manifest::parse(include_str!("../../tests/kv/golden/manifest.json")).unwrap();

    check(
        Session::NAME,
        Session { client: [2, 3], rank: Some(1), incarnation: Some(1), settled: 6 },
    );
    check(
        "step",
        Step {
            number: 7,
            settled: 6,
            push: Some(Push { table: table(), ids: ids(), rows: ids() }),
            change: None,
        },
    );
    check("welcome", Answer::Welcome { incarnation: 1, remembered: true, revision: 0 });
    check("done", Answer::Done { number: 7, error: Some(Error::invalid("no")) });
    check(
        "shard",
        ShardInfo {
            definition: definition(Rule::adam(0.5)),
            rows: 0..2,
            generation: 5,
            complete: true,
            non_finite: 0,
            origin: None,
        },
    );
    check("pass", Pass { door: "d".into(), token: [8, 9] });
    let creates = [
        (Rule::Add, Init::Zeros),
        (Rule::Assign, Init::Constant(1.0)),
        (Rule::sgd(0.5), Init::Uniform { low: 0.0, high: 1.0, seed: 1 }),
        (Rule::adagrad(0.5), Init::Normal { mean: 0.0, std: 1.0, seed: 1 }),
        (Rule::Function("f".into()), Init::Tensor(ids())),
    ];
    for (case, (rule, init)) in creates.into_iter().enumerate() {
        call(
            &case.to_string(),
            Create { definition: definition(rule), rows: 0..2, init: Some(init) },
        );
    }
    call("", Describe { name: Some("t".into()) });
    call("", Delete { table: table(), unless_complete: true });
    call("0", Pull { table: table(), rows: Selection::Ids(ids()), encoding: 3, peek: false });
    call("1", Pull { table: table(), rows: Selection::Range(0..2), encoding: 0, peek: false });
    call(
        "",
        Barrier {
            ranks: Some([0, 1].into()),
            timeout: Duration::from_millis(1500),
            fault: None,
            number: None,
        },
    );
    call("", Share { table: table() });
    let write = Stage::Write { version: 1, tables: vec![(0, table())] };
    for (case, stage) in
        [Stage::Begin, write, Stage::Commit(manifest()), Stage::Prune(1), Stage::Discard(1)]
            .into_iter()
            .enumerate()
    {
        call(&case.to_string(), Save { name: "s".into(), stage });
    }
    call("", ReadManifest { name: "s".into(), version: None });
    call("", Shutdown {});
    check(
        Addressed::<Restore>::NAME,
        addressed(Restore { name: "s".into(), manifest: manifest(), rows: vec![0..2, 2..4] }),
    );
}

#[test]
fn messages_are_those_of_revision_1() {
    let table = || TableRef { name: "t".into(), generation: 5 };
    let ids = || Tensor::from(vec![0_i64]);
    let keyed = TableSpec::keyed("t", DType::F32, &[2]).rule(Rule::row_adagrad(0.5));
    let keyed = keyed.weight_decay(WeightDecay::L2(0.5)).max_rows_per_server(9);
    let settings = keyed.definition.settings();
    for (case, expiry) in
        [("-steps", Expiry::Steps(3)), ("-time", Expiry::Time(Duration::from_secs(3)))]
    {
        let definition = keyed.clone().expiry(expiry).definition;
        call(case, Create { definition, rows: 0..2, init: None });
    }
    for (case, setting) in [
        ("rate", Setting::Rate(0.5)),
        ("rule", Setting::Rule(Rule::sgd(0.5))),
        ("decay", Setting::WeightDecay(WeightDecay::Decoupled(0.5))),
    ] {
        let change = Update::Change(Change { table: table(), setting });
        check(&format!("step-{case}"), Step::new(7, 6, Some(change)));
    }
    call("-peek", Pull { table: table(), rows: Selection::Ids(ids()), encoding: 0, peek: true });
    call("", Contains { table: table(), ids: ids() });
    call("", ListIds { table: table(), from: 8 });
    call("", CountRows { table: table() });
    call("", ReadSettings { table: table() });
    call("", Busy {});
    call("", ListSnapshots {});
    call("", DeleteSnapshot { name: "s".into(), version: 1 });
    call("", WriteShards { name: "s".into(), version: 1, tables: vec![(0, table())] });
    let files = vec![WrittenFile { checksum: 7, settings: Some(settings) }];
    check("written", Written { files, sources: [1].into() });
}
