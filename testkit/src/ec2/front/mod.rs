//! The edge of the simulator: sockets, the SDK and the hypervisor.

mod hosting;
mod metadata;
mod sdk;
mod server;

use std::io;

use http::Response;
use tokio::net::TcpListener;

pub(super) use self::hosting::host;
pub(super) use self::sdk::in_process_config;
pub use self::sdk::sdk_config_for;
use super::{Simulator, api};

const TARGET_HEADER: &str = "x-amz-target";

/// `None` breaks the connection.
async fn call_api(simulator: &Simulator, target: Option<&str>, form: &[u8]) -> Option<Response<String>> {
    hosting::read_console(simulator, form).await;
    let outcome = simulator.write(|cloud| api::handle(cloud, target, form));
    if !outcome.delay.is_zero() {
        tokio::time::sleep(outcome.delay).await;
    }
    outcome.response
}

pub(super) async fn serve_api(simulator: Simulator, listener: TcpListener) -> io::Result<()> {
    server::serve(listener, move |_, request| {
        let simulator = simulator.clone();
        async move {
            // EKS names its action by the path.
            if let Some(name) = request.uri().path().strip_prefix("/clusters/") {
                let body = serde_json::json!({"name": name}).to_string();
                return call_api(&simulator, Some("DescribeCluster"), body.as_bytes()).await;
            }
            let target = request.headers().get(TARGET_HEADER).and_then(|target| target.to_str().ok());
            let form = request.uri().query().map_or(request.body().as_ref(), str::as_bytes);
            call_api(&simulator, target, form).await
        }
    })
    .await
}

pub(super) async fn serve_metadata(simulator: Simulator, listener: TcpListener) -> io::Result<()> {
    server::serve(listener, move |caller, request| {
        std::future::ready(Some(simulator.read(|cloud| metadata::answer(cloud, caller, &request))))
    })
    .await
}
