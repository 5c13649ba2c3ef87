use super::*;

const CLEAN: &str = "\
cluster: prod
sweepInterval: 90s
nodes:
  - {name: a, subnets: [subnet-1], port: 1}
  - {name: b, subnets: [subnet-1], port: 2}
";

fn refusal(text: &str) -> String {
    format!("{:#}", Settings::parse(text).unwrap_err())
}

#[test]
fn spellings_of_one_file_agree() {
    let clean = Settings::parse(CLEAN).unwrap();
    let anchored = "cluster: prod\nsweepInterval: 1m30s\nnodes:\n  - &a {name: a, subnets: [subnet-1], port: 1}\n  - {<<: *a, name: b, port: 2}\n";
    let utf16 = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [
        format!("\u{feff}{CLEAN}").into_bytes(),
        CLEAN.replace('\n', "\r\n").into_bytes(),
        format!("---\n# ours\n{}", CLEAN.replace('\n', " # why\n")).into_bytes(),
        anchored.into(),
        utf16,
        serde_json::to_vec_pretty(&clean).unwrap(),
        serde_saphyr::to_string(&clean).unwrap().into_bytes(),
    ] {
        let text = parse::decode(&bytes).unwrap();
        assert_eq!(Settings::parse(&text).unwrap(), clean, "{text}");
    }
}

#[test]
fn bad_bytes_are_named_by_their_line() {
    assert_eq!(parse::decode(b"a: 1\nb: \xe9\n").unwrap_err().to_string(), "line 2 is not UTF-8");
    assert_eq!(parse::decode(b"\xff\xfea\0b").unwrap_err().to_string(), "line 1 is not UTF-16LE");
}

#[test]
fn an_unknown_key_suggests_the_nearest() {
    let text = CLEAN.replace("b, subnets", "b, subnet");
    assert_eq!(refusal(&text), "nodes[1].subnet: unknown key on line 5; did you mean `subnets`?");
    assert!(refusal("max_instances: 1").ends_with("did you mean `maxInstances`?"));
}

#[test]
fn a_bad_value_is_named_by_its_path() {
    for (from, to, parts) in [
        ("90s", "90", &["sweepInterval: ", "with its unit", "line 2"][..]),
        ("[subnet-1], port: 2", "[sg-1], port: 2", &["nodes[1].subnets[0]: ", "not a subnet id", "line 5"]),
        ("port: 2", "port: 1", &["nodes[1].port: expected a port of its own"]),
        ("port: 2", "port: 70000", &["nodes[1].port: ", "line 5"]),
        ("port: 2", "os: Linux", &["nodes[1].os: ", "did you mean `linux`?"]),
        ("port: 2", "port: '2'", &["nodes[1].port: expected a whole number up to 65535, with no quotes"]),
        ("[subnet-1], port: 2", "subnet-1", &["nodes[1].subnets: expected a list"]),
        ("port: 2", "capacity: {pods: lots}", &["nodes[1].capacity.pods: "]),
        ("port: 2", "labels: {a.io/Ok_1: '', team: web shop}", &["nodes[1].labels.team: expected a Kubernetes label"]),
        ("sweepInterval: 90s", "otlpEndpoint: collector:4317", &["otlpEndpoint: expected an http://"]),
        ("sweepInterval: 90s", "otlpEndpoint: https://collector:4317", &["otlpEndpoint: ", "TLS"]),
        ("sweepInterval: 90s", "region: ''", &["region: expected"]),
        ("cluster: prod", "cluster:\u{a0}prod", &["line 1", "no-break space"]),
        ("name: b", "name: B", &["nodes[1].name: expected"]),
        ("cluster: prod\n", "", &["cluster: expected"]),
        ("sweepInterval: 90s", "cluster: test", &["cluster", "line 2"]),
        ("nodes:", "---\nnodes:", &["second document", "line 4"]),
    ] {
        let message = refusal(&CLEAN.replace(from, to));
        assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
    }
}

#[test]
fn the_lease_is_named_after_the_release_unless_it_has_a_name() {
    let lease =
        |more: &str| Settings::parse(&format!("{CLEAN}release: blue\n{more}")).unwrap().leader().lease().to_owned();
    assert_eq!([lease(""), lease("leaderElection: {leaseName: solopod}")], ["blue", "solopod"]);
}
