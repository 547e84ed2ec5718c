#![doc = include_str!("../README.md")]

mod allowance;
// Each store uses only a part of `barrier` and `shm`.
#[cfg(any(feature = "graph", feature = "kv"))]
#[cfg_attr(not(all(feature = "graph", feature = "kv")), allow(dead_code, unused_imports))]
mod barrier;
#[cfg(feature = "rpc")]
mod budget;
mod cluster;
#[cfg(feature = "cuda")]
pub mod cuda;
// Without the feature no device can be opened, so the code that moves tensors needs no conditions.
#[cfg(not(feature = "cuda"))]
#[allow(dead_code, unreachable_pub)]
mod cuda;
mod error;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
#[cfg(feature = "graph")]
pub mod graph;
#[cfg(feature = "group")]
pub mod group;
#[cfg(feature = "kv")]
pub mod kv;
mod per_process;
mod pipe;
#[cfg(any(feature = "graph", feature = "kv"))]
mod prefetch;
pub mod queue;
mod ranks;
mod retry;
#[cfg(feature = "rpc")]
pub mod rpc;
mod secrets;
#[cfg(feature = "shm")]
#[cfg_attr(not(all(feature = "graph", feature = "kv")), allow(dead_code, unused_imports))]
mod shm;
mod sync;
mod telemetry;
mod tensor;
mod text;
mod tls;
#[cfg(feature = "transfer")]
pub mod transfer;
mod transport;
mod uri;
// Public only for the fuzz targets, tests and benchmarks. Outside the compatibility promise.
#[cfg(not(doc))]
#[doc(hidden)]
pub mod wire;
// Were it hidden from rustdoc, the API's listing would lack the items that are exported from it.
#[cfg(doc)]
mod wire;

pub use bytes;
pub use half;
pub use metrics;
pub use ndarray;

pub use cluster::{Address, Hosts, Rank, ToAddress};
pub use error::{Error, ErrorKind, Result, Role};
pub use pipe::{
    Config, DataPath, Endpoint, Health, Listener, Offer, Peer, Ping, Pipe, RecvHalf, SendHalf,
    Stats,
};
#[cfg(feature = "shm")]
pub use shm::SharedTensor;
#[cfg(feature = "prometheus")]
pub use telemetry::serve_metrics;
#[cfg(feature = "safetensors")]
pub use tensor::safetensors;
pub use tensor::{
    DType, Element, Encoding, F8E4M3, F8E5M2, Released, Tensor, TensorMut, TensorSpec,
};
pub use tls::{ClusterKey, Credentials, Identity};
#[cfg(feature = "sim")]
#[doc(hidden)]
pub use transport::sim;
pub use transport::{Carrier, Congestion};
pub use wire::{Descriptor, Limits, Message};
