//! How a process joins a group.

use std::time::Duration;

use super::agreement::MAX_MEMBERS;
use crate::{Error, Result, sync::bounded};

/// The longest name, which leaves room for the service's own prefix.
const MAX_NAME_BYTES: usize = 200;

/// The settings of [`Group::join`](super::Group::join). All members give the same, but for their ranks.
///
/// ```
/// use tensorduct::group::GroupConfig;
///
/// let fixed = GroupConfig::new(4).rank(2);
/// let elastic = GroupConfig::new(4).elastic(true).min_size(2);
/// ```
#[derive(Debug, Clone)]
pub struct GroupConfig {
    pub(super) size: u32,
    pub(super) rank: Option<u32>,
    pub(super) is_elastic: bool,
    pub(super) may_found: bool,
    pub(super) min_size: u32,
    pub(super) name: String,
    pub(super) timeout: Duration,
    pub(super) join_timeout: Duration,
}

impl GroupConfig {
    /// A fixed group that is founded once `size` processes have met, from 1 to 1,024.
    pub fn new(size: u32) -> Self {
        Self {
            size,
            rank: None,
            is_elastic: false,
            may_found: true,
            min_size: 1,
            name: String::new(),
            timeout: Duration::from_secs(30 * 60),
            join_timeout: Duration::from_secs(10 * 60),
        }
    }

    /// This process's rank, such as the one from [`Rank::from_env`](crate::Rank::from_env).
    ///
    /// In an elastic group it is a wish, which is granted if that rank is free. Founders that name
    /// none get the free ranks in the order of their addresses.
    #[must_use]
    pub fn rank(mut self, rank: u32) -> Self {
        self.rank = Some(rank);
        self
    }

    /// Lets members die, leave and join while the group goes on. That costs half a round trip for
    /// each operation, and memory for a copy of its tensors.
    #[must_use]
    pub fn elastic(mut self, is_elastic: bool) -> Self {
        self.is_elastic = is_elastic;
        self
    }

    /// With false, this process only joins an elastic group that others have founded.
    ///
    /// Once a group has grown to twice its size, those that a split has evicted are enough to found
    /// a second one. This setting, for each join after an eviction, rules that out.
    #[must_use]
    pub fn may_found(mut self, may_found: bool) -> Self {
        self.may_found = may_found;
        self
    }

    /// Makes each [`sync`](super::Group::sync) of an elastic group wait for newcomers while it has
    /// fewer members than this. The default is 1.
    #[must_use]
    pub fn min_size(mut self, members: u32) -> Self {
        self.min_size = members;
        self
    }

    /// Tells the group from others on the same ports. The default is the empty name.
    #[must_use]
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// How long an operation waits for the other members to call it. It does not limit the transfer.
    /// The default is 30 minutes, so that a member may evaluate a model or save it meanwhile.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = bounded(timeout);
        self
    }

    /// How long joining waits for the other processes. The default is 10 minutes, since the sites of
    /// one job seldom start together.
    #[must_use]
    pub fn join_timeout(mut self, timeout: Duration) -> Self {
        self.join_timeout = bounded(timeout);
        self
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { size, min_size, .. } = *self;
        let problem = if !(1..=MAX_MEMBERS).contains(&(size as usize)) {
            format!("a group's size must be from 1 to {MAX_MEMBERS}, not {size}")
        } else if min_size > size {
            format!("the minimum size {min_size} is above the size {size}")
        } else if let Some(rank) = self.rank.filter(|&rank| !self.is_elastic && rank >= size) {
            format!("a fixed group of size {size} has no rank {rank}; ranks start at 0")
        } else if !self.may_found && !self.is_elastic {
            "a fixed group takes nobody new, so each member must be able to found it".to_owned()
        } else if self.name.len() > MAX_NAME_BYTES {
            format!("a group's name has {} bytes; at most {MAX_NAME_BYTES} fit", self.name.len())
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }
}
