//! The counters in a cgroup's files, under v1 or v2. Pure.

use vm_agent_proto::v1::CgroupUsage;

use crate::runtime::os::counter;

/// `read` gives the text of a controller's file, which is empty if the kernel lacks that.
pub(super) fn parse(v2: bool, read: impl Fn(&str, &str) -> String) -> CgroupUsage {
    let either = |in_v2, in_v1| if v2 { in_v2 } else { in_v1 };
    let (memory, cpu) = (read("memory", "memory.stat"), read("cpu", "cpu.stat"));
    let of = |text: &str, name| counter(text, name).unwrap_or(0);
    let [reads, writes, read_bytes, written_bytes] = if v2 {
        let io = read("io", "io.stat");
        ["rios=", "wios=", "rbytes=", "wbytes="].map(|key| sum(io.split_whitespace().map(|it| it.strip_prefix(key))))
    } else {
        let [calls, bytes] =
            ["io_serviced", "io_service_bytes"].map(|it| read("blkio", &format!("blkio.throttle.{it}")));
        [(&calls, " Read "), (&calls, " Write "), (&bytes, " Read "), (&bytes, " Write ")]
            .map(|(text, key)| sum(text.lines().map(|line| Some(line.split_once(key)?.1))))
    };
    CgroupUsage {
        memory_bytes: sum([Some(read("memory", either("memory.current", "memory.usage_in_bytes")).trim())]),
        memory_rss_bytes: of(&memory, either("anon", "total_rss")),
        memory_cache_bytes: of(&memory, either("file", "total_cache")),
        cpu_periods: of(&cpu, "nr_periods"),
        cpu_throttled_periods: of(&cpu, "nr_throttled"),
        cpu_throttled_nanos: if v2 { of(&cpu, "throttled_usec") * 1000 } else { of(&cpu, "throttled_time") },
        reads,
        writes,
        read_bytes,
        written_bytes,
    }
}

fn sum<'a>(numbers: impl IntoIterator<Item = Option<&'a str>>) -> u64 {
    numbers.into_iter().filter_map(|text| text?.parse::<u64>().ok()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_versions_give_the_same() {
        let read = |_: &str, file: &str| {
            String::from(match file {
                "memory.current" | "memory.usage_in_bytes" => "90\n",
                "memory.stat" => "anon_thp 1\nanon 50\nfile_mapped 1\nfile 30\ntotal_rss 50\ntotal_cache 30\n",
                "cpu.stat" => "nr_periods 7\nnr_throttled 2\nthrottled_usec 4\nthrottled_time 4000\n",
                "io.stat" => "8:0 rbytes=100 wbytes=200 rios=1 wios=2\n8:16 rbytes=1 wbytes=0 rios=1 wios=0\n",
                "blkio.throttle.io_serviced" => "8:0 Read 1\n8:0 Write 2\n8:16 Read 1\nTotal 4\n",
                _ => "8:0 Read 100\n8:0 Write 200\n8:16 Read 1\nTotal 301\n",
            })
        };
        let it = parse(true, read);
        assert_eq!(it, parse(false, read));
        assert_eq!([it.memory_bytes, it.memory_rss_bytes, it.memory_cache_bytes], [90, 50, 30]);
        assert_eq!([it.cpu_throttled_nanos, it.reads, it.read_bytes, it.written_bytes], [4000, 2, 101, 200]);
    }
}
