//! Every metric. `docs/metrics.md` lists their labels.

use super::{
    level::Level,
    series::{Kind, Metric},
};

/// Declares each metric, and the list of them all.
macro_rules! metrics {
    ($($kind:ident $constant:ident $name:literal $help:literal;)*) => {
        $(pub(crate) static $constant: Metric =
            Metric { kind: Kind::$kind, name: concat!("tensorduct_", $name), help: $help };)*
        pub(super) static ALL: &[&Metric] = &[$(&$constant),*];
    };
}

/// Declares each series that is a sum, and the list of them all.
macro_rules! levels {
    ($($constant:ident $metric:ident $label:literal $value:literal;)*) => {
        $(pub(crate) static $constant: Level = Level::new(&$metric, $label, $value);)*
        pub(super) static LEVELS: &[&Level] = &[$(&$constant),*];
    };
}

metrics! {
    Counter SERVER_CALLS "rpc_server_calls_total"
        "Calls that a server has ended or refused";
    Histogram SERVER_CALL_TIME "rpc_server_call_duration_seconds"
        "The time from the arrival of a call to its end";
    Gauge SERVER_IN_FLIGHT "rpc_server_calls_in_flight"
        "Calls that a server is working on";
    Counter CLIENT_CALLS "rpc_client_calls_total"
        "Calls that have ended for their caller";
    Histogram CLIENT_CALL_TIME "rpc_client_call_duration_seconds"
        "The time that a caller waited";
    Gauge CLIENT_IN_FLIGHT "rpc_client_calls_in_flight"
        "Calls that callers are waiting for";
    Counter CLIENT_RETRIES "rpc_client_retries_total"
        "Tries of a call after its first";
    Gauge REPLICAS "rpc_client_replicas"
        "Replicas that clients know of";
    Gauge CONNECTIONS "connections"
        "Open connections, without their lanes";
    Counter CONNECTIONS_CLOSED "connections_closed_total"
        "Connections that have ended";
    Counter HANDSHAKE_FAILURES "handshake_failures_total"
        "Handshakes that failed after the peer had answered";
    Counter PIPES_REFUSED "pipes_refused_total"
        "Pipes that were refused before any service saw them";
    Counter SENT_BYTES "sent_bytes_total"
        "Bytes sent, with headers and repairs";
    Counter RECEIVED_BYTES "received_bytes_total"
        "Bytes received, with headers and repairs";
    Counter SENT_PACKETS "sent_packets_total"
        "Packets sent";
    Counter LOST_PACKETS "lost_packets_total"
        "Packets sent and then judged lost";
    Histogram ROUND_TRIP "round_trip_seconds"
        "The round trip of each connection, sampled every second or two";
    Gauge MEMORY_LIMIT "memory_budget_bytes"
        "The limit of a memory budget";
    Gauge MEMORY_USED "memory_budget_used_bytes"
        "How much of a memory budget is spoken for";
    Counter KV_ROWS "kv_rows_total"
        "Rows that a KV server has sent or applied";
    Counter GROUP_OPERATIONS "group_operations_total"
        "Operations of a group that have ended for their caller";
    Histogram GROUP_OPERATION_TIME "group_operation_duration_seconds"
        "The time from the call of an operation to its outcome";
    Counter CREDENTIAL_RELOADS "credential_reloads_total"
        "Changes of the credential files";
    Gauge CERTIFICATE_EXPIRY "certificate_expiry_timestamp_seconds"
        "When the certificate that is presented expires";
}

levels! {
    CLIENT_CONNECTIONS CONNECTIONS "role" "client";
    SERVER_CONNECTIONS CONNECTIONS "role" "server";
    UNREACHABLE_REPLICAS REPLICAS "state" "unreachable";
    READY_REPLICAS REPLICAS "state" "ready";
    NOT_READY_REPLICAS REPLICAS "state" "not_ready";
    LEAVING_REPLICAS REPLICAS "state" "leaving";
    SILENT_REPLICAS REPLICAS "state" "silent";
    ENDPOINT_LIMIT MEMORY_LIMIT "budget" "endpoint";
    ENDPOINT_USED MEMORY_USED "budget" "endpoint";
    RPC_REQUESTS_LIMIT MEMORY_LIMIT "budget" "rpc_requests";
    RPC_REQUESTS_USED MEMORY_USED "budget" "rpc_requests";
    RPC_REPLIES_LIMIT MEMORY_LIMIT "budget" "rpc_replies";
    RPC_REPLIES_USED MEMORY_USED "budget" "rpc_replies";
    KV_CALLS_LIMIT MEMORY_LIMIT "budget" "kv_calls";
    KV_CALLS_USED MEMORY_USED "budget" "kv_calls";
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_metric_and_only_counters_end_in_total() {
        let manual = include_str!("../../docs/metrics.md");
        for metric in ALL {
            let name = metric.name.strip_prefix("tensorduct_").unwrap();
            assert!(manual.contains(&format!("`{name}`")), "{name}");
            assert_eq!(name.ends_with("_total"), matches!(metric.kind, Kind::Counter), "{name}");
        }
    }
}
