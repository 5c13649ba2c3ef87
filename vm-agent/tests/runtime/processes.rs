//! What only the `process` runtime does.

use vm_agent::runtime::Error;
use vm_agent_proto::v1::Security;

use crate::fixture::processes;
use crate::isolation::{Mode, isolated};

#[test]
fn has_its_user_volumes_and_termination_message() {
    isolated(Mode::Process, async |fixture| {
        let at = |path: &str| fixture.dir.join(path).display().to_string();
        let mut request =
            fixture.request("a", "id -u; id -G; echo $HOSTNAME >>/dev/stdout; echo data >file; printf DONE >$0");
        request.container.command.push(at("made/message"));
        request.container.termination_message_path = at("made/message");
        request.container.working_dir = at("made/data");
        request.mounts = vec![fixture.volume("volume", &at("made/data"))];
        request.container.security = Some(Security {
            run_as_user: Some(1001),
            run_as_group: Some(2002),
            supplemental_groups: vec![7],
            ..Security::default()
        });
        let run = fixture.start(request).await;
        assert_eq!((run.wait().await.code, &*fixture.log("a").await), (0, "1001\n2002 7\nweb-0\n"));
        assert_eq!(run.termination_message().await, "DONE");
        fixture.release().await;
        assert!(fixture.dir.join("volume/file").exists() && !fixture.dir.join("made").exists());
    });
}

#[test]
fn a_daemon_ends_with_its_run() {
    isolated(Mode::Process, async |fixture| {
        let script = "mkfifo $0; (setsid sh -c 'echo >$0; exec sleep 1000' $0 &); cat $0";
        let mut request = fixture.request("a", script);
        request.container.command.push(fixture.dir.join("fifo").display().to_string());
        fixture.output(request).await;
        assert_eq!(processes("sleep 1000"), [0; 0]);
    });
}

#[test]
fn refuses_a_protection_that_it_cannot_give() {
    isolated(Mode::Process, async |fixture| {
        let mut request = fixture.request("a", "true");
        request.container.security = Some(Security { read_only_root: true, ..Security::default() });
        assert!(
            matches!(fixture.try_start(request).await, Err(Error::Config(m)) if m.ends_with("readOnlyRootFilesystem"))
        );
    });
}
