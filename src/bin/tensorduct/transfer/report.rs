//! What `send` and `recv` show of a transfer.

use std::{path::Path, pin::pin, time::Duration};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};
use tensorduct::{
    safetensors::Reader,
    transfer::{Progress, Summary},
};
use tokio::time::timeout;

/// Draws a progress bar on standard error during `work`, if that is a terminal, and then clears it.
pub(super) async fn with_bar<T>(progress: Progress, work: impl Future<Output = T>) -> T {
    let style = ProgressStyle::with_template(
        "{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left",
    );
    let bar = ProgressBar::new(progress.total())
        .with_style(style.expect("the template is valid"))
        .with_position(progress.done())
        .with_finish(ProgressFinish::AndClear);
    bar.reset_eta();
    let mut work = pin!(work);
    loop {
        match timeout(Duration::from_millis(100), &mut work).await {
            Ok(result) => return result,
            Err(_) => bar.set_position(progress.done()),
        }
    }
}

/// "3 tensors (8.58 MiB)" for one safetensors file at `path`, and otherwise "2 files (1 KiB)".
pub(super) fn contents(path: &Path, summary: &Summary) -> String {
    if let Ok(reader) = Reader::open(path) {
        let header = reader.header();
        return format!("{} tensors ({})", header.entries().len(), HumanBytes(header.data_len()));
    }
    let files = if summary.items() == 1 { "file" } else { "files" };
    format!("{} {files} ({})", summary.items(), HumanBytes(summary.bytes()))
}

/// What crossed, and what did not have to.
pub(super) fn traffic(summary: &Summary, time: Duration) -> String {
    let [sent, relayed, reused] =
        [summary.bytes_sent(), summary.bytes_relayed(), summary.bytes_reused()].map(HumanBytes);
    let relayed = match relayed.0 {
        0 => String::new(),
        _ => format!(" ({relayed} from other receivers)"),
    };
    format!("{sent} crossed{relayed} and {reused} was reused, in {:.1} s", time.as_secs_f64())
}

pub(super) fn json(summary: &Summary, time: Duration) -> Value {
    json!({
        "files": summary.items(),
        "bytes": summary.bytes(),
        "bytes_sent": summary.bytes_sent(),
        "bytes_relayed": summary.bytes_relayed(),
        "bytes_reused": summary.bytes_reused(),
        "seconds": time.as_secs_f64(),
    })
}
