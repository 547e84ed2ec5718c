//! The way back to a caller.

use std::sync::{
    Arc,
    atomic::{AtomicU8, Ordering::SeqCst},
};

use tokio::sync::Mutex;

use crate::{
    Error, ErrorKind, Message, Result, SendHalf,
    rpc::{Headers, envelope},
    sync::lock,
};

#[derive(Debug, Clone)]
pub(super) struct Line {
    sending: Arc<Mutex<Sending>>,
    pub(super) state: Arc<CallState>,
    pub(super) one_way: bool,
}

#[derive(Debug)]
struct Sending {
    half: SendHalf,
    /// The headers that the caller has.
    sent_headers: Headers,
}

/// What a handler's context may keep after the call has ended.
#[derive(Debug, Default)]
pub(super) struct CallState {
    /// Whether the handler has started.
    stage: AtomicU8,
    reply_headers: std::sync::Mutex<Headers>,
}

const WAITING: u8 = 0;
const STARTED: u8 = 1;
const GIVEN_UP: u8 = 2;

impl Line {
    pub(super) fn new(half: SendHalf, one_way: bool) -> Self {
        let sending = Arc::new(Mutex::new(Sending { half, sent_headers: Headers::new() }));
        Self { sending, state: Arc::default(), one_way }
    }

    /// Called just before the handler. A layer that queues calls can get here after the caller
    /// was told that the call did not run, and then it must not.
    pub(super) async fn start(&self) -> Result<()> {
        if self.state.stage.compare_exchange(WAITING, STARTED, SeqCst, SeqCst).is_err() {
            return Err(Error::new(ErrorKind::Aborted, "the call has ended"));
        }
        if self.one_way {
            // The caller may have gone, which does not cancel a one-way call.
            let _ = self.end(envelope::done(), self.state.reply_headers()).await;
        }
        Ok(())
    }

    /// Makes sure that the handler does not start from now on, and says whether it had.
    pub(super) fn give_up(&self) -> bool {
        self.state.stage.compare_exchange(WAITING, GIVEN_UP, SeqCst, SeqCst) == Err(STARTED)
    }

    /// Sends an output of a stream.
    pub(super) async fn send(&self, message: Message) -> Result<()> {
        self.sending.lock().await.send(message, self.state.reply_headers(), false).await
    }

    /// Sends the call's last message.
    pub(super) async fn end(&self, message: Message, headers: Headers) -> Result<()> {
        self.sending.lock().await.send(message, headers, true).await
    }
}

impl Sending {
    /// All of `headers` go with the message, if any has changed.
    async fn send(&mut self, mut message: Message, headers: Headers, is_last: bool) -> Result<()> {
        if headers != self.sent_headers && self.half.peer_reads_headers() {
            message = envelope::add_headers(message, &headers);
        }
        self.half.send_and_finish_if(message, is_last).await?;
        self.sent_headers = headers;
        Ok(())
    }
}

impl CallState {
    pub(super) fn reply_headers(&self) -> Headers {
        lock(&self.reply_headers).clone()
    }

    pub(super) fn set_reply_header(&self, name: &str, value: &str) -> Result<()> {
        lock(&self.reply_headers).insert(name, value)
    }
}
