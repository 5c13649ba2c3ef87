//! Handing the account's machine steps to a hypervisor.

use std::sync::Arc;

use tokio::task::JoinSet;

use crate::ec2::cloud::{Cloud, Step};
use crate::ec2::{Hypervisor, Simulator};

/// While it lives, instances wait for a hypervisor.
struct Connection(Simulator);

impl Drop for Connection {
    fn drop(&mut self) {
        *self.0.hypervisor.lock() = None;
        self.0.write(Cloud::disconnect_hypervisor);
    }
}

pub(crate) fn host(simulator: Simulator, hypervisor: Arc<dyn Hypervisor>) -> impl Future<Output = ()> + Send {
    // Before the first poll, so that no boot is missed while the future waits to be spawned.
    simulator.write(Cloud::connect_hypervisor);
    *simulator.hypervisor.lock() = Some(hypervisor.clone());
    let connection = Connection(simulator);
    async move {
        let Connection(simulator) = &connection;
        let mut running = JoinSet::new();
        loop {
            tokio::select! {
                biased;
                Some(joined) = running.join_next() => match joined {
                    Ok::<(String, bool), _>((id, succeeded)) => simulator.write(|cloud| cloud.finish_step(&id, succeeded)),
                    Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                    Err(_) => return,
                },
                (id, step) = simulator.wait_for(Cloud::take_step) => {
                    running.spawn(perform(hypervisor.clone(), id, step));
                }
            }
        }
    }
}

/// Gives the account an instance's console, if `form` asks for it.
pub(super) async fn read_console(simulator: &Simulator, form: &[u8]) {
    const MOST_BYTES: usize = 64 << 10;
    let parameter =
        |wanted: &str| form_urlencoded::parse(form).find(|(name, _)| name == wanted).map(|(_, value)| value);
    let hypervisor = simulator.hypervisor.lock().clone();
    if parameter("Action").is_some_and(|action| action == "GetConsoleOutput")
        && let (Some(hypervisor), Some(id)) = (hypervisor, parameter("InstanceId"))
    {
        let mut output = hypervisor.console_output(&id).await;
        let end = output.split_off(output.len().saturating_sub(MOST_BYTES));
        simulator.write(|cloud| cloud.all.instances.get_mut(&*id).map(|instance| instance.console_output = end.into()));
    }
}

/// Gives the instance's id back, and whether the step succeeded.
async fn perform(hypervisor: Arc<dyn Hypervisor>, id: String, step: Step) -> (String, bool) {
    if matches!(step, Step::Reboot(_) | Step::PowerOff | Step::Terminate { orderly: true }) {
        hypervisor.shut_down(&id).await;
    }
    let result = match step {
        Step::Boot(machine) => hypervisor.boot(&machine).await,
        Step::Reboot(machine) => hypervisor.reboot(&machine).await,
        Step::AttachVolume(volume) => {
            hypervisor.attach_volume(&id, &volume).await;
            Ok(())
        }
        Step::DetachVolume(volume) => {
            let has_let_go = hypervisor.detach_volume(&id, &volume).await;
            return (id, has_let_go);
        }
        Step::PowerOff => {
            hypervisor.power_off(&id).await;
            Ok(())
        }
        Step::Terminate { .. } => {
            hypervisor.terminate(&id).await;
            Ok(())
        }
    };
    if let Err(error) = &result {
        tracing::warn!(instance = id, "the instance failed to boot: {error:#}");
    }
    (id, result.is_ok())
}
