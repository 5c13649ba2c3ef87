//! The dedicated hosts that are ours, or nobody's.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use provider_core::HostId;
use tokio::time::Instant;

use super::planner::{Allocation, KnownHost, Launch};
use crate::client_token::ClientToken;
use crate::ec2::{Host, HostState, VISIBLE_WITHIN};
use crate::ownership::Ownership;
use crate::settings::FleetSettings;
use crate::tags;

/// EC2 announces no change of a host, so it is listed this often while something waits for one.
const POLL: Duration = Duration::from_secs(15);
/// AWS refuses to release a Mac host sooner. The extra minute is for clocks that differ.
const MAC_MINIMUM: Duration = Duration::from_mins(24 * 60 + 1);
pub const SET_UP: Duration = Duration::from_mins(10);

struct ListedHost {
    host: Host,
    /// The class that we allocated it for.
    class: Option<String>,
    /// When we last changed it ourselves.
    changed_at: Option<Instant>,
}

#[derive(Default)]
pub struct Hosts {
    known: BTreeMap<HostId, ListedHost>,
    /// By client token.
    pub allocations: BTreeMap<String, Allocation>,
    listed_at: Option<Instant>,
    asked_at: Option<Instant>,
    is_listing: bool,
    /// An installation that uses no hosts need not be allowed to list them.
    is_denied: bool,
}

impl Hosts {
    pub fn snapshot(&self, now: Timestamp) -> Vec<KnownHost> {
        let view = |ListedHost { host, class, .. }: &ListedHost| {
            let age = |time| Duration::try_from(now.duration_since(time)).unwrap_or_default();
            let age = host.allocated_at.filter(|_| class.is_some()).map(age);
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

    /// Each with the class that we allocated it for.
    pub fn listed(&self) -> impl Iterator<Item = (&Host, &Option<String>)> {
        self.known.values().map(|known| (&known.host, &known.class))
    }

    pub fn are_fresh(&self, now: Instant) -> bool {
        self.listed_at.is_some_and(|time| now < time + POLL * 2)
    }

    /// When to list them next.
    pub fn listing_due(&self, is_wanted: bool, interval: Duration, now: Instant) -> Option<Instant> {
        let pause = if is_wanted { POLL } else { interval };
        let is_needed = !self.is_listing && (is_wanted || !self.is_denied);
        is_needed.then(|| self.asked_at.map_or(now, |time| time + pause))
    }

    pub fn begin_listing(&mut self, now: Instant) {
        (self.is_listing, self.asked_at) = (true, Some(now));
    }

    pub fn end_listing(&mut self, is_denied: bool) {
        (self.is_listing, self.is_denied) = (false, is_denied);
    }

    /// What we have changed since the listing `began` stays as we know it.
    pub fn replace(&mut self, listed: Vec<Host>, settings: &FleetSettings, began: Instant, now: Instant) {
        self.listed_at = Some(now);
        let mut old = std::mem::take(&mut self.known);
        for host in listed {
            let class = Ownership::of(&host.tags, &host.client_token, settings).ours().map(|owner| owner.class);
            let is_allocated =
                host.tags.contains_key(tags::CLUSTER) || ClientToken::parse(&host.client_token).is_some();
            if class.is_some() || !is_allocated {
                let newer = old.remove(&host.id).filter(|it| it.changed_at.is_some_and(|time| time >= began));
                self.known.insert(host.id.clone(), newer.unwrap_or(ListedHost { host, class, changed_at: None }));
            }
        }
        old.retain(|_, it| it.changed_at.is_some_and(|time| now < time + VISIBLE_WITHIN));
        self.known.extend(old);
    }

    pub fn add(&mut self, host: Host, class: Option<String>, now: Instant) {
        self.known.entry(host.id.clone()).or_insert(ListedHost { host, class, changed_at: Some(now) });
    }

    pub fn occupy(&mut self, launch: &Launch, count: u32, now: Instant) {
        if let Some(known) = launch.host.as_ref().and_then(|id| self.known.get_mut(id)) {
            known.host.occupy(&launch.offering.instance_type, count);
            known.changed_at = Some(now);
        }
    }

    /// It stays known for a while, or a listing from just before would bring it back.
    pub fn mark_released(&mut self, id: &HostId, now: Instant) {
        if let Some(known) = self.known.get_mut(id) {
            (known.host.state, known.class, known.changed_at) = (HostState::Impaired, None, Some(now));
        }
    }
}
