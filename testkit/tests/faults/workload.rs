//! What the cluster's users do: classes, and pods that come, change and go.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use provider_core::pod::is_terminal;
use serde_json::{Value, json};
use testkit::ec2::account;

use crate::api::{self, Key};
use crate::controller::NODE;
use crate::judge::FAILED_BY_USER;
use crate::scheduler::{self, ZONE_LABEL};
use crate::volumes::CLAIMS;
use crate::workers::{self, BRANCH_LIMIT, WORKER};
use crate::world::World;

pub const CONTAINER: &str = "main";
pub const CLASS_ANNOTATION: &str = "solopod.io/class";
pub const EDITED_LABEL: &str = "edit";
pub const GROUP_ANNOTATION: &str = "solopod.io/start-together";
const JOBS: &str = "jobs";
/// So few that names are used again, by pods with another UID.
const POD_NAMES: u64 = 7;

/// What a container does, as told by its arguments.
pub struct Program {
    /// With none, it runs until it is stopped.
    pub duration: Option<Duration>,
    /// The first run fails, and later ones succeed.
    fails_at_first: bool,
}

impl Program {
    pub fn of(args: &[String]) -> Self {
        let duration = args.first().map(|millis| Duration::from_millis(millis.parse().unwrap()));
        Self { duration, fails_at_first: args.len() > 1 }
    }

    /// How long a run lasts, and its exit code.
    pub fn course(&self, restart_count: u32) -> Option<(Duration, i32)> {
        Some((self.duration?, (self.fails_at_first && restart_count == 0).into()))
    }
}

pub struct Workload {
    world: Arc<World>,
    classes: Vec<&'static str>,
}

impl Workload {
    pub fn new(world: Arc<World>) -> Self {
        let dice = &world.dice;
        let pool = |running: u64, stopped: u64| json!({"running": running, "stopped": stopped, "images": ["app"]});
        let jobs = json!({
            "cache": {"sizeGiB": 1, "keepFor": "100s"}, "keepFailedFor": "90s",
            "maxInstances": dice.number(3..6), "startTogetherTimeout": "45s",
        });
        let kinds = [
            ("cold", json!({})),
            ("warm", json!({"warmPool": pool(dice.number(1..3), 0)})),
            ("stopped", json!({"warmPool": pool(dice.number(0..2), 1)})),
            (
                "spot",
                json!({"market": dice.one_of(["Spot", "SpotThenOnDemand"]), "warmPool": pool(dice.number(0..2), 0)}),
            ),
            ("capped", json!({"maxInstances": dice.number(1..3), "warmPool": pool(dice.number(0..2), 0)})),
            (JOBS, jobs.clone()),
            (JOBS, jobs),
            ("hosted", json!({"instanceTypes": ["m5.large"], "dedicatedHosts": {"maxAllocated": 2}})),
        ];
        let chosen: BTreeMap<_, _> = (0..dice.number(1..4)).map(|_| dice.one_of(kinds.clone())).collect();
        for (name, own) in &chosen {
            let mut spec = json!({"images": {"amd64": account::IMAGE_X86_64}, "instanceTypes": ["t3.*"]});
            json_patch::merge(&mut spec, own);
            world.journal.note("user", format_args!("creates the class {name}: {own}"));
            let class = json!({
                "apiVersion": "solopod.io/v1alpha1", "kind": "InstanceClass", "metadata": {"name": name}, "spec": spec,
            });
            api::create(&world, "instanceclasses", "", class).unwrap();
        }
        if world.has_policies {
            workers::join(&world);
        }
        Self { classes: chosen.into_keys().collect(), world }
    }

    pub fn class_spec(&self, class: &str) -> Value {
        self.world.api.get(&class_key(class)).unwrap()["spec"].clone()
    }

    /// How many instances each class keeps waiting.
    pub fn pools(&self) -> BTreeMap<String, usize> {
        let size = |pool: &Value| ["running", "stopped"].iter().filter_map(|kind| pool[kind].as_u64()).sum::<u64>();
        self.classes.iter().map(|&class| (class.into(), size(&self.class_spec(class)["warmPool"]) as usize)).collect()
    }

    fn class(&self) -> &'static str {
        self.world.dice.pick(&self.classes).unwrap()
    }

    fn pod_name(&self) -> String {
        let dice = &self.world.dice;
        match self.world.has_policies && dice.chance(0.6) {
            true => format!("{WORKER}-pod{}", dice.number(0..BRANCH_LIMIT.into())),
            false => format!("pod{}", dice.number(0..POD_NAMES)),
        }
    }

    /// Creates several pods of one class at once, in place of any that have their names.
    pub fn burst(&self) {
        let class = self.class();
        for name in [(); 4].map(|()| self.pod_name()) {
            let _ = api::delete(&self.world, &Key::pod(&name), &json!({"gracePeriodSeconds": 0}));
            self.create_pod(&name, class);
        }
    }

    pub fn act(&self) {
        let (world, dice) = (&self.world, &self.world.dice);
        let (name, class) = (self.pod_name(), self.class());
        let key = Key::pod(&name);
        if world.api.get(&key).is_err() {
            return self.create_pod(&name, class);
        }
        match dice.number(0..10) {
            0..4 => drop(api::delete(world, &key, &json!({}))),
            4..6 => {
                api::delete(world, &key, &json!({"gracePeriodSeconds": 0})).unwrap();
                if dice.chance(0.5) {
                    self.create_pod(&name, class);
                }
            }
            6..8 => {
                api::edit(world, &key, &json!({"metadata": {"labels": {EDITED_LABEL: dice.number(0..99).to_string()}}}))
            }
            8 => self.fail_pod(),
            _ => self.edit_class(),
        }
    }

    /// As the pod garbage collector does.
    pub fn fail_pod(&self) {
        let world = &self.world;
        if let Some(pod) = world.dice.pick(world.api.pods().into_iter().filter(|pod| !is_terminal(pod))) {
            let failed = json!({"status": {"phase": "Failed", "reason": FAILED_BY_USER}});
            api::edit(world, &Key::pod(&pod.name_any()), &failed);
        }
    }

    /// Resizes its pool, or changes its shape, which makes its waiting instances useless.
    fn edit_class(&self) {
        let (world, dice) = (&self.world, &self.world.dice);
        let class = self.class();
        let change = match dice.chance(0.5) && class != "hosted" {
            true => json!({"warmPool": {"running": dice.number(0..3)}}),
            false => json!({"userData": format!("echo {}", dice.number(0..99))}),
        };
        world.journal.note("user", format_args!("edits the class {class}: {change}"));
        api::edit(world, &class_key(class), &json!({"spec": change}));
    }

    fn create_pod(&self, name: &str, class: &str) {
        let (world, dice) = (&self.world, &self.world.dice);
        if name.starts_with(WORKER) {
            return workers::create_pod(world, name);
        }
        let policy = dice.one_of(["Always", "Always", "Never", "Never", "OnFailure"]);
        let mut args = Vec::new();
        if policy != "Always" && dice.chance(0.7) {
            args.push(dice.number(1..dice.one_of([200, 5000, 60_000])).to_string());
            args.extend(dice.chance(0.3).then(|| "fails-at-first".to_owned()));
        }
        let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "o", "uid": "o", "controller": true});
        let owners = Vec::from_iter(dice.chance(0.25).then_some(owner));
        world.journal.note("user", format_args!("creates {name}: {class} {policy} {args:?}, {} owners", owners.len()));
        let mut pod = json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": name, "annotations": {CLASS_ANNOTATION: class}, "ownerReferences": owners},
            "spec": {
                "nodeName": NODE, "restartPolicy": policy, "terminationGracePeriodSeconds": dice.one_of([1, 5, 30]),
                "dnsPolicy": "Default", "containers": [{"name": CONTAINER, "image": "app", "args": args}],
            },
            "status": {"phase": "Pending"},
        });
        let group = (class == JOBS && dice.chance(0.6)).then(|| dice.one_of([("a", "2"), ("b", "3")]));
        if let Some((uid, size)) = group {
            world.journal.note("user", format_args!("puts it in the group {uid} of {size}"));
            let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": uid, "uid": uid, "controller": true});
            json_patch::merge(
                &mut pod["metadata"],
                &json!({"annotations": {GROUP_ANNOTATION: size}, "ownerReferences": [owner]}),
            );
        }
        let keeps_apart = group.is_none() && dice.chance(0.4);
        if keeps_apart {
            let zone = dice.one_of([None, Some(account::ZONES[0]), Some(account::ZONES[1])]);
            let fields =
                json!({"nodeName": null, "nodeSelector": {ZONE_LABEL: zone}, "tolerations": [{"operator": "Exists"}]});
            json_patch::merge(&mut pod["spec"], &fields);
        }
        if !keeps_apart && group.is_none() && dice.chance(0.4) {
            let claims = dice.one_of([&CLAIMS[..1], &CLAIMS[..1], &CLAIMS[1..2], &CLAIMS[..2], &CLAIMS[2..]]);
            world.journal.note("user", format_args!("gives it the claims {claims:?}"));
            let volume = |claim: &&str| json!({"name": claim, "persistentVolumeClaim": {"claimName": claim}});
            pod["spec"]["volumes"] = claims.iter().map(volume).collect();
            pod["spec"]["containers"][0]["volumeMounts"] =
                claims.iter().map(|claim| json!({"name": claim, "mountPath": claim})).collect();
        }
        if class == JOBS && pod["spec"]["volumes"].is_null() && dice.chance(0.7) {
            let cache = json!({"solopod.io/cache-volume": "cache", "solopod.io/cache-key": "main"});
            json_patch::merge(&mut pod["metadata"]["annotations"], &cache);
            pod["spec"]["volumes"] = json!([{"name": "cache", "emptyDir": {}}]);
            pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "cache", "mountPath": "/cache"}]);
        }
        let created = api::create(world, "pods", "default", pod).unwrap();
        if keeps_apart {
            scheduler::schedule(world, name.into(), created["metadata"]["uid"].as_str().unwrap().into());
        }
    }

    pub fn delete_all_pods(&self) {
        for pod in self.world.api.pods() {
            api::delete(&self.world, &Key::pod(&pod.name_any()), &json!({})).unwrap();
        }
    }
}

fn class_key(class: &str) -> Key {
    Key::new("instanceclasses", "", class)
}
