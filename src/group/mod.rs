//! Collective operations among processes, such as all-reduce, in groups that may outlive their members.
//!
//! A *fixed* group has the same members for life, and fails if it loses one. In an *elastic* group,
//! members die, leave and join while the rest go on. `docs/groups.md` is the guide.
//!
//! ```
//! use tensorduct::group::{Group, GroupConfig, ReduceOp};
//! use tensorduct::{ClusterKey, Credentials, Endpoint, Result, TensorMut};
//!
//! # #[tokio::main] async fn main() -> Result<()> {
//! let endpoint = Endpoint::new(Credentials::from_key(ClusterKey::generate()?))?;
//! # let port = endpoint.listen("127.0.0.1:0").await?;
//! # let meet = &port.local_addr().to_string()[..];
//! // Each process of a job does this once. Rank 0 listens on `meet`, such as "10.0.0.1:30050".
//! let member = async |rank: u32| {
//!     let listen = if rank == 0 { meet } else { "127.0.0.1:0" };
//!     let group = Group::join(&endpoint, listen, [meet], GroupConfig::new(2).rank(rank)).await?;
//!     let mut grad = TensorMut::from_vec(&[2], vec![rank as f32, 3.0])?;
//!     group.all_reduce(&mut grad, ReduceOp::Mean).await?;
//!     assert_eq!(grad.as_mut_slice::<f32>()?, [0.5, 3.0]);
//!     group.leave().await;
//!     Result::<()>::Ok(())
//! };
//! tokio::try_join!(member(0), member(1))?;
//! # Ok(()) }
//! ```

// Each row uses only those below it.
//
// | `calls`, `handle`, `operation`, `membership` | The public handles                          |
// | `net/`                                       | The task, its links, and finding the others |
// | `member/`                                    | All that a process decides, with no I/O     |
// | `request`, `protocol`, `signature`           | What handles and peers say                  |
// | `agreement/`, `data/`                        | Who is a member; moving and combining       |
mod agreement;
mod calls;
mod config;
mod data;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod handle;
mod loan;
mod member;
mod membership;
mod mirrors;
mod net;
mod operation;
mod protocol;
mod request;
mod signature;
mod tensors;

pub use config::GroupConfig;
pub use data::{Feedback, ReduceOp};
pub use handle::Group;
pub use operation::{Operation, Outcome};
pub use tensors::{Tensors, TensorsMut};
