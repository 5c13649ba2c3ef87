//! Whether a device has never been written.
//!
//! That no signature is found proves nothing: a file system with a damaged start has none either. So this reads both
//! ends, where formats keep their headers, and samples all over, among them the places of backup superblocks.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

const BLOCK: usize = 4096;
const HEAD: u64 = 9 << 20;
const TAIL: u64 = 1 << 20;
const SAMPLE: u64 = 32 << 10;
const SAMPLES: u64 = 256;
/// A random block lacks a given value with a chance of one in nine million.
const LEAST_VALUES: usize = 250;

/// What was read must be all zeros or, if `may_read_random`, all random.
pub(super) fn is_blank(device: &File, size: u64, may_read_random: bool) -> io::Result<bool> {
    let (mut is_zero, mut is_random) = (true, may_read_random);
    for range in ranges(size) {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        device.read_exact_at(&mut bytes, range.start)?;
        is_zero = is_zero && bytes.chunks(BLOCK).all(|block| *block == [0; BLOCK][..block.len()]);
        is_random = is_random && bytes.chunks_exact(BLOCK).all(looks_random);
        if !is_zero && !is_random {
            return Ok(false);
        }
    }
    Ok(size > 0)
}

fn ranges(size: u64) -> impl Iterator<Item = Range<u64>> {
    let even = (1..SAMPLES).map(move |index| (size / SAMPLES * index) & !(SAMPLE - 1));
    let powers = (24..u64::BITS).map(|power| 1 << power).take_while(move |start| *start < size);
    let samples = even.chain(powers).map(|start| start..start + SAMPLE);
    [0..HEAD, size.saturating_sub(TAIL)..size].into_iter().chain(samples).map(move |it| it.start..it.end.min(size))
}

fn looks_random(block: &[u8]) -> bool {
    let mut seen = [false; 256];
    block.iter().for_each(|byte| seen[usize::from(*byte)] = true);
    seen.iter().filter(|is_seen| **is_seen).count() >= LEAST_VALUES
}
