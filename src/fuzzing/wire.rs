//! Properties of the wire codec.

use arbitrary::{Result, Unstructured};
use bytes::Bytes;

use crate::{
    DType, Encoding, ErrorKind, Limits, Message, Tensor, TensorMut, TensorSpec,
    wire::{
        Assembly, Decoder, Encoder, Frame, Hello, Layout, Marker, Notice, Reason, SlotRecord,
        StripeHeader,
    },
};

/// Any bytes decode without a panic, and what decodes survives being encoded again.
pub(super) fn raw_bytes(data: &[u8]) {
    if let Ok(hello) = Hello::decode(data) {
        assert_eq!(Hello::decode(&hello.encode()).unwrap(), hello);
    }
    if let Ok(header) = StripeHeader::decode(data) {
        assert_eq!(header.encode(), data);
    }
    if let Ok(notice) = Notice::decode(data) {
        assert_eq!(notice.encode(), data);
    }
    if let Ok(record) = SlotRecord::decode(data) {
        let mut bytes = Vec::new();
        record.encode(&mut bytes);
        assert_eq!(SlotRecord::decode(&bytes).unwrap(), record);
    }
    for with_marker in [true, false] {
        let first = decode([Bytes::copy_from_slice(data)], with_marker);
        let again = decode(encode(first.marker.as_ref(), &first.frames), first.marker.is_some());
        assert_eq!((again.marker, again.frames, again.error), (first.marker, first.frames, None));
    }
}

/// Any frames come back as they were sent, wherever the stream is cut.
pub(super) fn round_trip(data: &[u8]) {
    let mut input = Unstructured::new(data);
    let mut case = || -> Result<()> {
        let marker = Marker::new(&input.arbitrary::<&str>()?.chars().take(60).collect::<String>());
        let marker = marker.unwrap();
        let count = input.int_in_range(0..=8)?;
        let frames = (0..count).map(|_| frame(&mut input)).collect::<Result<Vec<_>>>()?;
        let stream = encode(Some(&marker), &frames).concat();
        let decoded = decode(cut(&stream, input.arbitrary()?), true);
        assert_eq!(decoded, Decoded { marker: Some(marker), frames, error: None, whole: true });
        Ok(())
    };
    let _ = case();
}

/// Valid or not, a stream decodes the same in any chunks as in one.
pub(super) fn chunking(data: &[u8]) {
    let Some((sizes, stream)) = data.split_first_chunk::<4>() else { return };
    for with_marker in [true, false] {
        let whole = decode([Bytes::copy_from_slice(stream)], with_marker);
        assert_eq!(decode(cut(stream, *sizes), with_marker), whole);
    }
}

/// Whatever pieces, repeats, holes and overruns come, a message is either withheld or exact, and
/// honest stripes then complete it.
pub(super) fn reassembly(data: &[u8]) {
    let mut input = Unstructured::new(data);
    let mut case = || -> Result<()> {
        let shift = *Layout::SHIFTS.start();
        let (message, expected) = encoded(&message(&mut input, 100_000)?, &mut input)?;
        let descriptor = message.descriptor();
        let layout = Layout::new(descriptor, shift).unwrap();
        let stripe = |index| layout.cut(&message, index).unwrap().concat();
        // Stale bytes must never show.
        let mut buffers = descriptor.allocate().unwrap();
        buffers.iter_mut().for_each(|buffer| buffer.as_bytes_mut().unwrap().fill(0xff));
        let assembly = Assembly::new(descriptor, shift, Some(buffers)).unwrap();
        let mut ended = vec![false; layout.stripes() as usize];

        for _ in 0..input.int_in_range(0..=8)? {
            let index = input.int_in_range(0..=layout.stripes())?;
            let Ok(mut reader) = assembly.reader(index) else {
                assert_eq!(index, layout.stripes());
                continue;
            };
            let bytes = stripe(index);
            let mut seen = vec![false; bytes.len()];
            let step = bytes.len().div_ceil(8);
            for _ in 0..input.int_in_range(0..=12)? {
                let start = input.int_in_range(0..=8)? * step + usize::from(input.ratio(1, 8)?);
                let end = start + input.int_in_range(1..=8)? * step;
                let end = if input.ratio(1, 8)? { end } else { end.min(bytes.len()).max(start) };
                let fresh = seen.get(start..end).is_some_and(|run| !run.contains(&true));
                let piece = bytes.get(start..end).map_or(vec![0xff; end - start], <[u8]>::to_vec);
                assert_eq!(assembly.write(&mut reader, start as u64, &piece).is_ok(), fresh);
                if fresh {
                    seen[start..end].fill(true);
                }
            }
            let whole = !seen.contains(&false);
            assert_eq!(assembly.end(reader).is_ok(), whole);
            ended[index as usize] |= whole;
            assert_eq!(assembly.is_complete(), !ended.contains(&false));
        }
        for index in (0..layout.stripes()).filter(|&index| !ended[index as usize]) {
            let mut reader = assembly.reader(index).unwrap();
            assembly.write(&mut reader, 0, &stripe(index)).unwrap();
            assembly.end(reader).unwrap();
        }
        let whole = assembly.finish(descriptor.clone()).unwrap();
        assert!(whole.tensors().map(|(_, tensor)| tensor).eq(&expected));
        Ok(())
    };
    let _ = case();
}

/// Gives each `f32` tensor an encoding. Also returns what each tensor becomes if it is not cut.
fn encoded(message: &Message, input: &mut Unstructured<'_>) -> Result<(Message, Vec<Tensor>)> {
    let (mut marked, mut expected) = (Message::new(), Vec::new());
    for (name, tensor) in message.tensors() {
        let code = if tensor.dtype() == DType::F32 { input.int_in_range(0..=3)? } else { 0 };
        let encoding = Encoding::from_code(code).unwrap();
        let mut out = TensorMut::zeroed(tensor.spec().clone()).unwrap();
        if !tensor.is_empty() {
            encoding
                .decode(&encoding.encode(tensor.as_bytes().unwrap()), out.as_bytes_mut().unwrap());
        }
        expected.push(out.freeze());
        marked = marked.with_tensor(name, tensor.clone().with_encoding(encoding).unwrap());
    }
    Ok((marked, expected))
}

#[derive(Debug, Default, PartialEq)]
struct Decoded {
    marker: Option<Marker>,
    frames: Vec<Frame>,
    error: Option<String>,
    whole: bool,
}

fn decode(chunks: impl IntoIterator<Item = Bytes>, with_marker: bool) -> Decoded {
    let (mut decoder, mut decoded) = (Decoder::new(Limits::default()), Decoded::default());
    let result = chunks.into_iter().try_for_each(|mut chunk| {
        if with_marker && decoded.marker.is_none() {
            decoded.marker = decoder.marker(&mut chunk)?;
        }
        while !chunk.is_empty() {
            decoded.frames.extend(decoder.frame(&mut chunk)?);
        }
        crate::Result::<()>::Ok(())
    });
    decoded.error = result.err().map(|error| error.to_string());
    decoded.whole = decoded.error.is_none() && decoder.is_between_frames();
    decoded
}

fn encode(marker: Option<&Marker>, frames: &[Frame]) -> Vec<Bytes> {
    let mut encoder = Encoder::new();
    marker.into_iter().for_each(|marker| encoder.marker(marker));
    frames.iter().for_each(|frame| encoder.frame(frame).unwrap());
    encoder.drain().collect()
}

fn cut(stream: &[u8], sizes: [u8; 4]) -> Vec<Bytes> {
    let mut rest = Bytes::copy_from_slice(stream);
    let mut next = |size: &u8| {
        (!rest.is_empty()).then(|| rest.split_to((usize::from(*size) + 1).min(rest.len())))
    };
    sizes.iter().cycle().map_while(&mut next).collect()
}

fn frame(input: &mut Unstructured<'_>) -> Result<Frame> {
    let kinds = [ErrorKind::Aborted, ErrorKind::Closed, ErrorKind::Refused, ErrorKind::Io];
    let reason =
        |input: &mut Unstructured<'_>| Ok(Reason::new(*input.choose(&kinds)?, input.arbitrary()?));
    Ok(match input.int_in_range(0..=12)? {
        0 => Frame::Finish,
        1 => Frame::Quit(reason(input)?),
        2 => Frame::Abort(reason(input)?),
        3 => Frame::Receipt(input.arbitrary()?),
        4 => Frame::Drained,
        5 => Frame::Grant(input.arbitrary()?),
        6 => Frame::Refuse(input.arbitrary()?, reason(input)?),
        7 => Frame::Stop(reason(input)?),
        8 => Frame::Window { bytes: input.arbitrary()?, ask: input.arbitrary()? },
        9 => Frame::Striped {
            descriptor: message(input, 4000)?.descriptor().clone().into(),
            stripe_shift: input.int_in_range(Layout::SHIFTS)?,
            ask: input.arbitrary()?,
        },
        _ => Frame::Inline(message(input, 4000)?),
    })
}

/// Up to six tensors of at most `most` bytes each, in which no byte is 0xff.
fn message(input: &mut Unstructured<'_>, most: usize) -> Result<Message> {
    let metadata: Vec<u8> = input.arbitrary::<&[u8]>()?.iter().copied().take(64).collect();
    let mut message = Message::new().with_metadata(metadata);
    for index in 0..input.int_in_range(0..=6)? {
        let dtype = *input.choose(&DType::ALL)?;
        let (mut shape, mut room) = (Vec::new(), most / dtype.size());
        for _ in 0..input.int_in_range(0..=3)? {
            shape.push(input.int_in_range(0..=room)?);
            room /= shape[shape.len() - 1].max(1);
        }
        let mut tensor = TensorMut::zeroed(TensorSpec::new(dtype, &shape).unwrap()).unwrap();
        let bytes = tensor.as_bytes_mut().unwrap().iter_mut();
        bytes.zip((0..251).cycle().skip(index)).for_each(|(byte, value)| *byte = value);
        let name = if input.arbitrary()? { format!("tënsor {index}") } else { String::new() };
        message = message.with_tensor(name, Tensor::from(tensor));
    }
    Ok(message)
}
