//! What the annotations of a job's pod ask for: a cache, and to start together with others.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use provider_core::pod::Cause;

use super::annotations::{CACHE_FALLBACK_KEYS, CACHE_KEY, CACHE_VOLUME, START_TOGETHER, get, invalid};

const MAX_KEY_BYTES: usize = 512;
const MAX_FALLBACK_KEYS: usize = 10;
const MAX_GROUP_SIZE: u32 = 10_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CacheRequest {
    pub volume: String,
    pub key: String,
    pub fallback_keys: Vec<String>,
}

impl CacheRequest {
    pub fn of(pod: &Pod) -> Result<Option<Self>, Cause> {
        let (volume, key) = match (get(pod, CACHE_VOLUME), get(pod, CACHE_KEY)) {
            (None, None) if get(pod, CACHE_FALLBACK_KEYS).is_none() => return Ok(None),
            (None, _) => return Err(invalid(CACHE_VOLUME, "it is missing; name the emptyDir that is the cache")),
            (_, None) => return Err(invalid(CACHE_KEY, "it is missing; a cache needs a key")),
            (Some(volume), Some(key)) => (volume, key),
        };
        let mut volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
        let empty_dir = volumes.find(|it| it.name == volume).and_then(|it| it.empty_dir.as_ref());
        if empty_dir.is_none_or(|it| it.medium.as_ref().is_some_and(|medium| !medium.is_empty())) {
            let shown: String = volume.chars().take(63).collect();
            return Err(invalid(CACHE_VOLUME, format!("the pod has no emptyDir on disk that is named {shown:?}")));
        }
        let listed = get(pod, CACHE_FALLBACK_KEYS).unwrap_or_default().split([',', '\n']).map(str::trim);
        let fallback_keys: Vec<_> = listed.filter(|key| !key.is_empty()).map(str::to_owned).collect();
        if key.len() > MAX_KEY_BYTES || key.contains([',', '\n']) {
            return Err(invalid(CACHE_KEY, format!("expected one line of up to {MAX_KEY_BYTES} bytes, with no comma")));
        }
        if fallback_keys.len() > MAX_FALLBACK_KEYS || fallback_keys.iter().any(|key| key.len() > MAX_KEY_BYTES) {
            let why = format!("expected up to {MAX_FALLBACK_KEYS} keys of up to {MAX_KEY_BYTES} bytes");
            return Err(invalid(CACHE_FALLBACK_KEYS, why));
        }
        Ok(Some(Self { volume: volume.into(), key: key.into(), fallback_keys }))
    }
}

/// Pods with the same key start together. It has the namespace, as anyone can write another's owner into a pod.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GroupKey {
    namespace: String,
    owner_uid: String,
    pub size: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PodGroup {
    pub key: GroupKey,
    pub timeout: Duration,
}

impl GroupKey {
    pub fn of(pod: &Pod) -> Result<Option<Self>, Cause> {
        let Some(text) = get(pod, START_TOGETHER) else { return Ok(None) };
        let size = text.parse().ok().filter(|size| (1..=MAX_GROUP_SIZE).contains(size));
        let size =
            size.ok_or_else(|| invalid(START_TOGETHER, format!("expected a number from 1 to {MAX_GROUP_SIZE}")))?;
        let owners = pod.owner_references();
        match owners.iter().find(|owner| owner.controller == Some(true)).or(owners.first()) {
            _ if size == 1 => Ok(None),
            Some(owner) => {
                Ok(Some(Self { namespace: pod.namespace().unwrap_or_default(), owner_uid: owner.uid.clone(), size }))
            }
            None => Err(invalid(START_TOGETHER, "the pod has no owner, such as a Job, by which to find the others")),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(annotations: Value) -> Pod {
        let volumes = json!([{"name": "disk", "emptyDir": {}}, {"name": "memory", "emptyDir": {"medium": "Memory"}},
            {"name": "secret", "secret": {}}]);
        let pod = json!({"metadata": {"annotations": annotations}, "spec": {"containers": [], "volumes": volumes}});
        serde_json::from_value(pod).unwrap()
    }

    #[test]
    fn fallback_keys_read_the_same_on_one_line_and_on_several() {
        for text in ["a b,main", " a b , main,", "a b\r\nmain\r\n"] {
            let asked =
                CacheRequest::of(&pod(json!({CACHE_VOLUME: "disk", CACHE_KEY: "k\n", CACHE_FALLBACK_KEYS: text})));
            let CacheRequest { key, fallback_keys, .. } = asked.unwrap().unwrap();
            assert_eq!((key.as_str(), fallback_keys), ("k", vec!["a b".to_owned(), "main".to_owned()]));
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (annotations, named) in [
            (json!({CACHE_KEY: "k"}), CACHE_VOLUME),
            (json!({CACHE_VOLUME: "disk"}), CACHE_KEY),
            (json!({CACHE_VOLUME: "memory", CACHE_KEY: "k"}), CACHE_VOLUME),
            (json!({CACHE_VOLUME: "secret", CACHE_KEY: "k"}), CACHE_VOLUME),
            (json!({CACHE_VOLUME: "none", CACHE_KEY: "k"}), CACHE_VOLUME),
            (json!({CACHE_VOLUME: "disk", CACHE_KEY: "k".repeat(513)}), CACHE_KEY),
            (json!({CACHE_VOLUME: "disk", CACHE_KEY: "k", CACHE_FALLBACK_KEYS: "k,".repeat(11)}), CACHE_FALLBACK_KEYS),
            (json!({START_TOGETHER: "0"}), "from 1 to"),
            (json!({START_TOGETHER: "three"}), "from 1 to"),
            (json!({START_TOGETHER: "3"}), "no owner"),
        ] {
            let pod = pod(annotations);
            let cause = CacheRequest::of(&pod).and_then(|_| GroupKey::of(&pod)).unwrap_err();
            assert!(cause.message.contains(named), "{cause:?}");
        }
    }
}
