//! Remembers what has just failed, so that it is not tried again at once.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use provider_core::cloud::{Backoff, CloudError, ErrorClass};
use provider_core::pod::Cause;
use provider_core::{HostId, HumanDuration, InstanceId, SubnetId};
use tokio::time::Instant;

use super::plan::Offer;
use crate::class::Template;
use crate::ec2::{CapacityType, action};

pub(super) const SOLD_OUT_FOR: Duration = Duration::from_mins(3);
pub(super) const REFUSED_FOR: Duration = Duration::from_mins(1);

/// The pause before a refused shape's next offer, which leaves other classes their share of the launch calls.
const AFTER_REFUSAL: Duration = Duration::from_secs(1);

/// The pauses between tries of a shape that does not boot.
const BOOT_PAUSES: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_mins(5));
const MAX_BOOT_FAILURES: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Shortage {
    SoldOut {
        instance_type: String,
        zone: String,
        market: CapacityType,
    },
    Subnet(SubnetId),
    /// A quota, a permission or a wrong parameter.
    Refused {
        class: String,
        shape: String,
        instance_type: String,
        market: CapacityType,
        /// Without one, the refusal holds in every subnet and for larger types too.
        subnet: Option<SubnetId>,
    },
    Host(HostId),
    /// No host of this type can be allocated in this zone.
    HostsSoldOut(String, String),
    HostListing,
}

impl Shortage {
    pub fn sold_out(offer: &Offer, zone: &str) -> Self {
        Self::SoldOut { instance_type: offer.instance_type.clone(), zone: zone.into(), market: offer.market }
    }

    pub fn refused(template: &Template, instance_type: &str, market: CapacityType, subnet: Option<&SubnetId>) -> Self {
        let (class, shape) = (template.marks.class.clone(), template.shape().into());
        Self::Refused { class, shape, instance_type: instance_type.into(), market, subnet: subnet.cloned() }
    }
}

/// A shape whose last instances did not boot.
#[derive(Clone, Debug)]
pub(super) struct BootFailure {
    pub cause: Cause,
    class: String,
    pauses: Backoff,
    /// The agent answered but took no pod, so only a claim shows that the shape is sound.
    is_at_claim: bool,
    last: Instant,
    next_try: Instant,
    /// Failed instances that EC2 has not yet agreed to terminate.
    ending: BTreeSet<InstanceId>,
}

impl BootFailure {
    pub fn allows_try(&self, now: Instant) -> bool {
        self.next_try <= now && self.ending.is_empty()
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Shortages {
    current: BTreeMap<Shortage, (Instant, Cause)>,
    boots: BTreeMap<String, BootFailure>,
    /// When each shape that was just refused may be launched again.
    paused: BTreeMap<String, Instant>,
}

impl Shortages {
    pub fn get(&self, shortage: &Shortage) -> Option<&Cause> {
        self.current.get(shortage).map(|(_, cause)| cause)
    }

    pub fn add(&mut self, shortage: Shortage, length: Duration, cause: Cause) {
        tracing::warn!(reason = cause.reason, "{}", cause.message);
        self.current.insert(shortage, (Instant::now() + length, cause));
    }

    pub fn add_sold_out(&mut self, offer: &Offer, zone: &str, detail: &str) {
        let Offer { instance_type, market, .. } = offer;
        let message = format!("EC2 has no {market} {instance_type} in {zone} ({detail})");
        self.add(Shortage::sold_out(offer, zone), SOLD_OUT_FOR, Cause::new("InsufficientCapacity", message));
    }

    /// Notes that one offer was refused. The shape's earlier refusals last as long, so that each offer gets its turn.
    pub fn add_refused(&mut self, template: &Template, offer: &Offer, cause: Cause) {
        self.add(
            Shortage::refused(template, &offer.instance_type, offer.market, Some(&offer.subnet)),
            REFUSED_FOR,
            cause,
        );
        self.paused.insert(template.shape().into(), Instant::now() + AFTER_REFUSAL);
        for (shortage, (until, _)) in &mut self.current {
            if matches!(shortage, Shortage::Refused { shape, .. } if shape == template.shape()) {
                *until = Instant::now() + REFUSED_FOR;
            }
        }
    }

    pub fn pauses(&self, shape: &str) -> bool {
        self.paused.contains_key(shape)
    }

    pub fn remove(&mut self, shortage: &Shortage) {
        self.current.remove(shortage);
    }

    pub fn expire(&mut self, now: Instant) {
        self.current.retain(|_, (until, _)| *until > now);
        self.paused.retain(|_, until| *until > now);
    }

    /// When something may be tried again.
    pub fn deadlines(&self) -> impl Iterator<Item = Instant> {
        let ends = self.current.values().map(|(until, _)| until).chain(self.paused.values()).copied();
        ends.chain(self.boots.values().map(|failure| failure.next_try))
    }

    /// Gives a class that was edited a new chance.
    pub fn pardon(&mut self, edited: &str) {
        self.current.retain(|shortage, _| !matches!(shortage, Shortage::Refused { class, .. } if class == edited));
        self.boots.retain(|_, failure| failure.class != edited);
    }

    pub fn boot_failure(&self, shape: &str) -> Option<&BootFailure> {
        self.boots.get(shape)
    }

    /// Instances that were launched together and fail together count as one round.
    pub fn boot_failed(&mut self, class: &str, shape: &str, id: &InstanceId, began: Instant, why: &str) {
        let now = Instant::now();
        let failure = self.boots.entry(shape.into()).or_insert_with(|| BootFailure {
            cause: Cause::new("InstanceBootFailed", ""),
            class: class.into(),
            pauses: BOOT_PAUSES,
            is_at_claim: false,
            last: began,
            next_try: now,
            ending: BTreeSet::new(),
        });
        failure.ending.insert(id.clone());
        if began < failure.last {
            return;
        }
        let pause = HumanDuration::from_secs(failure.pauses.step().as_secs());
        (failure.last, failure.next_try) = (now, now + pause.0);
        failure.cause.message = format!("instance {id} {why}. {}; the next try is in {pause}", boot_advice(class, why));
        tracing::warn!("{}", failure.cause.message);
        if self.boots.len() > MAX_BOOT_FAILURES {
            let oldest = self.boots.values().map(|failure| failure.last).min();
            self.boots.retain(|_, failure| Some(failure.last) != oldest);
        }
    }

    pub fn failed_at_claim(&mut self, shape: &str) {
        if let Some(failure) = self.boots.get_mut(shape) {
            failure.is_at_claim = true;
        }
    }

    pub fn booted(&mut self, shape: &str) {
        if self.boots.get(shape).is_some_and(|failure| !failure.is_at_claim) {
            self.boots.remove(shape);
        }
    }

    pub fn claimed(&mut self, shape: &str) {
        self.boots.remove(shape);
    }

    pub fn ended(&mut self, shape: &str, id: &InstanceId) {
        self.boots.get_mut(shape).map(|failure| failure.ending.remove(id));
    }
}

/// EC2 accepts a launch whose volumes' key it may not use, and then ends the instance with one of two reasons.
fn boot_advice(class: &str, why: &str) -> String {
    if why.contains("Client.InvalidKMSKey") || why.contains("Client.InternalError") {
        return "Check that the controller may use the KMS key of its volumes (`node-agent iam-policy --kms-key`)"
            .into();
    }
    format!(
        "Check the image, userData and bootTimeout of InstanceClass {class}, and that the agent's port can be reached"
    )
}

/// Says what a failed call means for the operator.
pub(super) fn explain(error: &CloudError) -> Cause {
    match error.class {
        ErrorClass::Quota => {
            let quota = match error.code.as_str() {
                "VcpuLimitExceeded" => "Running On-Demand instances (vCPUs)",
                "MaxSpotInstanceCountExceeded" => "Spot Instance Requests (vCPUs)",
                "InstanceLimitExceeded" => "Running instances",
                "HostLimitExceeded" => "Running Dedicated Hosts",
                "NetworkInterfaceLimitExceeded" => "Network interfaces per Region",
                "VolumeLimitExceeded" => "EBS storage",
                code => code,
            };
            Cause::new("QuotaExceeded", format!("the account's quota \"{quota}\" is used up. {error}"))
        }
        ErrorClass::Denied if error.code == "UnauthorizedOperation" => {
            let also =
                if error.action == action::RUN_INSTANCES { " (with ec2:CreateTags and iam:PassRole)" } else { "" };
            // What follows differs on every call, and only STS can read it.
            let detail = error.message.split("Encoded authorization failure message").next().unwrap_or_default();
            let message = format!("the controller's IAM role needs ec2:{}{also}. {}", error.action, detail.trim());
            Cause::new("PermissionDenied", message)
        }
        ErrorClass::Denied => Cause::new("PermissionDenied", error.to_string()),
        ErrorClass::NoCapacity => Cause::new("InsufficientCapacity", error.to_string()),
        ErrorClass::SubnetFull => Cause::new("SubnetFull", error.to_string()),
        ErrorClass::Throttled | ErrorClass::Unavailable => Cause::new("CloudUnavailable", error.to_string()),
        _ => Cause::new("CloudRefused", error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::boot_advice;

    #[test]
    fn a_key_that_cannot_be_used_is_not_blamed_on_the_image() {
        for (why, advice) in [
            ("was terminated (Client.InvalidKMSKey.InvalidState)", "--kms-key"),
            ("was terminated (Client.InternalError)", "--kms-key"),
            ("was terminated (Server.InternalError)", "bootTimeout of InstanceClass web"),
        ] {
            assert!(boot_advice("web", why).contains(advice), "{why}");
        }
    }
}
