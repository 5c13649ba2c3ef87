//! The files of configMap, secret, downwardAPI and projected volumes.

use std::collections::BTreeMap;

use bytes::Bytes;
use k8s_openapi::api::core::v1::{
    DownwardAPIVolumeFile, KeyToPath, ServiceAccountTokenProjection, Volume, VolumeProjection,
};

use super::downward;
use super::scope::Scope;
use super::sources::{Kind, ObjectKey, ResolveError};
use crate::pod::VolumeFile;

const DEFAULT_MODE: i32 = 0o644;
const PRIVATE_MODE: i32 = 0o600;

/// One source of a volume's files.
pub(super) enum Part<'a> {
    Object { key: ObjectKey, items: &'a [KeyToPath], optional: Option<bool> },
    Downward(&'a [DownwardAPIVolumeFile]),
    Token(&'a ServiceAccountTokenProjection),
    Unsupported,
}

/// The sources of a volume and its default mode, or `None` if it is not made of files.
pub(super) fn parts(volume: &Volume) -> Option<(Vec<Part<'_>>, Option<i32>)> {
    Some(match volume {
        Volume { config_map: Some(map), .. } => {
            (vec![object(Kind::ConfigMap, &map.name, &map.items, map.optional)], map.default_mode)
        }
        Volume { secret: Some(secret), .. } => {
            let name = secret.secret_name.as_deref().unwrap_or_default();
            (vec![object(Kind::Secret, name, &secret.items, secret.optional)], secret.default_mode)
        }
        Volume { downward_api: Some(downward), .. } => {
            (vec![Part::Downward(downward.items.as_deref().unwrap_or_default())], downward.default_mode)
        }
        Volume { projected: Some(projected), .. } => {
            let sources = projected.sources.iter().flatten().filter(|source| **source != VolumeProjection::default());
            (sources.map(projection).collect(), projected.default_mode)
        }
        _ => return None,
    })
}

fn projection(source: &VolumeProjection) -> Part<'_> {
    match source {
        VolumeProjection { config_map: Some(map), .. } => object(Kind::ConfigMap, &map.name, &map.items, map.optional),
        VolumeProjection { secret: Some(secret), .. } => {
            object(Kind::Secret, &secret.name, &secret.items, secret.optional)
        }
        VolumeProjection { downward_api: Some(downward), .. } => {
            Part::Downward(downward.items.as_deref().unwrap_or_default())
        }
        VolumeProjection { service_account_token: Some(token), .. } => Part::Token(token),
        _ => Part::Unsupported,
    }
}

fn object<'a>(kind: Kind, name: &str, items: &'a Option<Vec<KeyToPath>>, optional: Option<bool>) -> Part<'a> {
    Part::Object { key: kind.named(name), items: items.as_deref().unwrap_or_default(), optional }
}

/// The volume's files in the order of their paths, or `None` if it is not made of files.
pub(super) fn volume_files(scope: &Scope, volume: &Volume) -> Option<Result<Vec<VolumeFile>, ResolveError>> {
    let (parts, mode) = parts(volume)?;
    let mut files = Files { by_path: BTreeMap::new(), default_mode: mode.unwrap_or(DEFAULT_MODE) };
    let outcome = parts.iter().try_for_each(|part| add_part(scope, part, &mut files));
    Some(outcome.map(|()| files.by_path.into_values().collect()))
}

fn add_part(scope: &Scope, part: &Part<'_>, files: &mut Files) -> Result<(), ResolveError> {
    match part {
        Part::Object { key, items, optional } => {
            let Some(data) = scope.sources.object(key, *optional)? else { return Ok(()) };
            if items.is_empty() {
                for (name, content) in data.entries.iter().chain(&data.binary_entries) {
                    files.add(name, content.clone(), None, None);
                }
            }
            for item in *items {
                match data.entries.get(&item.key).or_else(|| data.binary_entries.get(&item.key)) {
                    Some(content) => files.add(&item.path, content.clone(), item.mode, None),
                    None if *optional == Some(true) => {}
                    None => {
                        let what = match key.kind {
                            Kind::ConfigMap => "configmap references non-existent config key",
                            Kind::Secret => "references non-existent secret key",
                        };
                        return Err(ResolveError::Failed(format!("{what}: {}", item.key)));
                    }
                }
            }
        }
        Part::Downward(items) => {
            for item in *items {
                let text = match (&item.field_ref, &item.resource_field_ref) {
                    (Some(field), _) => downward::field(scope, &field.field_path)?,
                    (_, Some(selector)) => downward::resource(scope, selector, None)?,
                    _ => String::new(),
                };
                files.add(&item.path, text.into(), item.mode, None);
            }
        }
        Part::Token(projection) => {
            let token = scope.sources.token(&(*projection).into())?.clone();
            let owner = common_user(scope);
            let has_group = scope.spec.security_context.as_ref().is_some_and(|context| context.fs_group.is_some());
            files.add(&projection.path, token, (owner.is_some() || has_group).then_some(PRIVATE_MODE), owner);
        }
        Part::Unsupported => {
            let supported = "configMap, secret, downwardAPI and serviceAccountToken";
            return Err(ResolveError::Failed(format!("of the projected sources, this node supports only {supported}")));
        }
    }
    Ok(())
}

/// The user that every container is set to run as, if there is one.
fn common_user(scope: &Scope) -> Option<u32> {
    let of_pod = scope.spec.security_context.as_ref().and_then(|context| context.run_as_user);
    let containers = scope.spec.containers.iter().chain(scope.spec.init_containers.iter().flatten());
    let mut users =
        containers.map(|container| container.security_context.as_ref().and_then(|own| own.run_as_user).or(of_pod));
    let first = users.next()??;
    users.all(|user| user == Some(first)).then(|| first.try_into().ok())?
}

struct Files {
    by_path: BTreeMap<String, VolumeFile>,
    default_mode: i32,
}

impl Files {
    fn add(&mut self, path: &str, content: Bytes, mode: Option<i32>, owner: Option<u32>) {
        let path = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect::<Vec<_>>().join("/");
        let mode = mode.unwrap_or(self.default_mode).unsigned_abs() & 0o777;
        self.by_path.insert(path.clone(), VolumeFile { path, content, mode, owner });
    }
}
