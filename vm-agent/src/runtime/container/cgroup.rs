//! The pod's cgroup, under cgroup v1 or v2. Runc makes those of the containers below it.

use std::path::{Path, PathBuf};
use std::{fs, io};

use oci_spec::runtime::{LinuxCpu, LinuxMemory, LinuxResources};
use vm_agent_proto::v1::Resources;

use super::{allocatable, cgroup_usage};
use crate::runtime::api::{Resource, RunId, Usage};
use crate::runtime::os::counter;

const ROOT: &str = "/sys/fs/cgroup";
const CPU_PERIOD_MICROS: u64 = 100_000;
/// With less than this left beside its memory volumes, a pod cannot start a container.
const LEAST_MEMORY_LEFT: u64 = 32 << 20;

pub(super) struct Cgroups {
    root: PathBuf,
    parent: PathBuf,
    v2: bool,
}

/// Where a container's cgroup goes, and what it can be told.
pub(super) struct Placement {
    pub path: PathBuf,
    pub v2: bool,
    pub limits_swap: bool,
}

impl Cgroups {
    pub fn find(parent: &Path) -> io::Result<Self> {
        let root = PathBuf::from(ROOT);
        let v2 = root.join("cgroup.controllers").try_exists()?;
        Ok(Self { root, parent: Path::new("/").join(parent), v2 })
    }

    fn dir(&self, controller: &str, name: &str) -> PathBuf {
        below(&if self.v2 { self.root.clone() } else { self.root.join(controller) }, &self.parent).join(name)
    }

    /// In each tree by which systemd tells what belongs to a service.
    fn monitor_dirs(&self) -> Vec<PathBuf> {
        if self.v2 {
            return vec![self.dir("", "monitors")];
        }
        let mounted =
            ["systemd", "unified"].into_iter().filter(|tree| self.root.join(tree).join("cgroup.procs").exists());
        mounted.map(|tree| self.dir(tree, "monitors")).collect()
    }

    pub fn monitor_files(&self) -> Vec<PathBuf> {
        self.monitor_dirs().into_iter().map(|dir| dir.join("cgroup.procs")).collect()
    }

    pub fn oom_counter(&self, id: &RunId) -> PathBuf {
        self.dir("memory", &format!("pod/{id}")).join(if self.v2 { "memory.events" } else { "memory.oom_control" })
    }

    pub fn placement(&self, id: &RunId) -> Placement {
        let swap = if self.v2 { "memory.swap.max" } else { "memory.memsw.limit_in_bytes" };
        let limits_swap = self.dir("memory", "pod").join(swap).exists();
        Placement { path: self.parent.join("pod").join(id.to_string()), v2: self.v2, limits_swap }
    }

    /// Sets the limits only while no container has a cgroup below the pod's.
    pub fn prepare(&self, limits: &Resources) -> io::Result<()> {
        let [cpu, memory] = ["cpu", "memory"].map(|controller| self.dir(controller, "pod"));
        self.monitor_dirs().iter().chain([&cpu, &memory]).try_for_each(fs::create_dir_all)?;
        if self.v2 {
            let ancestors: Vec<_> = cpu.ancestors().skip(1).take_while(|dir| dir.starts_with(&self.root)).collect();
            for dir in ancestors.into_iter().rev() {
                // A missing controller shows as an error below, if a limit needs it.
                for controller in ["+cpu", "+io", "+memory", "+pids"] {
                    let _ = fs::write(dir.join("cgroup.subtree_control"), controller);
                }
            }
        }
        let pids = self.dir("pids", "pod");
        if let Some(most) = allocatable::pids().filter(|_| self.v2 || self.root.join("pids").exists()) {
            fs::create_dir_all(&pids)?;
            fs::write(pids.join("pids.max"), most.to_string())?;
        }
        let has_containers = fs::read_dir(&memory)?.flatten().any(|entry| entry.path().is_dir());
        if has_containers { Ok(()) } else { self.limit_pod(limits) }
    }

    /// A memory limit below what is in use is not set, as the kernel would kill for it.
    pub fn limit_pod(&self, limits: &Resources) -> io::Result<()> {
        let [cpu, memory] = ["cpu", "memory"].map(|controller| self.dir(controller, "pod"));
        let set = |file: PathBuf, value: String| {
            fs::write(&file, &value).map_err(|error| io::Error::other(format!("{}: {value}: {error}", file.display())))
        };
        let cpu_set = match cpu_quota(limits) {
            Some(quota) if self.v2 => set(cpu.join("cpu.max"), format!("{quota} {CPU_PERIOD_MICROS}")),
            Some(quota) => set(cpu.join("cpu.cfs_quota_us"), quota.to_string()),
            None => Ok(()),
        };
        let own_limit = Some(limits.memory_limit_bytes).filter(|limit| *limit > 0);
        let limit = own_limit.into_iter().chain(self.allocatable_memory()).min();
        if let Some(limit) = limit.filter(|limit| *limit > self.working_set("pod").unwrap_or(0)) {
            set(memory.join(if self.v2 { "memory.max" } else { "memory.limit_in_bytes" }), limit.to_string())?;
        }
        cpu_set
    }

    fn allocatable_memory(&self) -> Option<u64> {
        let (usage, cache) = if self.v2 {
            ("memory.current", ["active_file", "inactive_file", "slab_reclaimable"].as_slice())
        } else {
            ("memory.usage_in_bytes", ["total_active_file", "total_inactive_file"].as_slice())
        };
        allocatable::memory_bytes(self.pod_number("memory", usage).unwrap_or(0).saturating_sub(self.pod_memory(cache)))
    }

    /// A run that failed for lack of process ids has given them back, so then the peak counts.
    pub fn exhausted(&self, after_failure: bool) -> Option<Resource> {
        let shared = self.pod_memory(&[if self.v2 { "shmem" } else { "total_shmem" }]);
        // Under a lower limit of its own, a pod gets what a kubelet gives it: OOM kills.
        if self.allocatable_memory().is_some_and(|most| shared > 0 && shared + LEAST_MEMORY_LEFT > most) {
            return Some(Resource::Memory);
        }
        let pids = |file| self.pod_number("pids", file);
        let (most, peak) = (pids("pids.max")?, pids("pids.peak").filter(|_| after_failure));
        (pids("pids.current")? >= most - most / 20 || peak >= Some(most)).then_some(Resource::Pids)
    }

    pub fn pod_peak_memory_bytes(&self) -> Option<u64> {
        self.pod_number("memory", if self.v2 { "memory.peak" } else { "memory.max_usage_in_bytes" })
    }

    fn pod_number(&self, controller: &str, file: &str) -> Option<u64> {
        number(&fs::read_to_string(self.dir(controller, "pod").join(file)).ok()?).ok()
    }

    /// The sum of these counters in the pod's `memory.stat`.
    fn pod_memory(&self, counters: &[&str]) -> u64 {
        let text = fs::read_to_string(self.dir("memory", "pod").join("memory.stat")).unwrap_or_default();
        counters.iter().filter_map(|name| counter(&text, name)).sum()
    }

    /// The CPU time of the cgroup `name` and of all that were ever below it.
    pub fn cpu_nanos(&self, name: &str) -> io::Result<u64> {
        let (controller, file) = if self.v2 { ("cpu", "cpu.stat") } else { ("cpuacct", "cpuacct.usage") };
        let text = fs::read_to_string(self.dir(controller, name).join(file))?;
        if self.v2 { Ok(counter(&text, "usage_usec").unwrap_or(0) * 1000) } else { number(&text) }
    }

    pub fn usage(&self, id: &RunId) -> io::Result<Usage> {
        let name = format!("pod/{id}");
        let read = |controller: &str, file: &str| {
            fs::read_to_string(self.dir(controller, &name).join(file)).unwrap_or_default()
        };
        let cgroup = Some(cgroup_usage::parse(self.v2, read));
        Ok(Usage { memory_working_set_bytes: self.working_set(&name)?, cpu_nanos: self.cpu_nanos(&name)?, cgroup })
    }

    fn working_set(&self, name: &str) -> io::Result<u64> {
        let read = |file| fs::read_to_string(self.dir("memory", name).join(file));
        let (file, reclaimable) = if self.v2 {
            ("memory.current", "inactive_file")
        } else {
            ("memory.usage_in_bytes", "total_inactive_file")
        };
        let reclaimable = counter(&read("memory.stat")?, reclaimable).unwrap_or(0);
        Ok(number(&read(file)?)?.saturating_sub(reclaimable))
    }

    /// Removes those that are empty. A monitor that is still serving a session keeps its own.
    pub fn remove(&self) {
        let trees = fs::read_dir(&self.root).into_iter().flatten().flatten().map(|tree| tree.path());
        for tree in if self.v2 { vec![self.root.clone()] } else { trees.collect() } {
            let parent = below(&tree, &self.parent);
            for dir in [parent.join("pod"), parent.join("monitors")] {
                let _ = fs::remove_dir(dir);
            }
        }
    }
}

/// Joins an absolute path to `base`.
fn below(base: &Path, path: &Path) -> PathBuf {
    base.join(path.strip_prefix("/").unwrap_or(path))
}

fn number(text: &str) -> io::Result<u64> {
    text.trim().parse().map_err(io::Error::other)
}

fn cpu_quota(resources: &Resources) -> Option<u64> {
    // The kernel's least is a millisecond.
    (resources.cpu_limit_millis > 0)
        .then(|| (resources.cpu_limit_millis.saturating_mul(CPU_PERIOD_MICROS) / 1000).max(1000))
}

impl Placement {
    /// The `linux.resources` of an OCI spec, without devices, by a kubelet's arithmetic.
    pub fn resources(&self, resources: &Resources) -> LinuxResources {
        let shares = (resources.cpu_request_millis.saturating_mul(1024) / 1000).clamp(2, 262_144);
        let signed = |number: u64| i64::try_from(number).unwrap_or(i64::MAX);
        let (mut oci, mut cpu, quota) = (LinuxResources::default(), LinuxCpu::default(), cpu_quota(resources));
        cpu.set_shares(Some(shares)).set_quota(quota.map(signed)).set_period(quota.map(|_| CPU_PERIOD_MICROS));
        if resources.memory_limit_bytes > 0 {
            let limit = Some(signed(resources.memory_limit_bytes));
            oci.set_memory(Some(*LinuxMemory::default().set_limit(limit).set_swap(limit.filter(|_| self.limits_swap))));
        }
        oci.set_cpu(Some(cpu)).set_unified(self.v2.then(|| [("memory.oom.group".into(), "1".into())].into()));
        oci
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plain files stand in for the kernel's, so this runs under either version.
    #[test]
    fn uses_the_files_of_v2() {
        let root = tempfile::tempdir().unwrap();
        let cgroups = Cgroups { root: root.path().into(), parent: "/a/b".into(), v2: true };
        let limits = Resources { cpu_limit_millis: 250, memory_limit_bytes: 4096, ..Resources::default() };
        cgroups.prepare(&limits).unwrap();
        let read = |path| fs::read_to_string(root.path().join(path)).unwrap();
        assert_eq!([read("a/b/pod/cpu.max"), read("a/b/pod/memory.max")], ["25000 100000", "4096"]);
        assert!(root.path().join("a/b/cgroup.subtree_control").exists());

        let (id, dir) = (RunId { container: "app".into(), attempt: 2 }, root.path().join("a/b/pod/app.2"));
        fs::create_dir(&dir).unwrap();
        fs::write(dir.join("cpu.stat"), "usage_usec 12\nuser_usec 5\n").unwrap();
        fs::write(dir.join("memory.current"), "1000\n").unwrap();
        fs::write(dir.join("memory.stat"), "inactive_anon 1\ninactive_file 300\n").unwrap();
        let usage = cgroups.usage(&id).unwrap();
        assert_eq!((usage.cpu_nanos, usage.memory_working_set_bytes), (12_000, 700));
        assert_eq!(cgroups.oom_counter(&id), dir.join("memory.events"));
        let expected = serde_json::json!({
            "cpu": {"shares": 2, "quota": 25000, "period": 100_000},
            "memory": {"limit": 4096},
            "unified": {"memory.oom.group": "1"},
        });
        assert_eq!(serde_json::json!(cgroups.placement(&id).resources(&limits)), expected);
    }

    #[test]
    fn a_pod_with_no_limits_is_held_to_its_instance_and_found_out_at_the_end_of_it() {
        let root = tempfile::tempdir().unwrap();
        let cgroups = Cgroups { root: root.path().into(), parent: "/a".into(), v2: true };
        cgroups.prepare(&Resources::default()).unwrap();
        let write = |file, text: String| fs::write(root.path().join("a/pod").join(file), text).unwrap();
        let pids = cgroups.pod_number("", "pids.max").unwrap();
        assert!(cgroups.pod_number("", "memory.max").unwrap() > 0);

        write("pids.current", (pids / 2).to_string());
        write("pids.peak", pids.to_string());
        assert_eq!([cgroups.exhausted(false), cgroups.exhausted(true)], [None, Some(Resource::Pids)]);
        write("pids.current", pids.to_string());
        assert_eq!(cgroups.exhausted(false), Some(Resource::Pids));
        write("memory.stat", format!("shmem {}\n", 1_u64 << 50));
        assert_eq!(cgroups.exhausted(false), Some(Resource::Memory));
    }
}
