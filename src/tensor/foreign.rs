//! Writable memory that belongs to a caller's object.

#![allow(unsafe_code)]

use std::{
    panic::{RefUnwindSafe, UnwindSafe},
    ptr::NonNull,
};

/// An owner, and the bytes that it lent when it was asked once.
///
/// Asking only once keeps the owner's code off the network's threads until it is dropped, and means
/// that the address and the length, which were checked, cannot change.
pub(super) struct Foreign {
    /// From `Box::leak`. A `Box` here would claim unique access to bytes that lie inside the owner.
    owner: NonNull<dyn Send>,
    bytes: NonNull<[u8]>,
}

// SAFETY: The owner is `Send`, and `bytes` stands for a `&mut [u8]`, which is too.
unsafe impl Send for Foreign {}
// SAFETY: A shared reference gives only `&[u8]`, and no access to the owner.
unsafe impl Sync for Foreign {}

impl UnwindSafe for Foreign {}
impl RefUnwindSafe for Foreign {}

impl Foreign {
    pub(super) fn new<T: AsMut<[u8]> + Send + 'static>(owner: T) -> Self {
        let mut owner = NonNull::from(Box::leak(Box::new(owner)));
        // Built first, so that the owner is dropped if `as_mut` panics.
        let mut foreign = Self { owner, bytes: NonNull::from(&mut [][..]) };
        // SAFETY: The pointer is to a live box, to which no other reference exists.
        foreign.bytes = NonNull::from(unsafe { owner.as_mut() }.as_mut());
        foreign
    }

    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: The bytes are borrowed from the owner, which is neither moved nor touched until
        // `self` is dropped. So the borrow lasts, and `self` is the only way to it.
        unsafe { self.bytes.as_ref() }
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: As in `bytes`, and `self` is borrowed exclusively.
        unsafe { self.bytes.as_mut() }
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        // SAFETY: The pointer came from a box, and the borrow of its bytes ends here.
        drop(unsafe { Box::from_raw(self.owner.as_ptr()) });
    }
}
