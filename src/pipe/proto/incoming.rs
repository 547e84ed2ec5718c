//! One message that the peer has announced and the application has not taken.

use std::{sync::Arc, task::Waker};

use crate::{
    Descriptor, Error, Message, Result, TensorMut,
    wire::{Assembly, Layout},
};

#[derive(Debug)]
pub(crate) enum Incoming {
    Inline(Message),
    /// An inline message whose descriptor an offer has shared.
    Offered(Arc<Message>),
    Striped(Striped),
}

#[derive(Debug)]
pub(crate) struct Striped {
    descriptor: Arc<Descriptor>,
    stripe_shift: u8,
    pub(super) memory: Memory,
}

/// Where a striped message lands.
///
/// ```text
///  Ask ─▶ Asking ─┬─ `recv` allocates for it: Grant ─────────────────────────┐
///                 │ buffers are posted for it: Grant                         ▼
///  Striped ───────┴─▶ Unchosen ─ its first stripe comes ─▶ Preparing ─┬─▶ Assembling
///                                                                       └─▶ Lacking
/// ```
///
/// The choice waits for the first stripe, which may come long after the descriptor, so that
/// buffers posted in between are still used. A message that is whole in other memory than its buffers
/// goes back to `Preparing` if a GPU has to copy it there.
#[derive(Debug)]
pub(super) enum Memory {
    Asking,
    Unchosen,
    /// A task is carrying out an [`AssemblyPlan`], outside the lock.
    Preparing,
    /// Streams hold it weakly, so dropping this frees the memory.
    Assembling(Arc<Assembly>),
    /// The host had too little. The message is refused when its turn comes.
    Lacking(Error),
}

/// What it takes to give a message its memory. That is too slow to do under the session's lock.
#[derive(Debug)]
pub(crate) struct AssemblyPlan {
    descriptor: Arc<Descriptor>,
    stripe_shift: u8,
    /// The caller's buffers, or `None` for new memory.
    buffers: Option<Vec<TensorMut>>,
}

/// A whole message that has left the queue. Turning it into a [`Message`] may copy it.
#[derive(Debug)]
pub(crate) struct Taken {
    pub(super) incoming: Incoming,
    /// The caller's buffers, if the message has landed elsewhere.
    pub(super) copy_into: Option<Vec<TensorMut>>,
}

/// A message's descriptor, to be read outside the lock.
#[derive(Debug)]
pub(crate) enum SharedDescriptor {
    Inline(Arc<Message>),
    Striped(Arc<Descriptor>),
}

impl Incoming {
    pub(super) fn striped(descriptor: Box<Descriptor>, stripe_shift: u8, asks: bool) -> Self {
        let memory = if asks { Memory::Asking } else { Memory::Unchosen };
        Self::Striped(Striped { descriptor: descriptor.into(), stripe_shift, memory })
    }

    pub(crate) fn descriptor(&self) -> &Descriptor {
        match self {
            Self::Inline(message) => message.descriptor(),
            Self::Offered(message) => message.descriptor(),
            Self::Striped(striped) => &striped.descriptor,
        }
    }

    /// The descriptor, without the copy that could take long under the lock.
    pub(crate) fn share_descriptor(&mut self) -> SharedDescriptor {
        let message = match self {
            Self::Striped(striped) => return SharedDescriptor::Striped(striped.descriptor.clone()),
            Self::Offered(message) => message.clone(),
            Self::Inline(message) => Arc::new(std::mem::take(message)),
        };
        *self = Self::Offered(message.clone());
        SharedDescriptor::Inline(message)
    }

    /// Whether it waits for a grant, and so uses no memory until it is received.
    pub(crate) fn is_asking(&self) -> bool {
        matches!(self, Self::Striped(Striped { memory: Memory::Asking, .. }))
    }

    /// The outcome of its copies to a GPU, if it has any and they have ended.
    pub(super) fn copy_outcome(&self) -> Option<Result<()>> {
        let Self::Striped(Striped { memory: Memory::Assembling(assembly), .. }) = self else {
            return None;
        };
        assembly.copies()?.outcome()
    }

    /// Whether a whole message has landed in the very memory of `buffers`.
    pub(super) fn lies_in(&self, buffers: &[TensorMut]) -> bool {
        matches!(self, Self::Striped(Striped { memory: Memory::Assembling(assembly), .. }) if assembly.lies_in(buffers))
    }

    /// Takes a whole message out, to be copied to `buffers` by the plan.
    pub(super) fn start_again(&mut self, buffers: Vec<TensorMut>) -> (Taken, AssemblyPlan) {
        let (descriptor, stripe_shift) = match self {
            Self::Striped(striped) => (striped.descriptor.clone(), striped.stripe_shift),
            _ => (Arc::new(self.descriptor().clone()), *Layout::SHIFTS.end()),
        };
        let again = Striped { descriptor, stripe_shift, memory: Memory::Preparing };
        let plan = again.plan(Some(buffers));
        let incoming = std::mem::replace(self, Self::Striped(again));
        (Taken { incoming, copy_into: None }, plan)
    }

    pub(super) fn is_inline(&self) -> bool {
        !matches!(self, Self::Striped(_))
    }

    pub(super) fn is_whole(&self) -> bool {
        let Self::Striped(striped) = self else { return true };
        match &striped.memory {
            Memory::Assembling(assembly) => assembly.is_complete(),
            // With no bytes there is no stripe to wait for.
            Memory::Unchosen => striped.descriptor.byte_len() == 0,
            Memory::Asking | Memory::Preparing | Memory::Lacking(_) => false,
        }
    }
}

impl Striped {
    pub(super) fn plan(&self, buffers: Option<Vec<TensorMut>>) -> AssemblyPlan {
        AssemblyPlan {
            descriptor: self.descriptor.clone(),
            stripe_shift: self.stripe_shift,
            buffers,
        }
    }

    /// Refuses a stripe that no correct sender would send now.
    pub(super) fn check_expects_stripes(&self, number: u64) -> Result<()> {
        if matches!(self.memory, Memory::Asking) || self.descriptor.byte_len() == 0 {
            return Err(expects_no_stripe(number));
        }
        Ok(())
    }
}

pub(super) fn expects_no_stripe(number: u64) -> Error {
    Error::protocol(format!("message {number} expects no stripe"))
}

impl AssemblyPlan {
    /// `on_copied` hears when the copies to buffers on a GPU have caught up.
    pub(crate) fn carry_out(self, on_copied: &Waker) -> Result<Assembly> {
        Assembly::waking(&self.descriptor, self.stripe_shift, self.buffers, on_copied)
    }
}

impl Taken {
    pub(crate) fn into_message(self) -> Result<Message> {
        let message = match self.incoming {
            Incoming::Inline(message) => message,
            Incoming::Offered(message) => Arc::unwrap_or_clone(message),
            Incoming::Striped(Striped { descriptor, memory, .. }) => {
                let descriptor = Arc::unwrap_or_clone(descriptor);
                if let Memory::Assembling(assembly) = memory {
                    assembly.finish(descriptor)?
                } else {
                    // Only a message with no bytes is whole without an assembly.
                    let empty = descriptor.allocate()?;
                    Message::from_buffers(descriptor, empty)
                }
            }
        };
        match self.copy_into {
            Some(buffers) => message.copied_into(buffers),
            None => Ok(message),
        }
    }
}

impl SharedDescriptor {
    pub(crate) fn to_descriptor(&self) -> Descriptor {
        match self {
            Self::Inline(message) => message.descriptor().clone(),
            Self::Striped(descriptor) => Descriptor::clone(descriptor),
        }
    }
}
