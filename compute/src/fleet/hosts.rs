//! Lists, allocates and releases dedicated hosts.

use std::collections::BTreeMap;
use std::time::Duration;

use provider_core::cloud::ErrorClass;
use provider_core::pod::Cause;
use provider_core::{Clock, HostId};
use tokio::time::Instant;

use super::client_token::ClientToken;
use super::cloud::VISIBLE_WITHIN;
use super::ownership::Ownership;
use super::plan::{Allocation, KnownHost, Launch};
use super::shortages::{REFUSED_FOR, SOLD_OUT_FOR, Shortage, Shortages, explain};
use super::{Shared, patience, tags};
use crate::ec2::{Host, HostRequest, HostState, action};

/// EC2 announces no change of a host, so it is listed this often while something waits for one.
const POLL: Duration = Duration::from_secs(15);
/// AWS refuses to release a Mac host sooner. The extra minute is for clocks that differ.
const MAC_MINIMUM: Duration = Duration::from_mins(24 * 60 + 1);
const SET_UP: Duration = Duration::from_mins(10);

struct Entry {
    host: Host,
    /// The class that we allocated it for.
    class: Option<String>,
    /// When we last changed it ourselves.
    changed_at: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Hosts {
    known: BTreeMap<HostId, Entry>,
    /// By client token.
    pub allocations: BTreeMap<String, Allocation>,
    listed_at: Option<Instant>,
    asked_at: Option<Instant>,
    is_listing: bool,
    /// An installation that uses no hosts need not be allowed to list them.
    is_denied: bool,
}

impl Hosts {
    pub fn snapshot(&self, clock: &Clock) -> Vec<KnownHost> {
        let view = |Entry { host, class, .. }: &Entry| {
            let age = host.allocated_at.filter(|_| class.is_some()).map(|time| clock.since(time));
            let minimum = if host.kind.starts_with("mac") { MAC_MINIMUM } else { SET_UP };
            KnownHost {
                host: host.clone(),
                class: class.clone(),
                is_new: age.is_some_and(|age| age < SET_UP),
                may_release: age.is_some_and(|age| age >= minimum),
            }
        };
        self.known.values().map(view).collect()
    }

    pub fn are_fresh(&self) -> bool {
        self.listed_at.is_some_and(|time| time.elapsed() < POLL * 2)
    }

    /// When to list them next.
    pub fn listing_due(&self, is_wanted: bool, interval: Duration) -> Option<Instant> {
        let pause = if is_wanted { POLL } else { interval };
        let is_needed = !self.is_listing && (is_wanted || !self.is_denied);
        is_needed.then(|| self.asked_at.map_or_else(Instant::now, |time| time + pause))
    }

    pub fn begin_listing(&mut self) {
        (self.is_listing, self.asked_at) = (true, Some(Instant::now()));
    }

    pub fn occupy(&mut self, launch: &Launch, count: u32) {
        if let Some(entry) = launch.host.as_ref().and_then(|id| self.known.get_mut(id)) {
            entry.host.occupy(&launch.offer.instance_type, count);
            entry.changed_at = Some(Instant::now());
        }
    }
}

/// Keeps the planner off a host during its release, and for a while if that fails.
pub(super) fn set_aside(shortages: &mut Shortages, id: &HostId) {
    let cause = Cause::new("HostReleased", format!("releasing dedicated host {id}, which is idle"));
    shortages.add(Shortage::Host(id.clone()), SET_UP, cause);
}

impl Shared {
    pub async fn list_hosts(&self) {
        let began = Instant::now();
        let result = self.cloud.hosts().await;
        self.update(|state| {
            let hosts = &mut state.hosts;
            hosts.is_listing = false;
            hosts.is_denied = result.as_ref().is_err_and(|error| error.class == ErrorClass::Denied);
            let listed = match result {
                Ok(listed) => listed,
                Err(error) => return state.shortages.add(Shortage::HostListing, REFUSED_FOR, explain(&error)),
            };
            state.shortages.remove(&Shortage::HostListing);
            hosts.listed_at = Some(Instant::now());
            let mut old = std::mem::take(&mut hosts.known);
            for host in listed {
                let marks = Ownership::of(&host.tags, &host.client_token, &self.settings).marks();
                let (id, class) = (host.id.clone(), marks.map(|marks| marks.class));
                let is_allocated =
                    host.tags.contains_key(tags::CLUSTER) || ClientToken::parse(&host.client_token).is_some();
                if class.is_some() || !is_allocated {
                    let newer = old.remove(&id).filter(|entry| entry.changed_at.is_some_and(|time| time >= began));
                    hosts.known.insert(id, newer.unwrap_or(Entry { host, class, changed_at: None }));
                }
            }
            old.retain(|_, entry| entry.changed_at.is_some_and(|time| time.elapsed() < VISIBLE_WITHIN));
            hosts.known.extend(old);
        });
    }

    pub async fn allocate_host(&self, client_token: String, allocation: Allocation) {
        let (marks, Allocation { template, instance_type, zone }) = (allocation.marks(), allocation);
        let mut tags = template.tags.clone();
        tags.extend(marks.write(&self.settings));
        let class = marks.class;
        let request = HostRequest { client_token, instance_type, zone, tags };
        let mut backoff = patience();
        let result = loop {
            match self.cloud.gate.call(action::ALLOCATE_HOSTS, || self.cloud.ec2.allocate_host(&request)).await {
                Err(error) if error.class.is_transient() => backoff.wait().await,
                result => break result,
            }
        };
        let HostRequest { client_token, instance_type, zone, tags } = request;
        self.update(|state| {
            state.hosts.allocations.remove(&client_token);
            match result {
                Ok(id) => {
                    tracing::info!(host = %id, class, "allocated a dedicated host");
                    let allocated_at = Some(self.clock.now());
                    let host = Host { allocated_at, tags, ..Host::new(id.clone(), &instance_type, &zone) };
                    let entry = Entry { host, class: Some(class), changed_at: Some(Instant::now()) };
                    state.hosts.known.entry(id).or_insert(entry);
                }
                Err(error) => {
                    state.shortages.add(Shortage::HostsSoldOut(instance_type, zone), SOLD_OUT_FOR, explain(&error));
                }
            }
        });
    }

    pub async fn release_host(&self, id: HostId) {
        match self.cloud.release_host(&id).await {
            Err(error) => tracing::warn!(host = %id, "{}", explain(&error).message),
            // It stays known for a while, or a listing from just before would bring it back.
            Ok(()) => self.update(|state| {
                if let Some(entry) = state.hosts.known.get_mut(&id) {
                    (entry.host.state, entry.class, entry.changed_at) =
                        (HostState::Impaired, None, Some(Instant::now()));
                }
            }),
        }
    }
}
