//! The controller's requests, and the rules for refusing them.

use std::collections::BTreeSet;
use std::sync::Arc;

use vm_agent_proto::MAX_CONTAINERS;
use vm_agent_proto::v1::PodSpec;

use super::pod::PodModel;
use crate::dns_label::is_dns_label;
use crate::time::Nanos;

const MAX_UID_BYTES: usize = 128;

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("the instance belongs to another pod")]
    Taken,
    #[error("the pod has not claimed the instance")]
    Unclaimed,
    #[error("the instance is about to end")]
    Interrupted,
    #[error("generation {offered} is older than {held}")]
    Older { offered: u64, held: u64 },
    #[error("generation {0} was applied with other content")]
    Differs(u64),
    #[error("{0}")]
    Invalid(String),
}

impl PodModel {
    pub fn claim(&mut self, uid: &str) -> Result<(), Refusal> {
        if uid.is_empty() || uid.len() > MAX_UID_BYTES {
            return Err(Refusal::Invalid(format!("a pod's uid has 1 to {MAX_UID_BYTES} bytes")));
        }
        if self.record.pod_uid.is_none() {
            if self.record.interruption.is_some() || self.disruption.shutdown_by.is_some() {
                return Err(Refusal::Interrupted);
            }
            self.record.pod_uid = Some(uid.to_owned());
        }
        self.check_owner(uid)
    }

    /// Refuses a spec that cannot be applied, or says whether it is new.
    pub fn check(&self, spec: &PodSpec) -> Result<bool, Refusal> {
        self.check_owner(&spec.uid)?;
        let (offered, held) = (spec.generation, self.spec.generation);
        if offered == 0 {
            Err(Refusal::Invalid("generations begin at 1".into()))
        } else if offered < held {
            Err(Refusal::Older { offered, held })
        } else if offered > held {
            self.check_containers(spec).map(|()| true).map_err(Refusal::Invalid)
        } else if *spec == *self.spec {
            Ok(false)
        } else {
            Err(Refusal::Differs(held))
        }
    }

    /// Takes a spec that passed [`Self::check`].
    pub fn apply(&mut self, spec: PodSpec) {
        self.spec = Arc::new(spec);
    }

    pub fn stop(&mut self, uid: &str, grace_ends: Nanos) -> Result<(), Refusal> {
        self.check_owner(uid).map(|()| self.stop_by(grace_ends))
    }

    fn check_owner(&self, uid: &str) -> Result<(), Refusal> {
        match &self.record.pod_uid {
            None => Err(Refusal::Unclaimed),
            Some(owner) if owner != uid => Err(Refusal::Taken),
            Some(_) => Ok(()),
        }
    }

    fn check_containers(&self, spec: &PodSpec) -> Result<(), String> {
        if !(1..=MAX_CONTAINERS).contains(&spec.containers.len()) {
            return Err(format!("a pod has 1 to {MAX_CONTAINERS} containers"));
        }
        let mut names = BTreeSet::new();
        for name in spec.containers.iter().map(|container| &container.name) {
            if !is_dns_label(name) {
                let shown: String = name.chars().take(80).collect();
                return Err(format!("the container name {shown:?} is not a DNS label"));
            }
            if !names.insert(name) {
                return Err(format!("two containers are named {name:?}"));
            }
        }
        match self.record.containers.keys().find(|name| !names.contains(name)) {
            Some(name) => Err(format!("the container {name:?} cannot be removed")),
            None => Ok(()),
        }
    }
}
