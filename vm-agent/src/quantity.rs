//! Sizes for messages.

/// The shortest exact way to write a size as a Kubernetes quantity.
pub(crate) fn quantity(bytes: u64) -> String {
    let binary = ["", "Ki", "Mi", "Gi", "Ti"].into_iter().zip(0..).map(|(suffix, power)| (suffix, 1024_u64.pow(power)));
    let decimal = ["k", "M", "G", "T"].into_iter().zip(1..).map(|(suffix, power)| (suffix, 1000_u64.pow(power)));
    let exact = binary.chain(decimal).filter(|(_, unit)| bytes.is_multiple_of(*unit));
    exact.map(|(suffix, unit)| format!("{}{suffix}", bytes / unit)).min_by_key(String::len).unwrap_or_default()
}
