//! What a plain process runs without.

use vm_agent_proto::v1::{Container, Dns, PodSpec};

use crate::runtime::backend::is_limited;

pub(super) fn warning(pod: &PodSpec, container: &Container) -> Option<String> {
    let instances_own = Dns { inherit_servers: true, inherit_searches: true, ..Dns::default() };
    let settings = [
        (pod.dns.as_ref().is_some_and(|dns| *dns != instances_own), "DNS settings other than dnsPolicy Default"),
        (has_aliases(pod), "hostAliases"),
        (is_limited(pod, container), "CPU and memory limits"),
        (container.mounts.iter().any(|mount| mount.read_only), "readOnly on mounts"),
    ];
    let asked: Vec<_> = settings.into_iter().filter_map(|(asked, name)| asked.then_some(name)).collect();
    (!asked.is_empty()).then(|| format!("the process runtime does not apply: {}", asked.join("; ")))
}

/// Whether the hosts file names more than the pod and what every such file names.
fn has_aliases(pod: &PodSpec) -> bool {
    let entries = pod.hosts_file.lines().filter(|line| !line.starts_with('#')).map(str::split_whitespace);
    let mut names = entries.filter_map(|mut words| (words.next()? != pod.ip).then_some(words)).flatten();
    names.any(|name| name != "localhost" && !name.starts_with("ip6-"))
}

#[cfg(test)]
mod tests {
    use vm_agent_proto::v1::{Mount, Resources};

    use super::*;

    #[test]
    fn only_what_is_asked_for_is_named() {
        let mut pod = PodSpec {
            ip: "192.0.2.1".into(),
            hosts_file: "# A comment\n127.0.0.1\tlocalhost\n\n::1\tip6-loopback\n192.0.2.1\tpod\n".into(),
            dns: Some(Dns { inherit_servers: true, inherit_searches: true, ..Dns::default() }),
            ..PodSpec::default()
        };
        let requests = Resources { cpu_request_millis: 100, ..Resources::default() };
        let mut container =
            Container { mounts: vec![Mount::default()], resources: Some(requests), ..Container::default() };
        assert_eq!(warning(&pod, &container), None);

        pod.hosts_file += "127.0.0.1\talias\n";
        assert_eq!(warning(&pod, &container).unwrap(), "the process runtime does not apply: hostAliases");

        pod.dns = Some(Dns::default());
        pod.resources = Some(Resources { memory_limit_bytes: 1, ..Resources::default() });
        container.mounts[0].read_only = true;
        assert_eq!(warning(&pod, &container).unwrap().split("; ").count(), 4);
    }
}
