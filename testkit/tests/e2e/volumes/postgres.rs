//! Debian's PostgreSQL keeps every row that it has acknowledged.

use std::process::Stdio;
use std::time::Duration;

use testkit::sandbox::Fault;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::*;
use crate::harness::debian;
use crate::harness::pods::{instance, is_ready};

const SERVER: &str = r#"set -e
    [ -e /data/db ] || { initdb --no-locale --username=test /data/new; mv /data/new /data/db; sync; }
    exec postgres -D /data/db -k /tmp"#;
const PSQL: &str = "psql -h /tmp -U test -d postgres -qAt -v ON_ERROR_STOP=1";
/// The image has this user, which PostgreSQL looks up.
const NOBODY: u32 = 65534;

#[tokio::test]
async fn no_committed_row_is_lost_with_a_pod_an_instance_or_the_controller() {
    let cluster = debian::cluster(&[]).await;
    let space = cluster.space().await;
    let fields = json!({
        "env": [{"name": "PATH", "value": "/usr/lib/postgresql/17/bin:/usr/bin:/bin"}],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}, {"name": "tmp", "mountPath": "/tmp"}],
        "readinessProbe": {"exec": {"command": ["sh", "-c", "pg_isready -h /tmp -U test"]}, "periodSeconds": 1, "timeoutSeconds": 10},
    });
    let template = json!({
        "containers": [debian::container("main", SERVER, fields)], "restartPolicy": "Always",
        "securityContext": {"runAsUser": NOBODY, "fsGroup": NOBODY, "fsGroupChangePolicy": "OnRootMismatch"},
        "volumes": [{"name": "tmp", "emptyDir": {}}],
    });
    let labels = json!({"app": "db"});
    let set = json!({
        "selector": {"matchLabels": labels}, "volumeClaimTemplates": [claim("data", json!({}))],
        "template": {"metadata": {"labels": labels}, "spec": with(spec(""), template)},
    });
    space.apply(json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "db"}, "spec": set})).await;
    let mut pod = space.ready("db-0").await;
    space.exec("db-0", &format!("{PSQL} -c 'create table rows (id serial)'")).await;

    let mut acknowledged = Vec::new();
    for mishap in ["deleted pod", "killed instance", "killed controller"] {
        let insert = format!("while {PSQL} -c 'insert into rows default values returning id'; do :; done");
        let mut writer = space.command(&["exec", "db-0", "--", "sh", "-c", &insert]);
        let mut writer = writer.stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
        let mut ids = BufReader::new(writer.stdout.take().unwrap()).lines();
        for _ in 0..20 {
            acknowledged.push(ids.next_line().await.unwrap().unwrap());
        }
        match mishap {
            "killed instance" => cluster.inject(Fault::KillInstance { instance: instance(&pod) }).await.unwrap(),
            _ => drop(space.kubectl(&["delete", "pod", "db-0", "--wait=false"]).await),
        }
        if mishap == "killed controller" {
            cluster.restart_agent(None, Duration::ZERO).await.unwrap();
        }
        while let Some(id) = ids.next_line().await.unwrap() {
            acknowledged.push(id);
        }
        let old = pod["metadata"]["uid"].clone();
        pod = space.pod_where("db-0", "come back", |pod| pod["metadata"]["uid"] != old && is_ready(pod)).await;
        let stored = space.exec("db-0", &format!("{PSQL} -c 'select id from rows'")).await;
        let lost: Vec<_> = acknowledged.iter().filter(|id| !stored.lines().any(|row| row == **id)).collect();
        assert!(lost.is_empty(), "after a {mishap}: {lost:?}");
    }
    drop(space);
    cluster.finish().await;
}
