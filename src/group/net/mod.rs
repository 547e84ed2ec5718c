//! A group's one task, which finds the other processes and serves a link to each.

mod contacts;
mod finder;
mod link;
mod meter;
mod subgroups;
mod task;

pub(super) use subgroups::Subgroup;
pub(super) use task::{Command, Start, Status, spawn};
