//! A container's root: a writable overlay on its image's layers.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::MountFlags;

use crate::files::create_private_dir;
use crate::runtime::files::RunFiles;
use crate::runtime::os::descriptor_path;

const MAX_ACCOUNT_FILE_BYTES: u64 = 8 << 20;
/// The kernel reads no more than a page of mount options.
const MAX_OPTION_BYTES: usize = 4095;

pub(super) struct Root(File);

impl Root {
    pub fn mount(layers: &[PathBuf], files: &RunFiles) -> io::Result<Self> {
        create_private_dir(&files.writable_layer())?;
        let [upper, work, empty] = ["upper", "work", "empty"].map(|name| files.writable_layer().join(name));
        [&upper, &work, &empty, &files.root()].into_iter().try_for_each(fs::create_dir)?;
        fs::set_permissions(&upper, fs::Permissions::from_mode(0o755))?;

        // Overlayfs wants the top layer first, and refuses one that is named twice.
        let mut lower = Vec::new();
        for layer in layers.iter().rev().chain(layers.is_empty().then_some(&empty)) {
            if !lower.contains(&layer) {
                lower.push(layer);
            }
        }
        // Naming the directories by descriptor keeps the options short, and free of characters that need escaping.
        let dirs = [&upper, &work].into_iter().chain(lower).map(File::open).collect::<io::Result<Vec<_>>>()?;
        let names: Vec<_> = dirs.iter().map(|dir| descriptor_path(dir).display().to_string()).collect();
        let attributes = if crate::privilege::needs_userxattr() { ",userxattr" } else { "" };
        // With `volatile`, the layer is never synced: it ends with its run, and unmounting would sync the whole disk.
        let (upper, work, lower) = (&names[0], &names[1], names[2..].join(":"));
        let options = CString::new(format!("upperdir={upper},workdir={work},lowerdir={lower}{attributes},volatile"))?;
        if options.count_bytes() > MAX_OPTION_BYTES {
            return Err(Errno::TOOBIG.into());
        }
        rustix::mount::mount("overlay", files.root(), "overlay", MountFlags::empty(), options.as_c_str())?;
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

    /// Where a path of the container's is on the instance.
    pub fn locate(&self, path: &str) -> Option<PathBuf> {
        fs::read_link(descriptor_path(&self.find(path).ok()?)).ok()
    }
}
