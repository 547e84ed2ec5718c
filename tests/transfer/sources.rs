//! What can be sent.

use std::{
    ffi::OsStr,
    os::unix::{
        ffi::OsStrExt,
        fs::{PermissionsExt, symlink},
    },
};

use super::*;

#[tokio::test]
async fn any_folder_arrives_byte_for_byte() {
    let host = Host::new();
    let model = host.path("model");
    for (seed, len) in (0..).zip([0, 1, 16_383, 16_384, 262_144, 262_145, 3 * MB]) {
        write(model.join(format!("deep/er/{len}")), random(seed, len));
    }
    for number in 0..300 {
        write(model.join(format!("many/{number}")), random(number, 700));
    }
    for name in [&b"..."[..], b"a\nb\x1b[2J", b"\xff\xfe", b"-rf", b" ", &[b'n'; 255]] {
        write(model.join(OsStr::from_bytes(name)), name);
    }
    fs::create_dir(model.join("empty")).unwrap();
    fs::set_permissions(model.join("-rf"), PermissionsExt::from_mode(0o4755)).unwrap();

    let summary = host.send("model", "copy").await;
    host.assert_same("model", "copy");
    assert_eq!((summary.items(), summary.bytes_sent()), (313, summary.bytes()));
    let mode = |name| fs::metadata(host.path(name)).unwrap().permissions().mode() & 0o7100;
    assert_eq!([mode("copy/-rf"), mode("copy/...")], [0o100, 0]);
}

#[tokio::test]
async fn an_empty_file_and_an_empty_folder_arrive() {
    let host = Host::new();
    write(host.path("file"), "");
    fs::create_dir(host.path("folder")).unwrap();
    let long = "n".repeat(255);
    for (from, to) in
        [("file", "a"), ("folder", "b"), ("file", "a"), ("folder", "b/"), ("file", &long)]
    {
        assert_eq!(host.send(from, to).await.bytes(), 0);
        host.assert_same(from, to);
    }
}

#[tokio::test]
async fn links_arrive_as_what_they_lead_to_as_in_a_hugging_face_cache() {
    let host = Host::new();
    write(host.path("blobs/5f2a"), random(1, MB));
    write(host.path("elsewhere/notes"), "notes");
    fs::create_dir_all(host.path("snapshots/main")).unwrap();
    symlink("../../blobs/5f2a", host.path("snapshots/main/model.safetensors")).unwrap();
    symlink("../../elsewhere", host.path("snapshots/main/docs")).unwrap();
    symlink("snapshots/main", host.path("latest")).unwrap();
    for (from, to) in [("latest", "copy"), ("latest/model.safetensors", "one")] {
        host.send(from, to).await;
        host.assert_same(from, to);
    }
    assert!(
        ["copy/docs", "copy/model.safetensors"].iter().all(|name| !host.path(name).is_symlink())
    );
}

#[tokio::test]
async fn what_has_no_bytes_to_send_is_named_before_anything_is_sent() {
    let host = Host::new();
    for name in ["dangling", "loop", "socket"] {
        fs::create_dir(host.path(name)).unwrap();
    }
    symlink("absent", host.path("dangling/link")).unwrap();
    symlink(".", host.path("loop/link")).unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(host.path("socket/link")).unwrap();
    for (name, kind, words) in [
        ("dangling", ErrorKind::NotFound, "leads nowhere"),
        ("loop", ErrorKind::InvalidInput, "a directory that holds it"),
        ("socket", ErrorKind::InvalidInput, "neither a regular file"),
    ] {
        fails(Source::open(host.path(name)).await, kind, &[&format!("{name}/link"), words]);
    }
}

#[tokio::test]
async fn a_source_that_changes_fails_and_leaves_the_old_version() {
    let host = Host::new();
    let file = host.path("model/weights");
    write(&file, random(1, MB));
    host.send("model", "copy").await;
    let before = listing(&host.path("copy"));
    let rewrite = |keeps_time: bool| {
        let time = fs::metadata(&file).unwrap().modified().unwrap();
        fs::write(&file, random(3, MB)).unwrap();
        let time = if keeps_time { time } else { time + ms(1000) };
        fs::File::options().write(true).open(&file).unwrap().set_modified(time).unwrap();
    };
    let changes: [&dyn Fn(); 5] = [
        &|| rewrite(false),
        &|| rewrite(true),
        &|| fs::write(&file, "short").unwrap(),
        &|| fs::remove_file(&file).unwrap(),
        &|| write(host.path("model/x"), "another shard"),
    ];
    for change in changes {
        write(&file, random(2, MB));
        let source = host.source("model").await;
        // File times move in ticks of up to 10 ms.
        std::thread::sleep(ms(15));
        change();
        let (sender, mut receiver) = host.start(source).await;
        let saving = async { receiver.accept().await?.save(host.path("copy")).await };
        let sent = tokio::select! {
            Ok(_) = saving => panic!("it was saved"),
            sent = sender.finish() => sent,
        };
        fails(sent, ErrorKind::Aborted, &["model/", "changed during the transfer"]);
        assert_eq!(listing(&host.path("copy")), before);
    }
}

#[tokio::test]
async fn a_change_after_the_hashing_that_leaves_the_time_alone_is_caught_by_the_hash() {
    let host = Host::new();
    let file = host.path("weights");
    write(&file, random(1, 40 * MB));
    let (first, second) = (
        Receiver::listen(&host.endpoint, "127.0.0.1:0"),
        Receiver::listen(&host.endpoint, "127.0.0.1:0"),
    );
    let mut receivers = [first.await.unwrap().relay(false), second.await.unwrap().relay(false)];
    let addresses = receivers.each_ref().map(|receiver| receiver.local_addr().unwrap());
    let sender = Sender::dial_all(&host.endpoint, host.source("weights").await, addresses).unwrap();
    receivers[0].accept().await.unwrap().save(host.path("early")).await.unwrap();

    let time = fs::metadata(&file).unwrap().modified().unwrap();
    fs::write(&file, random(2, 40 * MB)).unwrap();
    fs::File::options().write(true).open(&file).unwrap().set_modified(time).unwrap();
    let late = receivers[1].accept().await.unwrap().save(host.path("late")).await;
    fails(late, ErrorKind::Aborted, &["does not match its hash"]);
    fails(sender.finish().await, ErrorKind::Aborted, &["1 of 2 receivers failed"]);
    assert_eq!(host.sandbox.files(), ["cluster.key", "early", "weights"]);
}

#[tokio::test]
async fn a_shard_that_is_added_after_the_hashing_fails_the_receivers_that_are_not_done() {
    let host = Host::new();
    write(host.path("model/first"), "first");
    let source = host.source("model").await;
    let mut sender = Sender::listen(&host.endpoint, source, "127.0.0.1:0", 2).await.unwrap();
    let address = sender.local_addr().unwrap();
    let take = async |name| {
        Receiver::dial(&host.endpoint, address)?.accept().await?.save(host.path(name)).await
    };
    take("early").await.unwrap();
    sender.next_outcome().await.unwrap().result.unwrap();
    write(host.path("model/second"), "second");
    fails(take("late").await, ErrorKind::Aborted, &["model/second", "changed"]);
}

#[tokio::test]
async fn a_receivers_limits_refuse_before_any_block_and_it_goes_on() {
    let host = Host::new();
    let receiver = Receiver::listen(&host.endpoint, "127.0.0.1:0").await.unwrap();
    let mut receiver = receiver.max_items(2).max_bytes(10);
    let address = receiver.local_addr().unwrap();
    for (sizes, refusal) in
        [(&[1, 1, 1][..], Some("3 files")), (&[11], Some("11 bytes")), (&[5, 5], None)]
    {
        let _ = fs::remove_dir_all(host.path("model"));
        for (number, &len) in sizes.iter().enumerate() {
            write(host.path(&format!("model/{number}")), vec![0; len]);
        }
        let sender = Sender::dial(&host.endpoint, host.source("model").await, address).unwrap();
        let Some(words) = refusal else {
            receiver.accept().await.unwrap().save(host.path("copy")).await.unwrap();
            continue;
        };
        fails(receiver.accept().await, ErrorKind::TooLarge, &[words]);
        fails(sender.finish().await, ErrorKind::TooLarge, &[words, "limit"]);
    }
    host.assert_same("model", "copy");
}

#[tokio::test]
async fn a_manifest_whose_paths_leave_the_folder_is_refused() {
    let host = Host::new();
    let mut receiver = Receiver::listen(&host.endpoint, "127.0.0.1:0").await.unwrap();
    let address = receiver.local_addr().unwrap();
    for name in ["../escaped", "/escaped"] {
        let list =
            [&[1, 1, 0, 0, 0, name.len() as u8, 0], name.as_bytes(), &[1], &[0; 16]].concat();
        let offer = &b"\x81\xa5offer\x83\xa5token\x82\xa2id\x01\xa6secret\x92\x02\x03\xa8has_base\xc2\xa9has_peers\xc2"[..];
        let manifest = zstd::encode_all(&list[..], 1).unwrap().into();
        let mut pipe = host.endpoint.connect_service(address, "tensorduct.transfer").await.unwrap();
        pipe.send(tensorduct::Message::new().with_metadata(offer).with_tensor("", manifest))
            .await
            .unwrap();
        fails(receiver.accept().await, ErrorKind::InvalidInput, &[name, "not within the folder"]);
        fails(pipe.recv().await, ErrorKind::Refused, &[name]);
    }
}
