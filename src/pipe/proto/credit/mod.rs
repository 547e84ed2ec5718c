//! The credit that bounds what a sender has ahead of its reader.
//!
//! Each pipe has a small reserve. What it uses beyond that, its *excess*, comes out of a budget
//! that the pipes of a connection share. Both ends keep this account. The sender charges a message
//! earlier than the receiver and releases it later, so a sender that keeps within the budget is
//! never seen to exceed it.
//!
//! The budget is lent out of the receiving endpoint's, and can change. A receiver raises it before
//! it says so, and a sender lowers it before it says so, which keeps the same order.

mod account;
mod receiving;
mod sending;
mod usage;

pub(super) use account::Account;
pub(super) use receiving::{Charge, ReceiveCredit};
pub(crate) use receiving::{Demand, Terms};
pub(super) use sending::SendCredit;
pub(crate) use usage::{MemoryUsage, OutsideCredit};
