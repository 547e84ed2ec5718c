//! How methods are declared.

use serde::{Serialize, de::DeserializeOwned};

/// Any owned serde type. It may hold tensors anywhere.
pub trait Payload: Serialize + DeserializeOwned + Send + 'static {}

impl<T: Serialize + DeserializeOwned + Send + 'static> Payload for T {}

/// A request that gets one reply, or none if it is sent with
/// [`Client::notify`](super::Client::notify). The [module](super) has an example.
pub trait Method: Payload {
    /// The name on the wire, of at most 255 bytes. The type's own name never travels.
    const NAME: &str;

    /// Whether running twice is as good as running once. If so, the client sends the call again
    /// when a connection breaks before the reply.
    const IDEMPOTENT: bool = false;

    /// What a success returns.
    type Reply: Payload;

    /// The application's own error. [`Error`](crate::Error) or `String` will do.
    type Error: Payload;
}

/// A request that opens a stream in each direction. Use `()` for one that is not needed.
///
/// ```
/// use serde::{Deserialize, Serialize};
/// use tensorduct::rpc::{Client, Router, StreamingMethod};
/// # use tensorduct::{ClusterKey, Credentials, Endpoint};
///
/// #[derive(Serialize, Deserialize)]
/// struct Scale(f32);
///
/// impl StreamingMethod for Scale {
///     const NAME: &str = "scale";
///     type Input = f32;
///     type Output = f32;
///     type Error = tensorduct::Error;
/// }
///
/// # #[tokio::main] async fn main() -> tensorduct::Result<()> {
/// # let endpoint = Endpoint::new(Credentials::from_key(ClusterKey::generate()?))?;
/// let router = Router::new(()).streaming(|_, Scale(factor), mut inputs, outputs| async move {
///     while let Some(value) = inputs.recv().await? {
///         outputs.send(value * factor).await?;
///     }
///     Ok(())
/// });
/// # let server = router.serve(&endpoint, "127.0.0.1:0").await?;
/// # let client = Client::new(&endpoint, server.local_addr())?;
///
/// let (mut sender, mut receiver) = client.stream(Scale(2.0)).await?;
/// sender.send(4.0).await?;
/// sender.finish();
/// assert_eq!(receiver.recv().await?, Some(8.0));
/// assert_eq!(receiver.recv().await?, None);
/// # Ok(()) }
/// ```
pub trait StreamingMethod: Payload {
    /// The name on the wire, of at most 255 bytes.
    const NAME: &str;

    /// What the client sends after the request.
    type Input: Payload;

    /// What the server sends back.
    type Output: Payload;

    /// The application's own error, which ends the stream.
    type Error: Payload;
}
