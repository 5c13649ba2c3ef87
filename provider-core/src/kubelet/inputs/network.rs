//! A pod's host name, hosts file and resolver.

use kube::ResourceExt;

use super::scope::Scope;
use super::sources::ResolveError;
use crate::pod::{Cause, Dns};

const MAX_LABEL: usize = 63;
const MAX_KERNEL_HOSTNAME: usize = 64;
const HOSTS_HEADER: &str = "# Kubernetes-managed hosts file.
127.0.0.1\tlocalhost
::1\tlocalhost ip6-localhost ip6-loopback
fe00::0\tip6-localnet
fe00::0\tip6-mcastprefix
fe00::1\tip6-allnodes
fe00::2\tip6-allrouters
";

fn hostname_override<'a>(scope: &Scope<'a>) -> Option<&'a str> {
    scope.spec.hostname_override.as_deref().filter(|name| !name.is_empty())
}

fn short_name(scope: &Scope) -> String {
    if let Some(name) = hostname_override(scope) {
        return name.to_owned();
    }
    let name = scope.spec.hostname.clone().filter(|name| !name.is_empty()).unwrap_or_else(|| scope.pod.name_any());
    name[..name.floor_char_boundary(MAX_LABEL)].trim_end_matches(['-', '.']).to_owned()
}

fn fqdn(scope: &Scope) -> Option<String> {
    let subdomain =
        scope.spec.subdomain.as_deref().filter(|name| !name.is_empty() && hostname_override(scope).is_none())?;
    let (name, namespace) = (short_name(scope), scope.pod.namespace()?);
    Some(format!("{name}.{subdomain}.{namespace}.svc.{}", scope.environment.cluster_domain))
}

pub(super) fn hostname(scope: &Scope) -> Result<String, ResolveError> {
    match fqdn(scope).filter(|_| scope.spec.set_hostname_as_fqdn == Some(true)) {
        Some(name) if name.len() > MAX_KERNEL_HOSTNAME => Err(ResolveError::Failed(format!(
            "failed to construct FQDN from pod hostname and cluster domain, FQDN {name} is too long \
             ({MAX_KERNEL_HOSTNAME} characters is the max, {} characters requested)",
            name.len()
        ))),
        name => Ok(name.unwrap_or_else(|| short_name(scope))),
    }
}

pub(super) fn hosts_file(scope: &Scope) -> String {
    let mut text = String::from(HOSTS_HEADER);
    if let Some(ip) = scope.ip() {
        let full_name = fqdn(scope).map(|name| name + "\t").unwrap_or_default();
        text += &format!("{ip}\t{full_name}{}\n", short_name(scope));
    }
    for (index, alias) in scope.spec.host_aliases.iter().flatten().enumerate() {
        if index == 0 {
            text += "\n# Entries added by HostAliases.\n";
        }
        text += &format!("{}\t{}\n", alias.ip, alias.hostnames.as_deref().unwrap_or_default().join("\t"));
    }
    text
}

/// The resolver, and a warning if it is not the one that the pod asked for.
pub(super) fn dns(scope: &Scope) -> (Dns, Option<Cause>) {
    let policy = scope.spec.dns_policy.as_deref().unwrap_or("ClusterFirst");
    let wants_cluster =
        policy == "ClusterFirstWithHostNet" || (policy == "ClusterFirst" && scope.spec.host_network != Some(true));
    let inherits = policy != "None";
    let mut dns = Dns { inherit_servers: inherits, inherit_searches: inherits, ..Dns::default() };
    let mut warning = None;
    if wants_cluster && scope.environment.cluster_dns.is_empty() {
        let message = "this node has no cluster DNS address set and cannot use the \"ClusterFirst\" policy. \
                       Falling back to \"Default\" policy.";
        warning = Some(Cause::new("MissingClusterDNS", message));
    } else if wants_cluster {
        let (namespace, domain) = (scope.pod.namespace().unwrap_or_default(), &scope.environment.cluster_domain);
        dns.inherit_servers = false;
        dns.servers = scope.environment.cluster_dns.iter().map(ToString::to_string).collect();
        dns.options = vec!["ndots:5".into()];
        if !domain.is_empty() {
            dns.searches = vec![format!("{namespace}.svc.{domain}"), format!("svc.{domain}"), domain.clone()];
        }
    }
    if let Some(config) = &scope.spec.dns_config {
        for server in config.nameservers.iter().flatten() {
            if !dns.servers.contains(server) {
                dns.servers.push(server.clone());
            }
        }
        dns.extra_searches = config.searches.clone().unwrap_or_default();
        dns.options.extend(config.options.iter().flatten().filter_map(|option| {
            let value = option.value.as_deref().filter(|value| !value.is_empty());
            Some(option.name.clone()? + &value.map(|value| format!(":{value}")).unwrap_or_default())
        }));
    }
    (dns, warning)
}
