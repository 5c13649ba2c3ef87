//! A kubelet's `/stats/summary`, in the form of the Kubernetes Summary API.
//!
//! A virtual node gives CPU use, the memory working set and the use of persistent volumes. The other fields are those of a real kubelet.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Declares a struct whose optional fields may be missing, and are left out when they are.
macro_rules! stats_struct {
    ($(#[$doc:meta])* $name:ident {
        $($(#[$always_doc:meta])* $always:ident: $always_type:ty,)*
        ;
        $($(#[$field_doc:meta])* $field:ident: $type:ty,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(rename_all = "camelCase", default)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$always_doc])* pub $always: $always_type,)*
            $($(#[$field_doc])* #[serde(skip_serializing_if = "Option::is_none")] pub $field: Option<$type>,)*
        }
    };
}

/// Go writes an empty list as `null`.
fn list_or_null<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(list: D) -> Result<Vec<T>, D::Error> {
    Ok(Option::deserialize(list)?.unwrap_or_default())
}

stats_struct!(
    /// The stats of a node and its pods.
    Summary {
        /// The node's. Those of a virtual node are the sums of its pods'.
        node: NodeStats,
        /// Those of each pod that gave a reading.
        #[serde(deserialize_with = "list_or_null")]
        pods: Vec<PodStats>,
        ;
    }
);

stats_struct!(
    /// The stats of a node.
    NodeStats {
        /// The node's name.
        node_name: String,
        /// Those of its daemons, such as the kubelet.
        #[serde(deserialize_with = "list_or_null", skip_serializing_if = "Vec::is_empty")]
        system_containers: Vec<ContainerStats>,
        ;
        /// When its counters began.
        start_time: Timestamp,
        /// Its CPU use.
        cpu: CpuStats,
        /// Its memory use.
        memory: MemoryStats,
        /// Its root file system, which a virtual node lacks.
        fs: FsStats,
        /// Its network traffic.
        network: NetworkStats,
        /// Its I/O pressure.
        io: IoStats,
        /// Its swap use.
        swap: SwapStats,
        /// Its container runtime's file systems.
        runtime: RuntimeStats,
        /// Its process ids.
        rlimit: RlimitStats,
    }
);

stats_struct!(
    /// The stats of a pod.
    PodStats {
        /// Which pod.
        pod_ref: PodReference,
        /// Those of each running container.
        #[serde(deserialize_with = "list_or_null")]
        containers: Vec<ContainerStats>,
        /// Those of each volume.
        #[serde(rename = "volume", deserialize_with = "list_or_null", skip_serializing_if = "Vec::is_empty")]
        volumes: Vec<VolumeStats>,
        ;
        /// When it started.
        start_time: Timestamp,
        /// Its CPU use.
        cpu: CpuStats,
        /// Its memory use.
        memory: MemoryStats,
        /// Its network traffic.
        network: NetworkStats,
        /// Its I/O pressure.
        io: IoStats,
        /// Its swap use.
        swap: SwapStats,
        /// What its containers, logs and local volumes use.
        #[serde(rename = "ephemeral-storage")]
        ephemeral_storage: FsStats,
        /// Its processes.
        #[serde(rename = "process_stats")]
        process_stats: ProcessStats,
    }
);

stats_struct!(
    /// Names a pod.
    PodReference {
        /// Its name.
        name: String,
        /// Its namespace.
        namespace: String,
        /// Its UID.
        uid: String,
        ;
    }
);

stats_struct!(
    /// The stats of a container.
    ContainerStats {
        /// Its name.
        name: String,
        /// Those of each GPU or other accelerator.
        #[serde(deserialize_with = "list_or_null", skip_serializing_if = "Vec::is_empty")]
        accelerators: Vec<AcceleratorStats>,
        ;
        /// When it started.
        start_time: Timestamp,
        /// Its CPU use.
        cpu: CpuStats,
        /// Its memory use.
        memory: MemoryStats,
        /// Its I/O pressure.
        io: IoStats,
        /// Its swap use.
        swap: SwapStats,
        /// Its writable layer.
        rootfs: FsStats,
        /// Its logs.
        logs: FsStats,
    }
);

stats_struct!(
    /// A reading of CPU use.
    CpuStats {
        ;
        /// When it was taken.
        time: Timestamp,
        /// The mean use since the reading before, in billionths of a core.
        usage_nano_cores: u64,
        /// The CPU time used in all.
        usage_core_nano_seconds: u64,
        /// Time spent waiting for a CPU.
        psi: PsiStats,
    }
);

stats_struct!(
    /// A reading of memory use.
    MemoryStats {
        ;
        /// When it was taken.
        time: Timestamp,
        /// The memory in use, less the file cache that can be dropped.
        working_set_bytes: u64,
        /// All memory in use.
        usage_bytes: u64,
        /// What is left below the limit.
        available_bytes: u64,
        /// Anonymous memory and the swap cache.
        rss_bytes: u64,
        /// Minor page faults in all.
        page_faults: u64,
        /// Major page faults in all.
        major_page_faults: u64,
        /// Time spent waiting for memory.
        psi: PsiStats,
    }
);

stats_struct!(
    /// A reading of a file system.
    FsStats {
        ;
        /// When it was taken.
        time: Timestamp,
        /// Its size.
        capacity_bytes: u64,
        /// What is in use.
        used_bytes: u64,
        /// What is free.
        available_bytes: u64,
        /// Its inodes.
        inodes: u64,
        /// The inodes in use.
        inodes_used: u64,
        /// The free inodes.
        inodes_free: u64,
    }
);

stats_struct!(
    /// The stats of a volume.
    VolumeStats {
        /// Its name in the pod's spec.
        name: String,
        /// Its file system.
        #[serde(flatten)]
        fs: FsStats,
        ;
        /// Its PersistentVolumeClaim.
        pvc_ref: PvcReference,
    }
);

stats_struct!(
    /// Names a PersistentVolumeClaim.
    PvcReference {
        /// Its name.
        name: String,
        /// Its namespace.
        namespace: String,
        ;
    }
);

impl Eq for FsStats {}
impl Eq for VolumeStats {}

stats_struct!(
    /// A reading of network traffic.
    NetworkStats {
        /// That of the default interface.
        #[serde(flatten)]
        default_interface: InterfaceStats,
        /// That of each interface.
        #[serde(deserialize_with = "list_or_null", skip_serializing_if = "Vec::is_empty")]
        interfaces: Vec<InterfaceStats>,
        ;
        /// When it was taken.
        time: Timestamp,
    }
);

stats_struct!(
    /// The counters of a network interface.
    InterfaceStats {
        /// Its name.
        name: String,
        ;
        /// Bytes received.
        rx_bytes: u64,
        /// Errors in receiving.
        rx_errors: u64,
        /// Bytes sent.
        tx_bytes: u64,
        /// Errors in sending.
        tx_errors: u64,
    }
);

stats_struct!(
    /// The stats of an accelerator.
    AcceleratorStats {
        /// Such as `nvidia`.
        make: String,
        /// Such as `tesla-t4`.
        model: String,
        /// Its id.
        id: String,
        /// Its memory, in bytes.
        memory_total: u64,
        /// The memory in use, in bytes.
        memory_used: u64,
        /// The percentage of the last sample period in which it was busy.
        duty_cycle: u64,
        ;
    }
);

stats_struct!(
    /// The file systems of a container runtime.
    RuntimeStats {
        ;
        /// The one for images.
        image_fs: FsStats,
        /// The one for writable layers.
        container_fs: FsStats,
    }
);

stats_struct!(
    /// A reading of a node's process ids.
    RlimitStats {
        ;
        /// When it was taken.
        time: Timestamp,
        /// How many there may be.
        maxpid: i64,
        /// How many are in use.
        curproc: i64,
    }
);

stats_struct!(
    /// A reading of a pod's processes.
    ProcessStats {
        ;
        /// How many there are.
        #[serde(rename = "process_count")]
        process_count: u64,
    }
);

stats_struct!(
    /// A reading of swap use.
    SwapStats {
        ;
        /// When it was taken.
        time: Timestamp,
        /// What is in use.
        swap_usage_bytes: u64,
        /// What is left below the limit.
        swap_available_bytes: u64,
    }
);

stats_struct!(
    /// A reading of I/O pressure.
    IoStats {
        ;
        /// When it was taken.
        time: Timestamp,
        /// Time spent waiting for I/O.
        psi: PsiStats,
    }
);

stats_struct!(
    /// Linux's pressure stall information for one resource.
    PsiStats {
        /// When all tasks were waiting.
        full: PsiData,
        /// When at least one task was waiting.
        some: PsiData,
        ;
    }
);

stats_struct!(
    /// Time spent waiting for a resource.
    PsiData {
        /// In all.
        total: u64,
        /// As a percentage of the last 10 s.
        avg10: f64,
        /// As a percentage of the last minute.
        avg60: f64,
        /// As a percentage of the last five minutes.
        avg300: f64,
        ;
    }
);

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn reads_the_nulls_and_unknown_fields_that_a_kubelet_writes() {
        let reply = r#"{
            "node": {"nodeName": "a", "systemContainers": [{"name": "kubelet"}], "startTime": null, "later": 1,
                     "cpu": {"time": "2026-01-01T00:00:00Z", "usageNanoCores": 5, "psi": {}}, "fs": {"usedBytes": 9}},
            "pods": [{"podRef": {"name": "p", "namespace": "n", "uid": "u"}, "containers": null, "volume": null}]
        }"#;
        let summary: Summary = serde_json::from_str(reply).unwrap();
        assert_eq!(summary.node.cpu.unwrap().usage_nano_cores, Some(5));
        assert_eq!(summary.node.fs.unwrap().used_bytes, Some(9));
        assert_eq!((summary.pods[0].pod_ref.name.as_str(), summary.pods[0].containers.len()), ("p", 0));
    }

    #[test]
    fn nothing_of_a_real_kubelets_summary_is_lost() {
        let time = "2026-01-01T00:00:00Z";
        let fs = json!({"time": time, "capacityBytes": 9, "usedBytes": 4, "availableBytes": 5,
            "inodes": 3, "inodesUsed": 1, "inodesFree": 2});
        let network = json!({"time": time, "name": "eth0", "rxBytes": 1, "rxErrors": 2, "txBytes": 3, "txErrors": 4,
            "interfaces": [{"name": "eth1", "rxBytes": 7}]});
        let stall = json!({"total": 8, "avg10": 0.5, "avg60": 0.25, "avg300": 0.125});
        let psi = json!({"full": stall, "some": stall});
        let gpu =
            json!({"make": "nvidia", "model": "t4", "id": "0", "memoryTotal": 16, "memoryUsed": 2, "dutyCycle": 90});
        let container = json!({"name": "c", "accelerators": [gpu], "rootfs": fs, "logs": fs, "io": {"psi": psi},
            "memory": {"rssBytes": 1, "pageFaults": 2, "majorPageFaults": 3, "psi": psi}, "cpu": {"psi": psi}});
        let volume =
            json!({"name": "data", "time": time, "usedBytes": 6, "pvcRef": {"name": "claim", "namespace": "n"}});
        let reply = json!({
            "node": {"nodeName": "a", "systemContainers": [{"name": "kubelet"}], "network": network,
                "runtime": {"imageFs": fs, "containerFs": fs}, "rlimit": {"maxpid": 99, "curproc": 5},
                "swap": {"swapUsageBytes": 1, "swapAvailableBytes": 2}},
            "pods": [{"podRef": {"name": "p", "namespace": "n", "uid": "u"}, "containers": [container], "network": network,
                "volume": [volume], "ephemeral-storage": fs, "process_stats": {"process_count": 3}}],
        });
        let summary: Summary = serde_json::from_str(&reply.to_string()).unwrap();
        assert_eq!(summary.pods[0].ephemeral_storage.as_ref().unwrap().used_bytes, Some(4));
        assert_eq!(json!(summary), reply);
    }
}
