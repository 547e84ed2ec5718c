//! What a graph store's server and workers say to each other.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{DType, Error, ErrorKind, Result, TensorSpec, barrier::CallNumber, graph::Graph};

/// With `MAX_NAME`, this keeps the list of features within one local message.
pub(super) const MAX_FEATURES: usize = 256;
const MAX_NAME: usize = 200;

/// What a feature has one row for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Domain {
    /// Each node, by its id.
    Node,
    /// Each edge, by its id.
    Edge,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Key {
    pub(super) domain: Domain,
    pub(super) name: String,
}

/// The first message of a connection. Each answer is a `Result` of the type named here.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Opening {
    /// `Welcome`, with the three arrays. Any later message means that the worker is leaving.
    Join,
    /// `ticket` is from a `Welcome`, so that a new server of the same name is not mistaken.
    Ask {
        ticket: u64,
        request: Request,
        /// With a barrier, unless the worker is of the first release.
        #[serde(default)]
        number: Option<CallNumber>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Request {
    /// `Vec<Key>`.
    List,
    /// `Layout`, with the segment.
    Open(Key),
    /// Comes with a segment, which is kept unless the feature exists. Answered as `Open` is.
    Create(Key, Layout),
    /// `()`.
    Barrier(Duration),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Welcome {
    pub(super) ticket: u64,
    pub(super) worker: u32,
    pub(super) workers: u32,
    pub(super) lengths: [usize; 3],
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Layout {
    dtype: DType,
    shape: Vec<usize>,
}

impl Domain {
    pub(super) fn rows(self, graph: &Graph) -> usize {
        match self {
            Self::Node => graph.num_nodes(),
            Self::Edge => graph.num_edges(),
        }
    }
}

impl Key {
    pub(super) fn new(domain: Domain, name: impl Into<String>) -> Self {
        Self { domain, name: name.into() }
    }

    /// Checks that `graph` can have a feature of this name and `spec`.
    pub(super) fn check(&self, spec: &TensorSpec, graph: &Graph) -> Result<()> {
        let (len, rows) = (self.name.len(), self.domain.rows(graph));
        if !(1..=MAX_NAME).contains(&len) {
            return Err(Error::invalid(format!(
                "a feature's name has {len} bytes, not 1 to {MAX_NAME}"
            )));
        }
        if spec.shape().first() != Some(&rows) {
            return Err(Error::invalid(format!("{self} is {spec}, but must have {rows} rows")));
        }
        Ok(())
    }

    pub(super) fn check_same(&self, existing: &TensorSpec, wanted: &TensorSpec) -> Result<()> {
        if existing != wanted {
            let text = format!("{self} exists as {existing}, not {wanted}");
            return Err(Error::new(ErrorKind::AlreadyExists, text));
        }
        Ok(())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let domain = if self.domain == Domain::Node { "node" } else { "edge" };
        write!(f, "the {domain} feature {:?}", self.name)
    }
}

impl Layout {
    pub(super) fn of(spec: &TensorSpec) -> Self {
        Self { dtype: spec.dtype(), shape: spec.shape().to_vec() }
    }

    pub(super) fn spec(&self) -> Result<TensorSpec> {
        TensorSpec::new(self.dtype, &self.shape)
    }
}
