//! A server against a peer that writes its streams by hand.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::timeout;

use crate::{
    ClusterKey, Config, Credentials, Endpoint, Error, ErrorKind, Limits, Listener, Message, Pipe,
    Tensor,
    sim::{Link, Network},
    transport::{Connection, Event, Purpose, Read, Stream, Transport},
    wire::{CreditNotice, Decoder, Encoder, Frame, Hello, Marker, StripeHeader},
};

const STRIPE: usize = 1 << 16;

struct Script {
    conn: Connection,
    transport: Arc<Transport>,
    network: Network,
    listener: Listener,
    /// A well-behaved client.
    client: Endpoint,
}

impl Script {
    /// A connection that has finished TLS and sent `hello`, if there is one.
    async fn greet(hello: Option<Bytes>) -> Self {
        let network = Network::new(1, Link::new(1000.0, Duration::from_millis(2)));
        let credentials = Credentials::from_key(ClusterKey::generate().unwrap());
        let on = |host| {
            Config::default()
                .memory_budget(1 << 20)
                .endpoint_memory_budget(8 << 20)
                .simulate(network.host([10, 0, 0, host]))
        };
        let endpoint = |host| Endpoint::with_config(credentials.clone(), on(host)).unwrap();
        let listener = endpoint(1).listen("10.0.0.1:1").await.unwrap();
        let runtime = tokio::runtime::Handle::current();
        let transport = Transport::new(&credentials, on(2).settings().unwrap(), runtime);
        let transport = Arc::new(transport.unwrap());
        let conn = Connection::dial(&transport, listener.local_addr(), "any").unwrap();
        let mut script = Self { conn, transport, listener, client: endpoint(3), network };
        script.settle().await;
        if let Some(hello) = hello {
            script.one_way(&[&hello]).await;
        }
        script
    }

    async fn new() -> Self {
        Self::greet(Some(Hello::new(Limits::default(), 0, 0).encode())).await
    }

    async fn settle(&mut self) {
        let _ = timeout(Duration::from_millis(200), self.conn.drive_until(|_| None::<()>)).await;
    }

    async fn write(&mut self, stream: Stream, bytes: &[u8]) {
        self.conn.write(stream, &mut VecDeque::from([Bytes::copy_from_slice(bytes)]));
        self.settle().await;
    }

    async fn one_way(&mut self, parts: &[&[u8]]) {
        let stream = self.conn.open_one_way().unwrap();
        self.conn.write(stream, &mut VecDeque::from([parts.concat().into()]));
        self.conn.finish(stream);
        self.settle().await;
    }

    async fn stripe(&mut self, pipe: u64, index: u64, len: usize) {
        self.one_way(&[&StripeHeader { pipe, message: 0, index }.encode(), &vec![7; len]]).await;
    }

    async fn open(&mut self, frames: &[Frame]) -> (Stream, Pipe) {
        let (stream, mut encoder) = (self.conn.open_two_way().unwrap(), Encoder::new());
        encoder.marker(&Marker::new("").unwrap());
        frames.iter().for_each(|frame| encoder.frame(frame).unwrap());
        self.write(stream, &encoder.drain().collect::<Vec<_>>().concat()).await;
        (stream, self.listener.accept().await.unwrap())
    }

    /// The reason with which the server aborts `stream`.
    async fn abort_of(&mut self, stream: Stream) -> Error {
        let mut bytes = Vec::new();
        self.conn
            .drive_until(|conn| {
                (conn.read_to(stream, 4096, &mut bytes) != Read::Blocked).then_some(())
            })
            .await;
        match Decoder::new(Limits::default()).frame(&mut bytes.into()) {
            Ok(Some(Frame::Abort(reason))) => reason.to_error(),
            other => panic!("{other:?} is not an abort"),
        }
    }

    async fn loss(&mut self) -> Error {
        let lost = |conn: &mut Connection| {
            std::iter::from_fn(|| conn.event()).find_map(|event| match event {
                Event::Lost(error) => Some(error),
                _ => None,
            })
        };
        self.conn.drive_until(lost).await
    }

    /// The next pipe to be accepted is a good client's, and it comes at once.
    async fn assert_serving(&mut self) {
        let served = async {
            let _near = self.client.connect(self.listener.local_addr()).await.unwrap();
            self.listener.accept().await.unwrap().peer().addr().ip()
        };
        assert_eq!(
            timeout(Duration::from_millis(50), served).await.unwrap().to_string(),
            "10.0.0.3"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_dtype_that_the_peer_does_not_know_fails_at_the_sender_and_the_pipe_goes_on() {
    let mut script = Script::new().await;
    let (_, mut pipe) = script.open(&[]).await;
    let complex = Tensor::zeros(crate::DType::C64, &[1]).unwrap();
    let error = pipe.send(Message::new().with_tensor("x", complex)).await.unwrap_err();
    assert_says(&error, ErrorKind::InvalidInput, "no dtype c64");
    pipe.send(Message::new()).await.unwrap();
}

fn sevens(stripes: usize) -> Message {
    Message::new().with_tensor("x", Tensor::from(vec![7u8; stripes * STRIPE]))
}

fn striped(stripes: usize, ask: bool) -> Frame {
    Frame::Striped {
        descriptor: sevens(stripes).descriptor().clone().into(),
        stripe_shift: 16,
        ask,
    }
}

#[track_caller]
fn assert_says(error: &Error, kind: ErrorKind, words: &str) {
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[tokio::test(start_paused = true)]
async fn a_wrong_marker_a_newer_one_and_half_of_one_are_each_refused_for_their_own_reason() {
    let mut script = Script::new().await;
    let cases: [(&[u8], _, _); 3] = [
        (b"GET / HTTP/1.1", ErrorKind::Protocol, "wrong marker"),
        (b"TDCP\x02\0\0", ErrorKind::Protocol, "version 2"),
        (b"TD", ErrorKind::TimedOut, "marker did not come"),
    ];
    for (bytes, kind, words) in cases {
        let stream = script.conn.open_two_way().unwrap();
        script.write(stream, bytes).await;
        script.assert_serving().await;
        assert_says(&script.abort_of(stream).await, kind, words);
    }
}

#[tokio::test(start_paused = true)]
async fn a_wrong_hello_a_newer_one_and_none_are_each_refused_for_their_own_reason() {
    let cases = [
        (Some(Bytes::from("nonsense")), ErrorKind::Protocol, "wrong hello"),
        (Some(Bytes::from("TDCH\x02\0")), ErrorKind::Protocol, "version 2"),
        (None, ErrorKind::TimedOut, "no hello"),
    ];
    for (hello, kind, words) in cases {
        let mut script = Script::greet(hello).await;
        script.assert_serving().await;
        assert_says(&script.loss().await, kind, words);
    }
}

#[tokio::test(start_paused = true)]
async fn stripes_may_precede_their_descriptor_repeat_and_outlive_their_pipe() {
    let mut script = Script::new().await;
    for pipe in 0..20 {
        script.stripe(pipe, 1, STRIPE).await;
        script.stripe(pipe, 1, STRIPE).await;
        let (_, mut far) = script.open(&[striped(2, false)]).await;
        assert!(timeout(Duration::from_secs(1), far.recv()).await.is_err());
        script.stripe(pipe, 0, STRIPE).await;
        assert!(far.recv().await.unwrap().unwrap() == sevens(2));
        drop(far);
        script.stripe(pipe, 0, STRIPE).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_stripe_breaks_its_pipe_alone_and_costs_no_credit() {
    let mut script = Script::new().await;
    let cases = [
        (false, 0, STRIPE - 1, "has a hole"),
        (false, 0, STRIPE + 1, "overruns"),
        (false, 15, STRIPE, "past the message's 15"),
        (true, 0, STRIPE, "expects no stripe"),
    ];
    for (pipe, (ask, index, len, words)) in (0..).zip(cases) {
        // Each message takes nearly the whole budget.
        let (stream, mut far) = script.open(&[striped(15, ask)]).await;
        script.stripe(pipe, index, len).await;
        assert_says(&far.recv().await.unwrap_err(), ErrorKind::Protocol, words);
        assert_says(&script.abort_of(stream).await, ErrorKind::Protocol, words);
    }
}

#[tokio::test(start_paused = true)]
async fn frames_that_break_the_rules_are_named() {
    let mut script = Script::new().await;
    let cases = [
        (vec![striped(17, false)], "overdraws"),
        (vec![striped(1, true), striped(1, true)], "second message asks"),
        (vec![Frame::Receipt(1)], "1 of 0"),
        (vec![Frame::Grant(0)], "out of turn"),
        (vec![Frame::Finish, Frame::Inline(Message::new())], "follows the end"),
    ];
    for (frames, words) in cases {
        let (stream, _far) = script.open(&frames).await;
        let mut bytes = Vec::new();
        script.conn.read_to(stream, 4096, &mut bytes);
        assert!(String::from_utf8_lossy(&bytes).contains(words), "{words}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stripe_whose_descriptor_never_comes_ends_the_connection() {
    let mut script = Script::new().await;
    script.stripe(9, 0, STRIPE).await;
    assert_says(&script.loss().await, ErrorKind::Protocol, "no descriptor came");
}

#[tokio::test(start_paused = true)]
async fn a_stripe_whose_first_packet_comes_twice_before_it_is_read_still_ends() {
    let mut script = Script::new().await;
    let (_, mut far) = script.open(&[striped(1, false)]).await;
    // The first packet is slow, so it is sent again, and the copies arrive together.
    let stream = script.conn.open_one_way().unwrap();
    let header = StripeHeader { pipe: 0, message: 0, index: 0 }.encode();
    script.conn.write(stream, &mut VecDeque::from([[&header[..], &[7; 500]].concat().into()]));
    for left in (1..=40).rev() {
        script.network.set_link(Link::new(1000.0, Duration::from_millis(2 * left)));
        let _ = timeout(Duration::from_millis(1), script.conn.drive_until(|_| None::<()>)).await;
    }
    script.write(stream, &[7; STRIPE - 500]).await;
    script.conn.finish(stream);
    script.settle().await;
    assert!(
        timeout(Duration::from_secs(1), far.recv()).await.unwrap().unwrap().unwrap() == sevens(1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_lane_with_a_wrong_token_is_refused() {
    let mut hello = Hello::new(Limits::default(), 0, 0);
    hello.token = [7; 16];
    let mut script = Script::greet(Some(hello.encode())).await;
    assert_eq!(script.loss().await.kind(), ErrorKind::NotFound);
    script.assert_serving().await;
}

#[tokio::test(start_paused = true)]
async fn a_lane_carries_no_stripe_until_its_hello_is_acknowledged() {
    /// How many streams the server opens on `lane` in the next second.
    async fn opened(lane: &mut Connection) -> usize {
        let _ = timeout(Duration::from_secs(1), lane.drive_until(|_| None::<()>)).await;
        std::iter::from_fn(|| lane.accept()).count()
    }

    let mut hello = Hello::new(Limits::default(), 64 << 20, 0);
    let mut script = Script::greet(Some(hello.encode())).await;
    let mut theirs = Vec::new();
    script.conn.read_to(script.conn.first_one_way(), Hello::MAX_BYTES, &mut theirs);
    hello.token = Hello::decode(&theirs).unwrap().token;
    // The first connection allows no stream for a stripe, so these wait for a lane.
    let (_, mut far) = script.open(&[]).await;
    for _ in 0..4 {
        far.send(sevens(15)).await.unwrap();
    }

    let mut lane =
        Connection::dial(&script.transport, script.listener.local_addr(), "any").unwrap();
    lane.drive_until(|conn| conn.event()).await;
    lane.admit(Purpose::Lane, 0, 64).unwrap();
    assert_eq!(opened(&mut lane).await, 0);
    let stream = lane.open_one_way().unwrap();
    lane.write(stream, &mut VecDeque::from([hello.encode()]));
    lane.finish(stream);
    lane.drive_until(|_| Some(())).await;

    script.network.set_cut([10, 0, 0, 2], [10, 0, 0, 1], true);
    assert_eq!(opened(&mut lane).await, 1, "only the hello has come");
    script.network.set_cut([10, 0, 0, 2], [10, 0, 0, 1], false);
    assert!(opened(&mut lane).await > 0);
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_offers_no_notices_is_sent_none_and_keeps_its_credit() {
    let mut script = Script::new().await;
    let (_, _kept) = script.open(&[]).await;
    // Long enough for unused credit to be taken back from a peer that does offer them.
    let _ = timeout(Duration::from_secs(60), script.conn.drive_until(|_| None::<()>)).await;
    let (_, mut far) = script.open(&[striped(15, false)]).await;
    for index in 0..15 {
        script.stripe(1, index, STRIPE).await;
    }
    assert!(far.recv().await.unwrap().unwrap() == sevens(15));
    let opened: Vec<_> = std::iter::from_fn(|| script.conn.accept()).collect();
    assert_eq!(opened, [script.conn.first_one_way()], "only the hello has come");
}

#[tokio::test(start_paused = true)]
async fn a_notice_that_breaks_the_rules_ends_the_connection() {
    let greedy = CreditNotice { returned: 1 << 40, ..CreditNotice::default() }.encode();
    let cases = [
        (0, CreditNotice::default().encode(), "offered none"),
        (Hello::CREDIT_NOTICES, greedy.clone(), "unused"),
        (Hello::CREDIT_NOTICES, greedy.slice(..30), "early"),
    ];
    for (capabilities, notice, words) in cases {
        let mut hello = Hello::new(Limits::default(), 0, 0);
        hello.capabilities = capabilities;
        let mut script = Script::greet(Some(hello.encode())).await;
        script.one_way(&[&notice]).await;
        assert_says(&script.loss().await, ErrorKind::Protocol, words);
    }
}

#[tokio::test(start_paused = true)]
async fn descriptors_that_ask_and_never_come_whole_count_against_the_budget() {
    let mut script = Script::new().await;
    let mut start_of_an_ask = vec![0; 7 << 20];
    start_of_an_ask[..5].copy_from_slice(b"\x03\0\0\x80\0");
    let mut pipes = Vec::new();
    for _ in 0..11 {
        let (stream, far) = script.open(&[]).await;
        script.write(stream, &start_of_an_ask).await;
        pipes.push((stream, far));
    }
    assert_says(
        &script.abort_of(pipes[10].0).await,
        ErrorKind::Overloaded,
        "endpoint_memory_budget",
    );
    script.assert_serving().await;
}
