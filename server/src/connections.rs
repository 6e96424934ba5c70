//! Accepting connections, each within limits on its time, and ending them gently.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_io_timeout::TimeoutStream;

/// Further ones wait in the system's queue.
const MAX_CONNECTIONS: usize = 900;
const MAX_HEAD_BYTES: usize = 64 << 10;
const POLL_PERIOD: Duration = Duration::from_millis(100);

pub(crate) async fn serve(
    listener: TcpListener,
    router: Router,
    timeout: Duration,
    should_stop: impl Fn() -> bool,
) {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let graceful = GracefulShutdown::new();
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(timeout).max_buf_size(MAX_HEAD_BYTES);

    while !should_stop() {
        let next = async {
            let permit = room.clone().acquire_owned().await;
            match listener.accept().await {
                Ok((socket, _)) => (socket, permit),
                // The process is out of files, or the client has left. Either passes.
                Err(_) => std::future::pending().await,
            }
        };
        let Ok((socket, permit)) = tokio::time::timeout(POLL_PERIOD, next).await else { continue };
        // Without this, tokens only arrive later.
        let _ = socket.set_nodelay(true);
        let mut socket = TimeoutStream::new(socket);
        socket.set_write_timeout(Some(timeout));
        let service = TowerToHyperService::new(router.clone());
        let connection =
            graceful.watch(http.serve_connection(TokioIo::new(Box::pin(socket)), service));
        tokio::spawn(async move {
            // An error here is the client's, which has gone or was too slow.
            let _ = connection.await;
            drop(permit);
        });
    }
    drop(listener);
    graceful.shutdown().await;
}
