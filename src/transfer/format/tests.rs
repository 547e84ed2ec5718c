//! The formats, as literal bytes and as properties.

use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::*;
use crate::{DType, ErrorKind, Message, TensorSpec};

fn file(name: &[u8], len: u64, head: u64) -> Entry {
    Entry { name: name.into(), content: Content::File { len, head, executable: false } }
}

fn directory(name: &[u8]) -> Entry {
    Entry { name: name.into(), content: Content::Directory }
}

fn block_sizes(manifest: &Manifest) -> Vec<usize> {
    (0..manifest.block_count()).map(|block| manifest.block_len(block)).collect()
}

#[test]
fn a_manifest_is_pinned_and_every_cut_of_it_is_refused() {
    let spec = TensorSpec::new(DType::BF16, &[3]).unwrap();
    let tensor = Entry { name: b"w".into(), content: Content::Tensor(spec) };
    for (kind, entries, list) in [
        (
            Kind::Folder,
            vec![directory(b"d"), file(b"d/f", 9, 2)],
            &b"\x01\x02\0\0\0\x01\0d\0\x03\0d/f\x01\x09\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0"[..],
        ),
        (Kind::Tensors, vec![tensor], b"\x02\x01\0\0\0\x01\0w\x03\x0b\x01\x03\0\0\0\0\0\0\0"),
    ] {
        let manifest = Manifest::new(kind, entries).unwrap();
        let encoded = manifest.encode().unwrap();
        assert_eq!(zstd::decode_all(&encoded[..]).unwrap(), list);
        assert_eq!(Manifest::decode(&encoded).unwrap(), manifest);
        assert!((0..list.len()).all(|cut| Manifest::decode_list(&list[..cut]).is_err()));
    }
}

#[test]
fn no_path_may_leave_the_folder_repeat_or_pass_through_a_file() {
    let names: [&[u8]; 10] =
        [b"", b".", b"..", b"/etc/x", b"d/../../x", b"d//x", b"d/", b"a\0b", b"f/x", b"f"];
    for name in names {
        let entries = vec![directory(b"d"), file(b"f", 1, 0), file(name, 1, 0)];
        let error = Manifest::new(Kind::Folder, entries).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    }
    assert!(Manifest::new(Kind::File, vec![file(b"../x", 1, 0)]).is_err());
    assert!(Manifest::new(Kind::Folder, vec![file(b"..\n\xff", 1, 0)]).is_ok());
}

#[test]
fn each_limit_is_met_from_both_sides() {
    let is_too_large = |entries| match Manifest::new(Kind::Folder, entries) {
        Ok(_) => false,
        Err(error) => error.kind() == ErrorKind::TooLarge,
    };
    let deep = |len: usize| {
        let mut path = b"d/".repeat(1000);
        let mut entries = Vec::from_iter((0..1000).map(|depth| directory(&path[..2 * depth + 1])));
        path.resize(len, b'f');
        entries.push(file(&path, 0, 0));
        entries
    };
    for extra in [0, 1] {
        assert_eq!(is_too_large(vec![file(&vec![b'n'; 255 + extra], 0, 0)]), extra == 1);
        assert_eq!(is_too_large(deep(MAX_PATH_BYTES + extra)), extra == 1);
        assert_eq!(is_too_large(vec![file(b"f", (16 << 40) + extra as u64, 0)]), extra == 1);
    }
    let too_many = [&[1][..], &(MAX_ENTRIES as u32 + 1).to_le_bytes()].concat();
    assert_eq!(Manifest::decode_list(&too_many).unwrap_err().kind(), ErrorKind::TooLarge);
}

#[test]
fn small_files_share_blocks_and_a_header_has_its_own() {
    let mut entries = Vec::from_iter((b'a'..=b'q').map(|name| file(&[name], 4096, 0)));
    entries.extend([file(b"r", 0, 0), file(b"s", 1, 0), file(b"t", 300_088, 88), file(b"u", 1, 0)]);
    let manifest = Manifest::new(Kind::Folder, entries).unwrap();
    assert_eq!(block_sizes(&manifest), [65_536, 4097, 88, 262_144, 37_856, 1]);
    let last_shared = Piece { entry: 18, offset: 0, within: 4096..4097 };
    assert_eq!(manifest.pieces(1).last(), Some(last_shared));

    let huge = Manifest::new(Kind::File, vec![file(b"", 40 << 30, 0)]).unwrap();
    assert_eq!(huge.block_len(0), 1 << 20);
}

#[test]
fn a_delta_gives_the_new_bytes_and_is_small_where_few_values_change() {
    let mut rng = SmallRng::seed_from_u64(1);
    for (len, changes, most) in [(1 << 18, 1310, 4600), (100_001, 3, 80), (1 << 18, 0, 40)] {
        let mut old = vec![0; len];
        rng.fill(&mut old[..]);
        let mut new = old.clone();
        for _ in 0..changes {
            let at = rng.random_range(0..len / 2) * 2;
            rng.fill(&mut new[at..at + 2]);
        }
        new[len - 1] ^= u8::from(changes > 0);
        let encoded = delta::encode(&old, &new).unwrap().unwrap();
        assert!(encoded.len() <= most, "{} bytes", encoded.len());
        assert!(
            (0..encoded.len().min(100)).all(|cut| delta::apply(&mut old, &encoded[..cut]).is_err())
        );
        delta::apply(&mut old, &encoded).unwrap();
        assert!(old == new);

        rng.fill(&mut new[..]);
        assert_eq!(delta::encode(&old, &new).unwrap(), None);
    }
}

#[test]
fn a_deltas_lists_are_pinned_and_cannot_reach_past_the_block() {
    let mut block = [0; 515];
    delta::apply_lists(&mut block, &[1, 255, 0], &[1, 6], &[0, 0]).unwrap();
    assert_eq!((&block[..4], &block[512..]), (&[0, 0, 255, 255][..], &[0, 0, 3][..]));
    assert!(delta::apply_lists(&mut block, &[255, 3], &[1], &[0]).is_err());
    assert!(delta::apply_lists(&mut block, &[0, 0], &[1], &[0]).is_err());
}

#[test]
fn packets_are_pinned() {
    let token = Token { id: 1, secret: [2, 3] };
    let counts = Counts { sent: 1, relayed: 2, reused: 3 };
    let addr = ([10, 0, 0, 1], 5).into();
    let pinned: [(Packet, &[u8]); 17] = [
        (
            Packet::Offer { token, has_base: true, has_peers: false },
            b"\x81\xa5offer\x83\xa5token\x82\xa2id\x01\xa6secret\x92\x02\x03\xa8has_base\xc3\xa9has_peers\xc2",
        ),
        (Packet::Hashes, b"\xa6hashes"),
        (Packet::Sealed, b"\xa6sealed"),
        (
            Packet::Peer { peer: 1, addr, name: "n".into() },
            b"\x81\xa4peer\x83\xa4peer\x01\xa4addr\x81\xa2V4\x92\x94\x0a\0\0\x01\x05\xa4name\xa1n",
        ),
        (
            Packet::Fetch { peer: 1, blocks: vec![(2, true)] },
            b"\x81\xa5fetch\x82\xa4peer\x01\xa6blocks\x91\x92\x02\xc3",
        ),
        (Packet::Hello { name: "n".into() }, b"\x81\xa5hello\x81\xa4name\xa1n"),
        (Packet::Accepted { port: Some(5) }, b"\x81\xa8accepted\x81\xa4port\x05"),
        (
            Packet::Checked(vec![(Verdict::Held, 1), (Verdict::Delta, 2), (Verdict::Whole, 3)]),
            b"\x81\xa7checked\x93\x92\xa4held\x01\x92\xa5delta\x02\x92\xa5whole\x03",
        ),
        (Packet::Have(vec![1]), b"\x81\xa4have\x91\x01"),
        (
            Packet::Missed { block: 1, needs_whole: true },
            b"\x81\xa6missed\x82\xa5block\x01\xabneeds_whole\xc3",
        ),
        (Packet::Linked(1), b"\x81\xa6linked\x01"),
        (Packet::Unlinked(1), b"\x81\xa8unlinked\x01"),
        (Packet::Done(counts), b"\x81\xa4done\x83\xa4sent\x01\xa7relayed\x02\xa6reused\x03"),
        (Packet::Join(token), b"\x81\xa4join\x82\xa2id\x01\xa6secret\x92\x02\x03"),
        (Packet::Get { block: 1, as_delta: false }, b"\x81\xa3get\x82\xa5block\x01\xa8as_delta\xc2"),
        (Packet::Unavailable(1), b"\x81\xabunavailable\x01"),
        (Packet::Block { block: 1, is_delta: true }, b"\x81\xa5block\x82\xa5block\x01\xa8is_delta\xc3"),
    ];
    for (packet, bytes) in pinned {
        assert_eq!(packet.encode().metadata(), bytes);
        let decode = |len| Packet::decode(Message::new().with_metadata(&bytes[..len]));
        assert_eq!(decode(bytes.len()).unwrap().0, packet);
        assert!((0..bytes.len()).all(|cut| decode(cut).is_err()));
    }
}
