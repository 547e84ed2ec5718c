use std::{
    hash::{BuildHasher, RandomState},
    os::fd::AsFd,
};

use futures::FutureExt;
use rustix::io::{FdFlags, fcntl_getfd};

use super::*;
use crate::{SharedTensor, Tensor};

fn unique() -> String {
    format!("test-{:016x}", RandomState::new().hash_one(0))
}

async fn pair() -> (Channel, Channel) {
    let name = unique();
    let door = Door::bind(&name).unwrap();
    (Channel::connect(&name).await.unwrap(), door.accept().await.unwrap())
}

#[tokio::test]
async fn a_segment_crosses_with_its_message_after_a_cancelled_recv() {
    let (a, b) = pair().await;
    assert!(b.recv::<String>().now_or_never().is_none());
    let tensor = Tensor::from(vec![1_u16, 2]);
    let shared = SharedTensor::from_tensor(&tensor).unwrap();
    a.send(&"table", &[shared.fd(); MAX_FDS]).await.unwrap();
    let (text, mut fds) = b.recv::<String>().await.unwrap().unwrap();
    assert_eq!((text.as_str(), fds.len()), ("table", MAX_FDS));
    assert!(fcntl_getfd(&fds[0]).unwrap().contains(FdFlags::CLOEXEC));
    let attached = SharedTensor::attach(fds.remove(0), tensor.spec().clone()).unwrap();
    assert_eq!(attached.to_tensor().unwrap(), tensor);
}

#[tokio::test]
async fn a_name_has_one_owner_and_is_freed_with_its_door() {
    let name = format!("{}/../\0 é", unique());
    assert_eq!(Channel::connect(&name).await.unwrap_err().kind(), ErrorKind::NotFound);
    let door = Door::bind(&name).unwrap();
    assert_eq!(Door::bind(&name).unwrap_err().kind(), ErrorKind::AlreadyExists);
    drop(door);
    Door::bind(&name).unwrap();
}

#[tokio::test]
async fn a_name_may_reach_the_limit_but_not_pass_it() {
    let name = format!("{:x<MAX_NAME$}", unique());
    Door::bind(&name).unwrap();
    let error = Door::bind(&(name + "x")).unwrap_err();
    assert!(error.to_string().contains("97 bytes; use at most 96"), "{error}");
}

#[test]
fn binding_outside_a_runtime_is_an_error() {
    assert_eq!(Door::bind(&unique()).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn another_users_door_is_refused() {
    let name = unique();
    let door = Door::bind(&name).unwrap();
    let error = Channel::connect_to_user(&name, door.uid ^ 1).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PermissionDenied);
}

#[tokio::test]
async fn another_user_is_told_and_skipped() {
    let name = unique();
    let mut door = Door::bind(&name).unwrap();
    door.uid ^= 1;
    let early = Channel::connect(&name).await.unwrap();
    let late = Channel::connect(&name).await.unwrap();
    let last = Channel::connect(&name).await.unwrap();
    early.send(&1, &[]).await.unwrap();
    tokio::select! {
        accepted = door.accept() => panic!("{accepted:?}"),
        told = last.recv::<u8>() => assert_eq!(told.unwrap_err().kind(), ErrorKind::PermissionDenied),
    }
    assert_eq!(early.recv::<u8>().await.unwrap_err().kind(), ErrorKind::PermissionDenied);
    assert_eq!(late.send(&1, &[]).await.unwrap_err().kind(), ErrorKind::PermissionDenied);

    door.uid ^= 1;
    let _own = Channel::connect(&name).await.unwrap();
    door.accept().await.unwrap();
}

#[tokio::test]
async fn a_peer_that_left_is_heard_out_and_then_gone() {
    let (a, b) = pair().await;
    a.send(&1, &[]).await.unwrap();
    b.send(&2, &[]).await.unwrap();
    drop(b);
    assert_eq!(a.recv::<u8>().await.unwrap().unwrap().0, 2);
    assert!(a.recv::<u8>().await.unwrap().is_none());
    assert_eq!(a.send(&3, &[]).await.unwrap_err().kind(), ErrorKind::PeerLost);
}

#[tokio::test]
async fn a_message_may_reach_the_limits_but_not_pass_them() {
    let (a, b) = pair().await;
    // A string this long has a header of three bytes.
    let text = "x".repeat(MAX_MESSAGE - 3);
    a.send(&text, &[]).await.unwrap();
    assert_eq!(b.recv::<String>().await.unwrap().unwrap().0, text);
    assert_eq!(a.send(&(text + "x"), &[]).await.unwrap_err().kind(), ErrorKind::TooLarge);
    let fds = [a.socket.as_fd(); MAX_FDS + 1];
    assert_eq!(a.send(&0, &fds).await.unwrap_err().kind(), ErrorKind::TooLarge);
}

#[tokio::test]
async fn truncated_and_malformed_messages_are_errors() {
    let (a, b) = pair().await;
    for (bytes, text) in
        [(&[0; MAX_MESSAGE + 1][..], "over 65536"), (&[1, 2], "trailing"), (&[0xcc], "decode")]
    {
        a.try_send(bytes, &[]).unwrap();
        let error = b.recv::<u8>().await.unwrap_err();
        assert!(error.to_string().contains(text), "{error}");
    }
}
