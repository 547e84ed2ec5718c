//! Tests that need the inside of the crate.

#[cfg(target_os = "linux")]
mod same_host;
mod scripted;
