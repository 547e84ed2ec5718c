//! `tensorduct kv list`.

use serde_json::{Value, json};
use tensorduct::{
    Result,
    kv::{Client, OptimizerSettings, Table, WeightDecay},
};

use crate::common::say;

/// A table, and what its servers say of it.
pub(super) struct Listed {
    table: Table,
    rows: u64,
    settings: OptimizerSettings,
    non_finite: u64,
}

pub(super) async fn tables(kv: &Client) -> Result<Vec<Listed>> {
    let mut listed = Vec::new();
    for table in kv.tables().await? {
        listed.push(Listed {
            rows: table.num_rows().await?,
            settings: table.optimizer_settings().await?,
            non_finite: table.non_finite_pushes().await?,
            table,
        });
    }
    Ok(listed)
}

pub(super) fn print(tables: &[Listed], json: bool) -> Result<()> {
    if json {
        return say(json!({"tables": Vec::from_iter(tables.iter().map(as_json))}));
    }
    if tables.is_empty() {
        return say("there are no tables");
    }
    tables.iter().try_for_each(|listed| say(as_line(listed)))
}

fn as_json(Listed { table, rows, settings, non_finite }: &Listed) -> Value {
    let unit = if table.is_keyed() { "buckets" } else { "rows" };
    let shards = table.shards().map(|(server, range)| json!({"server": server, unit: range}));
    json!({
        "name": table.name(),
        "dtype": table.dtype(),
        "shape": table.shape(),
        "keyed": table.is_keyed(),
        "rows": rows,
        "expiry": table.expiry(),
        "max_rows_per_server": table.max_rows_per_server(),
        "rule": settings.rule,
        "weight_decay": settings.weight_decay,
        "shared": table.is_shared(),
        "shards": Vec::from_iter(shards),
        "non_finite_pushes": non_finite,
    })
}

fn as_line(Listed { table, rows, settings, non_finite }: &Listed) -> String {
    let (name, dtype, shape, rule) = (table.name(), table.dtype(), table.shape(), &settings.rule);
    let mut line = if table.is_keyed() {
        let servers = Vec::from_iter(table.shards().map(|(server, _)| server.to_string()));
        let row = &shape[1..];
        format!("{name:?} keyed {dtype}{row:?} {rule:?}, {rows} rows on {}", servers.join(", "))
    } else {
        let shards = table.shards().map(|(server, rows)| format!("{rows:?} on {server}"));
        format!("{name:?} {dtype}{shape:?} {rule:?}, rows {}", Vec::from_iter(shards).join(", "))
    };
    if let Some(most) = table.max_rows_per_server() {
        line += &format!("; at most {most} on each");
    }
    if let Some(expiry) = table.expiry() {
        line += &format!("; expiry {expiry:?}");
    }
    if settings.weight_decay != WeightDecay::None {
        line += &format!("; weight decay {:?}", settings.weight_decay);
    }
    if *non_finite > 0 {
        line += &format!("; {non_finite} pushes held a NaN or an infinity");
    }
    line
}
