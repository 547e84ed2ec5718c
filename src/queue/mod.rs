//! Many senders feeding one fair, bounded queue.
//!
//! Each [`Sender`] has a rank, from 0, and knows its receivers by id. Each [`Receiver`] knows how
//! many senders to expect.
//!
//! ```
//! use tensorduct::queue::{Event, Receiver, Sender};
//! use tensorduct::{ClusterKey, Credentials, Endpoint, Message};
//!
//! # #[tokio::main] async fn main() -> tensorduct::Result<()> {
//! let endpoint = Endpoint::new(Credentials::from_key(ClusterKey::generate()?))?;
//! let mut receiver = Receiver::listen(&endpoint, "127.0.0.1:0", 1).await?;
//!
//! let sender = Sender::connect(&endpoint, 0, [(7, receiver.local_addr())]).await?;
//! sender.send(7, Message::new().with_metadata("hello")).await?;
//! tokio::spawn(sender.close());
//!
//! while let Some(event) = receiver.recv().await? {
//!     if let Event::Message { sender, message, .. } = event {
//!         println!("sender {sender} says {:?}", message.metadata());
//!     }
//! }
//! # Ok(()) }
//! ```

mod admission;
mod receiver;
mod sender;

pub use receiver::{Event, Receiver};
pub use sender::Sender;

const SERVICE: &str = "tensorduct.queue";
