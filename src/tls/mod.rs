//! Mutual TLS 1.3: what a node presents, whom it trusts, and who its peer proved to be.

mod cipher;
mod credentials;
mod derive;
mod explain;
mod file;
mod follow;
mod identity;
mod key;
mod material;
mod pem;
mod proof;
mod revocation;
#[cfg(test)]
mod tests;
mod verify;

pub use credentials::Credentials;
pub(crate) use follow::LOOK_EVERY;
pub use identity::Identity;
pub use key::ClusterKey;
pub(crate) use material::Material;
pub(crate) use proof::{Proof, Standing};

/// What changes of credentials are logged under.
pub(crate) const LOG_TARGET: &str = "tensorduct::credentials";
