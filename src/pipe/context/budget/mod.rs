//! One memory budget for an endpoint, which its connections borrow their credit from.

mod lease;
mod ledger;

pub(in crate::pipe) use lease::{Budget, Lease};
