//! The script that installs and starts the agent on an instance's first boot. It holds nothing secret.

pub(crate) mod console;
#[cfg(test)]
mod tests;

use provider_core::{OperatingSystem, VirtualNode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::agent::AgentProgram;
use crate::settings::{AgentSettings, Location};

/// EC2's limit, before encoding.
const MAX_SIZE: usize = 16 * 1024;
const MIME_HEADER: &str = "mime-version:";
/// How cloud-init's other formats begin, in any case. To a shell most of these are comments.
const OTHER_FORMATS: [&str; 7] = [
    "#cloud-boothook",
    "#cloud-config",
    "#include",
    "#part-handler",
    "## template: jinja",
    "content-type:",
    MIME_HEADER,
];

/// How the agent runs a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum Runtime {
    /// Images run as containers.
    Container,
    /// Each container's command runs directly on the instance.
    Process,
}

/// Why a class's own script cannot be part of the boot script.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum UserDataError {
    /// It is too long by this many bytes.
    #[error("userData is {0} bytes too long: with the agent's own script it must fit in 16 KB")]
    TooLong(usize),
    /// It is in another of cloud-init's formats.
    #[error("userData must be a script, not cloud-config, a MIME document or another of cloud-init's formats")]
    NotAScript,
    /// A shell cannot hold it.
    #[error("userData holds a NUL character")]
    Nul(#[from] shlex::QuoteError),
}

/// The script for a machine of `node`, to be run once as root. Its agent answers only the holder of the CA `ca_pem`.
/// `extra` is a script that runs first.
///
/// # Errors
/// If `extra` is no script, or the whole is longer than EC2's 16 KB.
pub fn render(
    agent: &AgentSettings,
    ca_pem: &str,
    node: &VirtualNode,
    runtime: Runtime,
    extra: Option<&str>,
) -> Result<String, UserDataError> {
    let put = |mode, path, text| shlex::try_join(["put", mode, path, text]);
    let serve = serve_script(agent, runtime)?;
    let mut lines = vec![include_str!("functions.sh").to_owned()];
    lines.extend(proxy_variables(agent)?);
    if let Some(certificates) = &agent.ca_certificates {
        lines.push(shlex::try_join(["trust", certificates])?);
    }
    if let Some(extra) = extra {
        lines.push(format!("put 700 /etc/solopod/prepare {}", quote_class_script(extra)?));
        lines.push(r#""$root/etc/solopod/prepare" </dev/null || fail "the class's userData failed""#.into());
    }
    lines.push(get_agent(agent, node)?);
    match (node.os, runtime) {
        (OperatingSystem::Darwin, _) => {}
        (_, Runtime::Container) => lines.push("need nft:nftables runc:runc".into()),
        (_, Runtime::Process) => lines.push("need nft:nftables".into()),
    }
    lines.push(put("644", "/etc/solopod/ca.pem", ca_pem)?);
    lines.push(put("755", "/etc/solopod/serve", &serve)?);
    lines.push(put("755", "/etc/solopod/start", include_str!("start.sh"))?);
    lines.push(shlex::try_join(match node.os {
        OperatingSystem::Darwin => ["start_on_macos", include_str!("io.solopod.agent.plist")],
        _ => ["start_on_linux", include_str!("solopod-agent.service")],
    })?);
    fitting(lines.join("\n") + "\n")
}

/// Like [`render`], for EC2. Cloud-init runs a script at the end of the boot, and a boothook as soon as the network is
/// up. A class's own script may need any service, so it keeps the later place.
pub(crate) fn user_data(
    agent: &AgentSettings,
    ca_pem: &str,
    node: &VirtualNode,
    runtime: Runtime,
    extra: Option<&str>,
) -> Result<String, UserDataError> {
    let script = render(agent, ca_pem, node, runtime, extra)?;
    if extra.is_some() || node.os == OperatingSystem::Darwin {
        Ok(script)
    } else {
        fitting(format!("#cloud-boothook\n{script}"))
    }
}

fn fitting(script: String) -> Result<String, UserDataError> {
    if script.len() > MAX_SIZE { Err(UserDataError::TooLong(script.len() - MAX_SIZE)) } else { Ok(script) }
}

/// Gives one shell word, which holds the script as cloud-init would run it.
fn quote_class_script(script: &str) -> Result<String, UserDataError> {
    let has_dos_lines = script.split_once('\n').is_some_and(|(first, _)| first.ends_with('\r'));
    let script = if has_dos_lines { script.replace("\r\n", "\n") } else { script.to_owned() };
    let lower_case = script.to_ascii_lowercase();
    if OTHER_FORMATS.into_iter().any(|start| lower_case.trim_start().starts_with(start)) {
        return Err(UserDataError::NotAScript);
    }
    // With this header anywhere in its first 4 KB, cloud-init reads user data as mail and garbles all but ASCII.
    // Empty quotes after the first letter hide it.
    let (mut pieces, mut start) = (Vec::new(), 0);
    for (at, _) in lower_case.match_indices(MIME_HEADER) {
        pieces.push(shlex::try_quote(&script[start..=at])?.into_owned());
        start = at + 1;
    }
    pieces.push(shlex::try_quote(&script[start..])?.into_owned());
    Ok(pieces.join("''"))
}

fn get_agent(agent: &AgentSettings, node: &VirtualNode) -> Result<String, shlex::QuoteError> {
    let download = agent.downloads.iter().find(|it| (it.os, it.architecture) == (node.os, node.architecture));
    let program =
        agent.programs.iter().find(|it| (OperatingSystem::Linux, it.architecture) == (node.os, node.architecture));
    let unless_there = match (download, program) {
        (Some(download), _) => {
            let fetch =
                if matches!(Location::of(&download.url), Some(Location::S3)) { "from_s3" } else { "from_https" };
            shlex::try_join(["download", fetch, &download.url, &download.sha256.to_ascii_lowercase()])?
        }
        (None, Some(AgentProgram { size, sha256, .. })) => {
            let (port, size) = (agent.port.to_string(), size.to_string());
            return shlex::try_join(["receive", include_str!("receiver.py"), &port, &size, sha256]);
        }
        (None, None) => {
            shlex::try_join(["fail", "the image has no /usr/local/bin/vm-agent, and agent.downloads names none"])?
        }
    };
    Ok(format!(r#"[ -x "$agent" ] || {unless_there}"#))
}

fn serve_script(agent: &AgentSettings, runtime: Runtime) -> Result<String, shlex::QuoteError> {
    let runtime = match runtime {
        Runtime::Container => "container",
        Runtime::Process => "process",
    };
    let mut arguments = vec!["--port".into(), agent.port.to_string(), "--runtime".into(), runtime.into()];
    for (host, url) in &agent.registry_mirrors {
        arguments.extend(["--registry-mirror".into(), format!("{host}={url}")]);
    }
    let command =
        r#"exec "${SOLOPOD_ROOT:-}/usr/local/bin/vm-agent" serve --ca-file "${SOLOPOD_ROOT:-}/etc/solopod/ca.pem""#;
    let mut command = format!("{command} {}", shlex::try_join(arguments.iter().map(String::as_str))?);
    if agent.ca_certificates.is_some() {
        command += r#" --registry-ca-file "${SOLOPOD_ROOT:-}/etc/solopod/trusted.pem""#;
    }
    Ok(format!("#!/bin/sh\n{}{command}\n", proxy_variables(agent)?.map(|line| line + "\n").unwrap_or_default()))
}

/// Programs differ in which case they read. The metadata service is never behind a proxy.
fn proxy_variables(agent: &AgentSettings) -> Result<Option<String>, shlex::QuoteError> {
    let Some(proxy) = &agent.proxy else { return Ok(None) };
    let direct = ["localhost", "127.0.0.1", "169.254.169.254", "fd00:ec2::254"];
    let direct = Vec::from_iter(direct.into_iter().chain(agent.no_proxy.iter().map(String::as_str))).join(",");
    Ok(Some(format!(
        r#"export https_proxy={} no_proxy={}; export http_proxy="$https_proxy" HTTPS_PROXY="$https_proxy" NO_PROXY="$no_proxy""#,
        shlex::try_quote(proxy)?,
        shlex::try_quote(&direct)?
    )))
}
