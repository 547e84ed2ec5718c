//! `tensorduct send` and `tensorduct recv`.

pub(crate) mod recv;
mod report;
pub(crate) mod send;
