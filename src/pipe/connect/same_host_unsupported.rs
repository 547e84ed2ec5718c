//! What stands for `same_host.rs` on systems other than Linux, where no memory is ever shared.

use std::sync::Arc;

use crate::{
    pipe::{context::EndpointContext, session::Session},
    transport::Connection,
    wire::{Hello, Invitation},
};

pub(super) enum Invited {}

pub(super) enum Shared {}

pub(super) fn invite(_: &EndpointContext, _: &Connection) -> Option<Invited> {
    None
}

pub(super) fn visit(_: &EndpointContext, _: &Connection, _: &Hello) -> Option<Shared> {
    None
}

impl Invited {
    pub(super) fn invitation(&self) -> Invitation {
        match *self {}
    }

    pub(super) fn answer(self, _: &Connection, _: &Hello) -> Option<Shared> {
        match self {}
    }
}

impl Shared {
    pub(super) fn start(self, _: &EndpointContext, _: &Arc<Session>) {
        match self {}
    }
}
