//! The properties that the fuzz targets assert, so that `cargo test` can replay their seeds.
//! Outside the compatibility promise.

mod graph;
mod hosts;
mod kv;
mod pipes;
mod rpc;
mod tcp;
mod wire;

/// Asserts a property of the code on arbitrary bytes, and panics if it does not hold.
pub type Target = fn(&[u8]);

/// Every target, by the name that it has in `fuzz/`.
pub const TARGETS: &[(&str, Target)] = &[
    ("raw_bytes", wire::raw_bytes),
    ("round_trip", wire::round_trip),
    ("chunking", wire::chunking),
    ("reassembly", wire::reassembly),
    ("two_ends", pipes::two_ends),
    ("rpc_call", rpc::call),
    ("host_file", hosts::host_file),
    ("kv_request", kv::request),
    ("subgraph", graph::subgraph),
    ("edge_list", graph::edge_list),
    ("group_packet", crate::group::fuzzing::packet),
    ("group_member", crate::group::fuzzing::member),
    ("transfer_formats", crate::transfer::fuzzing::formats),
    ("tcp_frames", tcp::frames),
];

/// Runs the target called `name`.
pub fn run(name: &str, data: &[u8]) {
    let (_, target) = TARGETS.iter().find(|(known, _)| *known == name).expect("a known target");
    target(data);
}
