//! What a table is: its shape, first values and placement.

use std::{fmt, ops::Range, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    buckets::BUCKETS,
    rule::{OptimizerSettings, Rule, WeightDecay},
};
use crate::{DType, Error, Result, Tensor, TensorSpec};

/// The most bytes of rows in one push or pull, for each server.
pub(super) const MAX_BATCH_BYTES: usize = 1 << 30;

/// A table to create. By default it holds zeros, adds what is pushed, and is split evenly.
///
/// ```
/// use tensorduct::DType;
/// use tensorduct::kv::{Init, Rule, TableSpec};
///
/// let spec = TableSpec::new("embed", DType::F32, &[1_000_000, 128])
///     .init(Init::Normal { mean: 0.0, std: 0.01, seed: 7 })
///     .rule(Rule::adagrad(0.1));
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct TableSpec {
    pub(super) definition: Definition,
    pub(super) init: Init,
    pub(super) placement: Placement,
}

/// What all shards of a table agree on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Definition {
    pub(crate) name: String,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    pub(crate) rule: Rule,
    pub(crate) shared: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) refuse_non_finite: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) weight_decay: WeightDecay,
    /// What a keyed table's new rows hold. Such a table's shape begins with 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) keyed: Option<Init>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) max_rows_per_server: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) expiry: Option<Expiry>,
}

/// When a keyed table drops a row. A row is *used* when it is pushed to, pulled or peeked at.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Expiry {
    /// Once it has not been used for this long. The time between a save and its restore is left out.
    Time(Duration),
    /// Once the table has been sent this many pushes, from all clients together, since it was used.
    Steps(u64),
}

/// A table's first values. Seeded ones are the same for any number of shards.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Init {
    /// All zeros.
    Zeros,
    /// One value everywhere.
    Constant(f64),
    /// Uniform between two values. Integers are rounded down.
    Uniform {
        /// The least value.
        low: f64,
        /// The bound above.
        high: f64,
        /// Decides the values.
        seed: u64,
    },
    /// Normally distributed. Integers are rounded down.
    Normal {
        /// The mean.
        mean: f64,
        /// The standard deviation.
        std: f64,
        /// Decides the values.
        seed: u64,
    },
    /// The contents of a tensor of the table's dtype and shape.
    Tensor(Tensor),
}

/// Which servers hold a table's rows.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// Ranges of equal size, to within a row, in the servers' order. A keyed table is spread by hash.
    Even,
    /// Ranges with these numbers of rows, one for each server.
    Split(Vec<usize>),
    /// All on the server with this id.
    Server(u32),
}

impl TableSpec {
    /// A table called `name`, whose rows are the first dimension of `shape`.
    pub fn new(name: impl Into<String>, dtype: DType, shape: &[usize]) -> Self {
        let definition = Definition::new(name.into(), dtype, shape);
        Self { definition, init: Init::Zeros, placement: Placement::Even }
    }

    /// A table called `name` that takes any 64-bit id, with rows of `row_shape`. It starts empty, and
    /// makes a row when its id is first used. The row's first values follow from the id and
    /// [`init`](Self::init) alone.
    ///
    /// ```
    /// use tensorduct::DType;
    /// use tensorduct::kv::{Expiry, Init, Rule, TableSpec};
    ///
    /// let spec = TableSpec::keyed("items", DType::F32, &[64])
    ///     .init(Init::Normal { mean: 0.0, std: 0.01, seed: 7 })
    ///     .rule(Rule::row_adagrad(0.1))
    ///     .expiry(Expiry::Steps(1_000_000));
    /// ```
    pub fn keyed(name: impl Into<String>, dtype: DType, row_shape: &[usize]) -> Self {
        let mut spec = Self::new(name, dtype, &[&[0], row_shape].concat());
        spec.definition.keyed = Some(Init::Zeros);
        spec
    }

    /// A table that starts as `tensor`.
    pub fn from_tensor(name: impl Into<String>, tensor: Tensor) -> Self {
        Self::new(name, tensor.dtype(), tensor.shape()).init(Init::Tensor(tensor))
    }

    /// Sets the first values.
    pub fn init(mut self, init: Init) -> Self {
        match &mut self.definition.keyed {
            Some(of_new_rows) => *of_new_rows = init,
            None => self.init = init,
        }
        self
    }

    /// Sets what a push does.
    pub fn rule(mut self, rule: Rule) -> Self {
        self.definition.rule = rule;
        self
    }

    /// Sets the optimizer's weight decay. By default it has none.
    pub fn weight_decay(mut self, decay: WeightDecay) -> Self {
        self.definition.weight_decay = decay;
        self
    }

    /// Has a keyed table drop the rows that are not used. By default it keeps them all.
    pub fn expiry(mut self, expiry: Expiry) -> Self {
        self.definition.expiry = Some(expiry);
        self
    }

    /// Sets the most rows of a keyed table that one server holds. By default the table grows to the
    /// server's [memory limit](super::ServerConfig::memory_limit). A server refuses its part of a
    /// push that would pass either, with [`TooLarge`](crate::ErrorKind::TooLarge).
    pub fn max_rows_per_server(mut self, rows: u64) -> Self {
        self.definition.max_rows_per_server = Some(rows);
        self
    }

    /// Sets where the rows live.
    pub fn placement(mut self, placement: Placement) -> Self {
        self.placement = placement;
        self
    }

    /// Keeps the rows in shared memory, for [`Table::attach`](super::Table::attach).
    pub fn shared(mut self, shared: bool) -> Self {
        self.definition.shared = shared;
        self
    }

    /// Makes a server refuse its part of a push that holds a NaN or an infinity, with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput). By default such a push is applied, and if
    /// the rule is an optimizer it is logged and [counted](super::Table::non_finite_pushes).
    pub fn refuse_non_finite(mut self, refuse: bool) -> Self {
        self.definition.refuse_non_finite = refuse;
        self
    }

    /// Each server's rows and their first values.
    pub(super) fn shards(&self, servers: usize) -> Result<Vec<(Range<usize>, Init)>> {
        let spec = self.definition.check()?;
        self.init.check(&spec)?;
        if self.definition.is_keyed() && matches!(self.placement, Placement::Split(_)) {
            let name = &self.definition.name;
            let text = format!("table {name:?} is keyed, so it has no counts of rows to split by");
            return Err(Error::invalid(text));
        }
        let ranges = self.placement.ranges(self.definition.span(), servers)?;
        let shard = |rows: Range<usize>| match &self.init {
            Init::Tensor(whole) => Ok((rows.clone(), Init::Tensor(whole.rows(rows)?))),
            init => Ok((rows, init.clone())),
        };
        ranges.into_iter().map(shard).collect()
    }
}

impl Definition {
    pub(crate) fn new(name: String, dtype: DType, shape: &[usize]) -> Self {
        Self {
            name,
            dtype,
            shape: shape.to_vec(),
            rule: Rule::Add,
            shared: false,
            refuse_non_finite: false,
            weight_decay: WeightDecay::None,
            keyed: None,
            max_rows_per_server: None,
            expiry: None,
        }
    }

    pub(super) fn is_keyed(&self) -> bool {
        self.keyed.is_some()
    }

    /// The shards' ranges cover `0..span`, which counts a dense table's rows or a keyed one's buckets.
    pub(super) fn span(&self) -> usize {
        if self.is_keyed() { BUCKETS } else { self.shape[0] }
    }

    /// The settings that the table starts with.
    pub(super) fn settings(&self) -> OptimizerSettings {
        OptimizerSettings { rule: self.rule.clone(), weight_decay: self.weight_decay }
    }

    /// Whether the first release would do to its rows what this one does.
    pub(super) fn suits_first_release(&self) -> bool {
        !self.is_keyed()
            && self.weight_decay == WeightDecay::None
            && !matches!(self.rule, Rule::RowAdagrad { .. })
    }

    /// The rules for clients and servers alike. Returns the whole table's spec.
    pub(super) fn check(&self) -> Result<TensorSpec> {
        let Self { name, dtype, shape, .. } = self;
        if !(1..=255).contains(&name.len()) {
            return Err(Error::invalid(format!(
                "a table's name has {} bytes, not 1 to 255",
                name.len()
            )));
        }
        let bad = |why: String| Err(Error::invalid(format!("table {name:?}: {why}")));
        if matches!(dtype, DType::Bool | DType::F8E4M3 | DType::F8E5M2) || dtype.is_only_carried() {
            return bad(format!("{dtype} is not a numeric dtype"));
        }
        if shape.is_empty() || shape[1..].contains(&0) {
            return bad(format!("the shape {shape:?} must have rows, each of one element or more"));
        }
        let spec = TensorSpec::new(*dtype, shape)?;
        let checked = self.settings().check(*dtype).and_then(|()| self.check_keyed(&spec));
        checked.map_err(|error| error.context(format!("table {name:?}")))?;
        Ok(spec)
    }

    fn check_keyed(&self, spec: &TensorSpec) -> Result<()> {
        let has_limits = self.expiry.is_some() || self.max_rows_per_server.is_some();
        let wrong = match (&self.keyed, self.expiry) {
            (None, _) if has_limits => "only a keyed table can have an expiry or a limit of rows",
            (None, _) => return Ok(()),
            _ if self.shape[0] != 0 => "a keyed table has no fixed number of rows",
            _ if spec.with_rows(1)?.byte_len() > MAX_BATCH_BYTES => {
                "one row is over 1 GiB; a keyed table takes the shape of a row, without a count of rows"
            }
            _ if self.shared => "a keyed table cannot be in shared memory",
            _ if self.max_rows_per_server == Some(0) => "its limit of rows must be at least 1",
            (_, Some(Expiry::Steps(0))) => "its expiry must be at least one step",
            (_, Some(Expiry::Time(time))) if time.as_millis() == 0 => {
                "its expiry must be at least a millisecond"
            }
            (Some(Init::Tensor(_)), _) => "a keyed table cannot start as a tensor; push its rows",
            // A manifest is JSON, which has no such numbers.
            (Some(Init::Constant(value)), _) if !value.is_finite() => {
                "a keyed table's first values must be finite"
            }
            (Some(init), _) => return init.check(spec),
        };
        Err(Error::invalid(wrong))
    }

    /// Checks that `shards`, in order, hold each of the table's rows once.
    pub(super) fn check_tiling<'a>(
        &self,
        shards: impl IntoIterator<Item = &'a Range<usize>>,
    ) -> Result<()> {
        let total = self.span();
        let mut next = 0;
        for rows in shards.into_iter().cloned().chain(std::iter::once(total..total)) {
            if rows.start != next || rows.end < rows.start {
                let row = next.min(rows.start);
                let unit = if self.is_keyed() { "bucket" } else { "row" };
                return Err(Error::invalid(format!(
                    "the shards of table {:?} do not hold {unit} {row} exactly once",
                    self.name
                )));
            }
            next = rows.end;
        }
        Ok(())
    }
}

/// All but the name.
impl fmt::Display for Definition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.keyed {
            Some(init) => write!(f, "keyed, {}{:?}, {init:?}", self.dtype, &self.shape[1..])?,
            None => write!(f, "{}{:?}", self.dtype, self.shape)?,
        }
        if self.shared {
            write!(f, ", shared")?;
        }
        if self.refuse_non_finite {
            write!(f, ", refusing NaN")?;
        }
        if let Some(rows) = self.max_rows_per_server {
            write!(f, ", at most {rows} rows a server")?;
        }
        if let Some(expiry) = self.expiry {
            write!(f, ", expiry {expiry:?}")?;
        }
        if self.weight_decay != WeightDecay::None {
            write!(f, ", weight decay {:?}", self.weight_decay)?;
        }
        write!(f, ", {:?}", self.rule)
    }
}

impl Init {
    /// `spec` is that of the rows to be filled.
    pub(super) fn check(&self, spec: &TensorSpec) -> Result<()> {
        let good = match *self {
            Self::Zeros => true,
            Self::Constant(value) => super::number::holds(spec.dtype(), value),
            Self::Uniform { low, high, .. } => low <= high && (high - low).is_finite(),
            Self::Normal { mean, std, .. } => mean.is_finite() && std.is_finite() && std >= 0.0,
            Self::Tensor(ref tensor) => tensor.spec() == spec,
        };
        if good {
            Ok(())
        } else {
            Err(Error::invalid(format!("{self:?} cannot fill a table of {spec}")))
        }
    }
}

impl Placement {
    pub(super) fn ranges(&self, rows: usize, servers: usize) -> Result<Vec<Range<usize>>> {
        let counts: Vec<usize> = match self {
            Self::Even => {
                (0..servers).map(|id| rows / servers + usize::from(id < rows % servers)).collect()
            }
            Self::Split(counts) => counts.clone(),
            Self::Server(holder) => {
                (0..servers).map(|id| if id == *holder as usize { rows } else { 0 }).collect()
            }
        };
        let total = counts.iter().try_fold(0usize, |total, &count| total.checked_add(count));
        if counts.len() != servers || total != Some(rows) {
            return Err(Error::invalid(format!(
                "{self:?} does not place {rows} rows on {servers} servers"
            )));
        }
        Ok(counts
            .into_iter()
            .scan(0, |end, count| Some(std::mem::replace(end, *end + count)..*end))
            .collect())
    }
}

/// A field that the first release lacks is left out when it has nothing to say.
pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
