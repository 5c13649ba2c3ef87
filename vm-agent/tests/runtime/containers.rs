//! What only the `container` runtime does.

use std::fs;

use rustix::mount::{MountFlags, MountPropagationFlags};
use serde_json::json;
use vm_agent::runtime::{Error, Signal, StartRequest};
use vm_agent_proto::v1::{Propagation, Resources, Seccomp, Security, Variable};

use crate::fixture::{Fixture, IDLE, collect, exec_of, id, processes};
use crate::isolation::{Mode, isolated};

const STATUS: &str = "grep -E '^(CapEff|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2";

fn secured(fixture: &Fixture, name: &str, script: &str, security: Security) -> StartRequest {
    let mut request = fixture.request(name, script);
    request.container.security = Some(security);
    request
}

#[test]
fn follows_its_image() {
    isolated(Mode::Container, async |fixture| {
        let script =
            "trap 'exit 9' USR1; echo $(id -u) $(id -G) $HOME $PWD $(hostname) $(cat /etc/hostname); sleep 1000 & wait";
        let mut request = fixture.request("a", "");
        (request.container.command, request.container.args) = (vec![], vec![script.into()]);
        let config = json!({"Entrypoint": ["sh", "-c"], "User": "app", "WorkingDir": "/srv", "StopSignal": "SIGUSR1"});
        request.image.config = serde_json::from_value(config).unwrap();
        let run = fixture.start_ready(request).await;
        run.signal(Signal::Stop).await.unwrap();
        assert_eq!((run.wait().await.code, &*fixture.log("a").await), (9, "100 101 44 /home/app /srv web-0 web-0\n"));
    });
}

#[test]
fn stacks_many_layers_and_leaves_them_unchanged() {
    isolated(Mode::Container, async |fixture| {
        let mut request = fixture.request("a", "cat /top; echo changed >/top; rm /bin/ls");
        for number in 0..125 {
            let layer = fixture.dir.join(format!("sha256:{number:064}"));
            fs::create_dir(&layer).unwrap();
            fs::write(layer.join("top"), number.to_string()).unwrap();
            request.image.layers.push(layer);
        }
        let repeated = request.image.layers[9].clone();
        request.image.layers.push(repeated.clone());
        assert_eq!(fixture.output(request).await, "7");
        assert_eq!(fs::read_to_string(repeated.join("top")).unwrap(), "7");
        assert!(fixture.dir.join("base/bin/ls").exists());
    });
}

#[test]
fn mounts_volumes_and_pod_files() {
    isolated(Mode::Container, async |fixture| {
        let script =
            "cat /etc/hosts /etc/resolv.conf; touch /a/b/x /var/x; touch /a/x || touch /x || printf %5000s DONE >/end";
        let mut request = secured(
            &fixture,
            "a",
            &format!("exec 2>/dev/null; {script}"),
            Security { read_only_root: true, ..Security::default() },
        );
        for name in ["hosts", "resolver", "own-hosts"] {
            fs::write(fixture.dir.join(name), format!("{name}\n")).unwrap();
        }
        fs::create_dir(fixture.dir.join("top/var")).unwrap();
        request.image.config.set_volumes(Some(vec!["/var".into()]));
        (request.hosts_file, request.resolv_conf) =
            (Some(fixture.dir.join("hosts")), Some(fixture.dir.join("resolver")));
        request.container.termination_message_path = "/end".into();
        request.mounts =
            vec![fixture.volume("inner", "/a/b"), fixture.volume("outer", "/a/"), fixture.volume("x", "/etc/hosts")];
        fs::create_dir(fixture.dir.join("outer/b")).unwrap();
        request.mounts[1].mount.read_only = true;
        request.mounts[2].source = fixture.dir.join("own-hosts");
        request.container.command[2] += "; ls /var";
        let run = fixture.start(request).await;
        assert_eq!((run.wait().await.code, &*fixture.log("a").await), (0, "own-hosts\nresolver\nx\n"));
        assert_eq!(run.termination_message().await, format!("{:>4096}", "DONE"));
        assert!(fixture.dir.join("inner/x").exists());
    });
}

#[test]
fn propagates_mounts_as_asked() {
    isolated(Mode::Container, async |fixture| {
        let mut volume = fixture.volume("volume", "/v");
        rustix::mount::mount("volume", &volume.source, "tmpfs", MountFlags::empty(), None).unwrap();
        rustix::mount::mount_change(&volume.source, MountPropagationFlags::SHARED).unwrap();
        let mut watchers = Vec::new();
        for (name, propagation) in [("none", Propagation::None), ("slave", Propagation::HostToContainer)] {
            volume.mount.set_propagation(propagation);
            let mut watcher = fixture.request(name, IDLE);
            watcher.mounts.push(volume.clone());
            watchers.push(fixture.start(watcher).await);
        }
        volume.mount.set_propagation(Propagation::Bidirectional);
        let script = "mkdir /v/m && mount -t tmpfs m /v/m && touch /v/m/file";
        let mut mounter = secured(&fixture, "mounter", script, Security { privileged: true, ..Security::default() });
        mounter.mounts.push(volume);
        fixture.output(mounter).await;
        for (watcher, expected) in watchers.iter().zip(["", "file\n"]) {
            assert_eq!(collect(&mut watcher.session(exec_of("ls /v/m")).await.unwrap()).await.unwrap().0, expected);
        }
    });
}

#[test]
fn confines_as_asked() {
    isolated(Mode::Container, async |fixture| {
        let plain = format!("{STATUS}; wc -c </proc/timer_list; ip link set lo up 2>/dev/null || echo refused");
        assert_eq!(fixture.output(fixture.request("plain", &plain)).await, "00000000a80425fb\n0\n0\n0\nrefused\n");

        let mut hard =
            Security { no_new_privileges: true, drop_capabilities: vec!["ALL".into()], ..Security::default() };
        hard.set_seccomp(Seccomp::RuntimeDefault);
        let script = format!("{STATUS}; unshare -U true 2>/dev/null || echo refused");
        assert_eq!(fixture.output(secured(&fixture, "hard", &script, hard)).await, "0000000000000000\n1\n2\nrefused\n");

        let rule = json!({"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"});
        let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
        fs::write(fixture.dir.join("profile"), profile.to_string()).unwrap();
        let mut local = Security { seccomp_profile: "profile".into(), ..Security::default() };
        local.set_seccomp(Seccomp::Localhost);
        assert!(
            fixture.finish(secured(&fixture, "local", "mkdir /x", local.clone())).await.1.contains("not permitted")
        );
        local.seccomp_profile = "missing".into();
        assert!(matches!(fixture.try_start(secured(&fixture, "missing", "true", local)).await, Err(Error::Create(_))));

        let privileged = Security { privileged: true, ..Security::default() };
        fixture.output(secured(&fixture, "privileged", "ip link set lo up && test -c /dev/kmsg", privileged)).await;
        let non_root = Security { run_as_non_root: true, ..Security::default() };
        assert!(matches!(fixture.try_start(secured(&fixture, "root", "true", non_root)).await, Err(Error::Config(_))));
    });
}

#[test]
fn gets_a_device_through_cdi() {
    isolated(Mode::Container, async |fixture| {
        let node = json!({"path": "/dev/gpu0", "hostPath": "/dev/zero"});
        let hook = json!({"hookName": "createContainer", "path": "/bin/sh", "args": ["sh", "-c", "echo hooked >hook"]});
        let mount = json!({"hostPath": fixture.dir.join("top/etc/group"), "containerPath": "/driver", "options": ["ro", "bind"]});
        let spec = json!({
            "kind": "example.com/gpu",
            "devices": [{"name": "0", "containerEdits": {"deviceNodes": [node]}}],
            "containerEdits": {"env": ["GPU=yes"], "hooks": [hook], "mounts": [mount]},
        });
        fs::write(fixture.dir.join("gpu.json"), spec.to_string()).unwrap();
        let mut request = fixture.request("a", "echo $GPU; head -c 3 /dev/gpu0 | wc -c; cat /driver /hook");
        request.container.resources = Some(Resources { gpus: 1, ..Resources::default() });
        assert_eq!(fixture.output(request).await, "yes\n3\nvideo:x:44:app\nhooked\n");
    });
}

#[test]
fn limits_memory_and_cpu() {
    isolated(Mode::Container, async |mut fixture| {
        let limit = |megabytes: u64| Some(Resources { memory_limit_bytes: megabytes << 20, ..Resources::default() });
        let hog = |megabytes| format!("exec dd if=/dev/zero of=/dev/null count=1 bs={megabytes}M");
        fixture.pod.resources = limit(96);
        for (name, own_limit, needs, killed) in [("own", 32, 48, true), ("fits", 0, 48, false), ("pod", 0, 128, true)] {
            let mut request = fixture.request(name, &hog(needs));
            request.container.resources = limit(own_limit);
            let (exit, _) = fixture.finish(request).await;
            assert_eq!((exit.code, exit.oom_killed), (if killed { 137 } else { 0 }, killed), "{name}");
        }

        let script = "cd /sys/fs/cgroup; cat cpu/cpu.cfs_quota_us cpu.max 2>/dev/null; sleep 1000";
        let mut request = fixture.request("cpu", script);
        request.container.resources = Some(Resources { cpu_limit_millis: 250, ..Resources::default() });
        let run = fixture.start_ready(request).await;
        assert!(fixture.log("cpu").await.starts_with("25000"));
        assert!(run.usage().await.unwrap().cpu_nanos > 0);
        fixture.release().await;
    });
}

async fn shares_within_the_pod(mut fixture: Fixture) {
    let sysctl = |name: &str, value: &str| Variable { name: name.into(), value: value.into() };
    fixture.pod.sysctls = vec![sysctl("vm.swappiness", "1")];
    assert!(matches!(fixture.runtime().prepare_pod(&fixture.pod).await, Err(Error::Config(_))));
    fixture.pod.sysctls = vec![sysctl("kernel.shm_rmid_forced", "1"), sysctl("net.ipv4.tcp_fin_timeout", "33")];
    let first = "readlink /proc/self/ns/ipc >/dev/shm/ipc; echo ready; exec sleep 1000";
    fixture.start_ready(fixture.request("first", first)).await;
    let script =
        "readlink /proc/self/ns/ipc | cmp /dev/shm/ipc && sysctl -n kernel.shm_rmid_forced net.ipv4.tcp_fin_timeout";
    assert_eq!(fixture.output(fixture.request("second", &format!("{script}; echo $$"))).await, "1\n33\n1\n");
    assert_eq!(fs::read_to_string("/proc/sys/kernel/shm_rmid_forced").unwrap(), "0\n");

    let mut debugger = fixture.request("debugger", "sleep 1001 & cat /proc/1/comm");
    debugger.target = Some(id("first"));
    assert_eq!(fixture.output(debugger).await, "sleep\n");
    assert_eq!(processes("sleep 1001"), [0; 0]);
    fixture.release().await;

    fixture.pod.share_process_namespace = true;
    fixture.start_ready(fixture.request("shared", "echo ready; exec sleep 1002")).await;
    let script = "(true &); until pidof sleep >/dev/null; do :; done; head -c 6 /proc/1/cmdline; sleep 1003 &";
    assert_eq!(fixture.output(fixture.request("peer", script)).await, "/pause");
    assert_eq!((processes("sleep 1003").len(), processes("/pause").len()), (0, 1));
    fixture.release().await;
}

#[test]
fn shares_namespaces_and_sysctls() {
    isolated(Mode::Container, shares_within_the_pod);
}

#[test]
fn shares_namespaces_and_sysctls_without_root() {
    isolated(Mode::Rootless, shares_within_the_pod);
}

#[test]
fn joins_the_instances_namespaces() {
    isolated(Mode::Container, async |mut fixture| {
        (fixture.pod.host_pid, fixture.pod.host_ipc) = (true, true);
        let own = ["pid", "ipc", "net"]
            .map(|kind| format!("{}\n", fs::read_link(format!("/proc/self/ns/{kind}")).unwrap().display()));
        let script = "for kind in pid ipc net; do readlink /proc/self/ns/$kind; done";
        assert_eq!(fixture.output(fixture.request("a", script)).await, own.concat());
    });
}

#[test]
fn without_root_says_what_it_cannot_do() {
    isolated(Mode::Rootless, async |fixture| {
        let other = secured(&fixture, "other", "true", Security { run_as_user: Some(1000), ..Security::default() });
        assert!(
            matches!(fixture.try_start(other).await, Err(Error::Config(message)) if message.contains("without root"))
        );
        let mut limited = fixture.request("limited", "rm -r /etc/group; id -u");
        limited.container.resources = Some(Resources { memory_limit_bytes: 1 << 30, ..Resources::default() });
        assert_eq!(fixture.output(limited).await, "0\n");
    });
}

#[test]
fn the_defaults_of_the_spec_library_do_not_reach_a_container() {
    isolated(Mode::Container, async |fixture| {
        let script = "grep -E '^Cap(Inh|Amb):' /proc/self/status | cut -f2; hostname; echo ${TERM-none}; ulimit -Hn";
        let files = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum.unwrap();
        let expected = format!("0000000000000000\n0000000000000000\nweb-0\nnone\n{files}\n");
        assert_eq!(fixture.output(fixture.request("plain", script)).await, expected);
        fixture.release().await;
    });
}
