//! The pod's resolv.conf.

use std::io;
use std::path::Path;

use vm_agent_proto::v1::Dns;

use super::access::invalid;
use crate::files::read_if_present;

const MAX_SERVERS: usize = 3;
const MAX_SEARCHES: usize = 32;
const MAX_SEARCH_LINE: usize = 2048;

/// The addresses of systemd-resolved's stub.
const STUBS: [&str; 2] = ["127.0.0.53", "127.0.0.54"];

/// The instance's own settings. Behind systemd-resolved's stub it takes the real servers, as a kubelet
/// is set up to do: a DNS server in a pod would otherwise forward to itself or to a different view.
pub(super) fn of_instance(root: &Path) -> io::Result<Dns> {
    let read = |path| io::Result::Ok(read_if_present(&root.join(path))?.map(|it| parse(&String::from_utf8_lossy(&it))));
    let own = read("etc/resolv.conf")?.unwrap_or_default();
    if own.servers.iter().any(|server| STUBS.contains(&server.as_str())) {
        return Ok(read("run/systemd/resolve/resolv.conf")?.unwrap_or(own));
    }
    Ok(own)
}

fn parse(text: &str) -> Dns {
    let mut dns = Dns::default();
    for line in text.lines() {
        let mut words = line.split_whitespace().take_while(|word| !word.starts_with(['#', ';'])).map(str::to_owned);
        match words.next().as_deref() {
            Some("nameserver") => dns.servers.extend(words.next()),
            Some("options") => dns.options.extend(words),
            Some("search" | "domain") => {
                dns.searches =
                    words.map(|it| it.trim_end_matches('.').to_owned()).filter(|it| !it.is_empty()).collect();
            }
            _ => {}
        }
    }
    dns
}

/// A pod with no DNS settings gets the instance's.
pub(super) fn merge(instance: &Dns, pod: Option<&Dns>) -> io::Result<String> {
    let inherit_all = Dns { inherit_servers: true, inherit_searches: true, ..Dns::default() };
    let pod = pod.unwrap_or(&inherit_all);
    let mut words = [&pod.servers, &pod.searches, &pod.extra_searches, &pod.options].into_iter().flatten();
    if let Some(word) =
        words.find(|word| word.is_empty() || word.contains(|c: char| c.is_whitespace() || c.is_control()))
    {
        return Err(invalid(format!("the DNS setting {word:?} is not one word")));
    }

    let servers = instance.servers.iter().filter(|_| pod.inherit_servers).chain(&pod.servers);
    let inherited = instance.searches.iter().filter(|_| pod.inherit_searches);
    let mut searches = distinct(pod.searches.iter().chain(inherited).chain(&pod.extra_searches), MAX_SEARCHES);
    while searches.join(" ").len() > MAX_SEARCH_LINE {
        searches.pop();
    }
    let mut options = Vec::<&str>::new();
    for option in instance.options.iter().filter(|_| pod.inherit_servers).chain(&pod.options) {
        options.retain(|earlier| earlier.split(':').next() != option.split(':').next());
        options.push(option);
    }

    let servers = distinct(servers, MAX_SERVERS).into_iter().map(|server| ("nameserver", vec![server]));
    let lines = [("search", searches)].into_iter().chain(servers).chain([("options", options)]);
    Ok(lines
        .filter(|(_, words)| !words.is_empty())
        .map(|(key, words)| format!("{key} {}\n", words.join(" ")))
        .collect())
}

fn distinct<'a>(words: impl Iterator<Item = &'a String>, most: usize) -> Vec<&'a str> {
    let mut kept = Vec::new();
    for word in words.map(String::as_str) {
        if kept.len() < most && !kept.contains(&word) {
            kept.push(word);
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    const INSTANCE: &str =
        "# made by DHCP\nsearch old\nsearch ec2.internal. .\nnameserver 10.0.0.2 # VPC\noptions timeout:2 ndots:1\n";

    fn words(text: &str) -> Vec<String> {
        text.split(' ').map(str::to_owned).collect()
    }

    #[test]
    fn each_policy_inherits_its_share() {
        let none = Dns { servers: words("10.96.0.10"), options: words("ndots:5 edns0 ndots:2"), ..Dns::default() };
        let cluster_first = Dns {
            inherit_searches: true,
            searches: words("svc.local"),
            extra_searches: words("x svc.local"),
            ..none.clone()
        };
        let default =
            Dns { inherit_servers: true, servers: words("10.0.0.2 10.0.0.3 10.0.0.4 10.0.0.5"), ..none.clone() };
        for (pod, expected) in [
            (None, "search ec2.internal\nnameserver 10.0.0.2\noptions timeout:2 ndots:1\n"),
            (Some(none), "nameserver 10.96.0.10\noptions edns0 ndots:2\n"),
            (Some(cluster_first), "search svc.local ec2.internal x\nnameserver 10.96.0.10\noptions edns0 ndots:2\n"),
            (
                Some(default),
                "nameserver 10.0.0.2\nnameserver 10.0.0.3\nnameserver 10.0.0.4\noptions timeout:2 edns0 ndots:2\n",
            ),
        ] {
            assert_eq!(merge(&parse(INSTANCE), pod.as_ref()).unwrap(), expected);
        }
    }

    #[test]
    fn the_search_list_is_cut_to_what_resolvers_take() {
        let kept = |width: usize| {
            let searches = (0..40).map(|n| format!("{n:0width$}")).collect();
            parse(&merge(&Dns::default(), Some(&Dns { searches, ..Dns::default() })).unwrap()).searches.len()
        };
        assert_eq!((kept(2), kept(200)), (32, 10));
    }

    #[test]
    fn a_setting_cannot_add_a_line() {
        let pod = Dns { options: vec!["ndots:1\nnameserver".into()], ..Dns::default() };
        assert!(merge(&Dns::default(), Some(&pod)).unwrap_err().to_string().contains("not one word"));
    }

    #[test]
    fn the_servers_behind_the_systemd_stub_are_taken() {
        let root = tempfile::tempdir().unwrap();
        let servers_after = |path: &str, text: &str| {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, text)).unwrap();
            of_instance(root.path()).unwrap().servers
        };
        assert_eq!(servers_after("etc/resolv.conf", "nameserver 127.0.0.53"), ["127.0.0.53"]);
        assert_eq!(servers_after("run/systemd/resolve/resolv.conf", INSTANCE), ["10.0.0.2"]);
        assert_eq!(servers_after("etc/resolv.conf", "nameserver 10.9.9.9"), ["10.9.9.9"]);
    }
}
