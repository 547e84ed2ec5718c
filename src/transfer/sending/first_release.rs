//! Sends one safetensors file to the first release's command.
//!
//! The first message holds the file's header, and each later one a block of its data. Once the
//! sender has finished, the receiver answers when the file is on its disk.

use std::sync::Arc;

use super::shared::Shared;
use crate::{
    Address, DType, Endpoint, Error, ErrorKind, Message, Result, Tensor,
    safetensors::Reader,
    sync::blocking,
    transfer::{
        format::{Counts, FIRST_RELEASE_SERVICE},
        summary::Summary,
    },
};

/// With the pipe's credit, this bounds the memory of both ends.
const BLOCK_BYTES: u64 = 2 << 20;

pub(super) async fn send(
    endpoint: &Endpoint,
    shared: &Arc<Shared>,
    number: usize,
    address: &Address,
) -> Result<Summary> {
    let source = &shared.source;
    let path = source.path.clone();
    let header = blocking(move || Ok(path.and_then(|path| Reader::open(path).ok()))).await?;
    let header_len =
        header.map(|reader| reader.header().as_bytes().len() as u64).ok_or_else(|| {
            let text =
                "it runs the first release, which takes only one safetensors file; upgrade it";
            Error::new(ErrorKind::Refused, text).with_peer(address)
        })?;

    let mut pipe = endpoint.connect_service(address, FIRST_RELEASE_SERVICE).await?;
    let total = source.bytes();
    let mut offset = 0;
    while offset < total {
        let (name, len) = if offset == 0 { ("header", header_len) } else { ("data", BLOCK_BYTES) };
        let len = len.min(total - offset);
        let contents = source.contents.clone();
        let block = blocking(move || {
            let mut bytes = vec![0; len as usize];
            contents.read(0, offset, &mut bytes)?;
            Tensor::from_bytes(DType::U8, &[bytes.len()], bytes.into())
        });
        pipe.send(Message::new().with_tensor(name, block.await?)).await?;
        offset += len;
        shared.note_held(number, offset);
    }
    shared.check_source().await?;
    pipe.finish();
    let unconfirmed =
        || Error::protocol("the receiver did not confirm the file").with_peer(address);
    pipe.recv().await?.ok_or_else(unconfirmed)?;
    Ok(Summary::new(&source.manifest, Counts { sent: total, ..Counts::default() }))
}
