//! A property of the datagrams that TCP carries.

use bytes::BufMut;

use crate::transport::Frames;

/// The same datagrams come out however the bytes are cut into reads, and they are the bytes that
/// went in.
pub(super) fn frames(data: &[u8]) {
    let Some((&step, stream)) = data.split_first() else { return };
    let datagrams = read_all(stream, usize::from(step) + 1);
    assert_eq!(datagrams, read_all(stream, usize::MAX));
    let framed = datagrams.iter().map(|it| [&(it.len() as u16).to_le_bytes()[..], it].concat());
    assert!(stream.starts_with(&Vec::from_iter(framed).concat()));
}

fn read_all(mut stream: &[u8], step: usize) -> Vec<Vec<u8>> {
    let mut frames = Frames::default();
    let mut datagrams = Vec::new();
    loop {
        let read = frames.read(
            |buffer| {
                let len = step.min(stream.len()).min(buffer.remaining_mut());
                buffer.put_slice(stream.split_off(..len).expect("it has that many"));
                Ok(len)
            },
            |datagram| datagrams.push(datagram.to_vec()),
        );
        if read.is_err() {
            return datagrams;
        }
    }
}
