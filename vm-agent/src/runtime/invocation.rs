//! What a container runs and with which environment, by Kubernetes' rules.

use std::collections::BTreeMap;

use oci_spec::image::Config;
use serde::{Deserialize, Serialize};
use vm_agent_proto::v1::{Container, PodSpec};

use super::api::Error;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
pub(super) const TERMINAL_TYPE: &str = "xterm";

/// Holds secrets.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Invocation {
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub working_dir: String,
}

/// Who a command runs as.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

impl Invocation {
    pub fn new(pod: &PodSpec, container: &Container, image: &Config, user: &User) -> Result<Self, Error> {
        let from_image = |list: &Option<Vec<String>>| list.clone().unwrap_or_default();
        // `ENTRYPOINT [""]` is how an image clears its base's.
        let entrypoint = Some(from_image(image.entrypoint())).filter(|list| list != &[""]).unwrap_or_default();
        let args = match (&container.command[..], &container.args[..]) {
            ([], []) => [entrypoint, from_image(image.cmd())].concat(),
            ([], args) => [&entrypoint, args].concat(),
            (command, args) => [command, args].concat(),
        };
        if args.is_empty() {
            return Err(Error::Create("no command specified".into()));
        }

        let defaults = [("PATH", DEFAULT_PATH), ("HOSTNAME", &pod.hostname), ("HOME", &user.home)];
        let env: BTreeMap<String, String> = defaults
            .into_iter()
            .chain(container.tty.then_some(("TERM", TERMINAL_TYPE)))
            .chain(image.env().iter().flatten().filter_map(|entry| entry.split_once('=')))
            .chain(container.env.iter().map(|variable| (&*variable.name, &*variable.value)))
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        // Caught here, because runc's message would show the value.
        if let Some((name, _)) = env.iter().find(|(_, value)| value.contains('\0')) {
            return Err(Error::Start(format!("the value of the environment variable {name} contains a NUL byte")));
        }
        if let Some(name) = env.keys().find(|name| name.is_empty() || name.contains(['=', '\0'])) {
            return Err(Error::Config(format!("{name:?} cannot be the name of an environment variable")));
        }

        let working_dir = match &*container.working_dir {
            "" => image.working_dir().as_deref().unwrap_or_default(),
            dir => dir,
        };
        Ok(Self { args, env, working_dir: absolute(working_dir) })
    }
}

/// A path in a container, where a relative one begins at the root.
pub(super) fn absolute(path: &str) -> String {
    let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    format!("/{}", parts.join("/"))
}

/// Applies `runAsNonRoot` in a kubelet's words. `default_user` is who runs without `runAsUser`; empty means root.
pub(super) fn check_non_root(pod: &PodSpec, container: &Container, default_user: &str) -> Result<(), Error> {
    let Some(security) = container.security.as_ref().filter(|security| security.run_as_non_root) else {
        return Ok(());
    };
    let name = default_user.split(':').next().filter(|name| !name.is_empty()).unwrap_or("0");
    let problem = match (security.run_as_user, name.parse::<u32>()) {
        (Some(0), _) => "container's runAsUser breaks non-root policy".into(),
        (None, Ok(0)) => "container has runAsNonRoot and image will run as root".into(),
        (None, Err(_)) => {
            format!(
                "container has runAsNonRoot and image has non-numeric user ({name}), cannot verify user is non-root"
            )
        }
        _ => return Ok(()),
    };
    let PodSpec { name, namespace, uid, .. } = pod;
    Err(Error::Config(format!("{problem} (pod: \"{name}_{namespace}({uid})\", container: {})", container.name)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use vm_agent_proto::v1::{Security, Variable};

    use super::*;

    fn invoke(container: Container, image: serde_json::Value) -> Result<Invocation, Error> {
        let pod = PodSpec { hostname: "web".into(), ..PodSpec::default() };
        let user = User { uid: 0, gid: 0, groups: vec![], home: "/root".into() };
        Invocation::new(&pod, &container, &serde_json::from_value(image).unwrap(), &user)
    }

    #[test]
    fn command_and_args_replace_the_images() {
        let words = |text: &str| text.split_whitespace().map(String::from).collect::<Vec<_>>();
        for (command, args, expected) in [("", "", "e c"), ("", "a", "e a"), ("x", "", "x"), ("x", "a", "x a")] {
            let container = Container { command: words(command), args: words(args), ..Container::default() };
            assert_eq!(invoke(container, json!({"Entrypoint": ["e"], "Cmd": ["c"]})).unwrap().args, words(expected));
        }
        assert_eq!(invoke(Container::default(), json!({"Entrypoint": [""], "Cmd": ["c"]})).unwrap().args, ["c"]);
        assert!(matches!(invoke(Container::default(), json!({})), Err(Error::Create(_))));
    }

    #[test]
    fn the_containers_variables_win_and_a_bad_value_stays_secret() {
        let with = |value: &str| Container {
            env: vec![Variable { name: "A".into(), value: value.into() }],
            ..Container::default()
        };
        let image = json!({"Cmd": ["c"], "Env": ["PATH=/bin", "A=image", "B=x=y"], "WorkingDir": "app/"});
        let invocation = invoke(with("pod"), image.clone()).unwrap();
        let expected = json!({"A": "pod", "B": "x=y", "HOME": "/root", "HOSTNAME": "web", "PATH": "/bin"});
        assert_eq!((json!(invocation.env), &*invocation.working_dir), (expected, "/app"));
        let message = invoke(with("hunter2\0"), image).err().unwrap().to_string();
        assert_eq!(message, "the value of the environment variable A contains a NUL byte");
    }

    #[test]
    fn run_as_non_root_needs_a_number_other_than_0() {
        for (run_as_user, image_user, allowed) in [
            (None, "", false),
            (None, "0:5", false),
            (None, "app", false),
            (None, "7:0", true),
            (Some(0), "7", false),
            (Some(7), "root", true),
        ] {
            let security = Security { run_as_non_root: true, run_as_user, ..Security::default() };
            let container = Container { security: Some(security), ..Container::default() };
            assert_eq!(check_non_root(&PodSpec::default(), &container, image_user).is_ok(), allowed, "{image_user}");
        }
    }
}
