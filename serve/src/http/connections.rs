//! Accepts connections, and keeps silent ones from crowding the others out.

use std::sync::Arc;
use std::time::Duration;

use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, getrlimit};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tower_layer::Layer;

use super::socket::{Activity, Connection, Socket};

/// For a request's headers, and so also for a connection between two requests.
const HEADER_PATIENCE: Duration = Duration::from_secs(20);
/// Each connection's buffer, which must hold a request's headers.
const BUFFER_BYTES: usize = 128 << 10;
/// Connections beyond those of the requests that have a place.
const SPARE_CONNECTIONS: usize = 2048;
/// File descriptors that are left for the device and the chat template's processes.
const RESERVED_DESCRIPTORS: u64 = 64;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);

struct Served {
    task: JoinHandle<()>,
    activity: Arc<Activity>,
}

/// Never returns. `places` is how many requests can be open at once.
pub async fn accept(listener: TcpListener, router: Router, places: usize, shutdown: &GracefulShutdown) {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let most = (descriptors - RESERVED_DESCRIPTORS.min(descriptors / 2)).min((places + SPARE_CONNECTIONS) as u64);
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_PATIENCE).half_close(true).max_buf_size(BUFFER_BYTES);

    let mut open: Vec<Served> = Vec::new();
    loop {
        let accepted = listener.accept().await;
        open.retain(|served| !served.task.is_finished());
        if open.len() as u64 >= most {
            close_idlest(&mut open).await;
        }
        let Ok((stream, _)) = accepted else {
            tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            continue;
        };
        // Nagle's algorithm would hold tokens back.
        _ = stream.set_nodelay(true);
        let connection = Arc::new(Connection::new(stream));
        let activity = connection.activity.clone();
        let service = TowerToHyperService::new(Extension(connection.clone()).layer(router.clone()));
        let serving = shutdown.watch(http.serve_connection(TokioIo::new(Socket(connection)), service));
        // How a connection ended is its client's business.
        open.push(Served { task: tokio::spawn(async { _ = serving.await }), activity });
    }
}

/// Closes the connection that has been longest without a request in a slot or in the queue.
async fn close_idlest(open: &mut Vec<Served>) {
    let idle = open.iter().enumerate().filter_map(|(index, served)| Some((served.activity.idle_since()?, index)));
    if let Some((_, index)) = idle.min() {
        let task = open.swap_remove(index).task;
        task.abort();
        // Its descriptor is free only once it has ended.
        _ = task.await;
    }
}
