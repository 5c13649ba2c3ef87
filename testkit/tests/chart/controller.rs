//! Turns the installed Deployment into a command, as a kubelet would if these clusters had one.

use base64::prelude::*;
use serde_json::json;
use testkit::sandbox::aws_environment;
use testkit::tools;

use crate::helm::{NAME, NODE, Release, TIMEOUT, list, text};

/// Where the controller runs, and how it reaches the API server and EC2 from there.
pub struct Place {
    pub address: String,
    pub api_server: String,
    pub ec2: String,
}

/// `env` and its arguments. Volumes go into the release's directory, and paths into them are changed to match.
pub async fn command(release: &Release, place: &Place) -> Vec<String> {
    let deployment = release.get(&format!("deployment/{NAME}")).await;
    let pod = &deployment["spec"]["template"]["spec"];
    let container = &pod["containers"][0];
    let mounts = list(&container["volumeMounts"]);
    let relocate = |original: &str| {
        let paths = mounts.iter().map(|mount| text(&mount["mountPath"]));
        paths.fold(original.to_owned(), |all, path| all.replace(path, &format!("{}{path}", release.dir().display())))
    };
    for mount in mounts {
        let volume = list(&pod["volumes"]).iter().find(|volume| volume["name"] == mount["name"]).unwrap();
        for (name, content) in files(release, volume).await {
            release.write(&format!(".{}/{name}", text(&mount["mountPath"])), &relocate(&content));
        }
    }

    let mut words = vec!["env".to_owned(), "-i".to_owned()];
    for variable in list(&container["env"]) {
        let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
            Some("metadata.name") => format!("{NAME}-0"),
            Some("status.podIP") => place.address.clone(),
            _ => relocate(text(&variable["value"])),
        };
        words.push(format!("{}={value}", text(&variable["name"])));
    }
    words.push(format!("KUBECONFIG={}", kubeconfig(release, text(&pod["serviceAccountName"]), place).await));
    words.extend(aws_environment(&place.ec2).into_iter().map(|(name, value)| format!("{name}={value}")));
    words.push(tools::find_own("node-agent").unwrap().display().to_string());
    words.extend(list(&container["args"]).iter().map(|word| text(word).to_owned()));
    words
}

async fn files(release: &Release, volume: &serde_json::Value) -> Vec<(String, String)> {
    let (object, encoded) = match (volume["configMap"]["name"].as_str(), volume["secret"]["secretName"].as_str()) {
        (Some(name), _) => (format!("configmap/{name}"), false),
        (_, Some(name)) => (format!("secret/{name}"), true),
        _ => return Vec::new(),
    };
    let decode = |data: &str| match encoded {
        true => String::from_utf8(BASE64_STANDARD.decode(data).unwrap()).unwrap(),
        false => data.to_owned(),
    };
    let object = release.get(&object).await;
    object["data"].as_object().unwrap().iter().map(|(name, data)| (name.clone(), decode(text(data)))).collect()
}

async fn kubeconfig(release: &Release, account: &str, place: &Place) -> String {
    let token = release.kubectl(&["create", "token", account]).await;
    let authority = ["config", "view", "--raw", "--output=jsonpath={.clusters[0].cluster.certificate-authority-data}"];
    let authority = release.kubectl(&authority).await;
    let config = json!({
        "current-context": "pod",
        "contexts": [{"name": "pod", "context": {"cluster": "pod", "user": "pod"}}],
        "clusters": [{"name": "pod", "cluster": {"server": place.api_server, "certificate-authority-data": authority}}],
        "users": [{"name": "pod", "user": {"token": token.trim()}}],
    });
    release.write("pod.kubeconfig", &config.to_string())
}

pub async fn node_ready(release: &Release) {
    let node = format!("node/{NODE}");
    release.kubectl(&["wait", "--for=create", &node, TIMEOUT]).await;
    release.kubectl(&["wait", "--for=condition=Ready", &node, TIMEOUT]).await;
}
