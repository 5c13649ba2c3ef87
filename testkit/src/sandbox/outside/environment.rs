//! The environment of commands that use a sandbox from the host.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::symlink;

use anyhow::{Context, Result};

use crate::sandbox::layout::{DIR_VARIABLE, SandboxDir, aws_environment};
use crate::tools;

/// Variables that would send an AWS client to a real account.
const UNSET: &str = "AWS_PROFILE AWS_DEFAULT_PROFILE AWS_SESSION_TOKEN AWS_IGNORE_CONFIGURED_ENDPOINT_URLS";

/// Writes the script that sets the environment, and the directory of programs that it puts on PATH.
pub fn write(dir: &SandboxDir, ec2: SocketAddr) -> Result<()> {
    let bin = dir.0.join("bin");
    fs::create_dir(&bin)?;
    symlink(std::env::current_exe()?, bin.join("sandbox"))?;
    symlink(tools::find_own("node-agent")?, bin.join("node-agent"))?;
    symlink(tools::find("kubectl")?, bin.join("kubectl"))?;

    let mut variables = aws_environment(&format!("http://{ec2}"));
    let cache = dir.0.join("kubectl-cache");
    let (kubeconfig, settings) = (dir.kubeconfig(), dir.settings(0));
    let paths =
        [(DIR_VARIABLE, &dir.0), ("KUBECONFIG", &kubeconfig), ("KUBECACHEDIR", &cache), ("SOLOPOD_CONFIG", &settings)];
    variables.extend(paths.map(|(name, path)| (name, path.display().to_string())));

    let quote = |text: &str| shlex::try_quote(text).map(String::from);
    let mut script = format!("unset {UNSET}\nexport PATH={}:\"$PATH\"\n", quote(&bin.display().to_string())?);
    for name in ["NO_PROXY", "no_proxy"] {
        script += &format!("export {name}=\"127.0.0.1${{{name}:+,${name}}}\"\n");
    }
    for (name, value) in variables {
        script += &format!("export {name}={}\n", quote(&value)?);
    }
    fs::write(dir.environment(), script).context("could not write the environment")
}
