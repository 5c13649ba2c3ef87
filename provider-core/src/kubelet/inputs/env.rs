//! A container's variables, and everything in its spec that refers to them.

use k8s_openapi::api::core::v1::{Container, EnvVar, EnvVarSource, FileKeySelector, VolumeMount};
use kube::ResourceExt;

use super::downward;
use super::expand::expand;
use super::scope::Scope;
use super::sources::{Kind, ResolveError, Variables};

/// As on a kubelet, a probe sees only what the spec spells out: its command can show in an event.
pub(super) fn substitute_in_probes(scope: &Scope, container: &mut Container) -> Result<(), ResolveError> {
    let as_written = |variable: &EnvVar| (variable.name.clone(), variable.value.clone().unwrap_or_default());
    let written: Variables = container.env.iter().flatten().map(as_written).collect();
    let probes = [&mut container.startup_probe, &mut container.readiness_probe, &mut container.liveness_probe];
    let probes = probes.into_iter().filter_map(|probe| Some(&mut probe.as_mut()?.exec.as_mut()?.command));
    for word in probes.flatten().flatten() {
        *word = expand(word, &scope.budget, |name| written.get(name).map(String::as_str))?;
    }
    Ok(())
}

/// Leaves only literal values in `container`.
pub(super) fn substitute(scope: &Scope, container: &mut Container) -> Result<(), ResolveError> {
    let variables = container_variables(scope, container)?;
    for word in [&mut container.command, &mut container.args].into_iter().flatten().flatten() {
        *word = expand_variables(scope, word, &variables)?;
    }
    for mount in container.volume_mounts.iter_mut().flatten() {
        expand_sub_path(scope, mount, &variables)?;
    }
    let literal = |(name, value)| EnvVar { name, value: Some(value), value_from: None };
    container.env = Some(variables.into_iter().map(literal).collect());
    container.env_from = None;
    Ok(())
}

fn expand_variables(scope: &Scope, text: &str, variables: &Variables) -> Result<String, ResolveError> {
    expand(text, &scope.budget, |name| value_of(scope, variables, name))
}

fn value_of<'a>(scope: &'a Scope, variables: &'a Variables, name: &str) -> Option<&'a str> {
    variables.get(name).map(String::as_str).or_else(|| scope.sources.service_env().ok()?.links.get(name))
}

fn container_variables(scope: &Scope, container: &Container) -> Result<Variables, ResolveError> {
    let mut variables = Variables::clone(&scope.sources.service_env()?.api_server);
    for source in container.env_from.iter().flatten() {
        let map = source.config_map_ref.as_ref().map(|map| (Kind::ConfigMap.named(&map.name), map.optional));
        let secret = source.secret_ref.as_ref().map(|secret| (Kind::Secret.named(&secret.name), secret.optional));
        let Some((object, optional)) = map.or(secret) else { continue };
        for (key, value) in scope.sources.object(&object, optional)?.into_iter().flat_map(|data| &data.entries) {
            let name = format!("{}{key}", source.prefix.as_deref().unwrap_or_default());
            scope.budget.spend(name.len())?;
            variables.insert(name, to_text(scope, value)?);
        }
    }
    let mut file_values = scope.sources.env_requests.get(&container.name).into_iter().flat_map(|it| &it.file_values);
    for variable in container.env.iter().flatten() {
        let value = match &variable.value_from {
            Some(EnvVarSource { file_key_ref: Some(file), .. }) => from_file(scope, file, file_values.next())?,
            Some(source) => look_up(scope, source, container)?,
            None => Some(expand_variables(scope, variable.value.as_deref().unwrap_or_default(), &variables)?),
        };
        variables.extend(value.map(|value| (variable.name.clone(), value)));
    }
    Ok(variables)
}

/// As on a kubelet, an empty value counts as none.
fn from_file(
    scope: &Scope,
    FileKeySelector { key, optional, path, volume_name }: &FileKeySelector,
    found: Option<&Result<Option<String>, String>>,
) -> Result<Option<String>, ResolveError> {
    let file = format!("file {path:?} of volume {volume_name:?}");
    match found.ok_or(ResolveError::Loading)? {
        Ok(Some(value)) if !value.is_empty() => to_text(scope, value.as_bytes()).map(Some),
        Ok(_) if *optional == Some(true) => Ok(None),
        Ok(_) => Err(ResolveError::Failed(format!("environment variable key {key:?} not found in {file}"))),
        Err(why) => Err(ResolveError::Failed(format!("couldn't parse env {file}: {why}"))),
    }
}

fn to_text(scope: &Scope, bytes: &[u8]) -> Result<String, ResolveError> {
    scope.budget.spend(bytes.len())?;
    Ok(String::from_utf8_lossy(bytes).into_owned())
}

/// `None` for an optional source that is not there.
fn look_up(scope: &Scope, source: &EnvVarSource, container: &Container) -> Result<Option<String>, ResolveError> {
    let (kind, kind_name, name, key, optional) = match source {
        EnvVarSource { field_ref: Some(field), .. } => return downward::field(scope, &field.field_path).map(Some),
        EnvVarSource { resource_field_ref: Some(selector), .. } => {
            return downward::resource(scope, selector, Some(container)).map(Some);
        }
        EnvVarSource { config_map_key_ref: Some(map), .. } => {
            (Kind::ConfigMap, "ConfigMap", &map.name, &map.key, map.optional)
        }
        EnvVarSource { secret_key_ref: Some(secret), .. } => {
            (Kind::Secret, "Secret", &secret.name, &secret.key, secret.optional)
        }
        _ => {
            let supported = "fieldRef, resourceFieldRef, configMapKeyRef, secretKeyRef and fileKeyRef";
            return Err(ResolveError::Failed(format!(
                "of the sources of a variable, this node supports only {supported}"
            )));
        }
    };
    match scope.sources.object(&kind.named(name), optional)?.and_then(|data| data.entries.get(key)) {
        Some(value) => to_text(scope, value).map(Some),
        None if optional == Some(true) => Ok(None),
        None => {
            let namespace = scope.pod.namespace().unwrap_or_default();
            Err(ResolveError::Failed(format!("couldn't find key {key} in {kind_name} {namespace}/{name}")))
        }
    }
}

fn expand_sub_path(scope: &Scope, mount: &mut VolumeMount, variables: &Variables) -> Result<(), ResolveError> {
    let Some(expression) = mount.sub_path_expr.take().filter(|text| !text.is_empty()) else { return Ok(()) };
    let mut missing = Vec::new();
    let path = expand(&expression, &scope.budget, |name| {
        let value = value_of(scope, variables, name).filter(|value| !value.is_empty());
        missing.extend(value.is_none().then(|| name.to_owned()));
        value
    })?;
    // The messages name the expression, as its value may come from a Secret.
    if !missing.is_empty() {
        return Err(ResolveError::Failed(format!("missing value for {}", missing.join(", "))));
    }
    if path.starts_with('/') {
        return Err(ResolveError::Failed(format!("error SubPath `{expression}` must not be an absolute path")));
    }
    if path.split('/').any(|part| part == "..") {
        return Err(ResolveError::Failed(format!("unable to provision SubPath `{expression}`: must not contain '..'")));
    }
    mount.sub_path = Some(path);
    Ok(())
}
