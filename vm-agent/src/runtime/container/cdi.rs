//! Gives containers their GPUs, as the instance's Container Device Interface specs describe them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use oci_spec::runtime::{self as oci, LinuxDevice};
use serde::Deserialize;
use vm_agent_proto::v1::{Container, ContainerKind, PodSpec};

use super::host;
use crate::runtime::api::Error;
use crate::runtime::invocation::User;

/// How the kinds of the specs that count end. A Neuron device is handed over as a GPU is.
const KINDS: [&str; 2] = ["/gpu", "/neuron"];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    kind: String,
    devices: Vec<Device>,
    #[serde(default)]
    container_edits: SpecEdits,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    name: String,
    container_edits: SpecEdits,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct SpecEdits {
    env: Vec<String>,
    device_nodes: Vec<Node>,
    mounts: Vec<Mount>,
    hooks: Vec<Hook>,
    additional_gids: Vec<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Node {
    path: String,
    host_path: Option<String>,
    file_mode: Option<u32>,
    uid: Option<u32>,
    gid: Option<u32>,
}

impl Node {
    /// The container's user owns it unless the spec says otherwise, since the instance's groups mean nothing there.
    fn device(&self, user: &User) -> Result<LinuxDevice, Error> {
        let source = self.host_path.as_ref().unwrap_or(&self.path);
        let found = fs::metadata(source).ok().and_then(|node| host::device(Path::new(&self.path), &node));
        let mut device = found.ok_or_else(|| Error::Create(format!("the GPU device {source} is missing")))?;
        let mode = self.file_mode.map(|mode| mode & 0o777).or(device.file_mode());
        device.set_uid(self.uid.or(Some(user.uid))).set_gid(self.gid.or(Some(user.gid))).set_file_mode(mode);
        Ok(device)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Mount {
    host_path: String,
    container_path: String,
    r#type: Option<String>,
    #[serde(default)]
    options: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Hook {
    hook_name: String,
    path: String,
    args: Option<Vec<String>>,
    env: Option<Vec<String>>,
    timeout: Option<u32>,
}

/// Additions to an OCI spec, in its terms.
#[derive(Debug, Default)]
pub(super) struct Edits {
    pub env: Vec<String>,
    pub devices: Vec<LinuxDevice>,
    pub mounts: Vec<oci::Mount>,
    /// By the name of their stage.
    hooks: BTreeMap<String, Vec<oci::Hook>>,
    pub groups: Vec<u32>,
}

impl Edits {
    #[allow(deprecated, reason = "CDI specs may still name prestart hooks")]
    pub fn oci_hooks(&self) -> oci::Hooks {
        let (mut hooks, at) = (oci::Hooks::default(), |stage: &str| self.hooks.get(stage).cloned());
        hooks.set_prestart(at("prestart")).set_create_runtime(at("createRuntime"));
        hooks.set_create_container(at("createContainer")).set_start_container(at("startContainer"));
        hooks.set_poststart(at("poststart")).set_poststop(at("poststop")).clone()
    }

    fn add(&mut self, edits: &SpecEdits, user: &User) -> Result<(), Error> {
        self.env.extend_from_slice(&edits.env);
        self.groups.extend(edits.additional_gids.iter().filter(|&&gid| gid != 0));
        for node in &edits.device_nodes {
            self.devices.push(node.device(user)?);
        }
        for Mount { host_path, container_path, r#type, options } in &edits.mounts {
            let mut mount = oci::Mount::default();
            mount.set_source(Some(host_path.into())).set_destination(container_path.into());
            self.mounts.push(mount.set_typ(r#type.clone()).set_options(Some(options.clone())).clone());
        }
        for Hook { hook_name, path, args, env, timeout } in &edits.hooks {
            let mut hook = oci::Hook::default();
            hook.set_path(path.into()).set_args(args.clone()).set_env(env.clone()).set_timeout(timeout.map(i64::from));
            self.hooks.entry(hook_name.clone()).or_default().push(hook);
        }
        Ok(())
    }
}

fn gpu_count(container: &Container) -> usize {
    container.resources.map_or(0, |resources| resources.gpus as usize)
}

/// Containers that run at the same time get different GPUs.
fn first_gpu(pod: &PodSpec, container: &Container) -> usize {
    let earlier = pod.containers.iter().take_while(|other| other.name != container.name);
    earlier.filter(|other| other.kind() != ContainerKind::Init).map(gpu_count).sum()
}

pub(super) fn gpu_edits(dirs: &[PathBuf], pod: &PodSpec, container: &Container, user: &User) -> Result<Edits, Error> {
    let (mut edits, first, count) = (Edits::default(), first_gpu(pod, container), gpu_count(container));
    if count == 0 {
        return Ok(edits);
    }
    let specs = read_gpu_specs(dirs)?;
    if specs.is_empty() {
        let dirs: Vec<_> = dirs.iter().map(|dir| dir.to_string_lossy()).collect();
        return Err(Error::Create(format!(
            "the container asks for a GPU, and no CDI spec in {} describes one; the instance's image needs the \
             driver and its container toolkit",
            dirs.join(" or ")
        )));
    }
    // A GPU is also listed under other names, such as its UUID and `all`.
    let mut gpus = BTreeMap::new();
    for (position, spec) in specs.iter().enumerate() {
        let numbered = spec.devices.iter().filter_map(|device| Some((device.name.parse::<u32>().ok()?, device)));
        gpus.extend(numbered.map(|(number, device)| ((&spec.kind, number), (position, device))));
    }
    if gpus.len() < first + count {
        let (needed, found) = (first + count, gpus.len());
        return Err(Error::Create(format!(
            "the pod needs {needed} GPUs, and the instance's CDI specs describe {found}"
        )));
    }
    let mut applied = Vec::new();
    for (position, device) in gpus.into_values().skip(first).take(count) {
        if !applied.contains(&position) {
            applied.push(position);
            edits.add(&specs[position].container_edits, user)?;
        }
        edits.add(&device.container_edits, user)?;
    }
    Ok(edits)
}

/// A file that cannot be read may be another device's, so it is an error only if no other describes GPUs.
fn read_gpu_specs(dirs: &[PathBuf]) -> Result<Vec<Spec>, Error> {
    let (mut specs, mut failure) = (Vec::new(), None);
    for dir in dirs {
        let mut paths: Vec<_> = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        paths.sort();
        for path in paths.iter().filter(|path| path.extension().is_some_and(|end| end == "json" || end == "yaml")) {
            match read_spec(path) {
                Ok(spec) => specs.extend(KINDS.iter().any(|kind| spec.kind.ends_with(kind)).then_some(spec)),
                Err(error) => failure = Some(format!("cannot read the CDI spec {}: {error}", path.display())),
            }
        }
    }
    failure.filter(|_| specs.is_empty()).map_or(Ok(specs), |message| Err(Error::Create(message)))
}

fn read_spec(path: &Path) -> Result<Spec, Box<dyn std::error::Error>> {
    // JSON is YAML too.
    Ok(serde_saphyr::from_str(&fs::read_to_string(path)?)?)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use vm_agent_proto::v1::Resources;

    use super::*;

    const SPEC: &str = r#"
cdiVersion: 0.5.0
kind: example.com/gpu
devices:
- {name: "0", containerEdits: {deviceNodes: [{path: /dev/gpu0, hostPath: /dev/null}]}}
- {name: "1", containerEdits: {deviceNodes: [{path: /dev/gpu1, hostPath: /dev/zero, fileMode: 432, gid: 44}]}}
- {name: all, containerEdits: {env: [ALL=1]}}
containerEdits:
  env: [DRIVER=1]
  hooks: [{hookName: createContainer, path: /bin/hook}]
"#;

    fn user() -> User {
        User { uid: 100, gid: 101, groups: Vec::new(), home: "/".into() }
    }

    #[test]
    fn a_device_belongs_to_the_containers_user_unless_the_spec_says_otherwise() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("gpu.yaml"), SPEC).unwrap();
        let resources = Some(Resources { gpus: 2, ..Resources::default() });
        let container = Container { resources, ..Container::default() };
        let edits = gpu_edits(&[dir.path().into()], &PodSpec::default(), &container, &user()).unwrap();
        let access = |device: &LinuxDevice| json!([device.uid(), device.gid(), device.file_mode()]);
        assert_eq!(access(&edits.devices[0]), json!([100, 101, 0o666]));
        assert_eq!(access(&edits.devices[1]), json!([100, 44, 0o660]));
    }

    #[test]
    fn containers_that_run_together_get_different_gpus() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("gpu.yaml"), SPEC).unwrap();
        let kinds =
            [(ContainerKind::Init, 2), (ContainerKind::App, 1), (ContainerKind::App, 1), (ContainerKind::App, 1)];
        let containers = kinds.iter().enumerate().map(|(number, &(kind, gpus))| Container {
            name: number.to_string(),
            kind: kind.into(),
            resources: Some(Resources { gpus, ..Resources::default() }),
            ..Container::default()
        });
        let pod = PodSpec { containers: containers.collect(), ..PodSpec::default() };
        let edits = |number: usize| gpu_edits(&[dir.path().into()], &pod, &pod.containers[number], &user());
        let paths =
            |number| edits(number).unwrap().devices.iter().map(|device| json!(device.path())).collect::<Value>();
        assert_eq!(
            [paths(0), paths(1), paths(2)],
            [json!(["/dev/gpu0", "/dev/gpu1"]), json!(["/dev/gpu0"]), json!(["/dev/gpu1"])]
        );
        let both = edits(0).unwrap();
        assert_eq!(json!(both.oci_hooks()), json!({"createContainer": [{"path": "/bin/hook"}]}));
        assert_eq!(both.env, ["DRIVER=1"]);
        assert_eq!(edits(3).unwrap_err().to_string(), "the pod needs 3 GPUs, and the instance's CDI specs describe 2");
    }
}
