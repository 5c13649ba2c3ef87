//! Runs the script under `sh` in a directory, with stand-ins for the programs that would leave it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Output};
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use tempfile::TempDir;

use super::*;
use crate::settings::AgentDownload;

/// It removes its own start script, which ends the restart loop.
const AGENT: &str = "#!/bin/sh\nrm \"$SOLOPOD_ROOT/etc/solopod/serve\"\nprintf '%s\\n' \"$@\" end\n";
const AWKWARD: &str = r#"a'b"c $(touch $SOLOPOD_ROOT/ran) `id` \ ! *"#;

struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        let machine = Self(TempDir::new().unwrap());
        fs::write(machine.0.path().join("download"), AGENT).unwrap();
        let record = r#"echo "${0##*/} $*" >>"$SOLOPOD_ROOT/calls""#;
        machine.install("bin/curl", &format!("{record}\ncp \"$SOLOPOD_ROOT/download\" \"$5\""));
        machine.install("bin/aws", &format!("{record}\ncp \"$SOLOPOD_ROOT/download\" \"$5\""));
        machine.install("bin/systemctl", record);
        machine.install("bin/launchctl", record);
        machine.install("bin/dnf", record);
        machine.install("bin/nft", "exit 0");
        machine
    }

    /// A child writes it: a file that this process had open while another test forked could not be executed.
    fn install(&self, path: &str, script: &str) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        Command::new("sh").args(["-c", r#"printf %s "$1" >"$0""#]).arg(&path).arg(script).status().unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }

    fn boot(&self, agent: &AgentSettings, os: OperatingSystem, extra: Option<&str>) -> Output {
        let mut node = VirtualNode::new("node");
        node.os = os;
        let script = render(agent, AWKWARD, &node, Runtime::Process, extra).unwrap();
        self.run(&script)
    }

    fn run(&self, script: &str) -> Output {
        let path = format!("{}/bin:/usr/bin:/bin", self.0.path().display());
        Command::new("sh").args(["-c", script]).env("SOLOPOD_ROOT", self.0.path()).env("PATH", path).output().unwrap()
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.0.path().join(path)).unwrap_or_default()
    }
}

fn downloading(url: &str, os: OperatingSystem) -> AgentSettings {
    let sha256 = hex::encode_upper(digest(&SHA256, AGENT.as_bytes()));
    let download = AgentDownload { url: url.into(), sha256, os, ..AgentDownload::default() };
    AgentSettings { downloads: vec![download], ..AgentSettings::default() }
}

#[test]
fn the_images_agent_is_started_and_every_value_stays_text() {
    let machine = Machine::new();
    machine.install("usr/local/bin/vm-agent", AGENT);
    let mut agent = downloading("https://example.test/agent", OperatingSystem::Linux);
    agent.port = 7;
    agent.registry_mirrors.insert("docker.io".into(), AWKWARD.into());
    let extra = "cat >\"$SOLOPOD_ROOT/extra\" <<'EOF'\nit's $HOME\nEOF\nexit 0";
    assert!(machine.boot(&agent, OperatingSystem::Linux, Some(extra)).status.success());

    let log = (0..6000).find_map(|_| {
        std::thread::sleep(Duration::from_millis(10));
        Some(machine.read("var/log/solopod-agent.log")).filter(|log| log.ends_with("end\n"))
    });
    let ca = format!("{}/etc/solopod/ca.pem", machine.0.path().display());
    let mirror = format!("docker.io={AWKWARD}");
    let expected =
        ["serve", "--ca-file", &ca, "--port", "7", "--runtime", "process", "--registry-mirror", &mirror, "end"];
    assert_eq!(log.unwrap().lines().collect::<Vec<_>>(), expected);
    assert_eq!(machine.read("etc/solopod/ca.pem"), AWKWARD);
    assert_eq!(machine.read("extra"), "it's $HOME\n");
    assert_eq!(machine.read("calls"), "");
    assert!(!machine.0.path().join("ran").exists());
}

#[test]
fn a_download_over_https_runs_under_systemd() {
    let machine = Machine::new();
    fs::create_dir_all(machine.0.path().join("run/systemd/system")).unwrap();
    let agent = downloading("https://example.test/agent?a=1&b=$x", OperatingSystem::Linux);
    assert!(machine.boot(&agent, OperatingSystem::Linux, None).status.success());
    assert_eq!(machine.read("usr/local/bin/vm-agent"), AGENT);
    assert_eq!(machine.read("etc/systemd/system/solopod-agent.service"), include_str!("solopod-agent.service"));
    assert!(machine.read("calls").contains(" https://example.test/agent?a=1&b=$x\nsystemctl restart"));
}

#[test]
fn a_boothook_runs_once_and_leaves_what_it_cannot_do_to_the_end_of_the_boot() {
    let node = VirtualNode::new("node");
    let with_own_script = user_data(&AgentSettings::default(), "", &node, Runtime::Process, Some("true")).unwrap();
    assert!(with_own_script.starts_with("#!"));
    let text = user_data(&AgentSettings::default(), "", &node, Runtime::Process, None).unwrap();
    for (nft, early_calls, late_calls) in
        [(0, "systemctl restart", ""), (127, "", "dnf -qy install nftables\nsystemctl restart")]
    {
        let machine = Machine::new();
        fs::create_dir_all(machine.0.path().join("run/systemd/system")).unwrap();
        machine.install("usr/local/bin/vm-agent", AGENT);
        machine.install("bin/nft", &format!("exit {nft}"));
        machine.install("instance/boothooks/part-001", text.strip_prefix("#cloud-boothook\n").unwrap());
        let calls_of = |script: &str| {
            machine.run(&format!(r#": >"$SOLOPOD_ROOT/calls"; "$SOLOPOD_ROOT"/instance/{script}"#));
            machine.read("calls").replace(" --no-block solopod-agent.service\n", "")
        };
        assert_eq!(
            [calls_of("boothooks/*"), calls_of("scripts/*"), calls_of("boothooks/*")],
            [early_calls, late_calls, ""]
        );
        let enabled = machine.read("etc/systemd/system/multi-user.target.wants/solopod-agent.service");
        assert_eq!(enabled, include_str!("solopod-agent.service"));
    }
}

#[test]
fn a_download_from_s3_runs_under_launchd() {
    let machine = Machine::new();
    let agent = downloading("s3://bucket/agent", OperatingSystem::Darwin);
    assert!(machine.boot(&agent, OperatingSystem::Darwin, None).status.success());
    assert_eq!(machine.read("Library/LaunchDaemons/io.solopod.agent.plist"), include_str!("io.solopod.agent.plist"));
    let calls = machine.read("calls");
    assert!(calls.starts_with("aws s3 cp") && calls.contains("launchctl bootstrap system"), "{calls}");
}

#[test]
fn nothing_starts_after_a_failure() {
    let agent = downloading("https://example.test/agent", OperatingSystem::Linux);
    for (os, extra, complaint) in [
        (OperatingSystem::Linux, None, "the agent's SHA-256 is"),
        (OperatingSystem::Linux, Some("exit 3"), "userData failed"),
        (OperatingSystem::Darwin, None, "agent.downloads names none"),
    ] {
        let machine = Machine::new();
        fs::write(machine.0.path().join("download"), "something else").unwrap();
        let output = machine.boot(&agent, os, extra);
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(complaint), "{output:?}");
        assert_eq!([machine.read("usr/local/bin/vm-agent"), machine.read("etc/solopod/serve")], ["", ""]);
    }
}

#[test]
fn packages_that_the_image_lacks_are_installed_first() {
    let script = render(&AgentSettings::default(), "", &VirtualNode::new("node"), Runtime::Container, None).unwrap();
    for (nft, runc, dnf, calls) in [
        (0, 0, 0, "systemctl restart"),
        (0, 127, 0, "dnf -qy install runc\nsystemctl restart"),
        (127, 127, 0, "dnf -qy install nftables runc\nsystemctl restart"),
        (127, 0, 1, &"dnf -qy install nftables\n".repeat(6)),
    ] {
        let machine = Machine::new();
        fs::create_dir_all(machine.0.path().join("run/systemd/system")).unwrap();
        machine.install("usr/local/bin/vm-agent", AGENT);
        machine.install("bin/sleep", "exit 0");
        machine.install("bin/nft", &format!("exit {nft}"));
        machine.install("bin/runc", &format!("exit {runc}"));
        machine.install("bin/dnf", &format!("{}\nexit {dnf}", machine.read("bin/dnf")));
        let output = machine.run(&script);
        assert!(machine.read("calls").starts_with(calls), "{}", machine.read("calls"));
        assert_eq!([output.status.success(), machine.read("calls").contains("systemctl")], [dnf == 0; 2], "{output:?}");
    }
}

#[test]
fn cloud_inits_other_formats_are_refused() {
    for script in ["\n#Cloud-Config\n", "#include\nhttps://example.test", "## template: jinja\n", "MIME-version: 1.0"] {
        assert_eq!(quote_class_script(script), Err(UserDataError::NotAScript), "{script}");
    }
}

#[test]
fn a_class_script_may_have_dos_lines_and_mention_mime() {
    let machine = Machine::new();
    fs::create_dir_all(machine.0.path().join("run/systemd/system")).unwrap();
    machine.install("usr/local/bin/vm-agent", AGENT);
    let extra = "#!/bin/sh\r\necho 'MIME-Version: é, mime-version:' >\"$SOLOPOD_ROOT/extra\"\r\n";
    let node = VirtualNode::new("node");
    let script = render(&AgentSettings::default(), "", &node, Runtime::Process, Some(extra)).unwrap();
    assert!(!script.to_ascii_lowercase().contains(MIME_HEADER));
    assert!(machine.run(&script).status.success());
    assert_eq!(machine.read("extra"), "MIME-Version: é, mime-version:\n");
}

#[test]
fn the_proxy_and_the_certificates_come_before_anything_is_fetched_and_reach_the_agent() {
    let machine = Machine::new();
    for dir in ["run/systemd/system", "etc/pki/ca-trust/source/anchors"] {
        fs::create_dir_all(machine.0.path().join(dir)).unwrap();
    }
    machine.install("bin/update-ca-trust", &machine.read("bin/dnf"));
    let show = r#"echo "$HTTPS_PROXY $no_proxy $*" >>"$SOLOPOD_ROOT/calls""#;
    machine.install("usr/local/bin/vm-agent", show);
    let (proxy, no_proxy) = (Some(AWKWARD.to_owned()), vec![".corp.test".to_owned()]);
    let agent = AgentSettings { proxy, no_proxy, ca_certificates: Some(AWKWARD.into()), ..AgentSettings::default() };
    assert!(machine.boot(&agent, OperatingSystem::Linux, Some(show)).status.success());
    assert!(machine.run(r#""$SOLOPOD_ROOT/etc/solopod/serve""#).status.success());

    let (calls, variables) =
        (machine.read("calls"), format!("{AWKWARD} localhost,127.0.0.1,169.254.169.254,fd00:ec2::254,.corp.test"));
    assert!(calls.starts_with(&format!("update-ca-trust \n{variables} \n")), "{calls}");
    assert!(calls.contains(&format!("{variables} serve")) && calls.ends_with("/etc/solopod/trusted.pem\n"), "{calls}");
    assert_eq!(machine.read("etc/pki/ca-trust/source/anchors/solopod.pem"), AWKWARD);
}

#[test]
fn the_receiver_replaces_another_agent_and_takes_only_the_right_bytes() {
    use std::io::{Read, Write};
    use std::net::{Shutdown, TcpListener, TcpStream};

    let machine = Machine::new();
    machine.install("usr/local/bin/vm-agent", "an older one");
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    fs::write(machine.0.path().join("vm-agent-linux-amd64"), AGENT).unwrap();
    let mut agent =
        AgentSettings { port: address.port(), push_from: Some(machine.0.path().into()), ..Default::default() };
    agent.find_programs().unwrap();
    let send = |bytes: &[u8]| {
        let connect =
            || TcpStream::connect(address).inspect_err(|_| std::thread::sleep(Duration::from_millis(10))).ok();
        let (mut stream, mut greeting) = ((0..6000).find_map(|_| connect()).unwrap(), String::new());
        stream.write_all(bytes).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap();
        stream.read_to_string(&mut greeting).unwrap();
        assert_eq!(greeting, format!("solopod-receiver {}", agent.programs[0].sha256));
    };
    std::thread::scope(|scope| {
        let boot = scope.spawn(|| machine.boot(&agent, OperatingSystem::Linux, None));
        [&b""[..], &AGENT.as_bytes()[1..], AGENT.to_uppercase().as_bytes()].into_iter().for_each(send);
        assert_eq!(machine.read("usr/local/bin/vm-agent"), "an older one");
        send(AGENT.as_bytes());
        assert!(boot.join().unwrap().status.success());
    });
    assert_eq!(machine.read("usr/local/bin/vm-agent"), AGENT);
    assert!(machine.boot(&agent, OperatingSystem::Linux, None).status.success(), "it waited again");
}
