//! Serde values as messages: MessagePack for the body, with the tensors beside it.
//!
//! MessagePack names its fields, so types can change between versions and every serde attribute
//! works. In the body, a tensor is its index in the message.

use std::cell::RefCell;

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{self, DeserializeOwned, IgnoredAny},
    ser,
};
use smallvec::SmallVec;

use crate::{DType, Error, ErrorKind, Message, Result, Tensor, TensorMut};

/// A longer body travels as the message's last tensor, which no limit on metadata can refuse.
const MAX_METADATA_BODY: usize = 4096;

/// The deepest nesting that is read. Each level uses stack.
const MAX_DEPTH: usize = 128;

/// How often a body may name each tensor. An untagged enum reads it once for each variant that
/// it tries, and without a limit a small message could stand for any amount of data.
const MAX_READS: usize = 32;

/// The byte between an envelope and its body.
const BODY_FOLLOWS: u8 = 0;
const BODY_IS_LAST_TENSOR: u8 = 1;

thread_local! {
    /// The tensors of the message that this thread is encoding or decoding. Serde has no other
    /// way to pass them around a format.
    static TENSORS: RefCell<Option<Side>> = const { RefCell::new(None) };
}

type Tensors = SmallVec<[Tensor; 1]>;

struct Side {
    tensors: Tensors,
    reads: usize,
}

/// Makes a message whose metadata starts with `envelope`.
pub(crate) fn encode(mut envelope: Vec<u8>, value: &impl Serialize) -> Result<Message> {
    let flag = envelope.len();
    envelope.push(BODY_FOLLOWS);
    let (written, mut tensors) =
        with_tensors(Tensors::new(), || rmp_serde::encode::write_named(&mut envelope, value));
    written
        .map_err(|error| Error::caused(ErrorKind::InvalidInput, "cannot encode the body", error))?;
    if envelope.len() - flag > MAX_METADATA_BODY {
        let all = bytes::Bytes::from(envelope);
        envelope = [&all[..flag], &[BODY_IS_LAST_TENSOR]].concat();
        tensors.push(Tensor::from_bytes(
            DType::U8,
            &[all.len() - flag - 1],
            all.slice(flag + 1..),
        )?);
    }
    Ok(tensors.into_iter().map(|tensor| ("", tensor)).collect::<Message>().with_metadata(envelope))
}

/// Reads the body of a message whose envelope has `start` bytes.
pub(crate) fn decode<T: DeserializeOwned>(message: Message, start: usize) -> Result<T> {
    let (metadata, mut tensors) = message.into_parts();
    let last;
    let body = match metadata.get(start..) {
        Some([BODY_FOLLOWS, body @ ..]) => body,
        Some([BODY_IS_LAST_TENSOR]) if !tensors.is_empty() => {
            last = tensors.remove(tensors.len() - 1);
            last.as_bytes()?
        }
        _ => return Err(Error::protocol("the message has no body")),
    };
    let failed = |error| Error::caused(ErrorKind::InvalidInput, "cannot decode the body", error);
    // A first pass, which knows no types, finds where the value ends. It also limits the depth,
    // which the second cannot: rmp-serde counts maps and arrays, but not enums, which it writes as
    // maps.
    let mut scan = rmp_serde::Deserializer::from_read_ref(body);
    scan.set_max_depth(MAX_DEPTH);
    IgnoredAny::deserialize(&mut scan).map_err(failed)?;
    // rmp-serde does not say where it is, but it can read the start of a value only if a byte is left.
    if !matches!(bool::deserialize(&mut scan), Err(rmp_serde::decode::Error::InvalidMarkerRead(_)))
    {
        return Err(Error::protocol("stray bytes follow the body"));
    }
    with_tensors(tensors, || rmp_serde::from_slice(body)).0.map_err(failed)
}

/// The same message, with the tensors that its body names copied into `buffers`.
pub(crate) async fn copy_into(
    message: Message,
    start: usize,
    buffers: Vec<TensorMut>,
) -> Result<Message> {
    let (metadata, mut tensors) = message.into_parts();
    let named = tensors
        .len()
        .saturating_sub(usize::from(metadata.get(start) == Some(&BODY_IS_LAST_TENSOR)));
    if named != buffers.len() {
        let text = format!("{} buffers were given for the reply's {named} tensors", buffers.len());
        return Err(Error::invalid(text));
    }
    for (tensor, buffer) in tensors.iter_mut().zip(buffers) {
        *tensor = tensor.copy_into(buffer).await?.freeze();
    }
    Ok(tensors.into_iter().map(|tensor| ("", tensor)).collect::<Message>().with_metadata(metadata))
}

fn with_tensors<T>(tensors: Tensors, work: impl FnOnce() -> T) -> (T, Tensors) {
    /// Puts back what was there, even if a user's impl panics.
    struct Restore(Option<Side>);
    impl Drop for Restore {
        fn drop(&mut self) {
            drop(TENSORS.replace(self.0.take()));
        }
    }
    let _restore = Restore(TENSORS.replace(Some(Side { tensors, reads: 0 })));
    (work(), TENSORS.take().map_or_else(Tensors::new, |side| side.tensors))
}

const OUTSIDE: &str = "a Tensor works with serde only inside a call; use safetensors to store one";

/// A tensor's place in a body. No ordinary value looks like it, so untagged enums can tell.
#[derive(Serialize, Deserialize)]
#[serde(rename = "Tensor")]
struct Reference {
    #[serde(rename = "$tensor")]
    index: usize,
}

/// Only inside the requests and replies of [`rpc`](crate::rpc), where it costs no copy.
impl Serialize for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let index = TENSORS.with_borrow_mut(|side| {
            let Side { tensors, .. } = side.as_mut().ok_or_else(|| ser::Error::custom(OUTSIDE))?;
            tensors.push(self.clone());
            Ok(tensors.len() - 1)
        })?;
        Reference { index }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Tensor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Reference { index } = Reference::deserialize(deserializer)?;
        TENSORS.with_borrow_mut(|side| {
            let Side { tensors, reads } =
                side.as_mut().ok_or_else(|| de::Error::custom(OUTSIDE))?;
            *reads += 1;
            match tensors.get(index) {
                Some(tensor) if *reads <= tensors.len() * MAX_READS => Ok(tensor.clone()),
                Some(_) => Err(de::Error::custom("the body names its tensors too many times")),
                None => Err(de::Error::custom(format!("the message has no tensor {index}"))),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Nest {
        End,
        In(Box<Nest>),
    }

    #[test]
    fn a_body_is_named_messagepack_with_tensors_as_indices() {
        #[derive(Serialize)]
        struct Body {
            k: u8,
            t: Option<Tensor>,
        }
        let message = encode(vec![9], &Body { k: 5, t: Some(vec![1u8].into()) }).unwrap();
        assert_eq!(message.metadata(), &b"\x09\x00\x82\xa1k\x05\xa1t\x81\xa7$tensor\x00"[..]);
        assert_eq!(message.tensors().len(), 1);
    }

    #[test]
    fn nesting_is_read_up_to_its_limit_and_no_further() {
        let nested = |depth| {
            let body = [&b"\0"[..], &b"\x81\xa2In".repeat(depth), b"\xa3End"].concat();
            decode::<Nest>(Message::new().with_metadata(body), 0)
        };
        assert!(nested(MAX_DEPTH - 1).is_ok());
        for depth in [MAX_DEPTH, 1_000_000] {
            assert!(nested(depth).unwrap_err().to_string().contains("depth"));
        }
    }

    #[test]
    fn a_tensor_outside_a_call_is_an_error() {
        let error = serde_json::to_string(&Tensor::from(vec![1u8])).unwrap_err();
        assert!(error.to_string().contains("safetensors"));
    }
}
