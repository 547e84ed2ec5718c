//! Serving the process's metrics over HTTP, in Prometheus's text format.

use std::{convert::Infallible, net::SocketAddr, thread, time::Duration};

use hyper::{Response, StatusCode, header::CONTENT_TYPE, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::{interval, sleep, timeout},
};

use crate::{Error, ErrorKind, Result, ToAddress};

/// The bounds of every histogram's buckets, in seconds: from a call on one host to a long stream.
const BUCKETS: &[f64] = &[
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5,
    5.0, 10.0, 30.0, 120.0,
];

/// The recorder keeps each sample of a histogram until they are sorted into buckets.
const SORT_SAMPLES_EVERY: Duration = Duration::from_millis(250);

/// How many scrapes may be under way, and how long each may take. Prometheus waits 10 s too.
const MAX_SCRAPES: usize = 64;
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);

/// Installs a recorder for the [`metrics`] facade, and serves what it records at
/// `http://ADDRESS/metrics` for as long as the process runs. Returns the address that it has bound.
///
/// It has a thread of its own, so it answers while the program is busy. It is plain HTTP, and
/// anyone who can reach the port may read it. It fails if the process has a recorder already.
///
/// ```
/// let address = tensorduct::serve_metrics("127.0.0.1:0")?;
/// println!("see http://{address}/metrics");
/// # Ok::<(), tensorduct::Error>(())
/// ```
pub fn serve_metrics(address: impl ToAddress) -> Result<SocketAddr> {
    let address = address.to_address()?;
    let failed = |error| Error::io(format_args!("cannot serve metrics on {address}"), error);
    let listener = std::net::TcpListener::bind(address.to_string()).map_err(failed)?;
    listener.set_nonblocking(true).map_err(failed)?;
    let bound = listener.local_addr().map_err(failed)?;

    let builder = PrometheusBuilder::new().set_buckets(BUCKETS).expect("there are buckets");
    let recorder = builder.build_recorder();
    let handle = recorder.handle();
    // The runtime is made on its thread, since none may be dropped on the thread of another.
    let (started, starting) = std::sync::mpsc::channel();
    let run = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async {
            let listener = TcpListener::from_std(listener)?;
            let installed = metrics::set_global_recorder(recorder).is_ok();
            let _ = started.send(installed);
            if installed {
                serve(listener, handle).await;
            }
            Ok(())
        })
    };
    let thread = thread::Builder::new().name("tensorduct-metrics".into()).spawn(run);
    let thread = thread.map_err(failed)?;
    if starting.recv() != Ok(true) {
        thread.join().expect("the thread does not panic").map_err(failed)?;
        let text = "cannot serve metrics: this process, or the one that it was forked from, has \
                    installed a recorder already";
        return Err(Error::new(ErrorKind::AlreadyExists, text));
    }
    super::series::note_serving_process();
    super::announce();
    Ok(bound)
}

async fn serve(listener: TcpListener, recorder: PrometheusHandle) {
    let mut scrapes = JoinSet::new();
    let mut sorting = interval(SORT_SAMPLES_EVERY);
    loop {
        tokio::select! {
            _ = sorting.tick() => recorder.run_upkeep(),
            Some(_) = scrapes.join_next() => {}
            accepted = listener.accept(), if scrapes.len() < MAX_SCRAPES => match accepted {
                Ok((stream, _)) => {
                    scrapes.spawn(timeout(SCRAPE_TIMEOUT, answer(stream, recorder.clone())));
                }
                // As when the process has no file descriptor to spare.
                Err(_) => sleep(SORT_SAMPLES_EVERY).await,
            },
        }
    }
}

async fn answer(stream: TcpStream, recorder: PrometheusHandle) {
    let service = service_fn(|request| {
        let (status, text) = match request.uri().path() {
            "/metrics" => (StatusCode::OK, recorder.render()),
            _ => (StatusCode::NOT_FOUND, "the metrics are at /metrics\n".to_owned()),
        };
        let response = Response::builder()
            .status(status)
            .header(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")
            .body(text);
        async { Ok::<_, Infallible>(response.expect("the status and the header are valid")) }
    });
    let mut http = http1::Builder::new();
    // A scraper that breaks off has only itself to tell.
    let _ = http.keep_alive(false).serve_connection(TokioIo::new(stream), service).await;
}
