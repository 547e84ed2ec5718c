//! Pins the wire format of `docs/protocol.md`: its bytes, its limits and what it refuses.

use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
use tensorduct::{
    DType, ErrorKind,
    ErrorKind::{InvalidInput, Protocol, TooLarge},
    Limits, Message, Result, Tensor,
    bytes::Bytes,
    wire::{
        Assembly, CreditNotice, Decoder, Encoder, Frame, Hello, Invitation, Layout, Marker, Notice,
        Reason, SlotRecord, StripeHeader,
    },
};

const HELLO: &[u8] = b"TDCH\x01\0\
    \x01\x02\0\0\0\0\0\0\
    \0\0\0\0\x10\0\0\0\0\0\x01\0\0\0\x10\0\
    \0\0\0\x10\0\0\0\0\0\x04\0\0\0\0\x40\0\
    0123456789abcdef\0\0";
const MARKER: &[u8] = b"TDCP\x01\0\x04echo";
const HEADER: &[u8] = b"\x01\x02\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\x04\x01\0\0\0\0\0\0";
const DESCRIPTOR: &[u8] = b"\x02\0\0\0hi\x01\0\0\0\x01\0x\x0c\0\x01\x02\0\0\0\0\0\0\0\0\0\0\0";
const STRIPE: usize = 1 << 16;

fn golden_frames() -> Vec<(Frame, Vec<u8>)> {
    let message = Message::new().with_metadata("hi").with_tensor("x", vec![1.0f32, -2.0].into());
    let why = |kind| Reason::new(kind, "no");
    vec![
        (striped(&message, 20, false), [b"\x02\x1d\0\0\0\x14", DESCRIPTOR].concat()),
        (striped(&message, 16, true), [b"\x03\x1d\0\0\0\x10", DESCRIPTOR].concat()),
        (
            Frame::Inline(message),
            [b"\x01\x1c\0\0\0", DESCRIPTOR, b"\0\0\x80\x3f\0\0\0\xc0"].concat(),
        ),
        (Frame::Finish, b"\x04\0\0\0\0".into()),
        (Frame::Quit(why(ErrorKind::Aborted)), b"\x05\x06\0\0\0\0\0\x02\0no".into()),
        (Frame::Abort(why(Protocol)), b"\x06\x06\0\0\0\x03\0\x02\0no".into()),
        (Frame::Receipt(258), b"\x07\x08\0\0\0\x02\x01\0\0\0\0\0\0".into()),
        (Frame::Drained, b"\x08\0\0\0\0".into()),
        (Frame::Grant(7), b"\x09\x08\0\0\0\x07\0\0\0\0\0\0\0".into()),
        (
            Frame::Refuse(7, why(ErrorKind::Refused)),
            b"\x0a\x0e\0\0\0\x07\0\0\0\0\0\0\0\x02\0\x02\0no".into(),
        ),
        (Frame::Stop(why(ErrorKind::Closed)), b"\x0b\x06\0\0\0\x01\0\x02\0no".into()),
        (Frame::Window { bytes: 65536, ask: true }, b"\x0c\x09\0\0\0\0\0\x01\0\0\0\0\0\x01".into()),
    ]
}

fn striped(message: &Message, stripe_shift: u8, ask: bool) -> Frame {
    Frame::Striped { descriptor: message.descriptor().clone().into(), stripe_shift, ask }
}

fn encode(frame: &Frame) -> Result<Vec<u8>> {
    let mut encoder = Encoder::new();
    encoder.frame(frame).inspect_err(|_| assert!(encoder.is_empty()))?;
    Ok(encoder.drain().flatten().collect())
}

fn feed(decoder: &mut Decoder, bytes: &[u8]) -> Result<Vec<Frame>> {
    let mut input = Bytes::copy_from_slice(bytes);
    std::iter::from_fn(|| decoder.frame(&mut input).transpose()).collect()
}

fn decode(bytes: &[u8]) -> Result<Vec<Frame>> {
    feed(&mut Decoder::new(Limits::default()), bytes)
}

fn decode_marker(bytes: &[u8]) -> Result<Option<Marker>> {
    Decoder::new(Limits::default()).marker(&mut Bytes::copy_from_slice(bytes))
}

#[track_caller]
fn refused<T>(result: Result<T>, kind: ErrorKind, text: &str) {
    let error = result.err().expect("the input was accepted");
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(text), "{error}");
}

// These three write by hand what the encoder would refuse to.
fn raw_frame(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind], &(body.len() as u32).to_le_bytes()[..], body].concat()
}

fn raw_entry(name: &[u8], dtype: u8, shape: &[u64]) -> Vec<u8> {
    let sizes: Vec<u8> = shape.iter().flat_map(|size| size.to_le_bytes()).collect();
    let len = (name.len() as u16).to_le_bytes();
    [&len, name, &[dtype, 0, shape.len() as u8], &sizes, &[0, 0]].concat()
}

fn raw_ask(entries: &[Vec<u8>]) -> Vec<u8> {
    let count = (entries.len() as u32).to_le_bytes();
    raw_frame(3, &[&[20, 0, 0, 0, 0][..], &count, &entries.concat(), &[0, 0]].concat())
}

fn pattern(len: usize) -> Vec<u8> {
    (0..251).cycle().take(len).collect()
}

/// Unnamed `u8` tensors which, end to end, hold `pattern`.
fn message_of(lens: &[usize]) -> Message {
    let mut rest = pattern(lens.iter().sum()).into_iter();
    lens.iter().map(|&len| ("", rest.by_ref().take(len).collect::<Vec<_>>().into())).collect()
}

#[test]
fn the_hello_is_pinned_and_refused_when_cut() {
    let mut hello = Hello::new(Limits::default(), 256 << 20, 1024);
    (hello.capabilities, hello.socket_buffer) = (0x0201, 4 << 20);
    hello.token = *b"0123456789abcdef";
    assert_eq!(hello.encode(), HELLO);
    assert_eq!(Hello::decode(HELLO).unwrap(), hello);
    (0..HELLO.len()).for_each(|cut| refused(Hello::decode(&HELLO[..cut]), Protocol, "early"));
    refused(Hello::decode(&[HELLO, b"!"].concat()), Protocol, "stray");
}

#[test]
fn the_largest_budget_is_pinned_and_read_only_with_its_capability() {
    let mut hello = Hello::decode(HELLO).unwrap();
    hello.largest_budget = Some(1 << 28);
    let mut bytes = [&HELLO[..HELLO.len() - 2], b"\x08\0\0\0\0\x10\0\0\0\0"].concat();
    assert_eq!(hello.encode(), bytes);
    assert_eq!(Hello::decode(&bytes).unwrap(), hello);
    bytes[6] = 0;
    assert_eq!(Hello::decode(&bytes).unwrap().largest_budget, None);
}

#[test]
fn the_budget_for_long_paths_and_the_invitation_are_pinned() {
    let mut hello = Hello::decode(HELLO).unwrap();
    hello.capabilities |= Hello::LONG_PATHS | Hello::SAME_HOST;
    (hello.largest_budget, hello.long_path_budget) = (Some(1), Some(2));
    hello.invitation = Some(Invitation { name: [b'n'; 16], secret: [b's'; 16], port: 0x0403 });
    let bytes = hello.encode();
    let extension =
        b"\x32\0\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0nnnnnnnnnnnnnnnnssssssssssssssss\x03\x04";
    assert_eq!((bytes[6], &bytes[HELLO.len() - 2..]), (7, &extension[..]));
    assert_eq!(Hello::decode(&bytes).unwrap(), hello);
    assert!(!format!("{hello:?} {:?}", hello.invitation).contains("115"));
    assert_eq!((Hello::AUTOMATIC_LANES, Hello::OWN_SOCKET), (8, 16));
}

#[test]
fn the_records_of_shared_memory_are_pinned_and_bounded() {
    let words = |words: [u32; 8]| words.map(u32::to_le_bytes).concat();
    let header = StripeHeader { pipe: 4, message: 5, index: 6 };
    for (record, bytes) in [
        (SlotRecord::Filled { header, len: 1 << 18, last: false }, [1, 1 << 18, 4, 0, 5, 0, 6, 0]),
        (SlotRecord::Filled { header, len: 9, last: true }, [2, 9, 4, 0, 5, 0, 6, 0]),
        (SlotRecord::Emptied(2), [3, 2, 0, 0, 0, 0, 0, 0]),
    ] {
        let mut encoded = Vec::new();
        record.encode(&mut encoded);
        assert_eq!(encoded, words(bytes));
        assert_eq!(SlotRecord::decode(&encoded).unwrap(), record);
    }
    refused(
        SlotRecord::decode(&words([1, (1 << 18) + 1, 0, 0, 0, 0, 0, 0])),
        Protocol,
        "cannot hold",
    );
    refused(SlotRecord::decode(&words([4; 8])), Protocol, "unknown kind");
    assert_eq!(SlotRecord::SLOTS, 8);
}

#[test]
fn the_credit_notice_is_pinned_and_refused_when_cut() {
    let notice = CreditNotice { granted: 1, target: 2, heard: 3, returned: 4, wanted: 0x105 };
    let bytes = b"\x02\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\
        \x04\0\0\0\0\0\0\0\x05\x01\0\0\0\0\0\0";
    assert_eq!(notice.encode(), bytes[..]);
    assert_eq!(CreditNotice::decode(bytes).unwrap(), notice);
    for cut in 0..bytes.len() {
        refused(CreditNotice::decode(&bytes[..cut]), Protocol, "early");
    }
    refused(CreditNotice::decode(&[&bytes[..], b"!"].concat()), Protocol, "stray");
    assert_eq!(Notice::Renew.encode(), &b"\x03"[..]);
    assert_eq!(Notice::decode(b"\x03").unwrap(), Notice::Renew);
}

#[test]
fn a_second_copy_of_a_stripe_writes_only_what_the_first_has_not() {
    let message = Message::new().with_tensor("x", vec![0u8; 100].into());
    let assembly = Assembly::new(message.descriptor(), 16, None).unwrap();
    let [mut first, mut second, mut late] = [(); 3].map(|()| assembly.reader(0).unwrap());
    assembly.write(&mut first, 20, &[1; 30]).unwrap();
    assembly.write(&mut second, 0, &[2; 100]).unwrap();
    assembly.end(second).unwrap();
    assembly.write(&mut late, 0, &[3; 100]).unwrap();
    let whole = assembly.finish(message.descriptor().clone()).unwrap();
    let expected = [&[2; 20][..], &[1; 30], &[2; 50]].concat();
    assert_eq!(whole.tensor("x").unwrap().as_bytes().unwrap(), expected);
}

#[test]
fn each_of_many_tensors_is_found_by_name_also_after_more_are_added() {
    let mut message = Message::new();
    for number in 0..30_000u32 {
        message = message.with_tensor(number.to_string(), vec![number].into());
        let tensor = message.tensor(&(number / 2).to_string()).unwrap();
        assert_eq!(tensor.as_slice::<u32>().unwrap(), [number / 2]);
    }
    assert!(message.tensor("30000").is_err());
}

#[test]
fn the_marker_is_pinned_and_resumes_after_any_cut() {
    let (marker, mut encoder) = (Marker::new("echo").unwrap(), Encoder::new());
    encoder.marker(&marker);
    assert_eq!(encoder.drain().flatten().collect::<Vec<_>>(), MARKER);
    for cut in 0..MARKER.len() {
        let mut decoder = Decoder::new(Limits::default());
        assert_eq!(decoder.marker(&mut MARKER[..cut].into()).unwrap(), None);
        let mut rest = Bytes::from([&MARKER[cut..], b"next"].concat());
        assert_eq!(decoder.marker(&mut rest).unwrap().as_ref(), Some(&marker));
        assert_eq!(rest, "next");
    }
}

#[test]
fn a_wrong_magic_and_another_version_are_told_apart() {
    refused(decode_marker(b"GET / HTTP/1.1"), Protocol, "wrong marker");
    refused(decode_marker(b"TDCP\x02\0\0"), Protocol, "version 2");
    refused(decode_marker(b"TDCP\x01\0\x01\xff"), Protocol, "UTF-8");
    refused(Hello::decode(MARKER), Protocol, "wrong hello");
    refused(Hello::decode(b"TDCH\x02\0"), Protocol, "version 2");
}

#[test]
fn every_frame_is_pinned_and_resumes_after_any_cut() {
    for (frame, bytes) in golden_frames() {
        assert_eq!(encode(&frame).unwrap(), bytes, "{frame:?}");
        for cut in 0..bytes.len() {
            let mut decoder = Decoder::new(Limits::default());
            assert_eq!(feed(&mut decoder, &bytes[..cut]).unwrap(), []);
            assert_eq!(decoder.is_between_frames(), cut == 0);
            assert_eq!(feed(&mut decoder, &bytes[cut..]).unwrap(), std::slice::from_ref(&frame));
            assert!(decoder.is_between_frames());
        }
    }
}

#[test]
fn a_body_of_the_wrong_length_is_refused() {
    for (_, bytes) in golden_frames() {
        let (kind, body) = (bytes[0], &bytes[5..][..bytes[1].into()]);
        for cut in 0..body.len() {
            refused(decode(&raw_frame(kind, &body[..cut])), Protocol, "early");
        }
        refused(decode(&raw_frame(kind, &[body, b"!"].concat())), Protocol, "stray");
    }
}

#[test]
fn the_stripe_header_is_pinned_and_refused_when_cut() {
    let header = StripeHeader { pipe: 2, message: 3, index: 260 };
    assert_eq!(header.encode(), HEADER);
    assert_eq!(StripeHeader::decode(HEADER).unwrap(), header);
    for cut in 0..HEADER.len() {
        refused(StripeHeader::decode(&HEADER[..cut]), Protocol, "early");
    }
    refused(StripeHeader::decode(&[HEADER, b"!"].concat()), Protocol, "stray");
    refused(StripeHeader::decode(&[2; 25]), Protocol, "unknown kind 2");
}

#[test]
fn reason_codes_are_pinned_and_unknown_ones_mean_aborted() {
    use ErrorKind::*;
    let known = [Aborted, Closed, Refused, Protocol, NotFound, TooLarge, OutOfMemory, TimedOut];
    let kinds = known.into_iter().chain([
        InvalidInput,
        AlreadyExists,
        Overloaded,
        ErrorKind::PermissionDenied,
        Aborted,
    ]);
    for (code, kind) in (0..).zip(kinds) {
        let frames = decode(&raw_frame(6, &[code, 0, 0, 0])).unwrap();
        assert!(matches!(&frames[..], [Frame::Abort(why)] if why.to_error().kind() == kind));
    }
}

#[test]
fn optional_frames_are_skipped_and_other_unknown_kinds_refused() {
    for kind in [128, 255] {
        let stream = [raw_frame(kind, b"later"), raw_frame(4, b"")].concat();
        for cut in 0..stream.len() {
            let mut decoder = Decoder::new(Limits::default());
            assert_eq!(feed(&mut decoder, &stream[..cut]).unwrap(), []);
            assert_eq!(feed(&mut decoder, &stream[cut..]).unwrap(), [Frame::Finish]);
        }
    }
    for kind in [0, 13, 127] {
        refused(decode(&raw_frame(kind, b"")), Protocol, &format!("unknown kind {kind}"));
    }
}

#[test]
fn extension_fields_are_skipped() {
    let hello = [&HELLO[..HELLO.len() - 2], b"\x03\0new"].concat();
    assert_eq!(Hello::decode(&hello).unwrap(), Hello::decode(HELLO).unwrap());
    let body = [b"\x14", &DESCRIPTOR[..DESCRIPTOR.len() - 4], b"\x03\0one\x03\0two"].concat();
    assert_eq!(decode(&raw_frame(2, &body)).unwrap(), [golden_frames().remove(0).0]);
}

#[test]
fn malformed_entries_are_refused() {
    let ask = |entries: &[Vec<u8>]| decode(&raw_ask(entries));
    refused(ask(&[raw_entry(b"", 0, &[])]), Protocol, "dtype 0");
    refused(ask(&[raw_entry(b"", 23, &[])]), Protocol, "dtype 23");
    refused(ask(&[vec![0, 0, 2, 1, 0, 0, 0]]), Protocol, "f16 is for f32, not u8");
    refused(ask(&[vec![0, 0, 12, 4, 0, 0, 0]]), Protocol, "encoding 4");
    refused(ask(&[raw_entry(b"\xff", 2, &[])]), Protocol, "UTF-8");
    refused(ask(&vec![raw_entry(b"x", 2, &[]); 2]), InvalidInput, "named \"x\"");
}

#[test]
fn a_receivers_limits_admit_the_limit_and_no_more() {
    let message = message_of(&[4, 3, 3]).with_metadata("hello");
    let exact = Limits::default().message_bytes(10).tensors(3).metadata_bytes(5);
    for frame in [striped(&message, 20, false), Frame::Inline(message)] {
        let under = |limits| feed(&mut Decoder::new(limits), &encode(&frame).unwrap());
        assert_eq!(under(exact).unwrap(), std::slice::from_ref(&frame));
        refused(
            under(exact.message_bytes(9)),
            TooLarge,
            "10 bytes, over the receiver's limit of 9",
        );
        refused(under(exact.tensors(2)), TooLarge, "3 tensors");
        refused(under(exact.metadata_bytes(4)), TooLarge, "5 bytes of metadata");
    }
}

#[test]
fn a_tensor_has_a_name_of_at_most_1024_bytes_and_32_dimensions() {
    let named = |len| Frame::Inline(Message::new().with_tensor("n".repeat(len), vec![1u8].into()));
    assert_eq!(decode(&encode(&named(1024)).unwrap()).unwrap(), [named(1024)]);
    refused(encode(&named(1025)), TooLarge, "1025");
    refused(decode(&raw_ask(&[raw_entry(&[b'n'; 1025], 2, &[])])), TooLarge, "1025");
    assert_eq!(decode(&raw_ask(&[raw_entry(b"", 2, &[1; 32])])).unwrap().len(), 1);
    refused(decode(&raw_ask(&[raw_entry(b"", 2, &[1; 33])])), TooLarge, "33 dimensions");
}

#[test]
fn at_most_64_kib_travel_inline() {
    let full = Frame::Inline(message_of(&[65536]));
    assert_eq!(decode(&encode(&full).unwrap()).unwrap(), [full]);
    refused(encode(&Frame::Inline(message_of(&[65536, 1]))), TooLarge, "65537 inline");
    let descriptor = &raw_ask(&[raw_entry(b"", 2, &[65537])])[6..];
    refused(decode(&raw_frame(1, descriptor)), TooLarge, "65537 inline");
}

#[test]
fn a_descriptor_has_at_most_8_mib() {
    let sized = |len: usize| striped(&Message::new().with_metadata(vec![0; len - 10]), 20, true);
    let mut decoder = Decoder::new(Limits::default().metadata_bytes(u32::MAX));
    assert_eq!(feed(&mut decoder, &encode(&sized(8 << 20)).unwrap()).unwrap().len(), 1);
    refused(encode(&sized((8 << 20) + 1)), TooLarge, "8388609");
    // The head alone is enough to refuse it.
    refused(decode(b"\x03\x02\0\x80\0"), Protocol, "8388610");
}

#[test]
fn control_frames_reasons_and_service_names_are_bounded() {
    assert_eq!(decode(&raw_frame(128, &[0; 4096])).unwrap(), []);
    refused(decode(b"\x80\x01\x10\0\0"), Protocol, "4097");
    refused(decode(b"\x06\x01\x10\0\0"), Protocol, "4097");

    let sent = |text: String| encode(&Frame::Stop(Reason::new(Protocol, &text))).unwrap().len() - 9;
    assert_eq!([sent("a".repeat(1024)), sent("a".repeat(1025))], [1024, 1024]);
    assert_eq!(sent("a".repeat(1023) + "é"), 1023);

    let longest = decode_marker(&[&b"TDCP\x01\0\xff"[..], &[b's'; 255]].concat()).unwrap();
    assert_eq!(longest, Some(Marker::new(&"s".repeat(255)).unwrap()));
    refused(Marker::new(&"s".repeat(256)), InvalidInput, "256");
}

#[test]
fn stripes_are_64_kib_to_1_mib() {
    for shift in [15, 21, 255] {
        refused(encode(&striped(&Message::new(), shift, false)), Protocol, "not allowed");
        refused(decode(&raw_frame(2, &[&[shift], DESCRIPTOR].concat())), Protocol, "not allowed");
    }
}

#[test]
fn an_overflowing_shape_is_refused_from_its_descriptor_alone() {
    for shape in [&[1 << 32, 1 << 32][..], &[1 << 61], &[u64::MAX], &[0, 1 << 62, 4]] {
        let ask = raw_ask(&[raw_entry(b"", 12, shape)]);
        refused(decode(&ask), TooLarge, "overflows");
        refused(decode(&raw_frame(1, &ask[6..])), TooLarge, "overflows");
    }
    // Each fits, and their sum would wrap to zero.
    refused(decode(&raw_ask(&vec![raw_entry(b"", 2, &[1 << 62]); 4])), TooLarge, "limit");
}

#[test]
fn a_layout_lays_tensors_end_to_end_without_padding() {
    let message = message_of(&[3, 0, 2 * STRIPE, 5]);
    let layout = Layout::new(message.descriptor(), 16).unwrap();
    let stripes: Vec<_> = (0..layout.stripes()).map(|i| layout.cut(&message, i).unwrap()).collect();
    let lens: Vec<Vec<_>> = stripes.iter().map(|s| s.iter().map(Bytes::len).collect()).collect();
    assert_eq!(lens, [vec![3, 65533], vec![65536], vec![3, 5]]);
    assert_eq!(stripes[2].concat(), b"\x32\x33\x34\x35\x36\x37\x38\x39");
    assert_eq!(stripes.concat().concat(), pattern(2 * STRIPE + 8));
    refused(layout.cut(&message, 3), Protocol, "stripe 3 is past");
    assert_eq!(Layout::new(message_of(&[0]).descriptor(), 16).unwrap().stripes(), 0);
}

#[test]
fn a_stripe_that_overlaps_overruns_or_has_a_hole_is_refused() {
    let message = message_of(&[STRIPE + 100]);
    let assembly = Assembly::new(message.descriptor(), 16, None).unwrap();
    let last_stripe = |pieces: &[(u64, usize)]| {
        let mut reader = assembly.reader(1)?;
        pieces.iter().try_for_each(|&(at, len)| assembly.write(&mut reader, at, &vec![0; len]))?;
        assembly.end(reader)
    };
    refused(last_stripe(&[(0, 50), (49, 51)]), Protocol, "overlaps");
    refused(last_stripe(&[(50, 50), (0, 51)]), Protocol, "overlaps");
    refused(last_stripe(&[(0, 101)]), Protocol, "overruns");
    refused(last_stripe(&[(u64::MAX, 2)]), Protocol, "overruns");
    refused(last_stripe(&[(0, 50), (51, 49)]), Protocol, "hole at 50");
    refused(last_stripe(&[(0, 99)]), Protocol, "hole at 99");
    last_stripe(&[(50, 50), (0, 50)]).unwrap();
    refused(assembly.reader(2), Protocol, "stripe 2 is past");
    refused(assembly.finish(message.descriptor().clone()), Protocol, "missing");
}

#[test]
fn a_stripe_has_at_most_2048_holes_at_once() {
    let assembly = Assembly::new(message_of(&[STRIPE]).descriptor(), 16, None).unwrap();
    let mut reader = assembly.reader(0).unwrap();
    (1..=2048).for_each(|run| assembly.write(&mut reader, 2 * run, &[0]).unwrap());
    refused(assembly.write(&mut reader, 5000, &[0]), Protocol, "2048 holes");
}

#[test]
fn a_repeated_stripe_changes_nothing_and_counts_once() {
    let (message, bytes) = (message_of(&[STRIPE + 1]), pattern(STRIPE + 1));
    let assembly = Assembly::new(message.descriptor(), 16, None).unwrap();
    for (index, stripe) in [(1, &bytes[STRIPE..]), (1, &[0xff]), (0, &bytes[..STRIPE])] {
        assert!(!assembly.is_complete());
        let mut reader = assembly.reader(index).unwrap();
        assembly.write(&mut reader, 0, stripe).unwrap();
        assembly.end(reader).unwrap();
    }
    assert_eq!(assembly.finish(message.descriptor().clone()).unwrap(), message);
}

fn any_frame() -> impl Strategy<Value = Frame> {
    let dtype = prop::sample::select(&[DType::U8, DType::BF16, DType::F32, DType::I64][..]);
    let tensor = (dtype, vec(0..11usize, 0..4)).prop_map(|(dtype, shape)| {
        let bytes = pattern(shape.iter().product::<usize>() * dtype.size());
        Tensor::from_bytes(dtype, &shape, bytes.into()).unwrap()
    });
    let message = (vec(any::<u8>(), 0..40), vec(tensor, 0..6)).prop_map(|(metadata, tensors)| {
        let named = tensors.into_iter().enumerate().map(|(i, tensor)| ("é".repeat(i), tensor));
        named.collect::<Message>().with_metadata(metadata)
    });
    prop_oneof![
        message.clone().prop_map(Frame::Inline),
        (message, 16..=20u8, any::<bool>()).prop_map(|(m, shift, ask)| striped(&m, shift, ask)),
        any::<u64>().prop_map(Frame::Receipt),
        any::<(u64, String)>().prop_map(|(n, text)| Frame::Refuse(n, Reason::new(TooLarge, &text))),
        any::<(u64, bool)>().prop_map(|(bytes, ask)| Frame::Window { bytes, ask }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn frames_round_trip_in_chunks_of_any_size(frames in vec(any_frame(), 1..8), size: Index) {
        let mut encoder = Encoder::new();
        frames.iter().for_each(|frame| encoder.frame(frame).unwrap());
        let stream: Vec<u8> = encoder.drain().flatten().collect();
        let mut decoder = Decoder::new(Limits::default());
        let chunks = stream.chunks(1 + size.index(stream.len()));
        let decoded: Vec<_> = chunks.flat_map(|chunk| feed(&mut decoder, chunk).unwrap()).collect();
        prop_assert_eq!(decoded, frames);
        prop_assert!(decoder.is_between_frames());
    }
}
