//! What `send` and `recv` show of a transfer.

use std::{convert::Infallible, path::Path, time::Duration};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};
use tensorduct::{
    safetensors::Reader,
    transfer::{Progress, Summary},
};

/// A progress bar on standard error, which is drawn only if that is a terminal.
pub(super) struct Bar {
    bar: ProgressBar,
    progress: Progress,
}

impl Bar {
    pub(super) fn new(progress: Progress) -> Self {
        let style = ProgressStyle::with_template(
            "{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left",
        );
        let bar = ProgressBar::new(progress.total())
            .with_style(style.expect("the template is valid"))
            .with_finish(ProgressFinish::AndClear);
        Self { bar, progress }
    }

    /// Keeps the bar moving during `work`, and clears it afterwards for what is printed next.
    pub(super) async fn during<T>(&self, work: impl Future<Output = T>) -> T {
        let result = tokio::select! {
            result = work => result,
            never = self.follow() => match never {},
        };
        self.bar.set_draw_target(indicatif::ProgressDrawTarget::hidden());
        result
    }

    async fn follow(&self) -> Infallible {
        self.bar.set_draw_target(indicatif::ProgressDrawTarget::stderr());
        loop {
            tokio::time::sleep(Duration::from_millis(100)).await;
            self.bar.set_position(self.progress.done());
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
