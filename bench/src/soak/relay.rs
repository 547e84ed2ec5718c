//! A UDP relay on loopback that can be cut, which makes partitions without root.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use socket2::SockRef;
use tokio::net::UdpSocket;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::timeout;

/// A client that has heard nothing for this long is forgotten.
const IDLE: Duration = Duration::from_secs(10);

pub struct Relay {
    /// The address that stands for the server.
    pub front: SocketAddr,
    cut: watch::Sender<[bool; 2]>,
}

impl Relay {
    pub async fn start(server: SocketAddr) -> Result<Self> {
        let (front, cut) = (bind().await?, watch::Sender::new([false; 2]));
        let relay = Self { front: front.local_addr()?, cut };
        tokio::spawn(forward(front, server, relay.cut.subscribe()));
        Ok(relay)
    }

    /// Whether to drop what goes to the server, and what comes from it.
    pub fn cut(&self, ways: [bool; 2]) {
        self.cut.send_replace(ways);
    }
}

async fn bind() -> Result<Arc<UdpSocket>> {
    let socket = UdpSocket::bind("127.0.0.1:0").await?;
    SockRef::from(&socket).set_recv_buffer_size(4 << 20)?;
    Ok(Arc::new(socket))
}

/// A send that fails is one more lost packet.
async fn forward(
    front: Arc<UdpSocket>,
    server: SocketAddr,
    cut: watch::Receiver<[bool; 2]>,
) -> Result<()> {
    let (mut clients, mut packet) =
        (HashMap::<_, (Arc<UdpSocket>, JoinHandle<()>)>::new(), vec![0; 1 << 16]);
    loop {
        let (len, client) = front.recv_from(&mut packet).await?;
        if cut.borrow()[0] {
            continue;
        }
        clients.retain(|_, (_, task)| !task.is_finished());
        let back = match clients.get(&client) {
            Some((back, _)) => back.clone(),
            None => {
                let back = bind().await?;
                clients.insert(
                    client,
                    (
                        back.clone(),
                        tokio::spawn(answer(back.clone(), front.clone(), client, cut.clone())),
                    ),
                );
                back
            }
        };
        let _ = back.send_to(&packet[..len], server).await;
    }
}

async fn answer(
    back: Arc<UdpSocket>,
    front: Arc<UdpSocket>,
    client: SocketAddr,
    cut: watch::Receiver<[bool; 2]>,
) {
    let mut packet = vec![0; 1 << 16];
    while let Ok(Ok((len, _))) = timeout(IDLE, back.recv_from(&mut packet)).await {
        if !cut.borrow()[1] {
            let _ = front.send_to(&packet[..len], client).await;
        }
    }
}
