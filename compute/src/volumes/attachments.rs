//! Waiting for a pod's EBS volumes, attaching them and detaching them.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::{join_all, try_join_all};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use provider_core::cloud::CloudError;
use provider_core::pod::Cause;
use provider_core::{InstanceId, PodUid, VolumeId};
use vm_agent_proto::v1::volume::Source;

use super::holds::{Hold, Holder};
use super::{PodVolume, Volumes};
use crate::ec2::{Volume, VolumeAttachment, action, explain};

const FAILED_ATTACH: &str = "FailedAttachVolume";

/// The names of the pods that were found to have volumes, so that a long wait lists the pods only once for each.
pub(crate) type KnownUsers = BTreeMap<(VolumeId, Option<InstanceId>), Option<String>>;

/// In the order in which every pod attaches them, so that two never wait for each other.
fn ebs_ids(volumes: &[PodVolume]) -> Vec<VolumeId> {
    volumes.iter().filter_map(|volume| volume.ebs_id.clone()).collect::<BTreeSet<_>>().into_iter().collect()
}

fn claim_of<'a>(volumes: &'a [PodVolume], id: &VolumeId) -> &'a str {
    volumes.iter().find(|it| it.ebs_id.as_ref() == Some(id)).and_then(|it| it.claim.as_deref()).unwrap_or_default()
}

fn in_use(claim: &str, id: &VolumeId, user: &str) -> Cause {
    Cause::new("VolumeInUse", format!("PersistentVolumeClaim {claim} ({id}) is in use by {user}"))
}

fn failed(error: &CloudError) -> Cause {
    Cause::new(FAILED_ATTACH, explain(error).message)
}

/// The names that the EBS CSI driver uses too: `/dev/xvdaa`, `/dev/xvdab` and on.
pub(super) fn device_name(index: usize) -> String {
    let letter = |number: usize| char::from(b'a' + (number % 26) as u8);
    format!("/dev/xvd{}{}", letter(index / 26), letter(index))
}

/// The zone that all are in.
pub(super) fn common_zone(volumes: &[Volume]) -> Result<Option<&str>, Cause> {
    if let Some(shared) = volumes.iter().find(|volume| volume.is_multi_attach) {
        let why = "so EC2 would not keep it to one writer";
        return Err(Cause::new("Unsupported", format!("volume {} has Multi-Attach enabled, {why}", shared.id)));
    }
    match volumes.iter().zip(volumes.iter().skip(1)).find(|(a, b)| a.zone != b.zone) {
        Some((a, b)) => {
            Err(Cause::new(FAILED_ATTACH, format!("volume {} is in {}, and {} in {}", a.id, a.zone, b.id, b.zone)))
        }
        None => Ok(volumes.first().map(|volume| volume.zone.as_str())),
    }
}

impl Volumes {
    pub(crate) fn hold(&self, pod: &Pod, uid: &PodUid, volumes: &[PodVolume], is_placed: bool) -> Result<Hold, Cause> {
        let own = Holder { uid: uid.clone(), namespace: pod.namespace().unwrap_or_default(), name: pod.name_any() };
        self.holds.take(&own, ebs_ids(volumes), is_placed).map_err(|(id, other)| {
            let user = match other {
                other if other.namespace != own.namespace => "a pod of another namespace".to_owned(),
                other if other.name == own.name => format!("the earlier pod {}", other.name),
                other => format!("pod {}", other.name),
            };
            in_use(claim_of(volumes, &id), &id, &user)
        })
    }

    pub(crate) fn hold_dropped(&self) -> impl Future<Output = ()> {
        self.holds.dropped.notified()
    }

    /// The zone and the number of the EBS volumes, if nothing has any of them.
    pub(crate) async fn check_available(
        &self,
        pod: &Pod,
        volumes: &[PodVolume],
        users: &mut KnownUsers,
    ) -> Result<Option<(String, usize)>, Cause> {
        let found = self.describe_all(volumes).await?;
        let zone = common_zone(&found)?;
        for volume in &found {
            if let Some(attachment) = &volume.attachment {
                return Err(self.attached_elsewhere(pod, volumes, &volume.id, attachment, users).await);
            }
        }
        Ok(zone.map(|zone| (zone.to_owned(), found.len())))
    }

    /// Takes the next steps, and returns whether all are attached. Only then are `volumes` marked as ready to mount.
    pub(crate) async fn attach(
        &self,
        pod: &Pod,
        volumes: &mut [PodVolume],
        instance: &InstanceId,
        users: &mut KnownUsers,
    ) -> Result<bool, Cause> {
        let found = self.describe_all(volumes).await?;
        common_zone(&found)?;
        for (index, Volume { id, attachment, .. }) in found.iter().enumerate() {
            match attachment {
                Some(attachment) if attachment.instance.as_ref() == Some(instance) => {}
                Some(attachment) => return Err(self.attached_elsewhere(pod, volumes, id, attachment, users).await),
                None => {
                    let device = device_name(index);
                    match self.gate.call(action::ATTACH_VOLUME, || self.ec2.attach_volume(id, instance, &device)).await
                    {
                        // An earlier try may have worked, or the listing was behind. The next one tells.
                        Err(error) if error.code == "VolumeInUse" => return Ok(false),
                        attached => attached.map_err(|error| failed(&error))?,
                    }
                }
            }
        }
        if !found.iter().all(|volume| volume.attachment.as_ref().is_some_and(|it| it.is_attached)) {
            return Ok(false);
        }
        for PodVolume { ebs_id, source, .. } in volumes {
            if let (Source::Ebs(ebs), Some(found)) = (source, found.iter().find(|it| Some(&it.id) == ebs_id.as_ref())) {
                (ebs.waiting, ebs.may_read_random) = (None, found.is_encrypted && !found.has_snapshot);
            }
        }
        Ok(true)
    }

    /// Takes the next steps, and returns whether the instance has none left. Its agent must have released them.
    pub(crate) async fn detach(&self, volumes: &[PodVolume], instance: &InstanceId) -> Result<bool, CloudError> {
        let detach = async |id: VolumeId| {
            let attachment = self.describe.request(id.clone()).await?.and_then(|volume| volume.attachment);
            let Some(own) = attachment.filter(|it| it.instance.as_ref() == Some(instance)) else { return Ok(true) };
            if own.is_attached {
                match self.gate.call(action::DETACH_VOLUME, || self.ec2.detach_volume(&id, instance)).await {
                    Err(error) if matches!(&*error.code, "IncorrectState" | "InvalidAttachment.NotFound") => {}
                    detached => detached?,
                }
            }
            Ok(false)
        };
        let outcomes = join_all(ebs_ids(volumes).into_iter().map(detach)).await;
        outcomes.into_iter().try_fold(true, |all, outcome| outcome.map(|is_detached| all && is_detached))
    }

    async fn describe_all(&self, volumes: &[PodVolume]) -> Result<Vec<Volume>, Cause> {
        let describe = |id: VolumeId| async move {
            let found = self.describe.request(id.clone()).await.map_err(|error| failed(&error))?;
            let claim = claim_of(volumes, &id);
            found.ok_or_else(|| Cause::new(FAILED_ATTACH, format!("EC2 has no volume {id}, which is that of {claim}")))
        };
        try_join_all(ebs_ids(volumes).into_iter().map(describe)).await
    }

    async fn attached_elsewhere(
        &self,
        pod: &Pod,
        volumes: &[PodVolume],
        id: &VolumeId,
        VolumeAttachment { instance, .. }: &VolumeAttachment,
        users: &mut KnownUsers,
    ) -> Cause {
        let (claim, key) = (claim_of(volumes, id), (id.clone(), instance.clone()));
        let user = match users.get(&key) {
            Some(known) => known.clone(),
            None => self.other_user(pod, claim, instance.as_ref()).await,
        };
        *users = [(key, user.clone())].into();
        let machine = instance.as_ref().map_or("another service".into(), |id| format!("instance {id}"));
        in_use(claim, id, &user.map_or(machine.clone(), |user| format!("{user} ({machine})")))
    }
}
