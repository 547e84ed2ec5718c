//! Takes one safetensors file from the first release's command.

use std::sync::Arc;

use crate::{
    Error, Message, RecvHalf, Result,
    safetensors::Header,
    sync::blocking,
    transfer::{
        format::{Content, Counts, Entry, Kind, Manifest},
        store::Staging,
        summary::Progress,
    },
};

/// The manifest of the file whose `first` message this is, and its header.
pub(super) fn read_offer(first: &Message) -> Result<(Manifest, Header)> {
    let header = Header::parse(first.tensor("header")?.to_bytes()?)?;
    let len = header.data_len().saturating_add(header.as_bytes().len() as u64);
    let content = Content::File { len, head: 0, executable: false };
    Ok((Manifest::new(Kind::File, vec![Entry { name: Vec::new(), content }])?, header))
}

/// Stages the whole file, which comes in order.
pub(super) async fn gather(
    header: &Header,
    recv: &mut RecvHalf,
    staging: Arc<dyn Staging>,
    progress: &Progress,
) -> Result<Counts> {
    let mut sent = 0;
    let mut next = Some(header.as_bytes().clone());
    while let Some(bytes) = next {
        let offset = sent;
        sent += bytes.len() as u64;
        if sent > progress.total() {
            return Err(Error::protocol("it sends more data than its header has room for"));
        }
        progress.add(bytes.len() as u64);
        let staging = staging.clone();
        blocking(move || staging.write(0, offset, &bytes)).await?;
        next = recv.recv().await?.map(|message| message.tensor("data")?.to_bytes()).transpose()?;
    }
    if sent < progress.total() {
        return Err(Error::protocol("it has finished with a part of the data missing"));
    }
    Ok(Counts { sent, ..Counts::default() })
}
