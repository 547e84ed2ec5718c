//! Mutual TLS 1.3: what a node presents, whom it trusts, and who its peer proved to be.

mod cipher;
mod credentials;
mod derive;
mod explain;
mod file;
mod identity;
mod key;
mod pem;
#[cfg(test)]
mod tests;
mod verify;

pub use credentials::Credentials;
pub use identity::Identity;
pub use key::ClusterKey;
