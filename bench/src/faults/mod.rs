//! The promises that hold under outages, kills and floods.

pub mod connections;
pub mod flood;
pub mod kill;
pub mod outages;
#[path = "../../../tests/schedules/schedule/mod.rs"]
mod schedule;
pub mod schedules;
pub mod server;
