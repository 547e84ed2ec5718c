//! The native half of the Python package, `tensorduct._native`. Its stubs are in `_native.pyi`.
//!
//! One rule shapes it: no network thread ever takes the GIL. So Python may hold the GIL for as long
//! as it likes, and may exit at any time.
//!
//! - Whatever waits is returned as a [`future::Future`], which a Python thread polls.
//! - Whatever needs the GIL on a network thread goes into the [`mailbox`].

mod arguments;
mod bell;
mod closable;
mod close_on_drop;
mod cluster;
mod endpoint;
mod error;
mod exit;
mod future;
mod graph;
mod graph_queue;
mod graph_store;
mod group;
mod handle;
mod kv_client;
mod kv_server;
mod kv_spec;
mod kv_table;
mod log;
mod mailbox;
mod message;
mod network;
mod pipe;
mod queue;
mod rpc;
mod shared_tensor;
mod tensor;
mod transfer;

use std::{
    ffi::OsString,
    sync::{Mutex, MutexGuard, PoisonError},
};

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    use super::{
        bell::Bell,
        cluster::{generate_key, load_hosts, rank_from_env},
        endpoint::{Endpoint, Listener, serve_metrics},
        exit::{
            begin_exit_stage, close_endpoints, has_open_endpoints, is_closing_dropped,
            outlast_exit_stage,
        },
        future::Future,
        graph::{Graph, Sampler, Subgraph, WeightedGraph},
        graph_queue::{SubgraphReceiver, SubgraphSender},
        graph_store::{Store, StoreServer},
        group::{Feedback, Group},
        kv_client::KvClient,
        kv_server::KvServer,
        kv_spec::TableSpec,
        kv_table::Table,
        log::{set_log_level, take_log},
        mailbox::{forget_parent, free_discarded, running_networks},
        pipe::Pipe,
        queue::{QueueReceiver, QueueSender},
        rpc::{Call, Replicas, RpcClient, RpcServer, Stream},
        run_command,
        shared_tensor::SharedTensor,
        tensor::Tensor,
        transfer::{TransferIncoming, TransferReceiver, TransferSender},
    };
}

/// Runs the `tensorduct` command, and returns whether it succeeded.
#[pyfunction]
fn run_command(py: Python<'_>, launcher: Vec<OsString>, arguments: Vec<OsString>) -> bool {
    py.detach(|| tensorduct_command::run_embedded(launcher, arguments))
}

/// Locks `mutex`, whether or not a panic has poisoned it. No Python code may run while it is held.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
