//! Tagged messages between two members.

use super::*;

/// More bytes than may wait for a `recv`.
const HUGE: usize = 9 << 20;

fn bytes(value: u8, len: usize) -> Tensor {
    vec![value; len].into()
}

#[tokio::test(start_paused = true)]
async fn messages_are_matched_by_sender_and_tag_and_keep_their_order() {
    let groups = fixed(&cluster(), 3).await;
    let sends = [(1, 7, HUGE), (2, 7, 1), (3, 8, 0), (4, u64::MAX, 300_000)];
    let sends =
        sends.map(|(value, tag, len)| groups[0].send([bytes(value, len), bytes(value, 1)], 2, tag));
    groups[1].send(bytes(5, 1), 2, 7).await.unwrap();
    for (from, tag, value, len) in
        [(0, u64::MAX, 4, 300_000), (0, 8, 3, 0), (0, 7, 1, HUGE), (0, 7, 2, 1)]
    {
        assert!(received::<u8>(groups[2].recv(from, tag).await) == [vec![value; len], vec![value]]);
    }
    assert_eq!(groups[2].recv(None, 7).await.unwrap().contributors(), [1]);
    assert!(join_all(sends).await.iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn a_receive_holds_up_neither_a_send_nor_a_collective() {
    on_all(&elastic(&cluster(), 2).await, async |group, rank| {
        let waiting = group.recv(1 - rank, 0);
        checked_sum(group, LARGE).await.unwrap();
        group.send(bytes(rank as u8, HUGE), 1 - rank, 0).await.unwrap();
        assert!(received::<u8>(waiting.await) == [vec![1 - rank as u8; HUGE]]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_sender_waits_once_enough_is_unread_and_a_message_that_times_out_never_arrives() {
    let groups = fixed(&cluster(), 2).await;
    let hasty = groups[0].with_timeout(ms(3000));
    for value in 0..2 {
        hasty.send(bytes(value, 3 << 20), 1, 0).await.unwrap();
    }
    let third = hasty.send(bytes(2, 3 << 20), 1, 0).await;
    fails(third, ErrorKind::TimedOut, &["rank 1", "did not call recv for tag 0"]);
    for value in 0..2 {
        assert_eq!(received::<u8>(groups[1].recv(0, 0).await)[0][0], value);
    }
    let nothing = groups[1].with_timeout(ms(3000)).recv(0, 0).await;
    fails(nothing, ErrorKind::TimedOut, &["rank 0", "no message with tag 0"]);
    hasty.send(bytes(3, 7 << 20), 1, 0).await.unwrap();
    goes_on(&groups, &[0, 1]).await;
}

#[tokio::test(start_paused = true)]
async fn a_dropped_send_lets_go_of_its_tensor_and_still_arrives() {
    let groups = fixed(&cluster(), 2).await;
    let (tensor, released) = bytes(9, HUGE).track();
    drop(groups[0].send(tensor, 1, 0));
    timeout(ms(1), released).await.unwrap();
    assert!(received::<u8>(groups[1].recv(0, 0).await) == [vec![9; HUGE]]);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_receive_takes_no_message() {
    let groups = fixed(&cluster(), 2).await;
    for (len, millis) in [(1, 0), (1, 1000), (HUGE, 200), (HUGE, 2000)] {
        let (sent, dropped) = (groups[0].send(bytes(9, len), 1, 0), groups[1].recv(0, 0));
        sleep(ms(millis)).await;
        drop(dropped);
        assert!(received::<u8>(groups[1].recv(0, 0).await) == [vec![9; len]]);
        sent.await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn what_a_lost_member_sent_whole_is_kept_and_other_waits_for_it_fail() {
    let cluster = cluster();
    let groups = elastic(&cluster, 3).await;
    fails(groups[0].send(bytes(0, 1), 0, 0).await, ErrorKind::InvalidInput, &["own"]);
    groups[2].send(bytes(1, 1), 0, 0).await.unwrap();
    let (receive, send) = (groups[0].recv(2, 1), groups[1].send(bytes(0, HUGE), 2, 0));
    kill(&cluster, 2);
    assert_eq!(fails(receive.await, ErrorKind::PeerLost, &["rank 2"]).rank(), Some(2));
    fails(send.await, ErrorKind::PeerLost, &["rank 2", "may or may not"]);
    goes_on(&groups[..2], &[0, 1]).await;
    assert_eq!(received::<u8>(groups[0].recv(2, 0).await), [[1]]);
}

#[tokio::test(start_paused = true)]
async fn receives_that_are_dropped_after_their_messages_came_keep_them_in_order() {
    let groups = fixed(&cluster(), 2).await;
    let prefetches = [groups[1].recv(0, 7), groups[1].recv(0, 7)];
    for value in 1..=3 {
        groups[0].send(bytes(value, 1), 1, 7).await.unwrap();
    }
    drop(prefetches);
    for value in 1..=3 {
        assert_eq!(received::<u8>(groups[1].recv(0, 7).await), [[value]]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_member_that_leaves_finishes_a_receive_whose_message_is_on_its_way() {
    let groups = fixed(&cluster(), 2).await;
    let (sent, receive) = (groups[0].send(bytes(9, HUGE), 1, 0), groups[1].recv(0, 0));
    sleep(ms(200)).await;
    groups[1].leave().await;
    assert!(received::<u8>(receive.await) == [vec![9; HUGE]] && sent.await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn what_a_lost_member_sent_does_not_pass_for_a_message_of_the_next_holder_of_its_rank() {
    let cluster = cluster();
    let groups = elastic(&cluster, 2).await;
    groups[1].send(bytes(1, 1), 0, 0).await.unwrap();
    groups[1].leave().await;
    let next = join(&cluster, 2, &[0], GroupConfig::new(2).elastic(true).rank(1)).await.unwrap();
    let sync = async |group: &Group| {
        while group.sync([("none", &mut tensor([0]))]).await.unwrap().count() < 2 {
            sleep(ms(100)).await;
        }
    };
    tokio::join!(sync(&groups[0]), sync(&next));
    next.send(bytes(2, 1), 0, 0).await.unwrap();
    assert_eq!(received::<u8>(groups[0].recv(1, 0).await), [[2]]);
}
