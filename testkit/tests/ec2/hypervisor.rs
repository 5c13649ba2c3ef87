use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::*;
use parking_lot::Mutex;
use testkit::ec2::{Hypervisor, InstanceSeed, InstanceState, Machine, Simulator, account};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::support::*;

const STEP: Duration = Duration::from_secs(10);

/// Takes `STEP` for everything, and cannot boot Arm images.
#[derive(Default)]
struct Recorder(Mutex<Vec<String>>);

impl Recorder {
    fn host(simulator: &Simulator) -> (Arc<Self>, AbortOnDropHandle<()>) {
        let recorder = Arc::new(Self::default());
        (recorder.clone(), AbortOnDropHandle::new(tokio::spawn(simulator.host(recorder))))
    }

    async fn record(&self, step: String) {
        sleep(STEP).await;
        self.0.lock().push(step);
    }
}

#[async_trait]
impl Hypervisor for Recorder {
    async fn boot(&self, machine: &Machine) -> anyhow::Result<()> {
        anyhow::ensure!(machine.image_id != account::IMAGE_ARM64, "wrong processor");
        self.record(format!("boot {} {:?} first={}", machine.private_ip, machine.user_data, machine.first_boot)).await;
        Ok(())
    }

    async fn power_off(&self, _: &str) {
        self.record("power off".into()).await;
    }

    async fn terminate(&self, _: &str) {
        self.record("terminate".into()).await;
    }
}

async fn reach(simulator: &Simulator, id: &str, state: InstanceState) {
    let reached = simulator.wait_until(|all| all.instances[id].state == state);
    tokio::time::timeout(100 * STEP, reached).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn one_instance_takes_its_steps_in_order_and_its_state_waits_for_them() {
    let (simulator, client) = setup(|settings| settings.delays.boot = Duration::from_secs(3));
    let (recorder, _hosting) = Recorder::host(&simulator);
    let id = one(launch(&client, 1).user_data(BASE64_STANDARD.encode("hello"))).await;
    reach(&simulator, &id, InstanceState::Running).await;

    simulator.reboot(&id).unwrap();
    client.stop_instances().instance_ids(&id).send().await.unwrap();
    reach(&simulator, &id, InstanceState::Stopped).await;
    assert_eq!(recorder.0.lock().len(), 4);
    client.start_instances().instance_ids(&id).send().await.unwrap();
    reach(&simulator, &id, InstanceState::Running).await;
    simulator.kill(&id).unwrap();
    reach(&simulator, &id, InstanceState::Terminated).await;

    let (first, again) = (r#"boot 10.0.0.4 b"hello" first=true"#, r#"boot 10.0.0.4 b"hello" first=false"#);
    assert_eq!(*recorder.0.lock(), [first, "power off", again, "power off", again, "terminate"]);
}

/// Takes no time, and shows on its console what it was asked.
#[derive(Default)]
struct Orderly(Mutex<String>);

#[async_trait]
impl Hypervisor for Orderly {
    async fn boot(&self, _: &Machine) -> anyhow::Result<()> {
        self.0.lock().push('b');
        Ok(())
    }

    async fn shut_down(&self, _: &str) {
        self.0.lock().push('s');
    }

    async fn console_output(&self, _: &str) -> Vec<u8> {
        self.0.lock().clone().into()
    }

    async fn power_off(&self, _: &str) {
        self.0.lock().push('p');
    }

    async fn terminate(&self, _: &str) {
        self.0.lock().push('t');
    }
}

#[tokio::test(start_paused = true)]
async fn all_but_a_hardware_failure_begins_with_a_shutdown_and_the_console_can_be_read() {
    let (simulator, client) = setup(|_| {});
    let _hosting = AbortOnDropHandle::new(tokio::spawn(simulator.host(Arc::new(Orderly::default()))));
    let id = one(launch(&client, 1)).await;
    reach(&simulator, &id, InstanceState::Running).await;
    simulator.reboot(&id).unwrap();
    client.terminate_instances().instance_ids(&id).send().await.unwrap();
    reach(&simulator, &id, InstanceState::Terminated).await;
    let id = one(launch(&client, 1)).await;
    reach(&simulator, &id, InstanceState::Running).await;
    simulator.kill(&id).unwrap();
    reach(&simulator, &id, InstanceState::Terminated).await;

    let console = client.get_console_output().instance_id(&id).send().await.unwrap().output.unwrap();
    assert_eq!(BASE64_STANDARD.decode(console).unwrap(), b"bspbstbt");
}

#[tokio::test(start_paused = true)]
async fn instances_proceed_side_by_side_and_keep_their_addresses_until_they_are_gone() {
    let (simulator, client) = setup(|settings| settings.recycle_addresses = true);
    let (_, _hosting) = Recorder::host(&simulator);
    let started = Instant::now();
    let launched = ids(launch(&client, 5)).await;
    client.terminate_instances().set_instance_ids(Some(launched.clone())).send().await.unwrap();

    let next = one(launch(&client, 1)).await;

    assert_eq!(describe(&client, &next).await.private_ip_address(), Some("10.0.0.9"));
    for id in &launched {
        reach(&simulator, id, InstanceState::Terminated).await;
    }
    assert_eq!(started.elapsed(), 2 * STEP);
}

#[tokio::test(start_paused = true)]
async fn a_failed_boot_terminates_the_instance() {
    let (simulator, client) = setup(|_| {});
    let (recorder, _hosting) = Recorder::host(&simulator);
    let id = one(launch(&client, 1).image_id(account::IMAGE_ARM64).instance_type("m6g.large".into())).await;
    reach(&simulator, &id, InstanceState::Terminated).await;
    assert_eq!(*recorder.0.lock(), ["terminate"]);
}

#[tokio::test(start_paused = true)]
async fn seeded_instances_and_those_that_never_ran_are_not_its_business() {
    let (simulator, client) = setup(|settings| settings.delays.boot = STEP);
    let (recorder, _hosting) = Recorder::host(&simulator);
    let seeded = simulator.add_instance(InstanceSeed::new("m5.large")).unwrap().id;
    client.stop_instances().instance_ids(&seeded).send().await.unwrap();
    client.start_instances().instance_ids(&seeded).send().await.unwrap();
    simulator.kill(&one(launch(&client, 1)).await).unwrap();

    sleep(10 * STEP).await;

    assert_eq!(*recorder.0.lock(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn nothing_waits_for_a_hypervisor_that_was_dropped() {
    let (simulator, client) = setup(|_| {});
    let (recorder, hosting) = Recorder::host(&simulator);
    let id = one(launch(&client, 1)).await;
    simulator.kill(&id).unwrap();
    assert_eq!(state(&client, &id).await, "shutting-down");

    drop(hosting);

    reach(&simulator, &id, InstanceState::Terminated).await;
    sleep(10 * STEP).await;
    assert_eq!(*recorder.0.lock(), [""; 0]);
}
