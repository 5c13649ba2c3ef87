//! Decompresses a layer on a thread of its own, while its files are written.

use std::io::{self, BufRead, Cursor, Read};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use super::tree::BUFFER_BYTES;

const BLOCKS_AHEAD: usize = 4;

/// The decompressed bytes. An error comes in its place among them.
pub(super) struct Blocks {
    current: Cursor<Vec<u8>>,
    coming: Receiver<io::Result<Vec<u8>>>,
}

pub(super) fn beside<T>(
    source: &mut (impl BufRead + Send),
    read: impl FnOnce(Blocks) -> io::Result<T>,
) -> io::Result<T> {
    let (sender, coming) = sync_channel(BLOCKS_AHEAD);
    std::thread::scope(|scope| {
        let work = move || send_blocks(source, &sender).map_err(|error| sender.send(Err(error)).ok());
        std::thread::Builder::new().spawn_scoped(scope, work)?;
        read(Blocks { current: Cursor::default(), coming })
    })
}

fn send_blocks(source: &mut impl BufRead, blocks: &SyncSender<io::Result<Vec<u8>>>) -> io::Result<()> {
    let mut decoder = decoder(source)?;
    loop {
        let mut block = Vec::with_capacity(BUFFER_BYTES);
        let read = decoder.by_ref().take(BUFFER_BYTES as u64).read_to_end(&mut block);
        if blocks.send(Ok(block)).is_err() || read? == 0 {
            return Ok(());
        }
    }
}

/// The compression is told from the content, as media types often lie about it.
fn decoder<'a>(source: &'a mut impl BufRead) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    source.take(4).read_to_end(&mut magic)?;
    let whole = Cursor::new(magic.clone()).chain(source);
    Ok(match magic[..] {
        [0x1f, 0x8b, 8, _] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        // A frame, or a skippable frame.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Box::new(zstd::Decoder::with_buffer(whole)?),
        _ => Box::new(whole),
    })
}

impl BufRead for Blocks {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.current.fill_buf()?.is_empty()
            && let Ok(block) = self.coming.recv()
        {
            self.current = Cursor::new(block?);
        }
        self.current.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        self.current.consume(count);
    }
}

impl Read for Blocks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?;
        self.current.read(buffer)
    }
}
