//! What an instance cannot give is refused by name.

use serde_json::{Value, json};

use super::support::*;
use crate::harness::TestNamespace;
use crate::harness::pods::{condition, pod, spec, with};

#[tokio::test]
async fn an_unsupported_feature_is_named_in_an_event_and_the_status_and_gets_no_instance() {
    let space = TestNamespace::new().await;
    let main = |fields| json!({"containers": [shell("main", "true", fields)]});
    let mounted = main(json!({"volumeMounts": [mount("data", "/data")]}));
    let volume = |source| with(mounted.clone(), json!({"volumes": [with(json!({"name": "data"}), source)]}));
    let cases = [
        (volume(json!({"persistentVolumeClaim": {"claimName": "data"}})), "PersistentVolumeClaim data does not exist"),
        (volume(json!({"csi": {"driver": "example.com"}})), r#""data": csi is not supported"#),
        (volume(json!({"emptyDir": {"medium": "HugePages"}})), "emptyDir medium HugePages is not supported"),
        (json!({"hostUsers": false}), "spec.hostUsers false is not supported"),
        (json!({"securityContext": {"seLinuxOptions": {"level": "s0"}}}), "seLinuxOptions is not supported"),
        (
            main(json!({"securityContext": {"appArmorProfile": {"type": "RuntimeDefault"}}})),
            "appArmorProfile is not supported",
        ),
    ];
    for (index, (fields, cause)) in cases.into_iter().enumerate() {
        let name = format!("case-{index}");
        // The scheduler would hold back some of these by itself.
        space.apply(pod(&name, with(with(spec("true"), fields), json!({"nodeName": "solopod"})))).await;
        space.warning(&name, cause).await;
        let names_it = |pod: &Value| pod["status"]["message"].as_str().is_some_and(|message| message.contains(cause));
        let pod = space.pod_where(&name, "name the cause", names_it).await;
        assert_ne!(condition(&pod, "solopod.io/Placed")["status"], "True");
    }
}
