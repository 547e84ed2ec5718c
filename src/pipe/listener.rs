//! Accepting pipes, for one or several services on a port.

use std::{
    collections::{HashMap, VecDeque},
    fmt,
    net::SocketAddr,
    sync::{Arc, Mutex, Weak},
};

use tokio::sync::mpsc::{self, error::TrySendError};

use super::{
    Endpoint, PING_SERVICE, Pipe,
    endpoint::{Shared, shut_down},
    handshake,
};
use crate::{Error, ErrorKind, Result, sync::lock, transport::Port, wire::Reason};

/// Pipes that may wait for `accept`. Their messages are bounded by their connections' credit.
const BACKLOG: usize = 8192;

const WITHDRAWN: &str = "the server has stopped listening";

/// The pipes that clients open to one service. Made by [`Endpoint::listen`].
///
/// Dropping it withdraws the service, and leaves the pipes that it accepted running.
///
/// [`Endpoint`] has an example.
pub struct Listener {
    pipes: mpsc::Receiver<Pipe>,
    site: Arc<Site>,
    service: String,
    _endpoint: Endpoint,
}

/// A port that an endpoint listens on, and its services.
pub(super) struct Site {
    addr: SocketAddr,
    /// Connections keep a port open after its last service has gone.
    port: Weak<Port>,
    state: Mutex<SiteState>,
}

#[derive(Default)]
struct SiteState {
    services: HashMap<String, mpsc::Sender<Pipe>>,
    /// The last few services that were here, whose clients may do well to try again.
    withdrawn: VecDeque<String>,
    /// Keeps the port open while it has a service.
    hold: Option<Arc<Port>>,
}

/// The ports of an endpoint. `None` once it has shut down.
pub(super) struct Sites(Mutex<Option<Vec<Arc<Site>>>>);

impl Listener {
    /// Waits for the next pipe. Fails only once the endpoint has shut down.
    ///
    /// Handshakes run by themselves, so a slow or unwelcome client never delays this.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no pipe.
    pub async fn accept(&mut self) -> Result<Pipe> {
        self.pipes.recv().await.ok_or_else(shut_down)
    }

    /// The address that the port is bound to. Listen on it again to add a service to the port.
    pub fn local_addr(&self) -> SocketAddr {
        self.site.addr
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.site.withdraw(Some(&self.service));
        while let Ok(pipe) = self.pipes.try_recv() {
            pipe.abort_with(Reason::new(ErrorKind::Closed, WITHDRAWN));
        }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener")
            .field("addr", &self.site.addr)
            .field("service", &self.service)
            .finish()
    }
}

impl Sites {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Some(Vec::new())))
    }

    /// Offers `service` on the first of `addrs` that is ours already or can be bound.
    pub(super) fn listen(
        &self,
        endpoint: &Endpoint,
        shared: &Arc<Shared>,
        addrs: &[SocketAddr],
        service: &str,
    ) -> Result<Listener> {
        let mut sites = lock(&self.0);
        let sites = sites.as_mut().ok_or_else(shut_down)?;
        sites.retain(|site| site.port.strong_count() > 0);
        let mut known = sites.iter().filter(|site| addrs.contains(&site.addr));
        let (site, port) = match known.find_map(|site| Some((site.clone(), site.port.upgrade()?))) {
            Some(found) => found,
            None => {
                let port = bind_first(shared, addrs)?;
                let (addr, state) = (port.local_addr(), Mutex::default());
                let site = Arc::new(Site { addr, port: Arc::downgrade(&port), state });
                sites.push(site.clone());
                (site, port)
            }
        };

        let mut state = lock(&site.state);
        if service == PING_SERVICE || state.services.contains_key(service) {
            let text = format!("the service {service:?} is on {} already", site.addr);
            return Err(Error::new(ErrorKind::AlreadyExists, text));
        }
        let (sender, pipes) = mpsc::channel(BACKLOG);
        state.services.insert(service.to_owned(), sender);
        let (shared, here) = (shared.clone(), site.clone());
        port.set_acceptor(Some(Arc::new(move |conn| {
            shared.transport.spawn(handshake::serve(shared.clone(), here.clone(), conn));
        })));
        state.hold = Some(port);
        drop(state);
        tracing::debug!(addr = %site.addr, service, "listening");
        Ok(Listener { pipes, site, service: service.to_owned(), _endpoint: endpoint.clone() })
    }

    pub(super) fn close(&self) {
        let sites = lock(&self.0).take();
        sites.into_iter().flatten().for_each(|site| site.withdraw(None));
    }
}

/// A busy port is not passed over: clients of that name would reach whoever holds it.
fn bind_first(shared: &Shared, addrs: &[SocketAddr]) -> Result<Arc<Port>> {
    let mut first = None;
    for &addr in addrs {
        match Port::bind(&shared.transport, addr) {
            Err(error) if error.kind() != ErrorKind::AddressInUse => first = first.or(Some(error)),
            result => return result,
        }
    }
    Err(first.expect("a name resolves to at least one address"))
}

impl Site {
    /// Gives a new pipe to its service, or aborts it.
    pub(super) fn dispatch(&self, service: &str, mut pipe: Pipe) {
        if service == PING_SERVICE {
            return pipe.finish();
        }
        let state = lock(&self.state);
        let (pipe, kind, text) = match state.services.get(service) {
            Some(listener) => match listener.try_send(pipe) {
                Ok(()) => return,
                Err(TrySendError::Full(pipe) | TrySendError::Closed(pipe)) => {
                    (pipe, ErrorKind::Overloaded, format!("{BACKLOG} pipes wait to be accepted"))
                }
            },
            None if state.services.is_empty()
                || state.withdrawn.iter().any(|name| name == service) =>
            {
                (pipe, ErrorKind::Closed, WITHDRAWN.to_owned())
            }
            None => {
                let mut offered: Vec<_> = state.services.keys().collect();
                offered.sort_unstable();
                let text = format!("the server has no service {service:?}; it offers {offered:?}");
                (pipe, ErrorKind::NotFound, text)
            }
        };
        drop(state);
        tracing::debug!(peer = %pipe.peer(), reason = text, "refused a pipe");
        pipe.abort_with(Reason::new(kind, &text));
    }

    /// Removes one service, or all.
    fn withdraw(&self, service: Option<&str>) {
        let mut state = lock(&self.state);
        let gone: Vec<_> =
            state.services.extract_if(|name, _| service.is_none_or(|gone| gone == name)).collect();
        state.withdrawn.truncate(15);
        service.into_iter().for_each(|name| state.withdrawn.push_front(name.to_owned()));
        if state.services.is_empty()
            && let Some(port) = state.hold.take()
        {
            port.set_acceptor(None);
        }
        drop(state);
        drop(gone);
    }
}
