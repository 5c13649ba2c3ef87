//! Claims, their volumes, and what is on those.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use serde_json::json;
use testkit::ec2::{Snapshot, VolumeSeed, account};
use vm_agent_proto::v1::EbsVolume;

use crate::api;
use crate::journal::Invariant;
use crate::sabotage::Sabotage;
use crate::world::World;

/// The first two are in one zone, so a pod may have both.
pub const CLAIMS: [&str; 3] = ["plain", "encrypted", "restored"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Content {
    Zeros,
    /// As an encrypted volume reads before it is written.
    Unwritten,
    /// A user's data, which looks just as random.
    Ciphertext,
    FileSystem,
}

/// By volume id.
pub type Contents = BTreeMap<String, Content>;

pub fn create_claims(world: &Arc<World>) {
    let restored = world.dice.one_of([Content::Ciphertext, Content::FileSystem]);
    let seed = |zone: usize| VolumeSeed::new(account::ZONES[zone], 1);
    let volumes = [
        (seed(0), Content::Zeros),
        (seed(0).encrypted(true), Content::Unwritten),
        (seed(1).encrypted(true).snapshot("snap-0123456789abcdef0"), restored),
    ];
    for (name, (seed, content)) in CLAIMS.into_iter().zip(volumes) {
        let id = world.ec2.add_volume(seed).unwrap().id;
        world.journal.note("user", format_args!("has the claim {name}: {id}, {content:?}"));
        let claim = json!({"metadata": {"name": name}, "spec": {"volumeName": name}, "status": {"phase": "Bound"}});
        let claim = api::create(world, "persistentvolumeclaims", "default", claim).unwrap();
        let spec = json!({"claimRef": {"uid": claim["metadata"]["uid"]}, "csi": {"driver": "ebs.csi.aws.com", "volumeHandle": id}});
        api::create(world, "persistentvolumes", "", json!({"metadata": {"name": name}, "spec": spec})).unwrap();
        world.contents.lock().insert(id, content);
    }
}

pub fn claims_of(pod: &Pod) -> impl Iterator<Item = &str> {
    let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    volumes.filter_map(|volume| Some(volume.persistent_volume_claim.as_ref()?.claim_name.as_str()))
}

/// An agent mounts a volume that its instance has, and formats it first if it looks blank. Returns whether it did.
pub fn mount(world: &World, instance: &str, volume: &EbsVolume) -> bool {
    let (id, journal) = (&volume.id, &world.journal);
    let content = world.contents.lock()[id];
    let looks_blank = match content {
        _ if world.suffers(Sabotage::AgentsFormatAnything) => true,
        Content::Zeros => true,
        Content::Unwritten | Content::Ciphertext => volume.may_read_random,
        Content::FileSystem => false,
    };
    if looks_blank {
        if matches!(content, Content::Ciphertext | Content::FileSystem) {
            journal.violate(
                Invariant::DataIsNotFormatted,
                format_args!("{instance} formats {id}, which held {content:?}"),
            );
        }
        world.contents.lock().insert(id.clone(), Content::FileSystem);
    } else if content != Content::FileSystem {
        return false;
    }
    journal.note("machine", format_args!("{instance} mounts {id}"));
    journal.count(if looks_blank { "a first mount" } else { "a later mount" });
    for other in world.machines.find_besides(instance, |other| other.mounted.contains(id)) {
        journal.violate(Invariant::OneWriterPerVolume, format_args!("{id} is mounted on both {other} and {instance}"));
    }
    true
}

/// Looks after each change of the account.
pub async fn judge_deletions(world: Arc<World>) {
    let (ids, mut gone) = (Vec::from_iter(world.contents.lock().keys().cloned()), None);
    let lacks_one = |account: &Snapshot| {
        gone = ids.iter().find(|id| !account.volumes.contains_key(*id));
        gone.is_some()
    };
    world.ec2.wait_until(lacks_one).await;
    world.journal.violate(Invariant::ClaimKeepsVolume, format_args!("{} is gone", gone.unwrap()));
}
