//! Elections on virtual time.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::body::Body;
use futures::StreamExt;
use http::{Request, Response};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::PostParams;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;

use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// An API server that holds one Lease, and counts its versions.
#[derive(Clone, Default)]
struct Server(watch::Sender<(u64, Option<Value>)>);

/// The faults on one replica's way to the server.
#[derive(Default)]
struct Faults {
    hangs: AtomicBool,
    loses_next_write_reply: AtomicBool,
}

impl Server {
    fn client(&self, faults: Arc<Faults>) -> Client {
        let server = self.clone();
        let service = tower::service_fn(move |request: Request<kube::client::Body>| {
            let (server, faults) = (server.clone(), faults.clone());
            async move {
                if faults.hangs.load(Relaxed) {
                    std::future::pending::<()>().await;
                }
                let is_write = request.method() != "GET";
                let (code, body) = server.answer(request).await;
                if is_write && faults.loses_next_write_reply.swap(false, Relaxed) {
                    return Err(BoxError::from("connection reset"));
                }
                Ok(Response::builder().status(code).body(body)?)
            }
        });
        Client::new(service, "default")
    }

    async fn answer(&self, request: Request<kube::client::Body>) -> (u16, Body) {
        let (head, body) = request.into_parts();
        let body = body.collect_bytes().await.unwrap();
        let (version, stored) = self.0.borrow().clone();
        let reply = |code, value: Value| (code, Body::from(value.to_string()));
        let failure = |code, reason| reply(code, json!({"status": "Failure", "code": code, "reason": reason}));
        if head.method != "GET" {
            let mut lease: Value = serde_json::from_slice(&body).unwrap();
            if lease["metadata"]["resourceVersion"] != stored.unwrap_or_default()["metadata"]["resourceVersion"] {
                return failure(409, "Conflict");
            }
            lease["metadata"]["resourceVersion"] = (version + 1).to_string().into();
            self.0.send_replace((version + 1, Some(lease.clone())));
            reply(200, lease)
        } else if head.uri.query().unwrap_or_default().contains("watch=true") {
            let gone = json!({"metadata": {"name": "solopod", "resourceVersion": "0"}});
            let events = WatchStream::new(self.0.subscribe()).map(move |(_, lease)| {
                let kind = if lease.is_some() { "MODIFIED" } else { "DELETED" };
                Ok::<_, BoxError>(format!("{}\n", json!({"type": kind, "object": lease.unwrap_or(gone.clone())})))
            });
            (200, Body::from_stream(events))
        } else if head.uri.path().ends_with("leases") {
            reply(200, json!({"metadata": {"resourceVersion": version.to_string()}, "items": Vec::from_iter(stored)}))
        } else {
            stored.map_or_else(|| failure(404, "NotFound"), |lease| reply(200, lease))
        }
    }

    /// Each replica's wall clock is far from the others'.
    fn replica(&self, identity: &str) -> (LeaderElection, Arc<Faults>) {
        let faults = Arc::new(Faults::default());
        let clock = Clock::starting_at(Timestamp::from_second(i64::from(identity.as_bytes()[0]) * 86_400).unwrap());
        let election = LeaderElection::new(self.client(faults.clone()), "default", identity, Default::default(), clock);
        (election.unwrap(), faults)
    }

    /// A leader, its faults, and a standby that has been waiting for a minute.
    async fn pair(&self) -> (Term, Arc<Faults>, tokio::task::JoinHandle<Term>) {
        let ((a, faults), (b, _)) = (self.replica("a"), self.replica("b"));
        let term = a.acquire().await;
        let standby = tokio::spawn(async move { b.acquire().await });
        sleep(SECOND * 61).await;
        assert!(term.fence().is_held() && !standby.is_finished());
        (term, faults, standby)
    }
}

#[tokio::test(start_paused = true)]
async fn a_release_hands_over_at_once() {
    let (term, _, standby) = Server::default().pair().await;
    let (fence, start) = (term.fence(), Instant::now());
    term.release().await;
    assert!(standby.await.unwrap().fence().is_held() && !fence.is_held());
    assert!(start.elapsed() < SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_cut_off_leader_stops_before_the_standby_starts() {
    let (term, faults, standby) = Server::default().pair().await;
    let start = Instant::now();
    faults.hangs.store(true, Relaxed);
    term.lost().await;
    assert_eq!((start.elapsed().as_secs(), standby.is_finished()), (11, false));
    let _next = standby.await.unwrap();
    assert_eq!(start.elapsed().as_secs(), 14);
}

#[tokio::test(start_paused = true)]
async fn a_term_outlasts_an_outage_a_lost_reply_and_a_deleted_lease() {
    let server = Server::default();
    let (term, faults, standby) = server.pair().await;
    faults.hangs.store(true, Relaxed);
    sleep(SECOND * 7).await;
    faults.hangs.store(false, Relaxed);
    sleep(SECOND * 30).await;
    faults.loses_next_write_reply.store(true, Relaxed);
    sleep(SECOND * 30).await;
    server.0.send_modify(|(_, lease)| *lease = None);
    sleep(SECOND * 30).await;
    assert!(term.fence().is_held() && !standby.is_finished());
}

#[tokio::test(start_paused = true)]
async fn a_restarted_replica_resumes_at_once_and_its_old_term_cannot_release_the_new() {
    let server = Server::default();
    let (old, _, standby) = server.pair().await;
    let start = Instant::now();
    let new = server.replica("a").0.acquire().await;
    assert!(start.elapsed() < SECOND);
    old.lost().await;
    assert!(start.elapsed() <= SECOND * 2);
    old.release().await;
    sleep(SECOND * 30).await;
    assert!(new.fence().is_held() && !standby.is_finished());
}

#[tokio::test(start_paused = true)]
async fn only_a_replica_that_renews_counts_as_the_leader() {
    let server = Server::default();
    let (observer, _) = server.replica("z");
    assert_eq!(observer.current_leader().await.unwrap(), None);
    let term = server.replica("a").0.acquire().await;
    assert_eq!(observer.current_leader().await.unwrap().as_deref(), Some("a"));
    drop(term);
    assert_eq!(observer.current_leader().await.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn a_fence_lapses_with_no_help_and_then_stops_writes_for_good() {
    let server = Server::default();
    let fence = Fence::until(Instant::now() + SECOND);
    let leases = Api::<Lease>::default_namespaced(fence.guard(server.client(Arc::default())));
    let lease = leases.create(&PostParams::default(), &Lease::default()).await.unwrap();
    tokio::time::advance(SECOND).await;
    fence.extend(Instant::now() + SECOND);
    assert!(!fence.is_held());
    let error = leases.replace("solopod", &PostParams::default(), &lease).await.unwrap_err();
    assert!(error_chain(&error).contains("no longer the leader"), "{error}");
    assert_eq!(leases.get("solopod").await.unwrap(), lease);
}

#[test]
fn unsafe_timings_are_refused() {
    let refusal = |settings| serde_json::from_value::<LeaderSettings>(settings).unwrap().validate().unwrap_err().0;
    assert!(refusal(json!({"renewDeadline": "15s"})).starts_with("renewDeadline"));
    assert!(refusal(json!({"renewPeriod": "7s"})).starts_with("renewPeriod"));
    assert!(refusal(json!({"renewPeriod": "0s"})).starts_with("renewPeriod"));
}
