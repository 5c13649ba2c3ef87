//! How the simulated account behaves.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::Market;

/// How the simulator behaves. By default nothing is delayed, throttled or limited.
///
/// All but `seed` and `start_time` can be changed later with [`Simulator::configure`](super::Simulator::configure).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {
    /// Decides ids and which calls a probable fault hits.
    pub seed: u64,
    /// The wall time at creation, from which tokio's clock counts on. The system's time if unset.
    pub start_time: Option<Timestamp>,
    /// How long changes take.
    pub delays: Delays,
    /// Token buckets by action. An action that is not listed is not throttled.
    pub throttles: BTreeMap<String, Throttle>,
    /// The account's quotas.
    pub quotas: Quotas,
    /// Actions that fail with `UnauthorizedOperation`, in dry runs too.
    pub denied_actions: BTreeSet<String>,
    /// Ids and instance types. A call that would change or launch one gets `UnauthorizedOperation`.
    pub denied_resources: BTreeSet<String>,
    /// Pairs of instance type and zone that are not offered: launching one gives `Unsupported`.
    pub not_offered: BTreeSet<(String, String)>,
    /// SSM parameters by name. Those of the EKS-optimized images exist without an entry.
    pub parameters: BTreeMap<String, String>,
    /// What EKS's `DescribeCluster` knows.
    pub eks_cluster: Option<EksCluster>,
    /// Refuses a whole launch if a quota leaves no room for its `MaxCount`, as EC2 has been seen to.
    pub quotas_refuse_whole_launches: bool,
    /// Targeted capacity reservations, by id.
    pub capacity_reservations: BTreeMap<String, CapacityReservation>,
    /// Refuses trunk interfaces and associations, as EC2 does unless it has enabled them for the account.
    pub trunking_disabled: bool,
    /// Makes tags in instance metadata the account's default, under which a launch may have no tag key with a slash.
    pub metadata_tags_by_default: bool,
    /// Answers every call with 503 `Unavailable`. Instances and their metadata service carry on.
    pub outage: bool,
    /// Cuts pages to this many items, whatever `MaxResults` says. Calls that name ids are not paged.
    pub page_limit: Option<usize>,
    /// Puts an empty page, with a `NextToken`, before each page.
    pub empty_pages: bool,
    /// Hands out the most recently freed address first, instead of when the subnet has no unused one left.
    pub recycle_addresses: bool,
}

impl Settings {
    /// EC2's published throttles, a boot of three seconds, and short delays for other changes.
    pub fn realistic() -> Self {
        let second = Duration::from_secs(1);
        let delays = Delays {
            boot: 3 * second,
            stop: 2 * second,
            terminate: second,
            attach: second / 2,
            detach: second / 2,
            snapshot: second,
            host_scrub: Duration::from_mins(50),
            visibility: Duration::ZERO,
        };
        Self { delays, throttles: Throttle::published(), ..Self::default() }
    }
}

/// An EKS cluster in the account's VPC.
#[derive(Clone, Debug)]
pub struct EksCluster {
    /// Its name.
    pub name: String,
    /// The id of its control plane's security group.
    pub security_group: String,
}

/// Room for instances of one type in one zone, even while that is sold out.
#[derive(Clone, Debug)]
pub struct CapacityReservation {
    /// The type's name.
    pub instance_type: String,
    /// The zone.
    pub zone: String,
    /// How many.
    pub count: u32,
}

/// How long changes take.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Delays {
    /// From `pending` to `running`.
    pub boot: Duration,
    /// From `stopping` to `stopped`.
    pub stop: Duration,
    /// From `shutting-down` to `terminated`.
    pub terminate: Duration,
    /// From `attaching` to `attached`.
    pub attach: Duration,
    /// From `detaching` until the interface or volume is `available`.
    pub detach: Duration,
    /// How long an EBS snapshot is `pending`.
    pub snapshot: Duration,
    /// How long a Mac host is `pending` after its instance stops or ends.
    pub host_scrub: Duration,
    /// How long a new instance, volume, interface or host is left out of listings and is "not found" by id.
    pub visibility: Duration,
}

/// The account's quotas. `None` is no limit.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Quotas {
    /// Instances that are neither stopped nor terminated (`InstanceLimitExceeded`).
    pub instances: Option<u32>,
    /// The `MaxCount` of one launch (`ResourceCountExceeded`).
    pub instances_per_launch: Option<u32>,
    /// vCPUs of such on-demand instances (`VcpuLimitExceeded`).
    pub on_demand_vcpus: Option<u32>,
    /// vCPUs of such Spot instances (`MaxSpotInstanceCountExceeded`).
    pub spot_vcpus: Option<u32>,
    /// Network interfaces (`NetworkInterfaceLimitExceeded`).
    pub interfaces: Option<u32>,
    /// Dedicated hosts (`HostLimitExceeded`).
    pub hosts: Option<u32>,
}

/// A token bucket, which starts full.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bucket {
    /// The most tokens it holds.
    pub size: u32,
    /// Tokens added each second.
    pub refill: f64,
}

/// The limits on one action. An empty bucket gives `RequestLimitExceeded`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Throttle {
    /// Each call takes a token.
    pub requests: Bucket,
    /// Each instance that a call launches, starts, stops or terminates takes a token.
    pub instances: Option<Bucket>,
}

impl Throttle {
    /// EC2's documented limits. An action that AWS does not list gets the default for its kind.
    pub fn published() -> BTreeMap<String, Throttle> {
        let bucket = |(size, refill): (u32, u32)| Bucket { size, refill: refill.into() };
        let limits = |action: &str| match action {
            "RunInstances" | "StartInstances" => ((5, 2), Some((1000, 2))),
            "TerminateInstances" => ((100, 5), Some((1000, 20))),
            "StopInstances" => ((50, 5), Some((1000, 20))),
            "CreateTags" | "DeleteTags" => ((100, 10), None),
            "CreateNetworkInterface" | "DeleteNetworkInterface" | "ModifyNetworkInterfaceAttribute" => ((100, 5), None),
            _ if action.starts_with("Describe") => ((100, 20), None),
            _ => ((50, 5), None),
        };
        super::api::action_names()
            .map(|action| {
                let (requests, instances) = limits(action);
                (action.to_owned(), Throttle { requests: bucket(requests), instances: instances.map(bucket) })
            })
            .collect()
    }
}

/// A part of EC2's capacity: all of it, unless narrowed. See [`Simulator::set_capacity`](super::Simulator::set_capacity).
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CapacityPool {
    instance_type: Option<String>,
    zone: Option<String>,
    market: Option<Market>,
}

impl CapacityPool {
    /// Every type, zone and market.
    pub fn all() -> Self {
        Self::default()
    }

    /// Only this instance type.
    pub fn instance_type(self, instance_type: impl Into<String>) -> Self {
        Self { instance_type: Some(instance_type.into()), ..self }
    }

    /// Only this zone.
    pub fn zone(self, zone: impl Into<String>) -> Self {
        Self { zone: Some(zone.into()), ..self }
    }

    /// Only this market.
    pub fn market(self, market: Market) -> Self {
        Self { market: Some(market), ..self }
    }

    pub(super) fn covers(&self, instance_type: &str, zone: &str, market: Market) -> bool {
        self.instance_type.as_ref().is_none_or(|own| own == instance_type)
            && self.zone.as_ref().is_none_or(|own| own == zone)
            && self.market.is_none_or(|own| own == market)
    }
}
