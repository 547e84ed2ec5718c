//! What does not have to cross.

use std::os::unix::fs::{FileExt, MetadataExt};

use super::*;

const BLOCK: u64 = 256 << 10;

#[tokio::test]
async fn the_same_folder_again_crosses_nothing_and_copies_nothing() {
    let host = Host::new();
    write_model(&host.path("model"), random(1, 2 * MB), "");
    let files = ["copy/model.safetensors", "copy/config.json"].map(|name| host.path(name));
    let inodes = || {
        files.each_ref().map(|path| fs::metadata(path).map(|it| (it.ino(), it.nlink())).unwrap())
    };
    host.send("model", "copy").await;
    let before = inodes();
    let summary = host.send("model", "copy").await;
    assert_eq!(
        (summary.bytes_sent(), summary.bytes_reused(), inodes()),
        (0, summary.bytes(), before)
    );

    assert_eq!(
        host.send("model/model.safetensors", "copy/model.safetensors").await.bytes_sent(),
        0
    );
    host.assert_same("model", "copy");
}

#[tokio::test]
async fn only_blocks_that_differ_cross_though_the_header_grows_and_the_file_is_renamed() {
    let host = Host::new();
    let mut weights = random(1, 4 * MB);
    write_model(&host.path("copy"), weights.clone(), "step 9");
    weights[2 * MB] ^= 1;
    write_model(&host.path("model"), weights, "step 10, with a longer note");
    assert!(host.send("model", "copy").await.bytes_sent() < BLOCK + 200);
    host.assert_same("model", "copy");

    fs::rename(host.path("model/model.safetensors"), host.path("model/renamed")).unwrap();
    assert_eq!(host.send("model", "copy").await.bytes_sent(), 0);
    host.assert_same("model", "copy");
}

#[tokio::test]
async fn a_held_file_is_trusted_only_by_its_hash_and_is_never_written() {
    let host = Host::new();
    write(host.path("model"), random(1, 2 * MB));
    for offset in [0, MB, 2 * MB - 1] {
        host.send("model", "copy").await;
        let held = fs::File::options().read(true).write(true).open(host.path("copy")).unwrap();
        let time = held.metadata().unwrap().modified().unwrap();
        held.write_all_at(b"?", offset as u64).unwrap();
        held.set_modified(time).unwrap();
        assert!((1..=BLOCK).contains(&host.send("model", "copy").await.bytes_sent()));
        host.assert_same("model", "copy");
        let mut byte = [0];
        held.read_exact_at(&mut byte, offset as u64).unwrap();
        assert_eq!(&byte, b"?");
    }
}

#[tokio::test]
async fn with_a_base_only_changed_values_cross_to_those_that_hold_it() {
    let host = Host::new();
    let weights = random(1, 4 * MB);
    write_model(&host.path("base"), weights.clone(), "9");
    write_model(&host.path("model"), stepped(weights.clone()), "step 10, with a longer note");
    write_model(&host.path("holder"), weights.clone(), "9");
    write_model(&host.path("half"), [&weights[..2 * MB], &random(2, 2 * MB)].concat(), "9");
    write_model(&host.path("other"), random(3, 4 * MB), "9");
    let source = host.source("model").await.with_base(host.source("base").await).unwrap();
    for (to, shares) in
        [("holder", 0.01..0.02), ("half", 0.5..0.6), ("other", 0.99..1.01), ("none", 0.99..1.01)]
    {
        let summary = host.try_send(source.clone(), to).await.unwrap();
        host.assert_same("model", to);
        let share = summary.bytes_sent() as f64 / summary.bytes() as f64;
        assert!(shares.contains(&share), "{to}: {share}");
        assert_eq!(summary.bytes_sent() + summary.bytes_reused(), summary.bytes());
    }
}

#[tokio::test]
async fn a_base_that_is_gone_or_useless_costs_only_bytes() {
    let host = Host::new();
    write(host.path("base"), random(1, MB));
    for (new, removes_base) in [(random(2, MB), false), (stepped(random(1, MB)), true)] {
        write(host.path("copy"), random(1, MB));
        write(host.path("model"), new);
        let source = host.source("model").await.with_base(host.source("base").await).unwrap();
        if removes_base {
            fs::remove_file(host.path("base")).unwrap();
        }
        assert_eq!(host.try_send(source, "copy").await.unwrap().bytes_sent(), MB as u64);
        host.assert_same("model", "copy");
    }
}

#[tokio::test]
async fn leftovers_of_another_version_are_checked_and_those_in_use_are_not_written() {
    let host = Host::new();
    let weights = random(1, MB);
    for name in ["good", "wrong", "long", "linked", "was-a-directory"] {
        write(host.path("model").join(name), &weights);
    }
    let left = host.path(".copy.tensorduct/new");
    write(left.join("good"), &weights[..3 * BLOCK as usize]);
    write(left.join("wrong"), random(2, MB));
    write(left.join("long"), random(3, 2 * MB));
    write(left.join("was-a-directory/stale"), "stale");
    write(host.path("in-use"), random(4, MB));
    fs::hard_link(host.path("in-use"), left.join("linked")).unwrap();

    assert_eq!(host.send("model", "copy").await.bytes_reused(), 3 * BLOCK);
    host.assert_same("model", "copy");
    assert!(fs::read(host.path("in-use")).unwrap() == random(4, MB));
}
