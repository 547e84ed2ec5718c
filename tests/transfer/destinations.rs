//! What becomes of what was at the destination.

use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};

use tensorduct::transfer::check_destination;

use super::*;

fn names(root: &Path) -> Vec<String> {
    listing(root).into_keys().skip(1).map(|path| path.display().to_string()).collect()
}

#[tokio::test]
async fn modes_and_owners_pass_on_to_what_replaces_them() {
    let host = Host::new();
    write(host.path("model/sub/weights"), "new");
    write(host.path("copy/sub/weights"), "old");
    write(host.path("one"), "old");
    let modes =
        [("copy", 0o750), ("copy/sub", 0o2770), ("copy/sub/weights", 0o440), ("one", 0o600)];
    let attributes =
        |name| fs::metadata(host.path(name)).map(|it| (it.mode(), it.uid(), it.gid())).unwrap();
    for (name, mode) in modes {
        // Only root may give a file away.
        let _ = chown(host.path(name), Some(1234), Some(5678));
        fs::set_permissions(host.path(name), PermissionsExt::from_mode(mode)).unwrap();
    }
    let before = modes.map(|(name, _)| attributes(name));
    for (from, to) in [("model", "copy"), ("model/sub/weights", "one")] {
        host.send(from, to).await;
        host.assert_same(from, to);
    }
    assert_eq!(modes.map(|(name, _)| attributes(name)), before);
}

#[tokio::test]
async fn a_destination_that_is_a_link_stays_one() {
    let host = Host::new();
    write(host.path("model"), "new");
    write(host.path("disk/weights"), "old");
    symlink("disk/weights", host.path("link")).unwrap();
    host.send("model", "link").await;
    assert!(host.path("link").is_symlink());
    host.assert_same("model", "disk/weights");
}

#[tokio::test]
async fn only_what_a_transfer_put_there_and_nobody_changed_is_ever_deleted() {
    let host = Host::new();
    for name in ["stays", "goes", "edited", "old/goes", "shared/goes", "turns/into-a-file"] {
        write(host.path("v1").join(name), name);
    }
    for name in ["stays", "turns"] {
        write(host.path("v2").join(name), "v2");
    }
    write(host.path("copy/before/mine"), "mine");
    host.send("v1", "copy").await;
    write(host.path("copy/shared/mine"), "mine");
    write(host.path("copy/edited"), "my edit");
    fs::create_dir(host.path("copy/empty")).unwrap();
    symlink("stays", host.path("copy/link")).unwrap();

    host.send("v2", "copy").await;
    let left = [
        "before",
        "before/mine",
        "edited",
        "empty",
        "link",
        "shared",
        "shared/mine",
        "stays",
        "turns",
    ];
    assert_eq!(names(&host.path("copy")), left);
    assert_eq!(fs::read(host.path("copy/edited")).unwrap(), b"my edit");
    assert!(host.path("copy/link").is_symlink());
    assert_eq!(names(&host.path(".copy.tensorduct")), ["lock", "record"]);

    // Without the record, nothing is known to be ours.
    write(host.path(".copy.tensorduct/record"), "damaged");
    fs::remove_file(host.path("v2/turns")).unwrap();
    host.send("v2", "copy").await;
    assert_eq!(names(&host.path("copy")), left);
}

#[tokio::test]
async fn the_users_own_directories_and_a_folder_that_has_not_changed_stay_the_same_directories() {
    let host = Host::new();
    write(host.path("copy/logs/today/log"), "mine");
    write(host.path("model/empty"), "");
    let inode = |name| fs::metadata(host.path(name)).unwrap().ino();
    let logs = ["copy/logs", "copy/logs/today"].map(inode);
    for (step, changes) in [("one", true), ("one", false), ("two", true)] {
        write(host.path("model/sub/step"), step);
        let before = inode("copy");
        host.send("model", "copy").await;
        assert_eq!(
            (inode("copy") != before, ["copy/logs", "copy/logs/today"].map(inode)),
            (changes, logs)
        );
    }
    fs::remove_file(host.path("model/empty")).unwrap();
    host.send("model", "copy").await;
    assert_eq!(
        names(&host.path("copy")),
        ["logs", "logs/today", "logs/today/log", "sub", "sub/step"]
    );
}

#[tokio::test]
async fn a_record_of_an_exchange_that_cannot_be_read_moves_nothing() {
    let host = Host::new();
    write(host.path("copy/old"), "old");
    write(host.path(".copy.tensorduct/new/new"), "new");
    write(host.path(".copy.tensorduct/next"), "damaged");
    fails(
        check_destination(host.path("copy")).await,
        ErrorKind::InvalidInput,
        &["next", "damaged"],
    );
    assert_eq!(names(&host.path("copy")), ["old"]);
}

#[tokio::test]
async fn what_cannot_be_replaced_is_refused_before_any_block_and_stays_as_it_was() {
    let host = Host::new();
    write(host.path("model/sub/weights"), "new");
    write(host.path("file"), "mine");
    write(host.path("a/sub"), "mine");
    write(host.path("b/sub/weights/notes"), "mine");
    write(host.path("outside/weights"), "mine");
    fs::create_dir(host.path("c")).unwrap();
    symlink("../outside", host.path("c/sub")).unwrap();
    let before = listing(&host.path(""));
    for (from, to, words) in [
        ("model", "file", "it is a file"),
        ("file", "a", "it is a directory"),
        ("file", "new/", "add a file name"),
        ("model", "a", "has a directory there"),
        ("model", "b", "has a file there"),
        ("model", "c", "has a directory there"),
        ("model", "absent/copy", "must exist"),
    ] {
        let (sender, mut receiver) = host.start(host.source(from).await).await;
        let incoming = receiver.accept().await.unwrap();
        let progress = incoming.progress();
        assert!(incoming.save(host.path(to)).await.unwrap_err().to_string().contains(words));
        fails(sender.finish().await, ErrorKind::Refused, &[to, words]);
        assert_eq!((progress.done(), listing(&host.path(""))), (0, before.clone()));
    }

    symlink("absent", host.path("dangling")).unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(host.path("socket")).unwrap();
    symlink("outside", host.path(".planted.tensorduct")).unwrap();
    for (name, words) in
        [("dangling", "leads nowhere"), ("socket", "neither"), ("planted", "remove it")]
    {
        fails(check_destination(host.path(name)).await, ErrorKind::InvalidInput, &[name, words]);
    }
}

#[tokio::test]
async fn a_version_that_the_disk_cannot_hold_is_refused_at_once() {
    let host = Host::new();
    let disk = rustix::fs::statvfs(host.path("")).unwrap();
    let len = (disk.f_blocks * disk.f_frsize + 1).min(15 << 40);
    fs::File::create(host.path("sparse")).unwrap().set_len(len).unwrap();
    fails(host.try_send(host.source("sparse").await, "copy").await, ErrorKind::TooLarge, &["free"]);
}

#[tokio::test]
async fn a_reader_sees_one_whole_version_at_every_moment() {
    let host = Host::new();
    for version in ["a", "b"] {
        (0..20).for_each(|number| write(host.path(&format!("{version}/{number}")), version));
    }
    write(host.path("copy/mine"), "mine");
    host.send("a", "copy").await;
    let sending = async {
        for version in ["b", "a"].repeat(10) {
            host.send(version, "copy").await;
        }
    };
    let copy = host.path("copy");
    let (stop, stopped) = std::sync::mpsc::channel::<()>();
    let reader = std::thread::spawn(move || {
        while stopped.try_recv() != Err(std::sync::mpsc::TryRecvError::Disconnected) {
            let root = || fs::metadata(&copy).map(|it| (it.ino(), it.ctime_nsec())).unwrap();
            let before = root();
            let read = ["0", "19", "mine"].map(|name| fs::read(copy.join(name)).ok());
            assert!(root() != before || (read.iter().all(Option::is_some) && read[0] == read[1]));
        }
    });
    sending.await;
    drop(stop);
    reader.join().unwrap();
}

#[tokio::test]
async fn a_crash_at_any_step_of_the_exchange_is_finished_or_undone() {
    for step in ["before", "aside", "both moved", "exchanged"] {
        let host = Host::new();
        write(host.path("v1/old"), "v1");
        write(host.path("v2/new"), "v2");
        host.send("v1", "copy").await;
        write(host.path("copy/mine"), "mine");
        // Another destination gives a folder and its record, as they are just before the exchange.
        host.send("v2", "other").await;
        let rename = |from: &str, to: &str| fs::rename(host.path(from), host.path(to)).unwrap();
        let [new, aside] = [".copy.tensorduct/new", ".copy.tensorduct/aside"];
        rename("other", new);
        rename(".other.tensorduct/record", ".copy.tensorduct/next");
        let moves = [("copy", aside), (new, "copy"), (aside, new)];
        let done = ["before", "aside", "both moved", "exchanged"].iter().position(|it| *it == step);
        moves[..done.unwrap()].iter().for_each(|(from, to)| rename(from, to));

        check_destination(host.path("copy")).await.unwrap();
        let version = if done < Some(2) { "old" } else { "new" };
        assert_eq!(names(&host.path("copy")), ["mine", version], "{step}");
        assert_eq!(host.send("v2", "copy").await.bytes_sent(), 0);
        assert_eq!(names(&host.path("copy")), ["mine", "new"], "{step}");
    }
}

#[tokio::test]
async fn two_transfers_never_write_one_destination_at_once() {
    let host = Host::new();
    write(host.path(".copy.tensorduct/lock"), "");
    let lock = fs::File::open(host.path(".copy.tensorduct/lock")).unwrap();
    rustix::fs::flock(&lock, rustix::fs::FlockOperation::LockExclusive).unwrap();
    fails(
        check_destination(host.path("copy")).await,
        ErrorKind::AlreadyExists,
        &["another transfer"],
    );
}
