//! What the handles and the operations of one member share: the way to its task, and the ranks.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::sync::{mpsc, oneshot};

use super::{
    agreement::Applicant,
    config::GroupConfig,
    member::Settings,
    net::{self, Command, Start, Status},
    protocol::SERVICE_PREFIX,
    request::{Ending, Request, Roster},
};
use crate::{Address, Endpoint, Error, ErrorKind, Result, cuda::Copies, sync::lock};

/// A member without a quorum waits for this many liveness timeouts, so an outage must last one more
/// than that to end the group. It waits at least long enough to dial everyone again.
const PATIENCE_IN_LIVENESS_TIMEOUTS: u32 = 3;
const LEAST_PATIENCE: Duration = Duration::from_secs(5);

/// When the last reference is dropped, the member leaves.
pub(super) struct Membership {
    pub(super) endpoint: Endpoint,
    pub(super) config: GroupConfig,
    pub(super) local_addr: SocketAddr,
    pub(super) status: Arc<Status>,
    commands: mpsc::UnboundedSender<Command>,
    /// As of the latest operation that has returned. A newcomer has none until its first sync has.
    roster: Mutex<Option<Roster>>,
}

/// As what a process joins.
pub(super) enum Part {
    Member,
    Witness,
    /// With what tells that the parent group has lost one of the subgroup's members.
    OfSubgroup(oneshot::Receiver<Error>),
}

impl Membership {
    pub(super) async fn join(
        endpoint: &Endpoint,
        listen: &Address,
        meet: Vec<Address>,
        config: GroupConfig,
        part: Part,
    ) -> Result<Self, Ending> {
        config.check()?;
        let service = format!("{SERVICE_PREFIX}{}", config.name);
        let listener = endpoint.listen_service(listen, &service).await.map_err(|error| {
            if error.kind() != ErrorKind::AlreadyExists {
                return error;
            }
            let text = format!(
                "this endpoint is in a group named {:?} on {listen} already; leave that, or give \
                 this one another name",
                config.name
            );
            Error::new(ErrorKind::AlreadyExists, text)
        })?;
        let local_addr = listener.local_addr();
        let liveness = endpoint.config().liveness_timeout;
        let evicted_after = endpoint.evictions().get(&service).copied();
        let settings = Settings {
            me: Applicant {
                id: endpoint.random_id((local_addr, &service))?,
                is_witness: matches!(part, Part::Witness),
                wanted_rank: config.rank,
            },
            listens_on: local_addr,
            size: config.may_found.then_some(config.size),
            is_elastic: config.is_elastic,
            evicted_after: evicted_after.filter(|_| config.is_elastic).unwrap_or(0),
            min_size: config.min_size as usize,
            patience: (liveness * PATIENCE_IN_LIVENESS_TIMEOUTS).max(LEAST_PATIENCE),
        };
        let parent_lost = if let Part::OfSubgroup(lost) = part { Some(lost) } else { None };
        let (joined, roster) = oneshot::channel();
        let join_timeout = config.join_timeout;
        let start = Start { settings, listener, service, meet, join_timeout, parent_lost, joined };
        let (commands, status) = net::spawn(endpoint, start);
        let roster = Mutex::new(roster.await.map_err(|_| status.ending())?);
        Ok(Self { endpoint: endpoint.clone(), config, local_addr, status, commands, roster })
    }

    /// If the task has ended, the command is dropped, and with it any way to answer it.
    pub(super) fn command(&self, command: Command) {
        let _ = self.commands.send(command);
    }

    pub(super) fn request(&self, request: Request) {
        self.command(Command::Request(request));
    }

    /// The same, if the request's tensors may still be coming from a GPU by `copies`.
    pub(super) fn request_after(&self, copies: Option<Copies>, request: Request) {
        match copies {
            Some(copies) => self.command(Command::AfterCopies(copies, request)),
            None => self.request(request),
        }
    }

    pub(super) fn roster(&self) -> Option<Roster> {
        lock(&self.roster).clone()
    }

    pub(super) fn update_roster(&self, roster: Roster) {
        let mut known = lock(&self.roster);
        if known.as_ref().is_none_or(|known| known.view < roster.view) {
            *known = Some(roster);
        }
    }
}
