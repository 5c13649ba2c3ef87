//! From a pod's volume, its claim and its PersistentVolume to what the agent mounts. Pure.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    CSIPersistentVolumeSource, Container, PersistentVolume, PersistentVolumeClaim, PersistentVolumeSpec, Pod, PodSpec,
    Volume,
};
use kube::ResourceExt;
use provider_core::cloud::iam::Arns;
use provider_core::pod::{Cause, node_name};
use provider_core::{VolumeId, zone_in_name};
use vm_agent_proto::v1::{self, volume::Source};

use crate::ec2::EBS_DRIVER;

const EFS_DRIVER: &str = "efs.csi.aws.com";
/// What AWS recommends for mounting EFS without its helper.
const EFS_NFS_OPTIONS: &str = "nfsvers=4.1,rsize=1048576,wsize=1048576,hard,timeo=600,retrans=2,noresvport";

/// One of a pod's persistent volumes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PodVolume {
    /// Its name in the pod's spec.
    pub name: String,
    pub claim: Option<String>,
    pub ebs_id: Option<VolumeId>,
    pub source: Source,
}

pub(crate) fn is_persistent(volume: &Volume) -> bool {
    volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some() || volume.nfs.is_some()
}

/// The persistent volumes that the pod's containers use, apart from ephemeral containers.
pub(crate) fn used_by(spec: &PodSpec) -> impl Iterator<Item = &Volume> {
    let is_used = |name: &str| containers(spec).any(|it| mounts(it, name) || has_device(it, name));
    spec.volumes.iter().flatten().filter(move |volume| is_persistent(volume) && is_used(&volume.name))
}

fn containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.init_containers.iter().flatten().chain(&spec.containers)
}

fn mounts(container: &Container, volume: &str) -> bool {
    container.volume_mounts.iter().flatten().any(|mount| mount.name == volume)
}

fn has_device(container: &Container, volume: &str) -> bool {
    container.volume_devices.iter().flatten().any(|device| device.name == volume)
}

pub(super) fn claim_name(pod: &Pod, volume: &Volume) -> Option<String> {
    let own = || volume.ephemeral.as_ref().map(|_| format!("{}-{}", pod.name_any(), volume.name));
    volume.persistent_volume_claim.as_ref().map(|source| source.claim_name.clone()).or_else(own)
}

pub(super) fn unusable(claim: &str, why: impl std::fmt::Display) -> Cause {
    Cause::new("FailedMount", format!("PersistentVolumeClaim {claim} {why}"))
}

/// The name of the claim's PersistentVolume, if the pod may use that.
pub(super) fn bound_volume<'a>(
    pod: &Pod,
    volume: &Volume,
    claim: &'a PersistentVolumeClaim,
    is_placed: bool,
) -> Result<&'a str, Cause> {
    let refuse = |why| unusable(&claim.name_any(), why);
    let is_own =
        claim.owner_references().iter().any(|it| it.controller == Some(true) && Some(&it.uid) == pod.uid().as_ref());
    if volume.ephemeral.is_some() && !is_own {
        return Err(refuse("was not made for this pod"));
    }
    // Kubernetes keeps such a claim for as long as a pod has it.
    if claim.metadata.deletion_timestamp.is_some() && !is_placed {
        return Err(refuse("is being deleted"));
    }
    let is_bound = claim.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Bound"));
    let name = claim.spec.as_ref().and_then(|spec| spec.volume_name.as_deref());
    name.filter(|_| is_bound).ok_or_else(|| refuse("is not bound"))
}

pub(super) fn inline(volume: &Volume) -> Option<PodVolume> {
    let nfs = volume.nfs.as_ref()?;
    let source = nfs_source(&nfs.server, &nfs.path, Vec::new(), nfs.read_only == Some(true));
    Some(PodVolume { name: volume.name.clone(), claim: None, ebs_id: None, source })
}

pub(super) fn claimed(
    pod: &Pod,
    volume: &Volume,
    (claim, bound): (&PersistentVolumeClaim, &PersistentVolume),
    region: Option<&str>,
) -> Result<PodVolume, Cause> {
    let (name, spec) = (claim.name_any(), bound.spec.clone().unwrap_or_default());
    if spec.claim_ref.as_ref().is_none_or(|owner| owner.uid != claim.metadata.uid) {
        return Err(unusable(&name, format!("names {}, which is bound to another claim", bound.name_any())));
    }
    let raw = spec.volume_mode.as_deref() == Some("Block");
    let is_misused = if raw { mounts } else { has_device };
    if pod.spec.iter().flat_map(containers).any(|container| is_misused(container, &volume.name)) {
        let why = if raw { "is a block device, for volumeDevices" } else { "is a file system, for volumeMounts" };
        return Err(unusable(&name, why));
    }
    let options = spec.mount_options.clone().unwrap_or_default();
    let read_only = volume.persistent_volume_claim.as_ref().is_some_and(|source| source.read_only == Some(true))
        || options.iter().flat_map(|option| option.split(',')).any(|option| option.trim() == "ro");
    let format_options = spec.csi.as_ref().map(format_options).transpose().map_err(|why| unusable(&name, why))?;
    let policy = pod.spec.as_ref().and_then(|it| it.security_context.as_ref()?.fs_group_change_policy.as_deref());
    let mut ebs_id = None;
    let mut ebs = |id: &str, fs_type: &Option<String>, partition: Option<u32>, is_read_only: Option<bool>| {
        let id = id.parse::<VolumeId>().map_err(|error| unusable(&name, format!("has no EBS volume: {error}")))?;
        Ok::<_, Cause>(Source::Ebs(v1::EbsVolume {
            id: ebs_id.insert(id).to_string(),
            raw,
            fs_type: fs_type.clone().unwrap_or_default(),
            mount_options: options.clone(),
            read_only: read_only || is_read_only == Some(true),
            partition: partition.ok_or_else(|| unusable(&name, "has a partition that is no number"))?,
            format_options: format_options.clone().unwrap_or_default(),
            chown_on_root_mismatch: policy == Some("OnRootMismatch"),
            ..Default::default()
        }))
    };
    let unsupported = |what: String| {
        let known = format!("only {EBS_DRIVER}, {EFS_DRIVER} and nfs are");
        Cause::new(
            "Unsupported",
            format!("PersistentVolumeClaim {name}: {what} is not supported on this node; {known}"),
        )
    };
    let source = match &spec {
        PersistentVolumeSpec { csi: Some(csi), .. } if csi.driver == EBS_DRIVER => {
            let partition = attribute(csi, "partition").map_or(Some(0), |text| text.parse().ok());
            ebs(&csi.volume_handle, &csi.fs_type, partition, csi.read_only)?
        }
        // The id may be `aws://ZONE/ID`.
        PersistentVolumeSpec { aws_elastic_block_store: Some(old), .. } => {
            let id = old.volume_id.rsplit('/').next().unwrap_or_default();
            ebs(id, &old.fs_type, old.partition.unwrap_or(0).try_into().ok(), old.read_only)?
        }
        PersistentVolumeSpec { csi: Some(csi), .. } if csi.driver == EFS_DRIVER && !raw => {
            let place = Place { region, zone: zone_in_name(node_name(pod)) };
            Source::Nfs(efs(csi, &options, read_only, &place).map_err(|why| unusable(&name, why))?)
        }
        PersistentVolumeSpec { nfs: Some(nfs), .. } if !raw => {
            nfs_source(&nfs.server, &nfs.path, options.clone(), read_only || nfs.read_only == Some(true))
        }
        PersistentVolumeSpec { csi: Some(csi), .. } => return Err(unsupported(format!("the driver {}", csi.driver))),
        _ => return Err(unsupported(format!("the kind of the volume {}", bound.name_any()))),
    };
    Ok(PodVolume { name: volume.name.clone(), claim: Some(name), ebs_id, source })
}

/// What the EBS driver would pass to mkfs for its StorageClass's parameters.
fn format_options(csi: &CSIPersistentVolumeSource) -> Result<Vec<String>, String> {
    let is_xfs = csi.fs_type.as_deref().is_some_and(|kind| kind.eq_ignore_ascii_case("xfs"));
    let sized: &[_] = match is_xfs {
        true => &[("blockSize", "-b", "size="), ("inodeSize", "-i", "size=")],
        false => &[
            ("blockSize", "-b", ""),
            ("inodeSize", "-I", ""),
            ("bytesPerInode", "-i", ""),
            ("numberOfInodes", "-N", ""),
            ("ext4ClusterSize", "-C", ""),
        ],
    };
    let mut options = Vec::new();
    for (name, flag, prefix) in sized {
        if let Some(value) = attribute(csi, name) {
            if value.is_empty() || !value.bytes().all(|it| it.is_ascii_alphanumeric()) {
                return Err(format!("has a {name} that is no size"));
            }
            options.extend([(*flag).to_owned(), format!("{prefix}{value}")]);
        }
    }
    for (name, feature) in [("ext4BigAlloc", "bigalloc"), ("ext4EncryptionSupport", "encrypt")] {
        if !is_xfs && attribute(csi, name) == Some("true") {
            options.extend(["-O".to_owned(), feature.to_owned()]);
        }
    }
    Ok(options)
}

fn nfs_source(server: &str, path: &str, options: Vec<String>, read_only: bool) -> Source {
    let is_ipv6 = server.parse::<std::net::Ipv6Addr>().is_ok();
    let source = if is_ipv6 { format!("[{server}]:{path}") } else { format!("{server}:{path}") };
    Source::Nfs(v1::NfsVolume { efs: None, plain: Some(v1::NfsMount { source, options }), read_only })
}

/// The drivers read their attributes' names in any case.
fn attribute<'a>(csi: &'a CSIPersistentVolumeSource, name: &str) -> Option<&'a str> {
    let mut all = csi.volume_attributes.iter().flatten();
    all.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
}

struct Place<'a> {
    region: Option<&'a str>,
    zone: Option<&'a str>,
}

/// The handle is `[efs:]fs-ID[:PATH[:fsap-ID]]`.
fn efs(
    csi: &CSIPersistentVolumeSource,
    given: &[String],
    read_only: bool,
    place: &Place,
) -> Result<v1::NfsVolume, String> {
    let handle = &csi.volume_handle;
    let mut parts = handle.strip_prefix("efs:").unwrap_or(handle).split(':');
    let [id, path, access_point] = [(); 3].map(|()| parts.next().filter(|part| !part.is_empty()));
    let is_id =
        |text: &str, prefix| text.starts_with(prefix) && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
    let is_valid = access_point.is_none_or(|it| is_id(it, "fsap-")) && parts.next().is_none();
    let id = id.filter(|id| is_valid && is_id(id, "fs-"));
    let id = id.ok_or_else(|| format!("has the handle {handle:?}, which is not fs-ID[:PATH[:fsap-ID]]"))?;
    let path = path.or(attribute(csi, "path")).unwrap_or("/");

    let is = |name, value: &str| attribute(csi, name).is_some_and(|it| it.eq_ignore_ascii_case(value));
    let by_zone: Option<BTreeMap<String, String>> =
        attribute(csi, "mounttargetipmap").and_then(|it| serde_json::from_str(it).ok());
    let nearest = by_zone.as_ref().and_then(|all| place.zone.and_then(|zone| all.get(zone)).or(all.values().next()));
    let address = attribute(csi, "mounttargetip").or(nearest.map(String::as_str));
    let is_for_helper = |option: &str| {
        ["tls", "iam", "accesspoint", "crossaccount"].contains(&option.split('=').next().unwrap_or_default())
    };
    let own = [
        (!is("encryptInTransit", "false") || access_point.is_some()).then(|| "tls".to_owned()),
        access_point.map(|id| format!("accesspoint={id}")),
        is("crossaccount", "true").then(|| "crossaccount".to_owned()),
        address.map(|address| format!("mounttargetip={address}")),
    ];
    let options: Vec<_> =
        own.into_iter().flatten().filter(|it| !given.contains(it)).chain(given.iter().cloned()).collect();

    let named = place.region.map(|region| format!("{id}.efs.{region}.{}", Arns::new(Some(region)).dns_suffix()));
    let needs_helper = options.iter().flat_map(|it| it.split(',')).any(is_for_helper);
    let plain = address.map(str::to_owned).or(named).filter(|_| !needs_helper).map(|server| v1::NfsMount {
        source: format!("{server}:{path}"),
        options: [EFS_NFS_OPTIONS.to_owned()].into_iter().chain(given.iter().cloned()).collect(),
    });
    let efs = Some(v1::NfsMount { source: format!("{id}:{path}"), options });
    Ok(v1::NfsVolume { efs, plain, read_only: read_only || csi.read_only == Some(true) })
}
