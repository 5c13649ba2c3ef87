//! Decides who a container runs as, from its settings and its image's accounts.

use vm_agent_proto::v1::Security;

use crate::runtime::api::Error;
use crate::runtime::invocation::User;

/// The fields of each line of `/etc/passwd` or `/etc/group`, with the id that is its third.
fn entries(file: &str) -> impl Iterator<Item = (u32, Vec<&str>)> {
    let lines = file.lines().map(str::trim).filter(|line| !line.starts_with('#'));
    lines
        .map(|line| line.split(':').collect::<Vec<_>>())
        .filter_map(|fields| Some((fields.get(2)?.parse().ok()?, fields)))
}

/// `image_user` is `user` or `user:group`, each a name or a number.
pub(super) fn resolve(security: &Security, image_user: &str, passwd: &str, group: &str) -> Result<User, Error> {
    let (name, group_name) = image_user.split_once(':').unwrap_or((image_user, ""));
    let by_name = |file, name: &str| entries(file).find(|(_, fields)| fields[0] == name);
    let missing = |kind, name: &str, file| Error::Create(format!("the image has no {kind} named {name:?} in {file}"));

    let (uid, account) = match security.run_as_user.or(name.parse().ok()).or(name.is_empty().then_some(0)) {
        Some(uid) => (uid, entries(passwd).find(|(id, _)| *id == uid).map(|(_, fields)| fields).unwrap_or_default()),
        None => by_name(passwd, name)
            .or((name == "root").then_some((0, Vec::new())))
            .ok_or_else(|| missing("user", name, "/etc/passwd"))?,
    };
    let gid = match security.run_as_group {
        Some(gid) => gid,
        None if security.run_as_user.is_some() || group_name.is_empty() => {
            account.get(3).and_then(|gid| gid.parse().ok()).unwrap_or(0)
        }
        None => (group_name.parse().ok())
            .or_else(|| Some(by_name(group, group_name)?.0))
            .ok_or_else(|| missing("group", group_name, "/etc/group"))?,
    };

    let mut groups = [&[gid], &security.supplemental_groups[..]].concat();
    if let Some(name) = account.first().filter(|_| !security.strict_groups) {
        let has_member =
            |fields: &[&str]| fields.get(3).is_some_and(|list| list.split(',').any(|member| member == *name));
        groups.extend(entries(group).filter(|(_, fields)| has_member(fields)).map(|(gid, _)| gid));
    }
    groups.sort_unstable();
    groups.dedup();
    let home = account.get(5).filter(|home| !home.is_empty()).unwrap_or(&"/");
    Ok(User { uid, gid, groups, home: (*home).into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str = "root:x:0:0:root:/root:/bin/sh\nbroken\napp:x:100:101::/home/app:/bin/sh\n";
    const GROUP: &str = "root:x:0:\napp:x:101:\nvideo:x:44:other,app\n";

    #[test]
    fn the_pods_ids_win_over_the_images() {
        let ids = |run_as_user, run_as_group| Security { run_as_user, run_as_group, ..Security::default() };
        let strict = Security { strict_groups: true, supplemental_groups: vec![9], ..Security::default() };
        for (security, image_user, expected) in [
            (ids(None, None), "", "0:0 [0] /root"),
            (ids(None, None), "app", "100:101 [44, 101] /home/app"),
            (ids(None, None), "100:video", "100:44 [44] /home/app"),
            (ids(None, None), "5:6", "5:6 [6] /"),
            (ids(Some(7), None), "ghost:video", "7:0 [0] /"),
            (ids(Some(100), None), "", "100:101 [44, 101] /home/app"),
            (ids(None, Some(8)), "app:video", "100:8 [8, 44] /home/app"),
            (strict, "app", "100:101 [9, 101] /home/app"),
            (ids(None, None), "ghost", r#"the image has no user named "ghost" in /etc/passwd"#),
            (ids(None, None), "app:ghost", r#"the image has no group named "ghost" in /etc/group"#),
        ] {
            let outcome = match resolve(&security, image_user, PASSWD, GROUP) {
                Ok(User { uid, gid, groups, home }) => format!("{uid}:{gid} {groups:?} {home}"),
                Err(error) => error.to_string(),
            };
            assert_eq!(outcome, expected);
        }
    }
}
