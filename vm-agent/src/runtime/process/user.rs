//! Decides which of the host's users a process runs as.

use nix::unistd;
use vm_agent_proto::v1::Security;

use crate::runtime::api::Error;
use crate::runtime::invocation::User;

/// The user, and whether that is a change from the agent's own.
pub(super) fn resolve(security: &Security) -> Result<(User, bool), Error> {
    let (own_uid, own_gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let uid = security.run_as_user.unwrap_or(own_uid);
    let account = unistd::User::from_uid(uid.into()).ok().flatten();
    let (account_gid, home) = account.map_or((0, "/".into()), |it| (it.gid.as_raw(), it.dir.display().to_string()));
    let gid = security.run_as_group.unwrap_or(if uid == own_uid { own_gid } else { account_gid });
    let mut groups = vec![gid];
    groups.extend(security.supplemental_groups.iter().filter(|&&group| group != gid));
    let switch = (uid, &groups[..]) != (own_uid, &[own_gid]);
    if switch && own_uid != 0 {
        return Err(Error::Config(format!("the agent is not root, so it can only run as {own_uid}:{own_gid}")));
    }
    Ok((User { uid, gid, groups, home }, switch))
}
