//! A container's root: a writable overlay on its image's layers.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::files::create_private_dir;
use crate::runtime::api::StartRequest;
use crate::runtime::files::RunFiles;
use crate::runtime::invocation::absolute;
use crate::runtime::os::{descriptor_path, run_to_success};

const MAX_ACCOUNT_FILE_BYTES: u64 = 8 << 20;

pub(super) struct Root(File);

impl Root {
    /// What an `earlier` run has written lies on top of the layers, if it was kept.
    pub fn mount(layers: &[PathBuf], files: &RunFiles, earlier: Option<&RunFiles>) -> io::Result<Self> {
        let written = earlier.map(|run| run.writable_layer().join("upper")).filter(|dir| dir.exists());
        let layers = &[layers, written.as_slice()].concat();
        create_private_dir(&files.writable_layer())?;
        let [upper, work, empty] = ["upper", "work", "empty"].map(|name| files.writable_layer().join(name));
        [&upper, &work, &empty, &files.root()].into_iter().try_for_each(fs::create_dir)?;
        fs::set_permissions(&upper, fs::Permissions::from_mode(0o755))?;
        let no_layers = [empty];
        crate::overlay::mount(
            if layers.is_empty() { &no_layers } else { layers },
            Some([&upper, &work]),
            &files.root(),
        )?;
        Ok(Self(File::open(files.root())?))
    }

    /// Follows links as the container would, so that none leads out of the root.
    fn find(&self, path: &str) -> io::Result<File> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        loop {
            match rustix::fs::openat2(&self.0, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve) {
                // A rename or mount elsewhere on the instance got in the way.
                Err(Errno::AGAIN) => {}
                found => return Ok(found?.into()),
            }
        }
    }

    /// The text of a regular file; empty if there is none.
    pub fn read(&self, path: &str) -> String {
        let mut content = Vec::new();
        if let Ok(found) = self.find(path)
            && found.metadata().is_ok_and(|metadata| metadata.is_file())
            && let Ok(file) = File::open(descriptor_path(&found))
        {
            let _ = file.take(MAX_ACCOUNT_FILE_BYTES).read_to_end(&mut content);
        }
        String::from_utf8_lossy(&content).into_owned()
    }

    /// Gives each `VOLUME` of the image that no mount replaces a directory on disk, which begins as a copy of the
    /// image's. There `fsync` works, and so does another overlay, as for Docker in a pod.
    pub fn copy_volumes(
        &self,
        request: &StartRequest,
        files: &RunFiles,
        earlier: Option<&RunFiles>,
    ) -> io::Result<Vec<(String, PathBuf)>> {
        let paths: BTreeSet<_> = request.image.config.volumes().iter().flatten().map(|it| absolute(it)).collect();
        let is_open = |(_, path): &(usize, String)| {
            path != "/" && !request.mounts.iter().any(|it| absolute(&it.mount.path) == *path)
        };
        let copy = |(index, path): (usize, String)| {
            let dir_of = |run: &RunFiles| run.writable_layer().join(format!("volume-{index}"));
            if let Some(kept) = earlier.map(dir_of).filter(|dir| dir.exists()) {
                return Ok((path, kept));
            }
            let dir = dir_of(files);
            fs::create_dir(&dir)?;
            fs::set_permissions(&dir, fs::Permissions::from_mode(0o755))?;
            if let Ok(found) = self.find(&path) {
                copy_tree(&fs::read_link(descriptor_path(&found))?, &dir)?;
            }
            Ok((path, dir))
        };
        paths.into_iter().enumerate().filter(is_open).map(copy).collect()
    }
}

/// With owners, modes, times, links and extended attributes, those of the directory itself included.
fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    run_to_success(Command::new("cp").arg("-aT").arg(from).arg(to))
}
