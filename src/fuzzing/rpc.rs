//! Properties of the call envelope and of typed bodies.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    Error, Message, Tensor,
    rpc::{
        body,
        envelope::{self, Call},
    },
};

/// A type that nests in every way that serde can.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Value {
    Unit,
    Int(i64),
    Text(String),
    Tensor(Tensor),
    Boxed(Box<Value>),
    List(Vec<Value>),
    Map(BTreeMap<String, Value>),
    Struct { maybe: Option<Box<Value>>, pair: (u8, bool) },
}

/// Any metadata is read without a panic or a stack overflow, also when its start is repeated
/// thousands of times, and what is read survives being written again.
pub(super) fn call(data: &[u8]) {
    let message = |metadata: Vec<u8>| {
        Message::new().with_metadata(metadata).with_tensor("", vec![1u8, 2].into())
    };
    let mut start = 0;
    if let Ok(call) = Call::decode(data) {
        assert_eq!(call.encode().unwrap(), data[..call.len()]);
        start = call.len();
        if let Ok((headers, body)) = call.headers(data) {
            let mut again = Vec::new();
            headers.encode(&mut again);
            assert!(!call.has_headers || again.eq_ignore_ascii_case(&data[start..body]));
            start = body;
        }
    }
    let _ = envelope::open::<Value, Error>(message(data.to_vec()));

    let (flag, rest) = data[start..].split_at(1.min(data.len() - start));
    let unit = &rest[..rest.len().min(1 + data.len() % 8)];
    for metadata in [data[start..].to_vec(), [flag, &unit.repeat(20_000), rest].concat()] {
        if let Ok(value) = body::decode::<Value>(message(metadata), 0) {
            let again = body::decode::<Value>(body::encode(Vec::new(), &value).unwrap(), 0);
            assert_eq!(again.unwrap(), value);
        }
    }
}
