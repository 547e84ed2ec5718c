//! Sends a file, a folder or named tensors to any number of receivers, and only what they lack.
//!
//! What is sent is one *version*. It is cut into *blocks*, each with a BLAKE3 hash. A receiver
//! takes the blocks that it holds from its own disk, the others from the sender or from other
//! receivers, and puts the version in place whole. `docs/transfer.md` is the guide.
//!
//! ```
//! use tensorduct::{ClusterKey, Credentials, Endpoint};
//! use tensorduct::transfer::{Receiver, Sender, Source};
//!
//! # #[tokio::main] async fn main() -> tensorduct::Result<()> {
//! # let dir = tempfile::tempdir()?;
//! # let (model, copy) = (dir.path().join("model"), dir.path().join("copy"));
//! # std::fs::create_dir(&model)?;
//! # std::fs::write(model.join("config.json"), "{}")?;
//! let endpoint = Endpoint::new(Credentials::from_key(ClusterKey::generate()?))?;
//! let mut receiver = Receiver::listen(&endpoint, "127.0.0.1:0").await?;
//! let sender = Sender::dial(&endpoint, Source::open(&model).await?, receiver.local_addr().unwrap())?;
//!
//! receiver.accept().await?.save(&copy).await?;
//! sender.finish().await?; // success means in place
//! assert_eq!(std::fs::read(copy.join("config.json"))?, b"{}");
//! # Ok(()) }
//! ```

// Each uses only those above it.
mod format;
mod store;
mod summary;

mod receiving;
mod sending;

#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;

pub use receiving::{Incoming, Receiver, check_destination};
pub use sending::{Outcome, Sender, Source};
pub use summary::{Progress, Summary};
