//! One end's handles for one pipe, which check every answer that they get.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker, ready},
};

use super::network::Network;
use crate::{
    DType, ErrorKind, Message, Result, Tensor, TensorMut,
    pipe::proto::{ConnectionState, Next, Outgoing, PipeState},
    wire::Reason,
};

/// The `n`th message that it sends has one tensor, in which every byte is `n` modulo 256.
pub(crate) struct Application {
    side: usize,
    id: u64,
    /// The length of each message that it has committed.
    pub(crate) sent: Vec<usize>,
    /// How many messages it has taken or refused.
    pub(crate) taken: usize,
    /// The task of each handle, until the handle is dropped.
    sender: Option<Task>,
    receiver: Option<Task>,
}

/// Fails if a call that was left waiting becomes ready with no wake-up.
#[derive(Default)]
struct Task {
    woken: Arc<Flag>,
    waiting_in: Option<&'static str>,
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Application {
    pub(crate) fn new(side: usize, id: u64) -> Self {
        let task = || Some(Task::default());
        Self { side, id, sent: Vec::new(), taken: 0, sender: task(), receiver: task() }
    }

    pub(crate) fn can_send(&self) -> bool {
        self.sender.is_some()
    }

    pub(crate) fn can_receive(&self) -> bool {
        self.receiver.is_some()
    }

    /// Changes the pipe's state directly. What its handles wait for is taken to be cancelled.
    pub(crate) fn change<T>(
        &mut self,
        network: &mut Network,
        change: impl FnOnce(&mut PipeState, &mut ConnectionState) -> T,
    ) -> T {
        for task in self.sender.iter_mut().chain(&mut self.receiver) {
            task.waiting_in = None;
        }
        network.change(self.side, self.id, change)
    }

    pub(crate) fn send(&mut self, network: &mut Network, len: usize) -> Poll<Result<()>> {
        let tensor = Tensor::from(vec![self.sent.len() as u8; len]);
        let mut slot = Some(Outgoing::new(Message::new().with_tensor("x", tensor), || {
            unreachable!("it is on the host")
        }));
        let task = self.sender.as_mut().expect("the sending handle is there");
        ready!(task.poll("send", |cx| {
            network.change(self.side, self.id, |pipe, connection| {
                ready!(pipe.poll_ready(cx, connection))?;
                Poll::Ready(pipe.commit(&mut slot, connection))
            })
        }))?;
        self.sent.push(len);
        Poll::Ready(Ok(()))
    }

    /// `flush`, or if `with_end` the wait in `close`.
    pub(crate) fn flush(&mut self, network: &mut Network, with_end: bool) -> Poll<Result<()>> {
        let task = self.sender.as_mut().expect("the sending handle is there");
        task.poll(if with_end { "close" } else { "flush" }, |cx| {
            network.change(self.side, self.id, |pipe, connection| {
                pipe.poll_delivered(cx, with_end, connection)
            })
        })
    }

    /// The length of the next message, whose bytes are checked, or `None` at the end.
    pub(crate) fn recv(&mut self, network: &mut Network) -> Poll<Result<Option<usize>>> {
        let (side, id) = (self.side, self.id);
        let task = self.receiver.as_mut().expect("the receiving handle is there");
        let message = loop {
            match ready!(task.poll("recv", |cx| {
                network.change(side, id, |pipe, connection| pipe.poll_next(cx, connection))
            }))? {
                Next::Message(taken) => break taken.into_message().unwrap(),
                Next::NeedsMemory(number, plan) => {
                    let assembly = plan.carry_out(std::task::Waker::noop()).unwrap().into();
                    network.change(side, id, |pipe, _| pipe.install(number, &assembly));
                }
                Next::NeedsCopy(..) => unreachable!("no buffer is on a GPU"),
                Next::LacksMemory(_, error) => panic!("{error}"),
                Next::End => return Poll::Ready(Ok(None)),
            }
        };
        let bytes = message.tensor("x").unwrap().as_bytes().unwrap();
        assert!(*bytes == vec![self.taken as u8; bytes.len()], "message {} differs", self.taken);
        self.taken += 1;
        Poll::Ready(Ok(Some(bytes.len())))
    }

    /// Posts a buffer for a message of `len` bytes.
    pub(crate) fn post(&mut self, network: &mut Network, len: usize) {
        let buffer = TensorMut::zeros(DType::U8, &[len]).unwrap();
        self.change(network, |pipe, _| pipe.post(vec![buffer]));
    }

    /// Refuses the next message, if its descriptor has come.
    pub(crate) fn refuse(&mut self, network: &mut Network) {
        let refused = self.change(network, |pipe, connection| {
            let head = pipe.poll_head(&Context::from_waker(Waker::noop()), connection);
            let has_come = matches!(head, Poll::Ready(Ok(Some(_))));
            if has_come {
                pipe.refuse(Reason::new(ErrorKind::Refused, "no"), connection);
            }
            has_come
        });
        self.taken += usize::from(refused);
    }

    pub(crate) fn drop_sender(&mut self, network: &mut Network) {
        if self.sender.take().is_some() {
            network
                .with(self.side, |table| table.drop_handle(self.id, |pipe, _| pipe.drop_sender()));
        }
    }

    pub(crate) fn drop_receiver(&mut self, network: &mut Network) {
        if self.receiver.take().is_some() {
            network.with(self.side, |table| table.drop_handle(self.id, PipeState::drop_receiver));
        }
    }
}

impl Task {
    fn poll<T>(
        &mut self,
        call: &'static str,
        poll: impl FnOnce(&Context<'_>) -> Poll<Result<T>>,
    ) -> Poll<Result<T>> {
        let sleeps_on = self.waiting_in == Some(call) && !self.woken.0.swap(false, Relaxed);
        let result = poll(&Context::from_waker(&self.woken.clone().into()));
        assert!(result.is_pending() || !sleeps_on, "`{call}` became ready with no wake-up");
        if let Poll::Ready(Err(error)) = &result {
            assert_ne!(error.kind(), ErrorKind::Protocol, "{error}");
        }
        self.woken.0.store(false, Relaxed);
        self.waiting_in = result.is_pending().then_some(call);
        result
    }
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}
