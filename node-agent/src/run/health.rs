//! `/healthz`, `/readyz`, `/leader` and `/metrics`.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use parking_lot::Mutex;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep};
use tokio_util::task::task_tracker::{TaskTracker, TaskTrackerToken};

use super::policies::PolicyService;

const PREFIX: &str = "solopod";
/// The Lease is renewed on another thread than the one that works, and must not hide that the work has stopped.
const STALL_LIMIT: Duration = Duration::from_secs(120);

/// The replica's state: standing by, or leading.
#[derive(Clone)]
pub struct Health {
    term: Arc<Mutex<Option<Arc<Term>>>>,
    policies: PolicyService,
    panics: Counter,
    last_progress: Arc<Mutex<Instant>>,
}

struct Term {
    registry: Mutex<Registry>,
    starting_jobs: TaskTracker,
    checks: Mutex<Vec<Check>>,
}

/// Fails if only a restart would help.
type Check = Box<dyn Fn() -> Result<()> + Send>;

/// Shows the replica as the leader for as long as it lives.
pub struct LeaderTerm {
    health: Health,
    term: Arc<Term>,
}

/// A job that has not yet caught up with the cluster; dropping it says that it has.
pub type Starting = TaskTrackerToken;

impl Health {
    pub fn new(policies: PolicyService) -> Self {
        Self {
            term: Arc::default(),
            policies,
            panics: Counter::default(),
            last_progress: Mutex::new(Instant::now()).into(),
        }
    }

    /// After a panic in any task, state may be half changed, and only a restart is sure to fix that.
    pub fn fail_on_panics(&self) {
        let (panics, print) = (self.panics.clone(), std::panic::take_hook());
        std::panic::set_hook(Box::new(move |panic| {
            panics.inc();
            tracing::error!("a task {panic}");
            print(panic);
        }));
    }

    /// Shows that the runtime which does the work gets to new tasks.
    pub async fn show_progress(&self) -> Infallible {
        loop {
            let _ = tokio::spawn(sleep(Duration::from_secs(1))).await;
            *self.last_progress.lock() = Instant::now();
        }
    }

    pub fn begin_term(&self) -> LeaderTerm {
        let term = Arc::new(Term {
            registry: Mutex::new(self.registry(true)),
            starting_jobs: TaskTracker::new(),
            checks: Mutex::default(),
        });
        *self.term.lock() = Some(term.clone());
        LeaderTerm { health: self.clone(), term }
    }

    pub async fn serve(self, listener: std::net::TcpListener) -> Result<()> {
        listener.set_nonblocking(true)?;
        let routes = Router::new()
            .route("/healthz", get(async |State(health): State<Self>| health.check().map(|()| "ok").map_err(unhealthy)))
            .route("/readyz", get(async |State(health): State<Self>| reply(health.is_ready())))
            .route("/leader", get(async |State(health): State<Self>| reply(health.has_started().unwrap_or(false))))
            .route("/metrics", get(async |State(health): State<Self>| health.metrics()));
        Ok(axum::serve(TcpListener::from_std(listener)?, routes.with_state(self)).await?)
    }

    fn term(&self) -> Option<Arc<Term>> {
        self.term.lock().clone()
    }

    fn check(&self) -> Result<()> {
        ensure!(self.panics.get() == 0, "a task has panicked; the log says where");
        ensure!(self.last_progress.lock().elapsed() < STALL_LIMIT, "no task has run for {STALL_LIMIT:?}");
        self.term().map_or(Ok(()), |term| term.checks.lock().iter().try_for_each(|check| check()))
    }

    fn is_ready(&self) -> bool {
        self.policies.is_ready() && self.has_started().unwrap_or(true)
    }

    /// None on a standby.
    fn has_started(&self) -> Option<bool> {
        self.term().map(|term| term.starting_jobs.is_empty())
    }

    fn metrics(&self) -> Result<impl IntoResponse + use<>, StatusCode> {
        let mut body = String::new();
        let encoded = match self.term() {
            Some(term) => prometheus_text::encode(&mut body, &term.registry.lock()),
            None => prometheus_text::encode(&mut body, &self.registry(false)),
        };
        encoded
            .map(|()| ([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], body))
            .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    }

    fn registry(&self, leads: bool) -> Registry {
        let mut registry = Registry::with_prefix(PREFIX);
        registry.register("leader", "1 on the active replica, 0 on a standby", ConstGauge::new(i64::from(leads)));
        registry.register("panics", "Tasks that panicked; one fails the health check", self.panics.clone());
        self.policies.register_metrics(&mut registry);
        registry
    }
}

fn unhealthy(error: anyhow::Error) -> (StatusCode, String) {
    (StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}"))
}

fn reply(holds: bool) -> (StatusCode, &'static str) {
    if holds { (StatusCode::OK, "ok") } else { (StatusCode::SERVICE_UNAVAILABLE, "no") }
}

impl LeaderTerm {
    pub fn job(&self) -> Starting {
        self.term.starting_jobs.token()
    }

    pub fn add_health_check(&self, check: impl Fn() -> Result<()> + Send + 'static) {
        self.term.checks.lock().push(Box::new(check));
    }

    pub fn register_metrics<T>(&self, register: impl FnOnce(&mut Registry) -> T) -> T {
        register(&mut self.term.registry.lock())
    }
}

impl Drop for LeaderTerm {
    fn drop(&mut self) {
        *self.health.term.lock() = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn health() -> Health {
        Health::new(PolicyService::new(&Default::default(), Default::default()))
    }

    #[tokio::test]
    async fn a_panic_in_any_task_fails_the_check() {
        let health = health();
        health.fail_on_panics();
        assert!(tokio::spawn(async { panic!("on purpose") }).await.is_err());
        assert!(health.check().unwrap_err().to_string().contains("panicked"));
    }

    #[tokio::test(start_paused = true)]
    async fn work_that_stands_still_fails_the_check() {
        let health = health();
        let _ = tokio::time::timeout(2 * STALL_LIMIT, health.show_progress()).await;
        health.check().unwrap();
        sleep(STALL_LIMIT).await;
        assert!(health.check().unwrap_err().to_string().contains("no task has run"));
    }
}
