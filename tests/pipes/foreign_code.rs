//! The application's drops and wakers never run under a connection's lock.
//!
//! Each one here takes that lock, by asking another pipe of the connection for its statistics. If
//! it ran under the lock, the test would deadlock.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Wake, Waker},
};

use tensorduct::{Config, DType, Message, Pipe, Tensor, TensorMut};
use tokio::time::sleep;

use crate::{
    Pair,
    common::{Cluster, ms},
    numbered,
};

/// A pipe at each end of a connection, and how often they have been used to take its locks.
struct Locks {
    pipes: (Pipe, Pipe),
    taken: AtomicUsize,
}

/// Takes the locks when it is dropped or woken.
struct Nosy(Arc<Locks>, Vec<u8>);

impl Locks {
    async fn of(pair: &mut Pair) -> Arc<Self> {
        Arc::new(Self { pipes: pair.pipe().await, taken: AtomicUsize::new(0) })
    }

    fn take(&self) {
        self.pipes.0.stats();
        self.pipes.1.stats();
        self.taken.fetch_add(1, SeqCst);
    }

    fn nosy(self: &Arc<Self>, bytes: usize) -> Nosy {
        Nosy(self.clone(), vec![0; bytes])
    }

    /// Polls `future` once with a waker that only the pipe is left holding.
    fn leave_waiting(self: &Arc<Self>, future: impl Future) {
        let waker = Waker::from(Arc::new(self.nosy(0)));
        assert!(pin!(future).poll(&mut Context::from_waker(&waker)).is_pending());
    }
}

impl Drop for Nosy {
    fn drop(&mut self) {
        self.0.take();
    }
}

impl Wake for Nosy {
    fn wake(self: Arc<Self>) {}
}

impl AsRef<[u8]> for Nosy {
    fn as_ref(&self) -> &[u8] {
        &self.1
    }
}

impl AsMut<[u8]> for Nosy {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.1
    }
}

#[tokio::test(start_paused = true)]
async fn owners_are_dropped_outside_the_lock_however_their_message_ends() {
    for ending in 0..5 {
        let cluster = Cluster::simulated(1, 0.0);
        let mut pair = Pair::with(&cluster, Config::default(), Config::default().lanes(2)).await;
        let locks = Locks::of(&mut pair).await;
        let (mut near, mut far) = pair.pipe().await;
        for bytes in [100, 10_000, 3_000_000, 3_000_000] {
            far.post(vec![TensorMut::from_owner(DType::U8, &[bytes], locks.nosy(bytes)).unwrap()]);
            let tensor = Tensor::from_owner(DType::U8, &[bytes], locks.nosy(bytes)).unwrap();
            near.send(Message::new().with_tensor("x", tensor)).await.unwrap();
        }
        sleep(ms(100)).await;
        match ending {
            0 => near.abort("enough"),
            1 => far.abort("enough"),
            2 => drop(far),
            3 => cluster.set_dark(1, true),
            _ => {
                for _ in 0..4 {
                    far.recv_offer().await.unwrap().unwrap().refuse("no");
                }
            }
        }
        sleep(ms(30_000)).await;
        // The pipes that are still held keep the buffers that were posted to them.
        assert!(locks.taken.load(SeqCst) >= 4, "{ending}");
    }
}

#[tokio::test(start_paused = true)]
async fn wakers_are_woken_and_dropped_outside_the_lock() {
    let few = Config::default().max_pipes(2);
    let mut pair = Pair::with(&Cluster::simulated(2, 0.0), few, Config::default()).await;
    let locks = Locks::of(&mut pair).await;
    let (mut near, mut far) = pair.pipe().await;

    // The first is displaced, and the second woken.
    locks.leave_waiting(far.recv());
    locks.leave_waiting(far.recv());
    near.send(numbered(0, 8)).await.unwrap();
    locks.leave_waiting(near.flush());
    locks.leave_waiting(near.flush());
    far.recv().await.unwrap();

    // This one waits for a pipe to end.
    let mut third = Box::pin(pair.client.connect(pair.listener.local_addr()));
    locks.leave_waiting(&mut third);
    drop((near, far));
    sleep(ms(1000)).await;
    assert_eq!(locks.taken.load(SeqCst), 5);
}
