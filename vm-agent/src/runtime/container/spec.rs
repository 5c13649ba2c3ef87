//! Builds a container's OCI spec, without I/O.
//!
//! The defaults of `Spec`, `Linux`, `Process` and `LinuxCapabilities` are not empty. Each field that has one is set
//! here.

use std::path::PathBuf;

use oci_spec::OciSpecError;
use oci_spec::runtime::{
    Linux, LinuxCapabilities, LinuxDeviceCgroup, LinuxNamespace, LinuxNamespaceType, Process, Root, Spec, User,
};

use super::inputs::{Inputs, PidNamespace};
use super::mounts;
use super::seccomp::{self, Profile};

const MASKED_PATHS: &str = "/proc/acpi /proc/asound /proc/interrupts /proc/kcore /proc/keys /proc/latency_stats \
    /proc/sched_debug /proc/scsi /proc/timer_list /proc/timer_stats /sys/devices/virtual/powercap /sys/firmware";
const READ_ONLY_PATHS: &str = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger";

/// The content of the bundle's `config.json`.
pub(super) fn config_json(inputs: &Inputs<'_>) -> Result<String, OciSpecError> {
    let mut root = Root::default();
    root.set_path(inputs.files.root()).set_readonly(Some(inputs.security.read_only_root));
    let mut spec = Spec::default();
    spec.set_version("1.0.2".into()).set_hostname(None).set_annotations(None).set_root(Some(root));
    spec.set_process(Some(process(inputs))).set_linux(Some(linux(inputs)?));
    spec.set_mounts(Some(mounts::list(inputs))).set_hooks(Some(inputs.gpus.oci_hooks()));
    let mut config = serde_json::to_value(spec)?;
    // The operator's profile reaches runc as it is: `LinuxSeccomp` would drop the keys that it does not know.
    if let Profile::Local(profile) = &inputs.seccomp {
        config["linux"]["seccomp"] = profile.clone();
    }
    Ok(config.to_string())
}

fn linux(inputs: &Inputs<'_>) -> Result<Linux, OciSpecError> {
    let Inputs { request, security, .. } = inputs;
    let is_confined = !security.privileged && !security.unmasked_proc;
    let paths = |list: &str| Some(list.split_whitespace().filter(|_| is_confined).map(String::from).collect());
    let volumes = Vec::from_iter(inputs.volume_devices.iter().map(|(device, _)| device.clone()));
    let mut devices = [&volumes[..], &inputs.gpus.devices, &inputs.devices].concat();
    devices.sort_by(|a, b| a.path().cmp(b.path()));
    devices.dedup_by(|a, b| a.path() == b.path());
    let mut linux = Linux::default();
    linux.set_namespaces(Some(namespaces(inputs))).set_devices(Some(devices)).set_resources(None);
    linux.set_masked_paths(paths(MASKED_PATHS)).set_readonly_paths(paths(READ_ONLY_PATHS));
    linux.set_rootfs_propagation(mounts::root_propagation(&request.mounts).map(String::from));
    if matches!(inputs.seccomp, Profile::RuntimeDefault) {
        linux.set_seccomp(Some(seccomp::runtime_default(&inputs.capabilities)?));
    }
    if let Some(cgroup) = &inputs.cgroup {
        let mut resources = cgroup.resources(&request.container.resources.unwrap_or_default());
        resources.set_devices(Some(device_rules(inputs)));
        linux.set_cgroups_path(Some(cgroup.path.clone())).set_resources(Some(resources));
    }
    Ok(linux)
}

fn process(inputs: &Inputs<'_>) -> Process {
    let Inputs { invocation, gpus, .. } = inputs;
    let mut env = invocation.env.clone();
    env.extend(
        gpus.env.iter().filter_map(|entry| entry.split_once('=')).map(|(name, value)| (name.into(), value.into())),
    );
    let mut user = User::default();
    user.set_uid(inputs.user.uid).set_gid(inputs.user.gid);
    user.set_additional_gids(Some([&inputs.user.groups[..], &gpus.groups].concat()));
    let (mut capabilities, held) = (LinuxCapabilities::default(), || Some(inputs.capabilities.clone()));
    capabilities.set_bounding(held()).set_effective(held()).set_permitted(held());
    capabilities.set_inheritable(None).set_ambient(None);
    let mut process = Process::default();
    process.set_args(Some(invocation.args.clone())).set_cwd(invocation.working_dir.clone().into());
    process.set_env(Some(env.iter().map(|(name, value)| format!("{name}={value}")).collect()));
    process.set_terminal(Some(inputs.request.container.tty)).set_user(user).set_rlimits(None);
    process.set_capabilities(Some(capabilities)).set_no_new_privileges(Some(inputs.security.no_new_privileges));
    // Lowering it takes a capability that the agent may lack.
    process.set_oom_score_adj(Some(inputs.oom_score_adj));
    process
}

fn namespaces(inputs: &Inputs<'_>) -> Vec<LinuxNamespace> {
    use LinuxNamespaceType::{Cgroup, Ipc, Mount, Network, Pid, Uts};

    // With a path the container joins a namespace, and without one it gets its own.
    let mut namespaces: Vec<(_, Option<PathBuf>)> = vec![(Mount, None), (Uts, Some(inputs.namespaces.uts.clone()))];
    namespaces.extend(inputs.namespaces.network(&inputs.request.pod).map(|path| (Network, Some(path.into()))));
    if !inputs.request.pod.host_ipc {
        namespaces.push((Ipc, Some(inputs.namespaces.ipc.clone())));
    }
    match &inputs.pid_namespace {
        PidNamespace::Own => namespaces.push((Pid, None)),
        PidNamespace::Joined(path) => namespaces.push((Pid, Some(path.clone()))),
        PidNamespace::Host => {}
    }
    if inputs.cgroup.as_ref().is_some_and(|cgroup| cgroup.v2) && !inputs.security.privileged {
        namespaces.push((Cgroup, None));
    }
    namespaces.into_iter().map(|(kind, path)| LinuxNamespace::default().set_typ(kind).set_path(path).clone()).collect()
}

/// Runc adds the rules for `/dev/null` and its like.
fn device_rules(inputs: &Inputs<'_>) -> Vec<LinuxDeviceCgroup> {
    let mut all = LinuxDeviceCgroup::default();
    all.set_allow(inputs.security.privileged).set_access(Some("rwm".into()));
    let volumes = inputs.volume_devices.iter().map(|(device, read_only)| {
        LinuxDeviceCgroup::from(device).set_access(Some(if *read_only { "r" } else { "rw" }.into())).clone()
    });
    let own = inputs.gpus.devices.iter().map(LinuxDeviceCgroup::from).chain(volumes);
    [all].into_iter().chain(own.filter(|_| !inputs.security.privileged)).collect()
}
