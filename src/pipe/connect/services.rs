//! The ports that an endpoint listens on, and the services of each.

use std::{
    collections::{HashMap, VecDeque},
    net::SocketAddr,
    sync::{Arc, Mutex, Weak},
};

use tokio::sync::mpsc::{self, error::TrySendError};

use super::{
    accept::{self, ServerSessions},
    health::{HEALTH_PREFIX, Health, HealthBoard, answer_ping, distrust},
};
use crate::{
    Error, ErrorKind, Result,
    pipe::{
        context::{EndpointContext, shut_down},
        session::NewPipe,
    },
    sync::lock,
    telemetry::{catalog::PIPES_REFUSED, label_of},
    transport::Port,
    wire::Reason,
};

/// The service that every port answers by itself, with the worst health of its services.
pub(in crate::pipe) const PING_SERVICE: &str = "tensorduct.ping";

/// Pipes that may wait for `accept`. Their messages are bounded by their connections' credit.
const BACKLOG: usize = 8192;

/// How many withdrawn services a port remembers.
const REMEMBERED: usize = 16;

const WITHDRAWN: &str = "the server has stopped listening";

/// One service on one port, and the pipes that wait for it.
pub(in crate::pipe) struct Service {
    name: String,
    port: Arc<ListeningPort>,
    pipes: mpsc::Receiver<Unaccepted>,
    #[cfg_attr(not(feature = "rpc"), allow(dead_code))]
    pub(in crate::pipe) health: Arc<HealthBoard>,
}

/// A pipe in a backlog. If it is dropped there, its client is told that the service has gone.
struct Unaccepted(Option<NewPipe>);

/// The ports of an endpoint.
pub(super) struct ListeningPorts {
    /// `None` once the endpoint has shut down.
    ports: Mutex<Option<Vec<Arc<ListeningPort>>>>,
    sessions: Arc<ServerSessions>,
}

struct ListeningPort {
    addr: SocketAddr,
    /// Connections keep a port open after its last service has gone.
    port: Weak<Port>,
    services: Mutex<Services>,
}

#[derive(Default)]
struct Services {
    offered: HashMap<String, Offered>,
    /// The last few that were here, whose clients may do well to try again.
    withdrawn: VecDeque<String>,
    /// Keeps the port open while it has a service.
    keep_open: Option<Arc<Port>>,
}

struct Offered {
    backlog: mpsc::Sender<Unaccepted>,
    health: Arc<HealthBoard>,
}

impl Service {
    /// The next pipe, or `None` once the endpoint has shut down.
    pub(in crate::pipe) async fn next_pipe(&mut self) -> Option<NewPipe> {
        self.pipes.recv().await?.0.take()
    }

    pub(in crate::pipe) fn name(&self) -> &str {
        &self.name
    }

    pub(in crate::pipe) fn addr(&self) -> SocketAddr {
        self.port.addr
    }

    /// Stops offering the service, and aborts the pipes that wait.
    pub(in crate::pipe) fn withdraw(&mut self) {
        self.port.withdraw(Some(&self.name));
        self.pipes.close();
        while self.pipes.try_recv().is_ok() {}
    }
}

impl Drop for Unaccepted {
    fn drop(&mut self) {
        if let Some(pipe) = &self.0 {
            refuse(pipe, Reason::new(ErrorKind::Closed, WITHDRAWN));
        }
    }
}

impl ListeningPorts {
    pub(super) fn new() -> Self {
        Self { ports: Mutex::new(Some(Vec::new())), sessions: Arc::default() }
    }

    /// Offers the service `name` on the first of `addrs` that is ours already or can be bound.
    pub(super) fn offer(
        &self,
        context: &Arc<EndpointContext>,
        addrs: &[SocketAddr],
        name: &str,
        health: Health,
    ) -> Result<Service> {
        let mut ports = lock(&self.ports);
        let ports =
            ports.as_mut().ok_or_else(|| context.stop_reason().unwrap_or_else(shut_down))?;
        ports.retain(|known| known.port.strong_count() > 0);
        let mut matching = ports.iter().filter(|known| addrs.contains(&known.addr));
        let found = matching.find_map(|known| Some((known.clone(), known.port.upgrade()?)));
        let (listening, port) = match found {
            Some(found) => found,
            None => {
                let port = bind_first(context, addrs)?;
                let listening = Arc::new(ListeningPort {
                    addr: port.local_addr(),
                    port: Arc::downgrade(&port),
                    services: Mutex::default(),
                });
                ports.push(listening.clone());
                (listening, port)
            }
        };

        let mut services = lock(&listening.services);
        let is_built_in = name == PING_SERVICE || name.starts_with(HEALTH_PREFIX);
        if is_built_in || services.offered.contains_key(name) {
            let text = format!("the service {name:?} is on {} already", listening.addr);
            return Err(Error::new(ErrorKind::AlreadyExists, text));
        }
        let (backlog, pipes) = mpsc::channel(BACKLOG);
        let health = HealthBoard::new(health);
        services.offered.insert(name.to_owned(), Offered { backlog, health: health.clone() });
        self.accept_connections(context, &listening, &port);
        services.keep_open = Some(port);
        drop(services);
        Ok(Service { name: name.to_owned(), port: listening, pipes, health })
    }

    /// Withdraws every service, and refuses later ones.
    pub(super) fn close(&self) {
        let ports = lock(&self.ports).take();
        for listening in ports.into_iter().flatten() {
            listening.withdraw(None);
            if let Some(port) = listening.port.upgrade() {
                port.set_acceptor(None);
            }
        }
    }

    /// Has `port` start a task for each connection that arrives.
    fn accept_connections(
        &self,
        context: &Arc<EndpointContext>,
        listening: &Arc<ListeningPort>,
        port: &Port,
    ) {
        let context = context.clone();
        let sessions = self.sessions.clone();
        let listening = listening.clone();
        port.set_acceptor(Some(Arc::new(move |arrival| {
            let listening = listening.clone();
            let for_pipes = context.clone();
            context.transport.spawn(accept::serve(
                context.clone(),
                sessions.clone(),
                arrival,
                Box::new(move |marker, pipe| {
                    listening.dispatch(&for_pipes, marker.service(), pipe)
                }),
            ));
        })));
    }
}

/// A busy port is not passed over: clients of that name would reach whoever holds it.
fn bind_first(context: &EndpointContext, addrs: &[SocketAddr]) -> Result<Arc<Port>> {
    let mut first_error = None;
    for &addr in addrs {
        match Port::bind(&context.transport, addr) {
            Err(error) if error.kind() != ErrorKind::AddressInUse => {
                first_error.get_or_insert(error);
            }
            result => return result,
        }
    }
    Err(first_error.expect("a name resolves to at least one address"))
}

impl ListeningPort {
    /// Gives a new pipe to the service `name`, or aborts it.
    fn dispatch(&self, context: &EndpointContext, name: &str, pipe: NewPipe) {
        if pipe.get().session().is_distrusted() {
            return refuse(&pipe, distrust());
        }
        if name == PING_SERVICE {
            let health = lock(&self.services).worst_health();
            return answer_ping(pipe.get(), health);
        }
        if let Some(watched) = name.strip_prefix(HEALTH_PREFIX) {
            let found = lock(&self.services).find(watched).map(|offered| offered.health.clone());
            return match found {
                Ok(health) => context.transport.spawn(health.tell(pipe)),
                Err(absence) => pipe.get().abort(absence),
            };
        }
        // Sending wakes the listener's task, so it comes after the lock is released.
        let listener = lock(&self.services).find(name).map(|offered| offered.backlog.clone());
        let reason = match listener.as_ref().map(mpsc::Sender::try_reserve) {
            Ok(Ok(place)) => return place.send(Unaccepted(Some(pipe))),
            Ok(Err(TrySendError::Full(()))) => {
                Reason::new(ErrorKind::Overloaded, &format!("{BACKLOG} pipes wait to be accepted"))
            }
            Ok(Err(TrySendError::Closed(()))) => Reason::new(ErrorKind::Closed, WITHDRAWN),
            Err(absence) => absence.clone(),
        };
        refuse(&pipe, reason);
    }

    /// Removes the service `name`, or with `None` all of them.
    fn withdraw(&self, name: Option<&str>) {
        let mut services = lock(&self.services);
        let is_withdrawn = |offered: &String, _: &mut _| name.is_none_or(|name| name == offered);
        let withdrawn: Vec<_> = services.offered.extract_if(is_withdrawn).collect();
        if let Some(name) = name {
            services.withdrawn.push_front(name.to_owned());
            services.withdrawn.truncate(REMEMBERED);
        }
        if services.offered.is_empty()
            && let Some(port) = services.keep_open.take()
        {
            port.accept_lanes_only();
        }
        // Dropping a sender wakes its listener, which must not happen under the lock.
        drop(services);
        for (_, offered) in withdrawn {
            offered.health.withdraw();
        }
    }
}

fn refuse(pipe: &NewPipe, reason: Reason) {
    tracing::debug!(peer = %pipe.get().peer(), reason = reason.text(), "refused a pipe");
    PIPES_REFUSED.with(&[("reason", label_of(reason.to_error().kind()))]).add(1);
    pipe.get().abort(reason);
}

impl Services {
    /// A port that has no service left is leaving.
    fn worst_health(&self) -> Health {
        let all = self.offered.values().map(|offered| offered.health.get());
        all.max_by_key(|health| health.code()).unwrap_or(Health::Leaving)
    }

    /// The service `name`, or why there is none.
    fn find(&self, name: &str) -> Result<&Offered, Reason> {
        if let Some(offered) = self.offered.get(name) {
            return Ok(offered);
        }
        if self.offered.is_empty() || self.withdrawn.iter().any(|withdrawn| withdrawn == name) {
            return Err(Reason::new(ErrorKind::Closed, WITHDRAWN));
        }
        let mut offered: Vec<_> = self.offered.keys().collect();
        offered.sort_unstable();
        let text = format!("the server has no service {name:?}; it offers {offered:?}");
        Err(Reason::new(ErrorKind::NotFound, &text))
    }
}
