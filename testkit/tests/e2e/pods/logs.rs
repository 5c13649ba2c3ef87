//! `kubectl logs`.

use jiff::{SignedDuration, Timestamp};

use crate::harness::TestNamespace;
use crate::harness::pods::{IDLE, instance, spec};

#[tokio::test]
async fn options_pick_the_same_lines_from_a_running_pod_and_from_a_finished_one() {
    let space = TestNamespace::new().await;
    let script = "echo old; until test -e /tmp/more; do sleep 0.1; done; sleep 1.1; echo new; \
                  until test -e /tmp/done; do sleep 0.1; done";
    let pod = space.start("talker", spec(script)).await;
    let mut log = space.follow("talker", "main");
    assert_eq!(log.line().await, "old");
    space.exec("talker", "touch /tmp/more").await;
    assert_eq!(log.line().await, "new");
    let check = async || {
        let logs = async |option: &str| space.kubectl(&["logs", "talker", option]).await;
        assert_eq!(logs("--tail=1").await, "new\n");
        assert_eq!(logs("--limit-bytes=1").await, "o");
        assert_eq!(logs("--since=24h").await, "old\nnew\n");
        let stamped = logs("--timestamps").await;
        let (times, lines): (Vec<_>, Vec<_>) = stamped.lines().map(|line| line.split_once(' ').unwrap()).unzip();
        assert_eq!(lines, ["old", "new"]);
        let [old, new] = [0, 1].map(|index| times[index].parse::<Timestamp>().unwrap());
        let between = Timestamp::from_second(old.as_second() + 1).unwrap();
        assert_eq!(logs(&format!("--since-time={between}")).await, "new\n");
        let aged = async || (Timestamp::now().duration_since(new) > SignedDuration::from_secs(2)).then_some(());
        space.eventually("the lines to age", aged).await;
        assert_eq!(logs("--since=1s").await, "");
    };
    check().await;

    space.try_kubectl(&["exec", "talker", "--", "touch", "/tmp/done"], b"").await;
    space.terminated(&instance(&pod)).await;
    check().await;
}

#[tokio::test]
async fn a_websocket_gets_exactly_the_printed_bytes() {
    let space = TestNamespace::new().await;
    space.output("bytes", spec(r"printf 'a\377\000\r\n\nno end'")).await;
    // The last bytes are lost only when they happen to travel with the end of the body.
    for _ in 0..30 {
        assert_eq!(space.websocket_messages("bytes/log", "binary.k8s.io").await.concat(), b"a\xff\0\r\n\nno end");
    }
}

#[tokio::test]
async fn a_long_log_is_split_into_files_and_read_back_whole() {
    const LINES: usize = 3000;
    let space = TestNamespace::new().await;
    let script = format!(r#"seq {LINES} | awk '{{ printf "%4000d\n", $1 }}'; echo end; {IDLE}"#);
    let pod = space.start("chatty", spec(&script)).await;

    let mut log = space.follow("chatty", "main");
    for number in 1..=LINES {
        assert!(log.line().await == format!("{number:4000}"), "line {number} is wrong");
    }
    assert_eq!(log.line().await, "end");

    let sizes = ["sh", "-c", "stat -c %s /var/lib/solopod/runs/main.0/log/*"];
    let sizes = space.sandbox.exec(&instance(&pod), &sizes).await.unwrap().stdout;
    let sizes: Vec<u64> = sizes.lines().map(|size| size.parse().unwrap()).collect();
    assert!(sizes.len() == 2 && sizes.iter().all(|size| *size < 11 << 20), "{sizes:?}");
}
