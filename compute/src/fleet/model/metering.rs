//! Keeps the ledger in step with the instances and hosts, and says what pods and namespaces cost.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use provider_core::cloud::CloudError;
use provider_core::pod::{Cause, has_succeeded};
use provider_core::{ImageId, InstanceId, PodUid, SnapshotId};

use super::effects::Effect;
use super::instances::ManagedInstance;
use super::offerings::{Unavailable, zone_of};
use super::planner::Demand;
use super::state::Model;
use crate::class::{GroupKey, InstanceClassSpec, LaunchSpec, USUAL_ROOT_GIB, annotations};
use crate::cost::{Disk, Dollars, Ending, ListPrices, Record, RecordedPod, SpotPrices, Usage};
use crate::ec2::{Instance, InstanceState, Snapshot, VISIBLE_WITHIN};
use crate::fleet::metrics::Source;
use crate::tags::{self, OwnerTags};

const AVOID_INTERRUPTED_FOR: Duration = Duration::from_mins(15);

/// What a pod is told of its instance.
#[derive(Default)]
pub struct Terms {
    pub annotations: BTreeMap<String, String>,
    pub max_lifetime: Option<Duration>,
    pub keeps_failed: bool,
}

/// Where an instance is, and what its class says now.
pub struct InstanceContext {
    pub zone: String,
    pub class: String,
    pub spec: Arc<InstanceClassSpec>,
}

impl Model {
    pub fn list_prices_read(&mut self, result: Result<ListPrices, CloudError>) {
        self.price_error = result.as_ref().err().map(|error| Cause::new("PriceUnknown", error.to_string()));
        if let Ok(list) = result {
            self.prices.list = list;
            self.prices_changed();
        }
    }

    pub fn spot_prices_read(&mut self, spot: SpotPrices) {
        self.prices.spot = spot;
        self.prices_changed();
    }

    fn prices_changed(&mut self) {
        self.instances.mark_all_changed();
        self.meter_hosts();
        self.price_unpriced();
        self.effects.push(Effect::WakeAllPods);
    }

    pub(super) fn price_unpriced(&mut self) {
        for id in self.ledger.unpriced().map(|record| record.id.clone()).collect::<Vec<_>>() {
            self.edit_record(&id, |_| {});
        }
    }

    /// The change may be to what its rates go by.
    fn edit_record(&mut self, id: &str, change: impl FnOnce(&mut Record)) {
        self.ledger.edit(id, |record| {
            change(record);
            record.set_rates(self.prices.rates(record), self.wall_time);
        });
    }

    pub fn image_described(&mut self, image: &ImageId, root_gib: u32) {
        self.image_sizes.insert(image.clone(), root_gib);
    }

    pub(super) fn disk_of(&self, launch_spec: &LaunchSpec) -> Disk {
        launch_spec.disk(self.image_sizes.get(&launch_spec.image).copied().unwrap_or(USUAL_ROOT_GIB))
    }

    /// Follows every transition.
    pub(super) fn meter_changes(&mut self) {
        let mut has_hosted = false;
        for id in self.instances.take_changed() {
            match self.instances.get(&id) {
                Some(instance) => has_hosted |= instance.observed.host.is_some(),
                None => has_hosted = true,
            }
            self.meter(&id, None);
        }
        if has_hosted {
            self.meter_hosts();
        }
        self.effects.extend(self.ledger.take_unlogged().into_iter().map(|record| Effect::PodEnded(record.into())));
        self.effects.extend(self.ledger.has_unwritten().then_some(Effect::WriteRecords));
    }

    /// `disk` is known for an instance that was just launched.
    pub(super) fn meter(&mut self, id: &InstanceId, disk: Option<Disk>) {
        let Some(instance @ ManagedInstance { observed, owner, .. }) = self.instances.get(id) else { return };
        let (observed, pod) = (observed.clone(), instance.pod().map(|pod| RecordedPod::of(pod)));
        self.open_record(&observed, &owner.clone(), disk);
        self.ledger.edit(id.as_str(), |record| record.pod = pod.or(record.pod.take()));
        self.meter_seen(&observed);
    }

    pub(super) fn open_record(&mut self, seen: &Instance, owner: &OwnerTags, disk: Option<Disk>) {
        let (id, now, zone) = (seen.id.as_str(), self.wall_time, self.zone(seen).to_owned());
        let of_class = || Some(self.disk_of(self.catalog.resolved(&owner.class, &owner.node).ok()?.launch_spec()));
        let disk = disk.or_else(|| self.ledger.get(id)?.disk.clone()).or_else(of_class);
        let started_at = seen.launched_at.map_or(now, |time| time.min(now));
        self.ledger.open(id, || Record { pod: pod_in_tags(seen), ..Record::new(id, started_at) });
        self.edit_record(id, |record| {
            let usage = record.usage.get_or_insert_with(|| Usage::new(seen.host.is_some()));
            if record.disk != disk {
                usage.forget_rates();
            }
            (record.class, record.disk) = (owner.class.clone(), disk);
            (record.instance_type, record.market) = (seen.instance_type.clone(), seen.market);
            if !zone.is_empty() {
                record.zone = zone;
            }
        });
    }

    /// Goes by EC2's times, as it may tell of a start, a stop or an end long after it.
    pub(super) fn meter_seen(&mut self, seen: &Instance) {
        let (id, now) = (seen.id.as_str(), self.wall_time);
        let changed_at = seen.ended_at.map_or(now, |time| time.min(now));
        let stopped_at = Some(changed_at).filter(|_| !is_up(seen) && !seen.state.is_final());
        let mut ended_at = changed_at;
        self.ledger.edit(id, |record| {
            let launched_at = seen.launched_at.unwrap_or(record.started_at);
            record.edit_usage(|usage| usage.observe(launched_at, stopped_at));
            // Today's rates say nothing of one that ended a while ago with others.
            record.set_rates(self.prices.rates(record).filter(|_| record.lacks_price()), now);
            // That time is of its stop, and its disk has lasted longer.
            if record.usage.as_ref().and_then(Usage::stopped_since) == Some(changed_at) {
                ended_at = now;
            }
        });
        if seen.state.is_final() {
            self.ledger.end(id, ended_at, now);
            self.ledger.confirm(id);
        }
    }

    pub(super) fn meter_start(&mut self, id: &InstanceId) {
        self.ledger.edit(id.as_str(), |record| record.edit_usage(|usage| usage.start(self.wall_time)));
    }

    /// A host pays what the prices of its instances leave of its own.
    pub(super) fn meter_hosts(&mut self) {
        let now = self.wall_time;
        for (host, class) in self.hosts.listed() {
            let Some(class) = class else {
                self.ledger.end(host.id.as_str(), now, now);
                continue;
            };
            let hosted = self.instances.iter().filter(|it| it.observed.host.as_ref() == Some(&host.id));
            let paid: Dollars = hosted.filter_map(|it| self.price(&it.observed)).sum();
            let hourly = self.prices.host(&host.kind).map(|price| price - paid);
            self.ledger.open(host.id.as_str(), || Record {
                class: class.clone(),
                instance_type: host.kind.clone(),
                zone: host.zone.clone(),
                ..Record::new(&host.id, host.allocated_at.map_or(now, |time| time.min(now)))
            });
            self.ledger.edit(host.id.as_str(), |record| record.set_price(hourly, now));
        }
    }

    /// After a listing. One that is not in it has been released.
    pub(super) fn end_unlisted_hosts(&mut self) {
        let listed: BTreeSet<_> = self.hosts.listed().map(|(host, _)| host.id.as_str()).collect();
        let is_old = |record: &Record| self.wall_time.duration_since(record.started_at).unsigned_abs() > VISIBLE_WITHIN;
        let gone = self.ledger.open_records().filter(|it| it.is_host() && is_old(it) && !listed.contains(&*it.id));
        for id in gone.map(|record| record.id.clone()).collect::<Vec<_>>() {
            self.ledger.end(&id, self.wall_time, self.wall_time);
        }
    }

    /// One that is no longer listed has been deleted by someone else.
    pub fn snapshots_listed(&mut self, listed: &[Snapshot], deleted: &[SnapshotId]) {
        let now = self.wall_time;
        for snapshot @ Snapshot { id, tags, started_at, .. } in listed {
            let tag = |key| tags.get(key).cloned().unwrap_or_default();
            let (class, cache_of) = (tag(tags::CLASS), Some(tag(tags::POD_NAMESPACE)));
            self.ledger.open(id.as_str(), || Record { class, cache_of, ..Record::new(id, now.min(*started_at)) });
            self.ledger.edit(id.as_str(), |record| record.set_price(self.prices.snapshot(snapshot), now));
        }
        let listed: BTreeSet<_> =
            listed.iter().filter(|it| !deleted.contains(&it.id)).map(|it| it.id.as_str()).collect();
        let gone = self.ledger.open_records().filter(|it| it.cache_of.is_some() && !listed.contains(&*it.id));
        for id in gone.map(|record| record.id.clone()).collect::<Vec<_>>() {
            self.ledger.end(&id, now, now);
        }
    }

    fn zone<'a>(&'a self, instance: &'a Instance) -> &'a str {
        let of_subnet = || instance.subnet.as_ref().map(|subnet| zone_of(&self.catalog.zones, subnet));
        instance.zone.as_deref().or_else(of_subnet).unwrap_or_default()
    }

    /// Without its disk.
    fn price(&self, instance: &Instance) -> Option<Dollars> {
        self.prices.billed(&instance.instance_type, instance.market, self.zone(instance)).filter(|_| is_up(instance))
    }

    /// What it has cost until now is the pool's, unless it was launched or started for the pod.
    pub(super) fn meter_claim(&mut self, id: &InstanceId, source: Source, cache_gib: u32) {
        let now = self.wall_time;
        self.edit_record(id.as_str(), |record| {
            record.cache_gib = cache_gib;
            record.set_claim(match source {
                Source::Running => Some(now),
                Source::Stopped => record.running_since,
                Source::Cold => None,
            });
        });
    }

    pub(super) fn spent(&self, demands: &[Demand], with_kept: bool) -> BTreeMap<(String, String), Option<Dollars>> {
        let budgets = demands
            .iter()
            .filter_map(|it| Some((it.requirements.class(), &it.requirements.budget.as_ref()?.namespace)));
        let spent_by = |(class, namespace): (&str, &String)| {
            let record = |it: &ManagedInstance| self.ledger.get(it.observed.id.as_str());
            // Until it is known whose an instance is, it counts for all.
            let is_theirs = |it: &&ManagedInstance| {
                let known = it.namespace.as_ref().or_else(|| Some(&record(it)?.pod.as_ref()?.namespace));
                (with_kept || !it.is_kept())
                    && it.owner.class == class
                    && known.map_or(it.claim().is_some(), |own| own == namespace)
            };
            let price = |it: &ManagedInstance| {
                let estimate = || self.prices.instance(&it.observed.instance_type, it.observed.market, "");
                record(it)?.hourly.or_else(estimate)
            };
            let sum: Option<Dollars> = self.instances.iter().filter(is_theirs).map(price).sum();
            ((class.to_owned(), namespace.clone()), sum.filter(|_| !self.restart.misses_instance_of(class)))
        };
        BTreeSet::from_iter(budgets).into_iter().map(spent_by).collect()
    }

    pub fn terms(&self, id: &InstanceId) -> Terms {
        let Some(record) = self.ledger.get(id.as_str()) else { return Terms::default() };
        let offering = format!("{} {} in {}", record.market, record.instance_type, record.zone);
        let price = record.hourly.map(|price| (annotations::HOURLY_PRICE.to_owned(), price.to_string()));
        let spec = self.catalog.classes.get(&record.class).and_then(|class| class.spec.as_ref().ok());
        Terms {
            annotations: [(annotations::OFFERING.to_owned(), offering)].into_iter().chain(price).collect(),
            max_lifetime: spec.and_then(|spec| Some(spec.max_lifetime?.0)),
            keeps_failed: spec.is_some_and(|spec| spec.keep_failed_for.is_some_and(|time| !time.0.is_zero())),
        }
    }

    pub fn has_catalog(&self) -> bool {
        self.catalog.has_classes && self.catalog.types.is_some()
    }

    pub fn context_of(&self, id: &InstanceId) -> Option<InstanceContext> {
        let ManagedInstance { observed, owner, .. } = self.instances.get(id)?;
        let spec = self.catalog.classes.get(&owner.class)?.spec.clone().ok()?;
        Some(InstanceContext { zone: self.zone(observed).into(), class: owner.class.clone(), spec })
    }

    pub fn has_class_with_cache(&self) -> bool {
        self.catalog.classes.values().flat_map(|class| &class.spec).any(|spec| spec.cache.is_some())
    }

    /// EC2 has taken a Spot instance back, or is about to.
    pub fn spot_interrupted(&mut self, id: &InstanceId) {
        let is_news = |it: &mut ManagedInstance| !std::mem::replace(&mut it.is_interrupted, true);
        let Some(offering) = self.instances.get(id).and_then(ManagedInstance::spot_offering) else { return };
        if self.instances.edit(id, is_news) == Some(true) {
            let zone = zone_of(&self.catalog.zones, &offering.subnet);
            let message =
                format!("EC2 has interrupted the Spot instance {id}, of {} in {zone}", offering.instance_type);
            let key = Unavailable::interrupted(&offering, zone);
            self.mark_unavailable(key, AVOID_INTERRUPTED_FOR, Cause::new("SpotInterruption", message));
            self.effects.extend(self.instances.get(id).map(|it| Effect::Interrupted(it.owner.class.clone())));
        }
    }

    /// `instance` is `None` for a pod that never had one.
    pub fn pod_ended(&mut self, pod: &Pod, instance: Option<&InstanceId>, ending: Ending) {
        let (now, recorded) = (self.wall_time, RecordedPod::of(pod));
        instance.into_iter().for_each(|id| self.leave_group(id));
        if let (Ok(Some(key)), Ok(uid), true) = (GroupKey::of(pod), PodUid::of(pod), has_succeeded(pod)) {
            self.groups.member_succeeded(key, uid, self.now);
        }
        let id = instance.map_or(recorded.uid.clone(), ToString::to_string);
        if instance.is_none() {
            let class = self.catalog.class_of(pod).chars().take(253).collect();
            self.ledger.open(&id, || Record { class, pod: Some(recorded), ..Record::new(&id, now) });
            self.ledger.end(&id, now, now);
        } else if self.ledger.get(&id).is_some_and(|it| it.pod.as_ref().is_some_and(|own| own.uid != recorded.uid)) {
            return;
        }
        self.ledger.set_ending(&id, ending, now);
    }

    /// By class and namespace. That of pools and hosts is empty.
    pub(super) fn hourly_costs(&self) -> BTreeMap<(&str, &str), Dollars> {
        let mut all = BTreeMap::<_, Dollars>::new();
        for record in self.ledger.open_records() {
            let namespace = record.pod.as_ref().map(|pod| &pod.namespace).or(record.cache_of.as_ref());
            let sum = all.entry((&*record.class, namespace.map_or("", String::as_str))).or_default();
            *sum = *sum + record.present_price();
        }
        all
    }
}

fn is_up(instance: &Instance) -> bool {
    matches!(instance.state, InstanceState::Pending | InstanceState::Running)
}

fn pod_in_tags(instance: &Instance) -> Option<RecordedPod> {
    let [uid, namespace, name] =
        [tags::POD_UID, tags::POD_NAMESPACE, tags::POD_NAME].map(|key| instance.tags.get(key).cloned());
    Some(RecordedPod { uid: uid?, namespace: namespace?, name: name?, ..RecordedPod::default() })
}
