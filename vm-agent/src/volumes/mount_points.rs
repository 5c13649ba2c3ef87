//! Where other volumes are mounted within a read-only one, in which runc could not make the directory.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use vm_agent_proto::v1::PodSpec;

/// The paths within `volume` at which some container mounts something.
pub(super) fn within(spec: &PodSpec, volume: &str) -> BTreeSet<PathBuf> {
    let mut found = BTreeSet::new();
    for container in &spec.containers {
        let paths: Vec<_> = container.mounts.iter().map(|mount| (clean(&mount.path), &mount.volume)).collect();
        for (path, _) in &paths {
            let above = paths.iter().filter(|(other, _)| other != path && path.starts_with(other));
            let nearest = above.max_by_key(|(other, _)| other.as_os_str().len()).filter(|(_, name)| *name == volume);
            found.extend(nearest.and_then(|(parent, _)| path.strip_prefix(parent).ok()).map(Path::to_owned));
        }
    }
    found
}

fn clean(path: &str) -> PathBuf {
    let mut clean = PathBuf::from("/");
    for part in Path::new(path).components() {
        match part {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => _ = clean.pop(),
            _ => {}
        }
    }
    clean
}

#[cfg(test)]
mod tests {
    use vm_agent_proto::v1::{Container, Mount};

    use super::*;

    #[test]
    fn only_the_nearest_mounts_below_the_volume_count() {
        let mount =
            |&(volume, path): &(&str, &str)| Mount { volume: volume.into(), path: path.into(), ..Mount::default() };
        let container = |mounts: &[_]| Container { mounts: mounts.iter().map(mount).collect(), ..Container::default() };
        let containers = vec![
            container(&[
                ("a", "/conf/tls/deep"),
                ("v", "/conf/"),
                ("a", "conf/tls"),
                ("a", "/config"),
                ("a", "/conf/../x"),
            ]),
            container(&[("v", "/etc/app"), ("a", "/etc/app/one/two"), ("a", "/conf/other")]),
        ];
        let found = within(&PodSpec { containers, ..PodSpec::default() }, "v");
        assert_eq!(found, ["one/two", "tls"].map(PathBuf::from).into());
    }
}
