//! The whole installation: the files from `init`, the controller's own image, and a real kubelet to run it.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use testkit::ec2::{SecurityGroup, SecurityGroupRule};
use testkit::sandbox::{BUSYBOX, EC2, OwnedSandbox, Sandbox, aws_environment};
use testkit::tools::{self, Process};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::spawn_blocking;

use crate::helm::{NAME, NAMESPACE, Release, output, text};
use crate::moto::start_moto;

const REGISTRY_PORT: u16 = 5001;
const S3_PORT: u16 = 5002;

/// Makes a server on this machine's loopback answer at a port of the sandbox's hub.
async fn offer(sandbox: &Sandbox, port: u16, address: SocketAddr) {
    let offered = sandbox.offer(port).await.unwrap();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = offered.accept().await {
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut near, &mut TcpStream::connect(address).await?).await
            });
        }
    });
}

/// Does what CloudFormation would with the stack's groups and rules.
async fn deploy_groups(sandbox: &Sandbox, stack: &Value) {
    let resources = stack["Resources"].as_object().unwrap();
    let id = |value: &Value| {
        let index = resources.keys().position(|name| value["Fn::GetAtt"][0] == *name);
        index.map_or_else(|| text(value).to_owned(), |index| format!("sg-0f{index:015}"))
    };
    let rule = |it: &Value| {
        let peer = it["CidrIp"].as_str().map_or_else(|| id(&it["SourceSecurityGroupId"]), str::to_owned);
        let port = |key| it[key].as_u64().unwrap() as u16;
        let ports =
            (it["IpProtocol"] != "-1").then(|| (text(&it["IpProtocol"]).into(), port("FromPort"), port("ToPort")));
        SecurityGroupRule { ports, peer }
    };
    for (name, resource) in resources {
        let own = &resource["Properties"];
        let rules = |key| own[key].as_array().into_iter().flatten().map(rule).collect();
        let group = match text(&resource["Type"]) {
            "AWS::EC2::SecurityGroup" => {
                let mut group = SecurityGroup::new(id(&json!({"Fn::GetAtt": [name]})), text(&own["GroupName"]));
                (group.ingress, group.egress) = (rules("SecurityGroupIngress"), rules("SecurityGroupEgress"));
                own["Tags"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .fold(group, |it, tag| it.tag(text(&tag["Key"]), text(&tag["Value"])))
            }
            "AWS::EC2::SecurityGroupIngress" => {
                sandbox.snapshot().await.unwrap().groups[text(&own["GroupId"])].clone().admit(rule(own))
            }
            _ => continue,
        };
        sandbox.add_group(group).await.unwrap();
    }
}

/// Builds the image, and serves it under this name.
async fn publish(dir: &Path, name: &str) -> (Process, SocketAddr) {
    let (programs, address) =
        (dir.join("programs"), TcpListener::bind("127.0.0.1:0").await.unwrap().local_addr().unwrap());
    std::fs::create_dir(&programs).unwrap();
    for program in ["node-agent", "vm-agent"] {
        let mut strip = Command::new("strip");
        strip.arg(tools::find_own(program).unwrap()).arg("-o").arg(programs.join(program));
        output(strip).await.unwrap();
    }
    let settings = json!({"version": 0.1, "storage": {"filesystem": {"rootdirectory": dir.join("blobs")}}, "http": {"addr": address}});
    std::fs::write(dir.join("registry.json"), settings.to_string()).unwrap();
    let mut serve = Command::new(tools::find("docker-registry").unwrap());
    serve.arg("serve").arg(dir.join("registry.json"));
    let registry = Process::spawn(serve, dir.join("registry.log")).unwrap();

    let storage = format!("[storage]\ndriver = 'vfs'\ngraphroot = '{0}/images'\nrunroot = '{0}/run'\n", dir.display());
    std::fs::write(dir.join("storage.conf"), storage).unwrap();
    let mut build = Command::new("sh");
    build.args(["-ec", r#""$0" "$1" "$2"; buildah push --tls-verify=false --compression-level 1 "$1""#]);
    build.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../.ci/image")).arg(format!("{address}/{name}")).arg(programs);
    build.env("CONTAINERS_STORAGE_CONF", dir.join("storage.conf"));
    output(build).await.unwrap();
    (registry, address)
}

#[tokio::test]
#[ignore = "run by make test-image"]
async fn the_files_from_init_and_the_image_give_a_working_installation() {
    let (files, hub) = (Release::offline(), EC2.ip());
    let ecr = "123456789012.dkr.ecr.us-east-1.amazonaws.com";
    // The sandbox's own controller is left with no job.
    let idle = json!({"nodes": [], "securityGroups": {"policies": {"enabled": false}},
        "agent": {"registryMirrors": {ecr: format!("http://{hub}:{REGISTRY_PORT}")}}});
    let idle = files.write("idle.json", &idle.to_string());
    let start = move || OwnedSandbox::start(Path::new(env!("CARGO_BIN_EXE_sandbox")), &["--eks", "--config", &idle]);
    let owned = spawn_blocking(start).await.unwrap().unwrap();
    let (sandbox, dir) = (Sandbox::clone(&owned), files.dir());
    let (_moto, s3) = start_moto(dir).await.unwrap();
    let node_agent = async |arguments: &[&str]| {
        let mut command = sandbox.command("env");
        command.args(["-u", "SOLOPOD_CONFIG", "node-agent"]).args(arguments);
        command.args(["--namespace", NAMESPACE, "--release", NAME]).current_dir(dir);
        command.env("AWS_ENDPOINT_URL_S3", format!("http://{s3}")).env("AWS_ALLOW_HTTP", "true");
        let output = tokio::process::Command::from(command).output().await.unwrap();
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success(), "{said}");
        said
    };

    node_agent(&["init", "--output", "."]).await;
    let read = |name| serde_saphyr::from_str::<Value>(&std::fs::read_to_string(dir.join(name)).unwrap()).unwrap();
    let (stack, values) = (read("stack.yaml"), read("values.yaml"));
    deploy_groups(&sandbox, &stack).await;
    let bucket = format!("http://{s3}/{}", text(&stack["Resources"]["LogBucket"]["Properties"]["BucketName"]));
    reqwest::Client::builder()
        .no_proxy()
        .build()
        .unwrap()
        .put(bucket)
        .send()
        .await
        .unwrap()
        .error_for_status()
        .unwrap();
    let repository = text(&stack["Resources"]["Repository"]["Properties"]["RepositoryName"]);
    assert_eq!(values["image"]["repository"], format!("{ecr}/{repository}"));
    let (_registry, registry) = publish(dir, &format!("{repository}:{}", env!("CARGO_PKG_VERSION"))).await;
    offer(&sandbox, REGISTRY_PORT, registry).await;
    offer(&sandbox, S3_PORT, s3).await;

    // In place of Pod Identity and the internet.
    let mut variables = aws_environment(&format!("http://{EC2}"));
    variables.extend([("AWS_ENDPOINT_URL_S3", format!("http://{hub}:{S3_PORT}")), ("AWS_ALLOW_HTTP", "true".into())]);
    let variables = Vec::from_iter(variables.iter().map(|(name, value)| json!({"name": name, "value": value})));
    let stand_ins = json!({"replicas": 1, "extraEnv": variables, "config": {"agent": {"registryMirrors": {"sandbox.test": "http://sandbox.test"}}}});
    let release = Release::in_cluster(sandbox.kubeconfig());
    release.kubectl(&["delete", "instanceclass", "default"]).await;
    let (values, stand_ins) = (dir.join("values.yaml"), release.write("stand-ins.json", &stand_ins.to_string()));
    let flags = [
        "--create-namespace",
        "--wait",
        "--take-ownership",
        "--values",
        values.to_str().unwrap(),
        "--values",
        &stand_ins,
    ];
    if let Err(error) = release.run("helm", &[&["install", NAME, crate::helm::CHART], &flags[..]].concat()).await {
        panic!("{error}\n{}", release.kubectl(&["describe", "pods"]).await);
    }

    let said = node_agent(&["doctor", "--launch", "--image", BUSYBOX]).await;
    assert!(said.contains("warnings: 0, failed: 0") && said.contains("launch: archived logs"), "{said}");
    let controller = release.kubectl(&["get", "pods", "--output=jsonpath={.items[0].status.podIP}"]).await;
    let script = format!(
        "nslookup kubernetes.default.svc.cluster.local >/dev/null && ! nc -w 2 {controller} 9090 </dev/null 2>/dev/null && echo kept out"
    );
    let spec = json!({"spec": {"runtimeClassName": "solopod"}}).to_string();
    let run =
        ["run", "untrusted", "--image", BUSYBOX, "--restart=Never", "--overrides", &spec, "--", "sh", "-c", &script];
    release.kubectl(&run).await;
    release.kubectl(&["wait", "--for=jsonpath={.status.phase}=Succeeded", "pod/untrusted", crate::helm::TIMEOUT]).await;
    assert_eq!(release.kubectl(&["logs", "untrusted"]).await, "kept out\n");
}
