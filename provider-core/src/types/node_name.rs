//! The names of a group's Nodes. One has the group's own name, and the others are `GROUP.ZONE.NUMBER`.

/// Stands for the zone in a group that has none.
const NO_ZONE: &str = "any";

/// The group that a Node of this name would belong to.
pub fn node_group(node: &str) -> &str {
    parts(node).map_or(node, |(group, _)| group)
}

/// The zone that a Node's name gives. The Node with the group's own name is in the group's first zone.
pub fn zone_in_name(node: &str) -> Option<&str> {
    parts(node).map(|(_, zone)| zone).filter(|zone| *zone != NO_ZONE)
}

pub(crate) fn numbered(group: &str, zone: Option<&str>, number: u32) -> String {
    format!("{group}.{}.{number}", zone.unwrap_or(NO_ZONE))
}

fn parts(node: &str) -> Option<(&str, &str)> {
    let (rest, number) = node.rsplit_once('.')?;
    let (group, zone) = rest.rsplit_once('.')?;
    (number.parse::<u32>().is_ok() && zone.starts_with(|c: char| c.is_ascii_lowercase())).then_some((group, zone))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gives_its_group_and_zone_and_an_ordinary_one_is_its_own_group() {
        for (group, zone) in [("solopod", Some("us-east-1b")), ("ip-10-0-0-1.ec2.internal", None)] {
            let name = numbered(group, zone, 7);
            assert_eq!((node_group(&name), zone_in_name(&name)), (group, zone));
        }
        for name in ["", "solopod", "a.1", "10.0.0.1", "ip-10-0-0-1.ec2.internal"] {
            assert_eq!((node_group(name), zone_in_name(name)), (name, None));
        }
    }
}
