//! One header block of a tar archive, in the V7, ustar, star or GNU form.

use std::io;
use std::ops::Range;

use crate::image::error::invalid;

pub(super) const BLOCK: usize = 512;
const CHECKSUM: Range<usize> = 148..156;
const MAGIC: Range<usize> = 257..263;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    File,
    /// Before ustar, a directory was such a file with a slash at the end of its name.
    OldFile,
    Sparse,
    HardLink,
    Symlink,
    CharDevice,
    BlockDevice,
    Directory,
    Fifo,
    /// Records about the next entry.
    Pax,
    /// Records about all entries, which containerd passes over.
    GlobalPax,
    LongPath,
    LongLink,
    Unknown(char),
}

impl Kind {
    pub fn has_content(self) -> bool {
        use Kind::{BlockDevice, CharDevice, Directory, Fifo, HardLink, Symlink};
        !matches!(self, HardLink | Symlink | CharDevice | BlockDevice | Directory | Fifo)
    }
}

pub(super) struct Header(pub [u8; BLOCK]);

impl Header {
    pub fn checked(block: [u8; BLOCK]) -> io::Result<Self> {
        // Some old tools summed signed bytes.
        let sum = |widen: fn(u8) -> i64| {
            block.iter().enumerate().map(|(at, &byte)| widen(if CHECKSUM.contains(&at) { b' ' } else { byte })).sum()
        };
        match number(&block[CHECKSUM]) {
            Ok(stated) if [sum(i64::from), sum(|byte| byte.cast_signed().into())].contains(&stated) => Ok(Self(block)),
            _ => Err(invalid("a header's checksum is wrong, so this is no tar archive or a damaged one")),
        }
    }

    pub fn kind(&self) -> Kind {
        match self.0[156] {
            0 => Kind::OldFile,
            b'0' | b'7' => Kind::File,
            b'1' => Kind::HardLink,
            b'2' => Kind::Symlink,
            b'3' => Kind::CharDevice,
            b'4' => Kind::BlockDevice,
            b'5' => Kind::Directory,
            b'6' => Kind::Fifo,
            b'S' => Kind::Sparse,
            b'x' => Kind::Pax,
            b'g' => Kind::GlobalPax,
            b'L' => Kind::LongPath,
            b'K' => Kind::LongLink,
            other => Kind::Unknown(other.into()),
        }
    }

    pub fn path(&self) -> Vec<u8> {
        let has_times = || [345..357, 357..369].into_iter().all(|time| number(&self.0[time]).is_ok());
        let prefix = match &self.0[MAGIC] {
            b"ustar\0" if self.0.ends_with(b"tar\0") => &self.0[345..476],
            b"ustar\0" => &self.0[345..500],
            // Go before 1.8, and so old Docker, wrote a prefix where the GNU form has two times.
            b"ustar " if !has_times() && until_nul(&self.0[345..500]).is_ascii() => &self.0[345..500],
            _ => &[],
        };
        match (until_nul(prefix), until_nul(&self.0[..100])) {
            ([], name) => name.to_owned(),
            (prefix, name) => [prefix, b"/", name].concat(),
        }
    }

    pub fn link(&self) -> &[u8] {
        until_nul(&self.0[157..257])
    }

    pub fn mode(&self) -> io::Result<u32> {
        Ok((number(&self.0[100..108])? & 0o7777) as u32)
    }

    pub fn user(&self) -> io::Result<i64> {
        number(&self.0[108..116])
    }

    pub fn group(&self) -> io::Result<i64> {
        number(&self.0[116..124])
    }

    pub fn size(&self) -> io::Result<u64> {
        unsigned(&self.0[124..136])
    }

    pub fn modified(&self) -> io::Result<i64> {
        number(&self.0[136..148])
    }

    pub fn device(&self) -> io::Result<(u32, u32)> {
        match self.kind() {
            Kind::CharDevice | Kind::BlockDevice => Ok((unsigned(&self.0[329..337])?, unsigned(&self.0[337..345])?)),
            _ => Ok((0, 0)),
        }
    }
}

pub(super) fn until_nul(field: &[u8]) -> &[u8] {
    field.split(|byte| *byte == 0).next().unwrap_or_default()
}

pub(super) fn unsigned<T: TryFrom<i64>>(field: &[u8]) -> io::Result<T> {
    number(field)?.try_into().map_err(|_| invalid("a number in a header is out of range"))
}

/// Octal, or binary if the first bit is set. A blank field is 0.
fn number(field: &[u8]) -> io::Result<i64> {
    let value = match field {
        [first @ 0x80..=0xff, rest @ ..] => {
            // The second bit is the sign.
            let top = i128::from((first << 1).cast_signed() >> 1);
            rest.iter().fold(top, |value, &byte| value << 8 | i128::from(byte)).try_into().ok()
        }
        _ => match String::from_utf8_lossy(field).trim_matches([' ', '\0']).split('\0').next().unwrap_or_default() {
            "" => Some(0),
            digits => i64::from_str_radix(digits, 8).ok(),
        },
    };
    value.ok_or_else(|| invalid("a number in a header cannot be read"))
}
