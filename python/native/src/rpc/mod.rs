//! RPC, with method names and bodies that are known only at run time.

mod call;
mod client;
mod replicas;
mod server;
mod value;

pub use call::Call;
pub use client::{RpcClient, Stream};
pub use replicas::Replicas;
use serde::{Deserialize, Serialize};
pub use server::RpcServer;
use tensorduct::rpc::{Headers, Method, StreamingMethod};
use value::Value;

/// Any request. Clients and routers are given its name apart from it.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
struct Request<const IDEMPOTENT: bool = false>(Value);

impl<const IDEMPOTENT: bool> Method for Request<IDEMPOTENT> {
    const NAME: &str = "";
    const IDEMPOTENT: bool = IDEMPOTENT;
    type Reply = Value;
    type Error = Value;
}

impl StreamingMethod for Request {
    const NAME: &str = "";
    type Input = Value;
    type Output = Value;
    type Error = Value;
}

/// Headers as Python takes and gives them.
type Pairs = Vec<(String, String)>;

fn pairs(headers: &Headers) -> Pairs {
    headers.iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}
