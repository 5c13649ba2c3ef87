//! A virtual machine's three disks, as the image's initrd expects them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::ec2::Machine;
use crate::sandbox::inside::{disk, machines};
use crate::tools;

/// What the instance changes of the image's disk.
pub const ROOT: &str = "root.qcow2";
/// An archive that is unpacked over the root before systemd starts.
pub const FILES: &str = "files.tar";
const SEED: &str = "var/lib/cloud/seed/nocloud";

/// Makes the file system that every machine mounts at `/usr/local/bin`.
pub fn make_agent_disk(dir: &Path) -> Result<PathBuf> {
    let (content, disk) = (tempfile::tempdir_in(dir)?, dir.join("agent.ext4"));
    let bytes = fs::copy(tools::find_own("vm-agent")?, content.path().join("vm-agent"))?;
    let mut format = Command::new(tools::find("mke2fs")?);
    format.args(["-q", "-t", "ext4", "-O", "^has_journal", "-b", "4096", "-d"]).args([content.path(), &disk]);
    run(format.arg(format!("{}M", (bytes >> 20) * 9 / 8 + 16))).context("could not make the agent's disk")?;
    Ok(disk)
}

pub fn make_instance_disks(dir: &Path, machine: &Machine, public_images: bool) -> Result<()> {
    fs::create_dir_all(dir)?;
    let mut create = Command::new(tools::find("qemu-img")?);
    create
        .args(["create", "-f", "qcow2", "-F", "raw", "-b"])
        .args([tools::vm_image_dir().join("disk"), dir.join(ROOT)]);
    run(&mut create).context("could not make the root disk")?;

    let hostname = machines::hostname(machine);
    let variables = machines::environment(public_images).into_iter();
    let variables: String = variables.map(|(name, value)| format!("DefaultEnvironment={name}={value}\n")).collect();
    let meta_data = format!("instance-id: {}\nlocal-hostname: {hostname}\n", machine.instance_id);
    let mut archive = tar::Builder::new(File::create(dir.join(FILES))?);
    for (path, content) in [
        ("etc/hosts".to_owned(), disk::hosts_file(&hostname).into_bytes()),
        ("etc/systemd/system.conf.d/sandbox.conf".to_owned(), format!("[Manager]\n{variables}").into_bytes()),
        (format!("{SEED}/meta-data"), meta_data.into_bytes()),
        (format!("{SEED}/user-data"), machine.user_data.to_vec()),
    ] {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, path, &content[..])?;
    }
    Ok(archive.finish()?)
}

fn run(command: &mut Command) -> Result<()> {
    let output = command.output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
