//! The command line.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::commands::output::print;
use crate::commands::{cleanup, cost, debug, doctor, history, iam_policy, import, init, logs, manifests, status};
use crate::connect::ConfigArgs;
use crate::run;
use crate::settings::Settings;

const EXAMPLES: &str = "\
Examples:
  node-agent init --output solopod
  node-agent check-config config.yaml
  node-agent doctor --config config.yaml
  node-agent status
  node-agent help COMMAND";

/// Runs each Kubernetes pod on its own EC2 instance.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Runs the controller until it gets SIGTERM or SIGINT, which leave the pods running.
    #[command(
        after_help = "Example:\n  node-agent run --config config.yaml --kubeconfig ~/.kube/config --address 10.0.0.5"
    )]
    Run(run::RunArgs),
    /// Looks at an EKS cluster and its account, changes nothing, and writes the files that install Solopod there.
    Init(init::InitArgs),
    /// Shows nodes, classes, pools and pods, with the reason for any wait.
    Status(status::StatusArgs),
    /// Shows what pods, pools and idle hosts cost now and have cost, at list prices.
    Cost(cost::CostArgs),
    /// Lists the pods that have ended: where each ran, what it cost and why it ended.
    History(history::HistoryArgs),
    /// Prints the log of a DaemonSet that runs beside a pod.
    Logs(logs::LogsArgs),
    /// Runs a shell or a command among the files of a failed pod whose class has keepFailedFor.
    Debug(debug::DebugArgs),
    /// Checks the settings, the cluster and the AWS account, and says how to fix what is wrong.
    Doctor(doctor::DoctorArgs),
    /// Lists what an installation owns in EC2 and removes it, for uninstalling. It refuses while a leader is active.
    Cleanup(cleanup::CleanupArgs),
    /// Prints the least IAM policy that these settings and classes need.
    IamPolicy(iam_policy::IamPolicyArgs),
    /// Turns a configuration of awslabs/aws-virtual-kubelet into settings and classes.
    ImportConfig(import::ImportArgs),
    /// Checks a settings file offline, and prints the settings in effect.
    #[command(after_help = "Example:\n  node-agent check-config config.yaml")]
    CheckConfig {
        /// The settings, in YAML or JSON.
        file: PathBuf,
    },
    /// Prints the JSON schema of the settings, for editors.
    #[command(after_help = "Example:\n  node-agent schema > solopod.schema.json")]
    Schema,
    /// Prints the custom resource definitions, service account and RBAC that these settings need.
    #[command(after_help = "Example:\n  node-agent manifests --config config.yaml | kubectl apply -f -")]
    Manifests {
        #[command(flatten)]
        config: ConfigArgs,
        /// The name of the service account, and of its roles.
        #[arg(long, default_value = "solopod")]
        service_account: String,
        /// Adds SecurityGroupPolicy, CNINode and ENIConfig where the settings use them. Applying these replaces the
        /// definitions that EKS and the VPC CNI own, so it is for clusters that lack them.
        #[arg(long)]
        shared_crds: bool,
    },
    /// Waits for the nodes of any cluster, and times how long they took to start.
    #[command(
        subcommand,
        after_help = "Examples:\n  node-agent nodes wait --count 3\n  node-agent nodes timings -o json"
    )]
    Nodes(crate::commands::nodes::NodesCommand),
    /// Prints a script that makes a shell complete these commands.
    #[command(after_help = "Example:\n  source <(node-agent completions bash)")]
    Completions {
        /// The shell.
        shell: clap_complete::Shell,
    },
}

impl Cli {
    pub async fn execute(self) -> Result<ExitCode> {
        match self.command {
            Command::Run(args) => Box::pin(run::run(args)).await?,
            Command::Init(args) => init::run(args).await?,
            Command::Status(args) => status::run(args).await?,
            Command::Cost(args) => cost::run(args).await?,
            Command::History(args) => history::run(args).await?,
            Command::Logs(args) => logs::run(args).await?,
            Command::Debug(args) => return debug::run(args).await,
            Command::Doctor(args) => return doctor::run(args).await,
            Command::Cleanup(args) => cleanup::run(args).await?,
            Command::IamPolicy(args) => iam_policy::run(args).await?,
            Command::ImportConfig(args) => import::run(&args)?,
            Command::Schema => print(&format!("{:#}\n", schemars::schema_for!(Settings).as_value()))?,
            Command::CheckConfig { file } => print(&serde_saphyr::to_string(&Settings::load(&file)?)?)?,
            Command::Manifests { config, service_account, shared_crds } => {
                print(&manifests::render(&Settings::load(&config.file)?, &service_account, shared_crds)?)?;
            }
            Command::Nodes(command) => command.execute().await?,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "node-agent", &mut script);
                print(&String::from_utf8(script)?)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_examples_that_parse() {
        for command in Cli::command().get_subcommands() {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let examples: Vec<_> = help.lines().filter(|line| line.starts_with("  ")).collect();
            assert!(!examples.is_empty(), "{} has no example", command.get_name());
            for line in examples.into_iter().filter_map(|line| Some(&line[line.find("node-agent ")?..])) {
                let call = line.split(['|', '>', ')']).next().unwrap().split("  ").next().unwrap();
                assert!(Cli::try_parse_from(call.split_whitespace()).is_ok(), "{call}");
            }
        }
    }
}
