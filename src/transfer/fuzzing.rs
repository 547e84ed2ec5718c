//! Properties of a transfer's decoders.

use std::path::Component;

use super::format::{Hashes, Kind, Manifest, Packet, delta};
use crate::Message;

/// Any bytes are read as each format without a panic, and what is read holds up.
pub(crate) fn formats(data: &[u8]) {
    let _ = Manifest::decode(data);
    if let Ok(manifest) = Manifest::decode_list(data) {
        check_manifest(&manifest);
    }
    if let Ok((packet, _)) = Packet::decode(Message::new().with_metadata(data.to_vec())) {
        assert_eq!(Packet::decode(packet.encode()).unwrap().0, packet);
    }
    for has_base in [false, true] {
        if let Ok(hashes) = Hashes::decode(data, has_base) {
            assert_eq!(Hashes::encode(&hashes, has_base), data);
        }
    }
    check_deltas(data);
}

/// No path leaves the folder, and the blocks cover each entry once, in order.
fn check_manifest(manifest: &Manifest) {
    for entry in manifest.entries().iter().filter(|_| manifest.kind() == Kind::Folder) {
        let is_name = |part| matches!(part, Component::Normal(_));
        assert!(!entry.name.is_empty() && entry.path().components().all(is_name));
    }
    // The largest version has millions.
    if manifest.block_count() > 10_000 {
        return;
    }
    let mut covered = vec![0; manifest.entries().len()];
    for block in 0..manifest.block_count() {
        let mut len = 0;
        for piece in manifest.pieces(block) {
            assert_eq!((piece.offset, piece.within.start), (covered[piece.entry], len));
            covered[piece.entry] += piece.within.len() as u64;
            len = piece.within.end;
        }
        assert!(len > 0 && len == manifest.block_len(block));
    }
    assert!(manifest.entries().iter().map(|entry| entry.len()).eq(covered));
    assert_eq!(&Manifest::decode(&manifest.encode().unwrap()).unwrap(), manifest);
}

fn check_deltas(data: &[u8]) {
    let old = vec![0x80; 2000 + data.len() % 2];
    let _ = delta::apply(&mut old.clone(), data);
    let third = data.len() / 3;
    let (gaps, differences) = data.split_at(data.len() - 2 * third);
    let (lows, highs) = differences.split_at(third);
    let mut new = old.clone();
    let _ = delta::apply_lists(&mut new, gaps, lows, highs);

    if let Some(encoded) = delta::encode(&old, &new).unwrap() {
        let mut patched = old;
        delta::apply(&mut patched, &encoded).unwrap();
        assert_eq!(patched, new);
    }
}
