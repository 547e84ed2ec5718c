//! A server against a client that works its shared memory by hand, over real sockets.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::{sleep, timeout};

use crate::{
    ClusterKey, Config, Credentials, DataPath, Endpoint, Error, ErrorKind, Limits, Message, Pipe,
    Tensor,
    transport::{
        Connection, Event, Purpose, Read, Transport,
        same_host::{Door, Link, Slots},
    },
    wire::{Encoder, Frame, Hello, Marker, SlotRecord, StripeHeader},
};

const STRIPE: usize = 1 << 16;
const PATIENCE: Duration = Duration::from_secs(60);

struct Script {
    conn: Connection,
    /// The server's end of the one pipe.
    pipe: Pipe,
}

impl Script {
    /// A client that has said hello, and has opened a pipe with `frames`. Its door is unanswered.
    async fn new(frames: &[Frame]) -> (Self, Door) {
        let credentials = Credentials::from_key(ClusterKey::generate().unwrap());
        let mut listener =
            Endpoint::new(credentials.clone()).unwrap().listen("127.0.0.1:0").await.unwrap();
        let runtime = tokio::runtime::Handle::current();
        let transport =
            Transport::new(&credentials, Config::default().settings().unwrap(), runtime);
        let mut conn =
            Connection::dial(&Arc::new(transport.unwrap()), listener.local_addr(), "any").unwrap();
        conn.drive_until(|conn| conn.event()).await;
        conn.admit(Purpose::Primary, 0, 64).unwrap();

        let door = Door::open(conn.port_if_local().unwrap()).unwrap();
        let mut hello = Hello::new(Limits::default(), 64 << 20, 0);
        hello.capabilities = Hello::SAME_HOST;
        hello.invitation = Some(door.invitation());
        let stream = conn.open_one_way().unwrap();
        conn.write(stream, &mut VecDeque::from([hello.encode()]));
        conn.finish(stream);

        let stream = conn.drive_until(Connection::open_two_way).await;
        let mut encoder = Encoder::new();
        encoder.marker(&Marker::new("").unwrap());
        frames.iter().for_each(|frame| encoder.frame(frame).unwrap());
        conn.write(stream, &mut encoder.drain().collect());
        let pipe = driving(&mut conn, listener.accept()).await.unwrap();
        (Self { conn, pipe }, door)
    }

    async fn recv(&mut self) -> crate::Result<Option<Message>> {
        driving(&mut self.conn, self.pipe.recv()).await
    }

    async fn loss(&mut self) -> Error {
        let lost = |conn: &mut Connection| {
            std::iter::from_fn(|| conn.event()).find_map(|event| match event {
                Event::Lost(error) => Some(error),
                _ => None,
            })
        };
        timeout(PATIENCE, self.conn.drive_until(lost)).await.unwrap()
    }

    /// The indices of the next `count` stripes that come over the network.
    async fn stripes_on_quic(&mut self, count: usize) -> Vec<u64> {
        let (mut streams, mut indices) = (Vec::new(), Vec::new());
        let read = |conn: &mut Connection| {
            let hello = conn.first_one_way();
            let new = std::iter::from_fn(|| conn.accept()).filter(|&stream| stream != hello);
            streams.extend(new.map(|stream| (stream, Vec::new())));
            streams.retain_mut(|(stream, bytes)| {
                let ended = conn.read_to(*stream, 2 << 20, bytes) == Read::Finished;
                if ended {
                    indices
                        .push(StripeHeader::decode(&bytes[..StripeHeader::BYTES]).unwrap().index);
                }
                !ended
            });
            (indices.len() >= count).then_some(())
        };
        timeout(PATIENCE, self.conn.drive_until(read)).await.unwrap();
        indices.sort_unstable();
        indices
    }
}

/// Keeps `conn` going until `work` is done.
async fn driving<T>(conn: &mut Connection, work: impl Future<Output = T>) -> T {
    tokio::select! {
        done = timeout(PATIENCE, work) => done.unwrap(),
        never = conn.drive_until(|_| None) => never,
    }
}

fn sevens(bytes: usize) -> Message {
    Message::new().with_tensor("x", Tensor::from(vec![7u8; bytes]))
}

fn two_stripes() -> Frame {
    let descriptor = sevens(2 * STRIPE).descriptor().clone().into();
    Frame::Striped { descriptor, stripe_shift: 16, ask: false }
}

fn filled(index: u64, len: usize, last: bool) -> SlotRecord {
    let header = StripeHeader { pipe: 0, message: 0, index };
    SlotRecord::Filled { header, len: len as u32, last }
}

fn say(link: &mut Link, records: &[SlotRecord]) {
    records.iter().for_each(|&record| link.push(record));
    link.flush().unwrap();
}

fn fill_all(slots: &mut Slots, byte: u8) {
    for slot in 0..SlotRecord::SLOTS as u64 {
        slots.write(slot, 0, &vec![byte; SlotRecord::SLOT_BYTES]);
    }
}

#[tokio::test]
async fn what_a_peer_writes_to_the_memory_later_changes_no_message() {
    let (mut script, door) = Script::new(&[two_stripes()]).await;
    let (mut link, mut slots) = door.answer().unwrap();
    fill_all(&mut slots, 7);
    say(&mut link, &[filled(1, 9, false), filled(1, STRIPE - 9, true), filled(0, STRIPE, true)]);
    let message = script.recv().await.unwrap().unwrap();
    fill_all(&mut slots, 0xff);
    assert!(message == sevens(2 * STRIPE));
}

#[tokio::test]
async fn a_stripe_of_the_wrong_size_aborts_its_pipe() {
    for (record, why) in [
        (filled(0, STRIPE + 1, true), "overruns"),
        (filled(0, STRIPE - 1, true), "hole"),
        (filled(2, STRIPE, true), "past"),
    ] {
        let (mut script, door) = Script::new(&[two_stripes()]).await;
        let (mut link, _slots) = door.answer().unwrap();
        say(&mut link, &[record]);
        let error = script.recv().await.unwrap_err();
        assert!(error.kind() == ErrorKind::Protocol && error.to_string().contains(why), "{error}");
        assert_eq!(script.pipe.stats().data_path(), DataPath::SharedMemory);
    }
}

#[tokio::test]
async fn records_that_cannot_be_true_end_the_session() {
    let unknown = SlotRecord::Filled {
        header: StripeHeader { pipe: 5, message: 0, index: 0 },
        len: 1,
        last: true,
    };
    for (records, why) in [
        (&[SlotRecord::Emptied(1)][..], "more slots than were filled"),
        (&[unknown; SlotRecord::SLOTS + 1], "not empty"),
        (&[filled(0, 1, false), filled(1, 1, false)], "before the last had ended"),
        (&[filled(0, SlotRecord::SLOT_BYTES + 1, true)], "cannot hold"),
    ] {
        let (mut script, door) = Script::new(&[two_stripes()]).await;
        let (mut link, _slots) = door.answer().unwrap();
        say(&mut link, records);
        let error = script.loss().await;
        assert!(error.to_string().contains(why), "{error}");
    }
}

#[tokio::test]
async fn a_stripe_that_was_cut_off_with_the_link_is_completed_over_the_network() {
    let (mut script, door) = Script::new(&[two_stripes()]).await;
    let (mut link, mut slots) = door.answer().unwrap();
    fill_all(&mut slots, 7);
    say(&mut link, &[filled(0, STRIPE, true), filled(1, 100, false)]);
    while script.pipe.stats().shared_bytes_received() < STRIPE as u64 + 100 {
        sleep(Duration::from_millis(1)).await;
    }
    link.close();
    let stream = script.conn.open_one_way().unwrap();
    let header = StripeHeader { pipe: 0, message: 0, index: 1 }.encode();
    script.conn.write(stream, &mut VecDeque::from([header, Bytes::from(vec![7; STRIPE])]));
    script.conn.finish(stream);
    assert!(script.recv().await.unwrap() == Some(sevens(2 * STRIPE)));
}

#[tokio::test]
async fn stripes_that_the_peer_has_not_emptied_go_again_over_the_network() {
    for answers in [false, true] {
        let (mut script, door) = Script::new(&[]).await;
        script.pipe.send(sevens(4 << 20)).await.unwrap();
        let sent = |script: &Script| script.pipe.stats().shared_bytes_sent();
        while sent(&script) < 2 << 20 {
            sleep(Duration::from_millis(1)).await;
        }
        if answers {
            // All of the first stripe, and a quarter of the second.
            let (mut link, _slots) = door.answer().unwrap();
            say(&mut link, &[SlotRecord::Emptied(5)]);
            while sent(&script) < 13 << 18 {
                sleep(Duration::from_millis(1)).await;
            }
        } else {
            drop(door);
        }
        let expected = Vec::from_iter(u64::from(answers)..4);
        assert_eq!(script.stripes_on_quic(expected.len()).await, expected);
        assert_eq!(script.pipe.stats().data_path(), DataPath::Network);
    }
}
