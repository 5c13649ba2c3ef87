//! Gives a copy from `kubectl debug --copy-to` the class of its original.
//!
//! Such a copy has no annotations, and nothing says whose copy it is. But it has the original's volumes, and among
//! them that for the service account's token, whose name the API server drew at random.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;

use crate::class::annotations::{self, CLASS};

const TOKEN_VOLUME: &str = "kube-api-access-";

/// The namespace, the service account, the token's volume and the first container.
type Likeness = [String; 4];

/// The UID and the class of each pod that names one.
#[derive(Default)]
pub(super) struct Originals(Mutex<BTreeMap<Likeness, (Option<String>, String)>>);

fn likeness(pod: &Pod) -> Option<Likeness> {
    let spec = pod.spec.as_ref()?;
    let token = spec.volumes.iter().flatten().find(|volume| volume.name.starts_with(TOKEN_VOLUME))?;
    let (namespace, account) = (pod.metadata.namespace.as_ref()?, spec.service_account_name.as_ref()?);
    Some([namespace, account, &token.name, &spec.containers.first()?.name].map(String::clone))
}

impl Originals {
    pub fn add(&self, pod: &Pod) {
        if let Some((class, likeness)) = annotations::get(pod, CLASS).and_then(|class| Some((class, likeness(pod)?))) {
            self.0
                .lock()
                .entry(likeness)
                .or_insert_with(|| (pod.metadata.uid.clone(), class.chars().take(253).collect()));
        }
    }

    pub fn remove(&self, pod: &Pod) {
        let mut all = self.0.lock();
        if let Some(own) = likeness(pod).filter(|own| all.get(own).is_some_and(|(uid, _)| *uid == pod.metadata.uid)) {
            all.remove(&own);
        }
    }

    pub fn class_for(&self, copy: &Pod) -> Option<String> {
        let is_bare =
            annotations::get(copy, CLASS).is_none() && copy.metadata.owner_references.iter().flatten().count() == 0;
        Some(self.0.lock().get(&likeness(copy).filter(|_| is_bare)?)?.1.clone())
    }
}
