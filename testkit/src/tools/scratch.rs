use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// A private temporary directory that is removed on drop or, if its owner was killed, when the next of its kind is made.
#[derive(Debug)]
pub struct Scratch {
    path: PathBuf,
    clean_up: fn(&Path),
    /// The kernel releases this lock when we die, which marks the directory as stale.
    _lock: File,
}

impl Scratch {
    /// Makes a directory `solopod-KIND-…` in the system's temporary directory.
    pub fn new(kind: &str) -> io::Result<Self> {
        Self::new_in(&std::env::temp_dir(), kind, |_| {})
    }

    /// `clean_up` is called before a directory of this kind is removed, to remove whatever else is named after it.
    pub(crate) fn new_in(parent: &Path, kind: &str, clean_up: fn(&Path)) -> io::Result<Self> {
        let prefix = format!("solopod-{kind}-");
        for entry in parent.read_dir()?.flatten() {
            if entry.file_name().to_string_lossy().starts_with(&prefix) {
                drop(Self::adopt_if_stale(entry.path(), clean_up));
            }
        }
        // It takes its name only once it is locked, so that no other sweep mistakes it for stale.
        let unnamed = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir_in(parent)?;
        let lock = File::open(unnamed.path())?;
        lock.lock()?;
        let path = parent.canonicalize()?.join(format!("{prefix}{:08x}", rand::random::<u32>()));
        fs::rename(unnamed.keep(), &path)?;
        Ok(Self { path, clean_up, _lock: lock })
    }

    fn adopt_if_stale(path: PathBuf, clean_up: fn(&Path)) -> Option<Self> {
        path.symlink_metadata().ok().filter(|it| it.is_dir() && it.uid() == rustix::process::geteuid().as_raw())?;
        let lock = File::open(&path).ok()?;
        lock.try_lock().ok()?;
        Some(Self { path, clean_up, _lock: lock })
    }

    /// The directory.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        (self.clean_up)(&self.path);
        if let Err(error) = remove_tree(&self.path) {
            tracing::warn!(dir = %self.path.display(), %error, "could not remove a temporary folder");
        }
    }
}

/// Removes a directory even where it holds directories closed to their owner, as overlayfs and image layers leave them.
pub(crate) fn remove_tree(dir: &Path) -> io::Result<()> {
    match fs::remove_dir_all(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            open_up(dir)?;
            fs::remove_dir_all(dir)
        }
        outcome => outcome,
    }
}

fn open_up(dir: &Path) -> io::Result<()> {
    fs::set_permissions(dir, Permissions::from_mode(0o700))?;
    for entry in dir.read_dir()? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            open_up(&entry.path())?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sweeps_stale_dirs_of_its_kind_and_nothing_else() {
        let parent = tempfile::tempdir().unwrap();
        let live = Scratch::new_in(parent.path(), "a", |_| {}).unwrap();
        let [stale, other] = ["solopod-a-stale", "solopod-b-stale"].map(|name| parent.path().join(name));
        fs::create_dir_all(stale.join("closed/inner")).unwrap();
        fs::set_permissions(stale.join("closed"), Permissions::from_mode(0o000)).unwrap();
        fs::create_dir(&other).unwrap();

        let made = Scratch::new_in(parent.path(), "a", |_| {}).unwrap().path().to_owned();

        assert_eq!([live.path(), &stale, &other, &made].map(Path::exists), [true, false, true, false]);
    }
}
