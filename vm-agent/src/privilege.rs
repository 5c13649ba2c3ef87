//! Whether the agent is the machine's real root.

use std::ops::Range;
use std::sync::LazyLock;
use std::{fs, io};

use rustix::io::Errno;

const ALL_IDS: Range<u64> = 0..u32::MAX as u64;

/// The ids that `uid_map` or `gid_map` gives the agent. A kernel without user namespaces has no maps.
pub(crate) fn mapped_ids(file: &str) -> Vec<Range<u64>> {
    let Ok(map) = fs::read_to_string(format!("/proc/self/{file}")) else { return Vec::from([ALL_IDS]) };
    let range = |line: &str| {
        let mut numbers = line.split_whitespace().map(|number| number.parse::<u64>().ok());
        let (first, count) = (numbers.next()??, numbers.nth(1)??);
        Some(first..first + count)
    };
    map.lines().filter_map(range).collect()
}

pub(crate) fn in_user_namespace() -> bool {
    mapped_ids("uid_map") != [ALL_IDS]
}

/// Whether the agent is not the real root. It then cannot set `trusted.*` attributes, so layers carry
/// `user.overlay.*` ones, and overlays must be mounted with `userxattr`.
pub(crate) fn needs_userxattr() -> bool {
    static CONFINED: LazyLock<bool> = LazyLock::new(|| !rustix::process::geteuid().is_root() || in_user_namespace());
    *CONFINED
}

/// Whether the error only says that this takes the real root, which the agent is not.
pub(crate) fn lacks_privilege(error: &io::Error) -> bool {
    needs_userxattr() && matches!(Errno::from_io_error(error), Some(Errno::PERM | Errno::INVAL | Errno::ACCESS))
}
