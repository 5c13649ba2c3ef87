//! The mounts of a container's OCI spec.

use std::path::Path;

use oci_spec::runtime::Mount;
use vm_agent_proto::v1::Propagation;

use super::inputs::Inputs;
use crate::runtime::api::HostMount;
use crate::runtime::invocation::absolute;

const TTY_GROUP: u32 = 5;

/// Parents come before their children, and a volume replaces whatever else would be at its path.
pub(super) fn list(inputs: &Inputs<'_>) -> Vec<Mount> {
    let volumes: Vec<_> = inputs.request.mounts.iter().filter(|it| !it.mount.device).map(volume).collect();
    let is_taken = |path: &Path| volumes.iter().any(|volume| volume.destination() == path);
    let mut mounts = kernel_mounts(inputs);
    // A volume on `/dev` brings its own terminals and queues.
    mounts.retain(|mount| !(is_taken(Path::new("/dev")) && mount.destination().starts_with("/dev")));
    mounts.extend(pod_files(inputs));
    mounts.extend(inputs.image_volumes.iter().map(|(path, source)| bind(source, path, &["rprivate", "rw"])));
    mounts.extend_from_slice(&inputs.gpus.mounts);
    mounts.retain(|mount| !is_taken(mount.destination()));
    mounts.extend(volumes);
    mounts.sort_by_key(|mount| mount.destination().components().count());
    mounts
}

/// The root must let through what any of the mounts lets through.
pub(super) fn root_propagation(mounts: &[HostMount]) -> Option<&'static str> {
    let widest = mounts.iter().map(|mount| mount.mount.propagation()).max();
    widest.filter(|widest| *widest != Propagation::None).map(propagation)
}

fn access(read_only: bool) -> &'static str {
    if read_only { "ro" } else { "rw" }
}

fn propagation(propagation: Propagation) -> &'static str {
    match propagation {
        Propagation::None => "rprivate",
        Propagation::HostToContainer => "rslave",
        Propagation::Bidirectional => "rshared",
    }
}

fn bind(source: &Path, destination: &str, options: &[&str]) -> Mount {
    oci_mount("bind", source, &absolute(destination), ["rbind"].into_iter().chain(options.iter().copied()))
}

fn oci_mount<'a>(kind: &str, source: &Path, destination: &str, options: impl Iterator<Item = &'a str>) -> Mount {
    let mut mount = Mount::default();
    mount.set_typ(Some(kind.into())).set_source(Some(source.into())).set_destination(destination.into());
    mount.set_options(Some(options.map(String::from).collect())).clone()
}

fn volume(HostMount { source, mount }: &HostMount) -> Mount {
    let mut options = vec![propagation(mount.propagation()), access(mount.read_only)];
    options.extend((mount.read_only && mount.recursive_read_only).then_some("rro"));
    bind(source, &mount.path, &options)
}

fn kernel_mounts(inputs: &Inputs<'_>) -> Vec<Mount> {
    let mount = |kind: &str, path: &str, options: &str| oci_mount(kind, Path::new(kind), path, options.split(','));
    let (sys_access, user_namespace) = (access(!inputs.security.privileged), inputs.host.user_namespace);
    let tty_group = if inputs.host.has_gid(TTY_GROUP) { format!(",gid={TTY_GROUP}") } else { String::new() };
    let mut mounts = vec![
        mount("proc", "/proc", "nosuid,noexec,nodev"),
        mount("tmpfs", "/dev", "nosuid,strictatime,mode=755,size=65536k"),
        mount("devpts", "/dev/pts", &format!("nosuid,noexec,newinstance,ptmxmode=0666,mode=0620{tty_group}")),
        mount("mqueue", "/dev/mqueue", "nosuid,noexec,nodev"),
    ];
    if user_namespace {
        // The kernel gives a user namespace a sysfs of its own only under conditions that we cannot count on.
        mounts.push(bind(Path::new("/sys"), "/sys", &["rprivate", "nosuid", "noexec", "nodev", "ro"]));
    } else {
        mounts.push(mount("sysfs", "/sys", &format!("nosuid,noexec,nodev,{sys_access}")));
        mounts.push(mount("cgroup", "/sys/fs/cgroup", &format!("nosuid,noexec,nodev,relatime,{sys_access}")));
    }
    mounts
}

fn pod_files(inputs: &Inputs<'_>) -> Vec<Mount> {
    let Inputs { request, namespaces, files, .. } = inputs;
    let shm = if request.pod.host_ipc { Path::new("/dev/shm") } else { &namespaces.shm };
    let mut mounts = vec![bind(shm, "/dev/shm", &["rprivate", "rw"])];
    let like_root = access(inputs.security.read_only_root);
    let etc = [
        (Some(&namespaces.hostname_file), "/etc/hostname", like_root),
        (request.hosts_file.as_ref(), "/etc/hosts", "rw"),
        (request.resolv_conf.as_ref(), "/etc/resolv.conf", like_root),
    ]
    .map(|(source, path, access)| Some(bind(source?, path, &["rprivate", access])));
    mounts.extend(etc.into_iter().flatten());
    let path = &request.container.termination_message_path;
    mounts.extend((!path.is_empty()).then(|| bind(&files.termination_message(), path, &["rprivate", "rw"])));
    mounts
}
