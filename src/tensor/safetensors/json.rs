//! The JSON of a header.
//!
//! The safetensors crate supplies each tensor's record and the rules for offsets. The object around
//! them is handled here, because that crate's hash maps forget the order and hide repeated names.

use std::fmt;

use ::safetensors::tensor::TensorInfo;
use serde::{Deserializer as _, Serialize, Serializer, de, ser::SerializeMap};

use super::Metadata;
use crate::{Error, Result};

pub(super) const METADATA_KEY: &str = "__metadata__";

/// A header's contents as listed, not yet validated.
#[derive(Default)]
pub(super) struct Listing {
    pub(super) tensors: Vec<(String, TensorInfo)>,
    pub(super) metadata: Metadata,
}

impl Listing {
    pub(super) fn parse(json: &[u8]) -> Result<Self> {
        let mut parser = serde_json::Deserializer::from_slice(json);
        parser
            .deserialize_map(Self::default())
            .and_then(|listing| parser.end().map(|()| listing))
            .map_err(|error| {
                Error::invalid(format!("the safetensors header is malformed: {error}"))
                    .with_source(error)
            })
    }
}

impl<'de> de::Visitor<'de> for Listing {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: de::MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let mut seen_metadata = false;
        while let Some(name) = map.next_key::<String>()? {
            if name != METADATA_KEY {
                let named = |error| de::Error::custom(format!("tensor {name:?}: {error}"));
                let info = map.next_value().map_err(named)?;
                self.tensors.push((name, info));
            } else if seen_metadata {
                return Err(de::Error::duplicate_field(METADATA_KEY));
            } else {
                seen_metadata = true;
                self.metadata = map.next_value::<Option<_>>()?.unwrap_or_default();
            }
        }
        Ok(self)
    }
}

impl Serialize for Listing {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        if !self.metadata.is_empty() {
            map.serialize_entry(METADATA_KEY, &self.metadata)?;
        }
        for (name, info) in &self.tensors {
            map.serialize_entry(name, info)?;
        }
        map.end()
    }
}
