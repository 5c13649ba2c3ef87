//! A provider whose pods follow a script.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use provider_core::pod::*;
use provider_core::{PodLifecycle, PodUid};
use serde_json::json;

pub const ECHO_PORT: u16 = 7;
/// Sends `hello`, then stays open.
pub const GREETING_PORT: u16 = 17;
pub const FLOOD_CHUNK: usize = 32 * 1024;

/// In each pod the container `main` runs and `late` waits for its image.
#[derive(Default)]
pub struct ScriptedProvider {
    pub pods: Mutex<Vec<Arc<Pod>>>,
    pub log_requests: Mutex<Vec<LogOptions>>,
    pub flooded: Arc<AtomicUsize>,
    streams: Arc<()>,
}

impl ScriptedProvider {
    pub fn open_streams(&self) -> usize {
        Arc::strong_count(&self.streams) - 1
    }

    fn counted<T>(
        &self,
        stream: impl Stream<Item = T> + Send + 'static,
    ) -> BoxStream<'static, Result<T, LifecycleError>> {
        let open = self.streams.clone();
        stream
            .map(move |item| {
                let _ = &open;
                Ok(item)
            })
            .boxed()
    }
}

#[async_trait]
impl PodLifecycle for ScriptedProvider {
    async fn create_pod(&self, _: DesiredPod) -> Result<(), LifecycleError> {
        unreachable!("the API only reads")
    }

    async fn update_pod(&self, _: DesiredPod) -> Result<(), LifecycleError> {
        unreachable!("the API only reads")
    }

    async fn delete_pod(&self, _: &PodUid, _: Duration) -> Result<(), LifecycleError> {
        unreachable!("the API only reads")
    }

    async fn forget_pod(&self, _: &PodUid) -> Result<(), LifecycleError> {
        unreachable!("the API only reads")
    }

    fn watch_pods(&self) -> BoxStream<'static, PodNotice> {
        unreachable!("the notices are the pod loop's")
    }

    async fn get_pod(&self, uid: &PodUid) -> Result<Arc<Pod>, LifecycleError> {
        let found = self.pods.lock().iter().find(|pod| pod.metadata.uid.as_deref() == Some(uid.as_str())).cloned();
        found.ok_or_else(|| LifecycleError::NotFound(uid.clone()))
    }

    async fn list_pods(&self) -> Result<Vec<Arc<Pod>>, LifecycleError> {
        Ok(self.pods.lock().clone())
    }

    async fn pod_status(&self, _: &PodUid) -> Result<PodReport, LifecycleError> {
        let mut report = PodReport::default();
        report.containers = serde_json::from_value(json!([
            {"name": "main", "state": {"running": {}}},
            {"name": "late", "state": {"waiting": {"reason": "ImagePullBackOff"}}},
        ]))
        .unwrap();
        Ok(report)
    }

    /// The log is `one`, then the pod's UID.
    async fn logs(&self, uid: &PodUid, _: &str, options: LogOptions) -> Result<LogStream, LifecycleError> {
        let record = |text: String| LogRecord { time: Timestamp::UNIX_EPOCH, data: text.into() };
        let records = ["on".to_owned(), "e\n".to_owned(), format!("{uid}\n")].map(record);
        let rest = if options.follow { stream::pending().boxed() } else { stream::empty().boxed() };
        self.log_requests.lock().push(options);
        Ok(self.counted(stream::iter(records).chain(rest)))
    }

    async fn open_session(&self, _: &PodUid, request: SessionRequest) -> Result<Session, LifecycleError> {
        use SessionOutput::{Exit, Stderr, Stdout};
        let flooded = self.flooded.clone();
        let script = match request.command.first().map(String::as_str) {
            Some("fail") => {
                stream::iter([Stdout(request.command[1..].join("|").into()), Stderr("err".into()), Exit(9)]).boxed()
            }
            Some("vanish") => stream::iter([Stdout("half".into())]).boxed(),
            Some("hang") => stream::iter([Stdout("started\n".into())]).chain(stream::pending()).boxed(),
            Some("flood") => stream::repeat_with(move || {
                flooded.fetch_add(FLOOD_CHUNK, SeqCst);
                Stdout(Bytes::from_static(&[0; FLOOD_CHUNK]))
            })
            .boxed(),
            Some("cat") | None => (request.input)
                .map(|input| match input {
                    SessionInput::Stdin(data) => Stdout(data),
                    SessionInput::Resize { columns, rows } => Stdout(format!("{columns}x{rows}\n").into()),
                    _ => Exit(0),
                })
                .boxed(),
            Some(other) => return Err(LifecycleError::Invalid(format!("{other}: not found"))),
        };
        Ok(self.counted(script))
    }

    async fn forward_port(&self, _: &PodUid, port: u16, input: ByteStream) -> Result<Connection, LifecycleError> {
        match port {
            ECHO_PORT => Ok(self.counted(input)),
            GREETING_PORT => Ok(self.counted(stream::iter([Bytes::from("hello")]).chain(stream::pending()))),
            _ => Err(LifecycleError::other("connection refused")),
        }
    }

    /// A pod whose UID begins with `silent` never answers.
    async fn usage(&self, uid: &PodUid) -> Result<Vec<ContainerUsage>, LifecycleError> {
        if uid.as_str().starts_with("silent") {
            std::future::pending::<()>().await;
        }
        let mut usage = ContainerUsage::default();
        usage.name = "main".to_owned();
        (usage.started_at, usage.read_at) =
            (Timestamp::from_second(1000).unwrap(), Timestamp::from_second(1010).unwrap());
        (usage.cpu_nanos, usage.memory_working_set_bytes) = (2_500_000_000, 4096);
        Ok(vec![usage])
    }
}
