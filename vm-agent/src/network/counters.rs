//! What the pod has received and sent.

use vm_agent_proto::v1::NetworkCounters;

use super::steering::LINK;

/// From the text of `/proc/net/dev`. A pod in the instance's namespace gets the figures of the busiest interface.
pub(super) fn parse(text: &str, has_namespace: bool) -> Option<[NetworkCounters; 2]> {
    let interfaces = text.lines().filter_map(|line| line.trim_start().split_once(':'));
    let meant = interfaces.filter(|(name, _)| *name != "lo" && (*name == LINK) == has_namespace);
    let both_ways = meant.filter_map(|(_, numbers)| {
        let numbers: Vec<u64> = numbers.split_whitespace().map_while(|number| number.parse().ok()).collect();
        let from = |start| {
            let &[bytes, packets, errors, dropped] = numbers.get(start..)?.first_chunk()?;
            Some(NetworkCounters { bytes, packets, errors, dropped })
        };
        // What the instance's end of the link receives, the pod has sent.
        Some(if has_namespace { [from(8)?, from(0)?] } else { [from(0)?, from(8)?] })
    });
    both_ways.max_by_key(|[received, _]| received.bytes)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_links_directions_are_turned_round() {
        let text = "Inter-| Receive\n  lo: 99 1 0 0 0 0 0 0 99 1 0 0\n ens5: 50 1 0 0 0 0 0 0 60 1 0 0\npod0: 7 1 0 0 0 0 0 0 8 1 0 0\n";
        let bytes = |has_namespace| super::parse(text, has_namespace).unwrap().map(|it| it.bytes);
        assert_eq!([bytes(true), bytes(false)], [[8, 7], [50, 60]]);
    }
}
