//! Where Solopod differs from a kubelet on purpose. The manual's table is made from this list.

use wildmatch::WildMatch;

pub struct Difference {
    pub topic: &'static str,
    pub here: &'static str,
    pub reason: &'static str,
    /// Which observations it explains, as patterns for `NAME: SOLOPOD'S | KUBELET'S`. Generated pods do not show all.
    pub explains: &'static [&'static str],
}

pub fn is_on_purpose(line: &str) -> bool {
    ON_PURPOSE.iter().flat_map(|difference| difference.explains).any(|pattern| WildMatch::new(pattern).matches(line))
}

pub const ON_PURPOSE: &[Difference] = &[
    Difference {
        topic: "Network",
        here: "The pod has its instance's address, with or without `hostNetwork`, and no IPv6. From outside, \
            [a few ports](network.md#ports) lead to the instance",
        reason: "No CNI plugin runs, and a second address would double the use of subnets",
        explains: &[],
    },
    Difference {
        topic: "Services",
        here: "`internalTrafficPolicy: Local` and `PreferSameNode` do not narrow the endpoints to the node",
        reason: "No other pod shares the machine",
        explains: &[],
    },
    Difference {
        topic: "An unset limit in a `resourceFieldRef`",
        here: "Reads as what the pod's instance can give, which the annotation `solopod.io/allocatable` records",
        reason: "The virtual node's size says nothing about the pod",
        explains: &["* env CPU_LIMIT: *950 | *000", "* env MEMORY_LIMIT: * | ????*"],
    },
    Difference {
        topic: "`oom_score_adj`",
        here: "500 for every container",
        reason: "A kubelet ranks pods against each other, and here there is one",
        explains: &["* kernel oom_score_adj: 500 | *"],
    },
    Difference {
        topic: "Files from the API",
        here: "ConfigMap, Secret, downward API and projected volumes share one tmpfs. `/etc/hostname` is in memory too",
        reason: "Nothing of the spec is written to the instance's disk",
        explains: &["* mount *: ro,relatime  tmpfs  | ro,relatime  *", "* mount /etc/hostname: * tmpfs  | *"],
    },
    Difference {
        topic: "ConfigMap and Secret updates",
        here: "Reach the pod at once. Past `kubelet.maxWatchedObjects` (4,096) the rest are read once a minute",
        reason: "Each watched object holds a connection to the API server",
        explains: &[],
    },
    Difference {
        topic: "Variables while the controller is down",
        here: "A container that follows an init container, or has a `fileKeyRef`, waits. A restart waits 2 s, and then uses \
            the values that it had",
        reason: "Only the controller reads the API",
        explains: &[],
    },
    Difference {
        topic: "The first container",
        here: "Images are all pulled at once. It waits for the Service rules and its NetworkPolicies",
        reason: "The instance is new",
        explains: &[],
    },
    Difference {
        topic: "A pod that can start no container",
        here: "Has no address, since it gets no instance until it can",
        reason: "The instance would be billed for nothing",
        explains: &[
            "with no instance, *status.podIP*: nothing | IP",
            "with no instance, *status.hostIP*: nothing | IP",
        ],
    },
    Difference {
        topic: "First probes",
        here: "In the first period, startup and readiness probes are tried at once and then at growing intervals from 25 ms. \
            A pass counts at once, a failure only from the end of that period",
        reason: "The pod is Ready sooner",
        explains: &[],
    },
    Difference {
        topic: "Restart rules after a failed liveness probe",
        here: "Always apply",
        reason: "Under the policy `Never`, kubelet 1.34 stops the whole pod if no other container is running",
        explains: &[],
    },
    Difference {
        topic: "HTTPS probes and hooks",
        here: "Need a server with an ECDHE cipher in GCM or ChaCha20 mode",
        reason: "The agent's TLS library has no CBC ciphers",
        explains: &[],
    },
    Difference {
        topic: "A relative `workingDir`",
        here: "Is taken from `/`, where containerd fails to start the container",
        reason: "What was meant is clear",
        explains: &[],
    },
    Difference {
        topic: "`recursiveReadOnly: IfPossible`",
        here: "Counts as `Enabled`, and needs Linux 5.12",
        reason: "The status is written without asking the instance's kernel",
        explains: &[],
    },
    Difference {
        topic: "Status",
        here: "Has the condition `solopod.io/Placed`. `lastState` is never forgotten. Each container has its resources as its \
            spec gives them, even before it has run",
        reason: "A restarted controller learns from it where the pod is and what it was granted",
        explains: &[
            "*status.conditions[solopod.io/Placed].*",
            "*].lastState.terminated.*: * | nothing",
            "*].allocatedResources.*: * | nothing",
            "*].resources.*: * | nothing",
            "*].resources.*.cpu: nothing | 1750m",
            "*].resources.limits.memory: nothing | 600Mi",
        ],
    },
    Difference {
        topic: "The conditions of a pod that has ended",
        here: "It is not ready with the reason `PodFailed` or `PodCompleted`, is not `PodReadyToStartContainers`, and stays \
            `Initialized` if it was",
        reason: "They follow the phase. A kubelet's depend on timing",
        explains: &[
            "final status.conditions[PodReadyToStartContainers].status: False | True",
            "after deletion, status.conditions[PodReadyToStartContainers].status: False | True",
            "after deletion, status.conditions[Initialized].status: True | False",
            "after deletion, status.conditions[Initialized].*: nothing | *",
            "after deletion, status.conditions[*Ready].reason: PodFailed | ContainersNotReady",
            "after deletion, status.conditions[*Ready].message: nothing | containers with unready status*",
        ],
    },
    Difference {
        topic: "Logs",
        here: "`kubectl logs` reads all five rotated files. A finished pod's logs come from an archive",
        reason: "A finished pod loses its instance",
        explains: &[],
    },
];
