//! The one way in which objects are listed and watched.

use std::fmt::Debug;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use kube::runtime::watcher::{self, watcher};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep_until, timeout};

use crate::cloud::Backoff;
use crate::error_chain;
use crate::requests::{RETRY, RequestError};

/// Freshly parsed pods take several times the memory of those that are kept, so pages are small.
const PAGE_SIZE: u32 = 200;
const PAGE_TIMEOUT: Duration = Duration::from_secs(60);

/// Selects the objects whose `field` is exactly `value`, whatever that holds.
pub fn field_selector(field: &str, value: &str) -> String {
    format!("{field}={}", value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\="))
}

/// The settings for a watch that notices a silently dead connection within 45 s, as a kubelet does.
pub fn watch_config() -> watcher::Config {
    // The watcher gives the server five seconds more than this to end the watch.
    watcher::Config::default().timeout(40)
}

/// What a [`Watch`] saw, with each object reduced to what its reader keeps.
pub enum Change<T> {
    /// Every object that there is.
    Listed(Vec<T>),
    /// One that is new or has changed.
    Applied(T),
    /// One that is gone.
    Deleted(T),
    /// The watch will try again by itself.
    Failed(String),
}

impl<T> Change<T> {
    /// For a [`Watch::named`]: the object as it is now, or `None` if it does not exist.
    ///
    /// # Errors
    /// The message of a [`Failed`](Self::Failed).
    pub fn into_latest(self) -> Result<Option<T>, String> {
        match self {
            Self::Listed(mut objects) => Ok(objects.pop()),
            Self::Applied(object) => Ok(Some(object)),
            Self::Deleted(_) => Ok(None),
            Self::Failed(error) => Err(error),
        }
    }
}

/// A list and then a watch, which shows no list before it is complete and recovers from every failure.
pub struct Watch<K, T> {
    api: Api<K>,
    config: watcher::Config,
    reduce: Box<dyn Fn(K) -> T + Send + Sync>,
    events: Option<BoxStream<'static, watcher::Result<watcher::Event<K>>>>,
    listing: Option<Vec<T>>,
    backoff: Backoff,
    resume_at: Option<Instant>,
}

impl<K: Resource + Clone + DeserializeOwned + Debug + Send + 'static, T> Watch<K, T> {
    /// Watches the objects that match `field_selector`, and keeps what `reduce` makes of each.
    pub fn new(api: Api<K>, field_selector: Option<String>, reduce: impl Fn(K) -> T + Send + Sync + 'static) -> Self {
        Self::selecting(api, watcher::Config { field_selector, ..watch_config() }, reduce)
    }

    /// The same with any selection, which should start from [`watch_config`].
    pub fn selecting(api: Api<K>, selection: watcher::Config, reduce: impl Fn(K) -> T + Send + Sync + 'static) -> Self {
        let config = selection.page_size(PAGE_SIZE);
        Self { api, config, reduce: Box::new(reduce), events: None, listing: None, backoff: RETRY, resume_at: None }
    }

    /// Watches one object. There may be thousands of such watches, so they reconnect only every five minutes.
    pub fn named(api: Api<K>, name: &str, reduce: impl Fn(K) -> T + Send + Sync + 'static) -> Self {
        Self::selecting(api, watcher::Config::default().fields(&field_selector("metadata.name", name)), reduce)
    }

    /// Waits for the next change. It is cancel safe.
    pub async fn next(&mut self) -> Change<T> {
        if let Some(time) = self.resume_at.filter(|time| *time > Instant::now()) {
            sleep_until(time).await;
        }
        loop {
            let events = self.events.get_or_insert_with(|| watcher(self.api.clone(), self.config.clone()).boxed());
            let event = match self.listing {
                Some(_) => timeout(PAGE_TIMEOUT, events.next()).await.unwrap_or_default(),
                None => events.next().await,
            };
            let change = match event {
                Some(Ok(watcher::Event::Init)) => {
                    self.listing = Some(Vec::new());
                    continue;
                }
                Some(Ok(watcher::Event::InitApply(object))) => {
                    self.listing.get_or_insert_default().push((self.reduce)(object));
                    continue;
                }
                Some(Ok(watcher::Event::InitDone)) => return Change::Listed(self.listing.take().unwrap_or_default()),
                Some(Ok(watcher::Event::Apply(object))) => Change::Applied((self.reduce)(object)),
                Some(Ok(watcher::Event::Delete(object))) => Change::Deleted((self.reduce)(object)),
                Some(Err(error)) => {
                    // A version that the server has refused would be refused for ever.
                    let must_list = match &error {
                        watcher::Error::WatchStartFailed(kube::Error::Api(status)) => matches!(status.code, 410 | 504),
                        other => matches!(other, watcher::Error::WatchError(_)),
                    };
                    return self.fail(must_list, error_chain(&error));
                }
                None => return self.fail(true, RequestError::TimedOut.to_string()),
            };
            self.backoff = RETRY;
            return change;
        }
    }

    /// The changes as a stream, which never ends.
    pub fn into_stream(self) -> BoxStream<'static, Change<T>>
    where
        T: Send + 'static,
    {
        futures::stream::unfold(self, async |mut watch| Some((watch.next().await, watch))).boxed()
    }

    fn fail(&mut self, must_list: bool, message: String) -> Change<T> {
        if must_list {
            self.events = None;
        }
        // A quiet watch yields no event that would reset the back-off, so a long time without a failure does.
        if self.resume_at.is_some_and(|time| time.elapsed() > 2 * PAGE_TIMEOUT) {
            self.backoff = RETRY;
        }
        self.listing = None;
        self.resume_at = Some(Instant::now() + self.backoff.step());
        Change::Failed(message)
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use k8s_openapi::api::core::v1::Node;
    use kube::ResourceExt;
    use kube::client::Body;
    use serde_json::json;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_list_that_breaks_off_is_not_shown() {
        let page = |name, next| json!({"metadata": {"resourceVersion": "1", "continue": next}, "items": [{"metadata": {"name": name}}]});
        let mut replies =
            [(200, page("gone", "2")), (500, json!({"code": 500})), (200, page("a", "2")), (200, page("b", ""))]
                .into_iter();
        let service = tower::service_fn(move |_: http::Request<Body>| {
            let (code, body) = replies.next().unwrap();
            let response = http::Response::builder().status(code).body(Body::from(body.to_string().into_bytes()));
            std::future::ready(Ok::<_, Infallible>(response.unwrap()))
        });
        let mut watch = Watch::new(Api::all(kube::Client::new(service, "default")), None, |node: Node| node.name_any());
        assert!(matches!(watch.next().await, Change::Failed(_)));
        assert!(matches!(watch.next().await, Change::Listed(names) if names == ["a", "b"]));
    }
}
