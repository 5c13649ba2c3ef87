//! What each old key becomes.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU16;

use anyhow::{Context, Result, ensure};
use compute::class::InstanceClassSpec;
use provider_core::{Architecture, HumanDuration, ImageId, OperatingSystem, SecurityGroupId, SubnetId, VirtualNode};
use serde_json::{Value, json};

use super::source::Source;
use crate::settings::Settings;

const MAX_POOLS: usize = 100;
const GENERAL_TYPES: [&str; 4] = ["t3.*", "m6i.*", "c6i.*", "r6i.*"];

/// Why keys that begin so are left out, in lower case.
const REASONS: [(&str, &str); 8] = [
    ("awsclient", "Solopod limits and retries its EC2 calls by itself"),
    ("statusintervalseconds", "agents stream their status, so nothing is polled"),
    ("vmconfig.initdata", "it is input for the old agent; a class's userData takes a boot script"),
    ("bootstrapagent.initdata", "it is input for the old agent; a class's userData takes a boot script"),
    ("bootstrapagent.s3", "it names the old agent; put vm-agent in the image, or name it in agent.downloads"),
    ("healthconfig.unhealthymaxcount", "pods.giveUpAfter says when an unreachable instance is given up"),
    ("vkvmagentconnectionconfig.", "Solopod keeps and retries its connections to agents by itself"),
    ("", "there is no such key in aws-virtual-kubelet, as far as Solopod knows"),
];

pub struct Imported {
    pub settings: Value,
    pub classes: Vec<Value>,
    pub left_out: Vec<String>,
    pub notes: Vec<String>,
}

type Platform = (OperatingSystem, Architecture);

struct Pool {
    size: u32,
    image: ImageId,
    instance_type: Option<String>,
    groups: Vec<SecurityGroupId>,
    profile: Option<String>,
    key_pair: Option<String>,
    subnets: Vec<SubnetId>,
}

pub fn convert(text: &str) -> Result<Imported> {
    let (mut source, mut notes, mut left_out) = (Source::parse(text)?, Vec::new(), Vec::new());
    let mut or_default = |key: &str, default: &str| {
        anyhow::Ok(source.take::<String>(key)?.unwrap_or_else(|| {
            notes.push(format!("there is no {key}, so the old default {default} is used"));
            default.to_owned()
        }))
    };
    let mut settings = json!({
        "cluster": or_default("ClusterName", "aws-virtual-kubelet")?,
        "region": or_default("Region", "us-west-2")?,
    });
    let management: Option<SubnetId> = source.take("ManagementSubnet")?;
    let default_image: Option<ImageId> = source.take("VMConfig.DefaultAMI")?;
    let mut pools = pools(&mut source, default_image.as_ref())?;
    if pools.is_empty() {
        let image = default_image.clone().context("found no image: expected VMConfig.DefaultAMI or WarmPoolConfig")?;
        notes.push("the image is taken to be Linux for x86-64; if not, change the node and the class".to_owned());
        let (groups, subnets) = (Vec::new(), Vec::new());
        pools.push(Pool { size: 0, image, instance_type: None, groups, profile: None, key_pair: None, subnets });
    }
    let initial: Vec<SecurityGroupId> = source.take_all("VMConfig.InitialSecurityGroups")?;
    pools.iter_mut().filter(|pool| pool.groups.is_empty()).for_each(|pool| pool.groups.clone_from(&initial));
    let named_groups: BTreeSet<_> = pools.iter().flat_map(|pool| &pool.groups).chain(&initial).collect();
    let nodes = nodes(&pools, management.as_ref(), &mut notes)?;
    settings["nodes"] = nodes.values().map(node_settings).collect();
    if let Some(subnet) = management.filter(|id| nodes.values().all(|node| !node.subnets.contains(id))) {
        left_out.push(format!("ManagementSubnet: a Node needs no interface in {subnet}; nodeIdentity can give it one"));
    }
    if let Some(port) = agent_port(&mut source, &mut left_out)? {
        settings["agent"] = json!({"port": port});
    }
    if let Some(time) = unready_after(&mut source)? {
        settings["pods"] = json!({"unreadyAfter": time});
    }
    // A shorter time would end instances that are still booting.
    let boot_timeout = source.take::<u32>("VKVMAgentConnectionConfig.TimeoutSeconds")?;
    if boot_timeout.is_some_and(|seconds| seconds < 300) {
        left_out.push("VKVMAgentConnectionConfig.TimeoutSeconds: it is too short for a class's bootTimeout".to_owned());
    }
    let boot_timeout =
        boot_timeout.filter(|seconds| *seconds > 300).map(|seconds| HumanDuration::from_secs(seconds.into()));
    let class = |(index, pool): (usize, &Pool)| {
        class(index, pool, &nodes[&pool.platform()], default_image.as_ref(), &named_groups, boot_timeout)
    };
    let classes = pools.iter().enumerate().map(class).collect::<Result<Vec<_>>>()?;
    Settings::parse(&settings.to_string()).context("the result would not be valid")?;

    if classes.len() > 1 {
        notes.push("pods get the first pool; the annotation solopod.io/class chooses another".to_owned());
    }
    notes.push("pods' annotations may name only what this file names; allow more in each class's overrides".to_owned());
    notes.push("set kubelet.clusterDns and agent.securityGroup, then run `node-agent doctor`".to_owned());
    left_out.extend(source.rest().map(|path| {
        let reason = REASONS.iter().find(|(start, _)| path.to_lowercase().starts_with(start));
        format!("{}: {}", path.escape_debug(), reason.map_or("", |(_, reason)| reason))
    }));
    Ok(Imported { settings, classes, left_out, notes })
}

fn pools(source: &mut Source, default_image: Option<&ImageId>) -> Result<Vec<Pool>> {
    let paths = source.members("WarmPoolConfig")?;
    ensure!(paths.len() <= MAX_POOLS, "WarmPoolConfig: expected at most {MAX_POOLS} pools");
    let pool = |path: &String| {
        let key = |name| format!("{path}.{name}");
        let image = source.take(&key("ImageID"))?.or(default_image.cloned());
        Ok(Pool {
            size: source.take(&key("DesiredCount"))?.unwrap_or(10),
            image: image.with_context(|| format!("{path}: expected an ImageID, or else VMConfig.DefaultAMI"))?,
            instance_type: source.take::<String>(&key("InstanceType"))?.map(|name| name.to_lowercase()),
            groups: source.take_all(&key("SecurityGroups"))?,
            profile: source.take(&key("IamInstanceProfile"))?,
            key_pair: source.take(&key("KeyPair"))?,
            subnets: source.take_all(&key("Subnets"))?,
        })
    };
    paths.iter().map(pool).collect()
}

impl Pool {
    /// By AWS's naming: a `g` after the generation's digit stands for Graviton, and only `mac1` is an Intel Mac.
    fn platform(&self) -> Platform {
        let family = self.instance_type.as_deref().and_then(|name| name.split('.').next()).unwrap_or_default();
        let is_graviton = family.split(|c: char| c.is_ascii_digit()).nth(1).is_some_and(|rest| rest.starts_with('g'));
        match family {
            "mac1" => (OperatingSystem::Darwin, Architecture::Amd64),
            _ if family.starts_with("mac") => (OperatingSystem::Darwin, Architecture::Arm64),
            _ if is_graviton || family == "a1" => (OperatingSystem::Linux, Architecture::Arm64),
            _ => (OperatingSystem::Linux, Architecture::Amd64),
        }
    }
}

/// One node for each platform, with the subnets of all its pools.
fn nodes(
    pools: &[Pool],
    management: Option<&SubnetId>,
    notes: &mut Vec<String>,
) -> Result<BTreeMap<Platform, VirtualNode>> {
    let mut subnets = BTreeMap::<Platform, BTreeSet<BTreeSet<&SubnetId>>>::new();
    for pool in pools {
        let own: BTreeSet<_> = pool.subnets.iter().chain(management.filter(|_| pool.subnets.is_empty())).collect();
        ensure!(!own.is_empty(), "found no subnet: expected ManagementSubnet, or Subnets in each pool");
        subnets.entry(pool.platform()).or_default().insert(own);
    }
    let is_alone = subnets.len() == 1;
    let nodes = subnets.into_iter().zip(0..).map(|(((os, architecture), lists), index)| {
        let name =
            if is_alone { "solopod".to_owned() } else { format!("solopod-{}-{}", os.as_str(), architecture.as_str()) };
        if lists.len() > 1 {
            notes.push(format!("the pools' subnets differ; every pool on node {name} may use all of them"));
        }
        let mut node = VirtualNode::new(name);
        node.subnets = lists.into_iter().flatten().collect::<BTreeSet<_>>().into_iter().cloned().collect();
        (node.os, node.architecture, node.port) = (os, architecture, node.port + index);
        ((os, architecture), node)
    });
    Ok(nodes.collect())
}

fn node_settings(VirtualNode { name, subnets, os, architecture, port, .. }: &VirtualNode) -> Value {
    json!({"name": name, "subnets": subnets, "os": os, "architecture": architecture, "port": port})
}

fn agent_port(source: &mut Source, left_out: &mut Vec<String>) -> Result<Option<NonZeroU16>> {
    let (dialled, served) = (source.take("VKVMAgentConnectionConfig.Port")?, source.take("BootstrapAgent.GRPCPort")?);
    if dialled.zip(served).is_some_and(|(dialled, served)| dialled != served) {
        left_out
            .push("BootstrapAgent.GRPCPort: it differs from VKVMAgentConnectionConfig.Port, which is used".to_owned());
    }
    Ok(dialled.or(served))
}

fn unready_after(source: &mut Source) -> Result<Option<HumanDuration>> {
    let count: Option<u16> = source.take("HealthConfig.UnhealthyThresholdCount")?;
    let seconds: Option<u16> = source.take("HealthConfig.HealthCheckIntervalSeconds")?;
    let in_all = u64::from(count.unwrap_or(5).max(1)) * u64::from(seconds.unwrap_or(60).max(1));
    Ok(count.or(seconds).map(|_| HumanDuration::from_secs(in_all)))
}

fn class(
    index: usize,
    pool: &Pool,
    node: &VirtualNode,
    default_image: Option<&ImageId>,
    named_groups: &BTreeSet<&SecurityGroupId>,
    boot_timeout: Option<HumanDuration>,
) -> Result<Value> {
    let is_mac = node.os == OperatingSystem::Darwin;
    let other_image = default_image.filter(|image| **image != pool.image);
    let mut spec = json!({
        "images": {node.architecture.as_str(): pool.image},
        "instanceTypes": pool.instance_type.as_ref().map_or(json!(GENERAL_TYPES), |name| json!([name])),
        "securityGroups": (!pool.groups.is_empty()).then_some(&pool.groups),
        "instanceProfile": pool.profile,
        "keyPair": pool.key_pair,
        "bootTimeout": boot_timeout.filter(|time| !is_mac || *time > HumanDuration::from_secs(1800)),
        "warmPool": (pool.size > 0).then(|| json!({"running": pool.size})),
        "dedicatedHosts": is_mac.then(|| json!({"maxAllocated": 0})),
        "overrides": [{"namespaces": ["*"], "subnets": node.subnets, "images": Vec::from_iter(other_image), "securityGroups": named_groups}],
    });
    spec.as_object_mut().into_iter().for_each(|spec| spec.retain(|_, value| !value.is_null()));
    serde_json::from_value::<InstanceClassSpec>(spec.clone())?;
    let name = if index == 0 { "default".to_owned() } else { format!("pool-{}", index + 1) };
    Ok(json!({"apiVersion": "solopod.io/v1alpha1", "kind": "InstanceClass", "metadata": {"name": name}, "spec": spec}))
}
