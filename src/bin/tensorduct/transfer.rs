//! `tensorduct send` and `tensorduct recv`.
//!
//! The sender's first message holds the file's header, and each later one a block of its data.
//! After the sender finishes, the receiver answers once the file is safely on its disk.

use std::{path::PathBuf, pin::pin, time::Duration};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use tensorduct::{
    Address, DType, Endpoint, Error, ErrorKind, Message, Pipe, Result, Tensor, TensorMut,
    safetensors::{Header, Metadata, Reader, Writer},
};

use tokio::runtime::Handle;

use crate::common::{Node, Serving, as_client, blocking, say};

const SERVICE: &str = "tensorduct.file";

/// With the pipe's credit, this bounds the memory of both ends.
const BLOCK_BYTES: u64 = 2 << 20;

#[derive(clap::Args)]
pub(crate) struct SendArgs {
    /// A safetensors file
    file: PathBuf,
    /// Where `recv` listens
    #[arg(long, value_name = "ADDR")]
    to: Address,
    #[command(flatten)]
    node: Node,
}

#[derive(clap::Args)]
pub(crate) struct RecvArgs {
    #[command(flatten)]
    serving: Serving,
    /// Where to put the file, which appears whole or not at all
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    node: Node,
}

pub(crate) async fn send(args: SendArgs) -> Result<()> {
    let reader = std::sync::Arc::new(Reader::open(&args.file)?);
    let (endpoint, address) = (args.node.endpoint()?, args.node.server(&args.to)?);
    let header = reader.header();
    as_client(&endpoint, async {
        let mut pipe = endpoint.connect_service(&address, SERVICE).await?;
        let (bytes, total) = (header.as_bytes().clone(), header.data_len());
        let first = Tensor::from_bytes(DType::U8, &[bytes.len()], bytes)?;
        pipe.send(Message::new().with_tensor("header", first)).await?;
        let progress = progress(total);
        for offset in (0..total).step_by(BLOCK_BYTES as usize) {
            let (reader, len) = (reader.clone(), BLOCK_BYTES.min(total - offset));
            let block = blocking(move || {
                let mut block = TensorMut::zeros(DType::U8, &[len as usize])?;
                reader.read_at(offset, block.as_bytes_mut()?)?;
                Ok(block.freeze())
            });
            pipe.send(Message::new().with_tensor("data", block.await?)).await?;
            progress.inc(len);
        }
        pipe.finish();
        pipe.recv().await?.ok_or_else(|| broken("the receiver did not confirm the file"))
    })
    .await?;
    say(format!("sent {} to {address}", summary(header)))
}

pub(crate) async fn recv(args: RecvArgs) -> Result<()> {
    // A path that cannot be written fails now, and not once a sender has come.
    drop(Writer::create(&args.out, &Header::new(Vec::<(String, _)>::new(), &Metadata::new())?)?);
    let endpoint = Endpoint::with_config(
        args.node.credentials()?,
        args.node.config().io_threads(Handle::current().metrics().num_workers()),
    )?;
    let mut listener = endpoint.listen_service(&args.serving.listen, SERVICE).await?;
    let mut stop = pin!(args.serving.announce(listener.local_addr())?);
    let mut pipe = tokio::select! {
        pipe = listener.accept() => pipe?,
        () = &mut stop => {
            endpoint.shutdown().await;
            return Ok(());
        }
    };
    drop(listener);

    let result = tokio::select! {
        result = store(&mut pipe, args.out.clone()) => result,
        () = stop => Err(Error::new(ErrorKind::Aborted, "interrupted, so nothing was written")),
    };
    match &result {
        Ok(_) => {
            // The file is in place, whether or not the sender lives to hear so.
            let confirm = async { pipe.send(Message::new()).await.and(pipe.close().await) };
            let _ = tokio::time::timeout(Duration::from_secs(5), confirm).await;
        }
        Err(error) => pipe.abort(&error.to_string()),
    }
    endpoint.shutdown().await;
    say(format!("received {} into {:?}", summary(&result?), args.out))
}

async fn store(pipe: &mut Pipe, out: PathBuf) -> Result<Header> {
    let first = pipe.recv().await?.ok_or_else(|| broken("the sender sent no file"))?;
    let header = Header::parse(first.tensor("header")?.to_bytes()?)?;
    let mut writer = Writer::create(out, &header)?;
    let progress = progress(header.data_len());
    while let Some(message) = pipe.recv().await? {
        let block = message.tensor("data")?.to_bytes()?;
        progress.inc(block.len() as u64);
        writer = blocking(move || writer.append(&block).map(|()| writer)).await?;
    }
    // Not `blocking`, which a signal could leave to finish unreported. The endpoint's own thread
    // keeps the connection alive meanwhile.
    writer.commit()?;
    Ok(header)
}

/// Drawn on standard error, and only if that is a terminal.
fn progress(total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(
        "{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left",
    );
    ProgressBar::new(total)
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}

fn summary(header: &Header) -> String {
    format!("{} tensors ({})", header.entries().len(), HumanBytes(header.data_len()))
}

fn broken(text: &str) -> Error {
    Error::new(ErrorKind::Protocol, text)
}
