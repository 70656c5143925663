//! Stores a file without its holes, as a GNU sparse entry.
//!
//! gVisor can neither seek to holes nor count a file's blocks, so there they are found by reading.

use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};
use tar::{Builder, EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

/// Holes are left out, and put back, in blocks of this size.
pub const BLOCK_BYTES: usize = 64 << 10;
const BLOCK: u64 = BLOCK_BYTES as u64;
static ZEROS: [u8; BLOCK_BYTES] = [0; BLOCK_BYTES];
/// Blocks that are looked at to tell whether a file is worth reading twice.
const SAMPLES: u64 = 16;
/// The tar library's time to read an entry grows with the square of this.
const MAX_EXTENTS: usize = 16_384;
const BLOCKS_BETWEEN_SIGNS: u64 = 1024;

/// The parts of the file that are not zeros, or `None` if it is better stored whole. A long search
/// keeps giving `sign_of_life`.
pub fn extents(
    file: &File,
    size: u64,
    mut sign_of_life: impl FnMut() -> io::Result<()>,
) -> io::Result<Option<Vec<Range<u64>>>> {
    let blocks = size / BLOCK;
    if blocks < SAMPLES {
        return Ok(None);
    }
    let mut buffer = vec![0; BLOCK_BYTES];
    let mut is_blank = |offset: u64| -> io::Result<bool> {
        let length = file.read_at(&mut buffer, offset)?;
        Ok(buffer[..length] == ZEROS[..length])
    };
    let samples = (0..SAMPLES).map(|sample| is_blank(sample * blocks / SAMPLES * BLOCK));
    if !samples.collect::<io::Result<Vec<_>>>()?.contains(&true) {
        return Ok(None);
    }

    let (mut found, mut offset, mut read) = (Vec::<Range<u64>>::new(), 0, 0);
    while offset < size {
        let end = size.min(offset + BLOCK);
        if is_blank(offset)? {
            offset = skip_hole(file, end);
        } else {
            match found.last_mut() {
                Some(last) if last.end == offset => last.end = end,
                _ => found.push(offset..end),
            }
            offset = end;
        }
        if found.len() > MAX_EXTENTS {
            return Ok(None);
        }
        read += 1;
        if read % BLOCKS_BETWEEN_SIGNS == 0 {
            sign_of_life()?;
        }
    }
    Ok(Some(found))
}

/// The first block from `offset` on that may hold data.
fn skip_hole(file: &File, offset: u64) -> u64 {
    let data = lseek(file, offset.cast_signed(), Whence::SeekData);
    match data {
        Ok(data) => offset.max(data.cast_unsigned() / BLOCK * BLOCK),
        Err(Errno::ENXIO) => u64::MAX,
        Err(_) => offset,
    }
}

pub fn append(
    builder: &mut Builder<impl Write>,
    mut header: Header,
    name: &Path,
    file: &File,
    size: u64,
    extents: &[Range<u64>],
) -> io::Result<()> {
    header.set_entry_type(EntryType::GNUSparse);
    header.set_size(extents.iter().map(|part| part.end - part.start).sum());
    // An empty one at the end says how long the file is.
    let mut listed = extents.iter().cloned().chain(Some(size..size)).peekable();
    let mut fill = |slots: &mut [GnuSparseHeader]| {
        for (slot, part) in slots.iter_mut().zip(&mut listed) {
            slot.set_offset(part.start);
            slot.set_length(part.end - part.start);
        }
        listed.peek().is_some()
    };
    let gnu = header.as_gnu_mut().ok_or(io::ErrorKind::InvalidInput)?;
    let mut has_more = fill(&mut gnu.sparse);
    gnu.set_real_size(size);
    gnu.set_is_extended(has_more);
    let mut further = Vec::new();
    while has_more {
        let mut page = GnuExtSparseHeader::new();
        has_more = fill(page.sparse_mut());
        page.set_is_extended(has_more);
        further.extend_from_slice(page.as_bytes());
    }
    let content = Parts {
        file,
        current: 0..0,
        rest: extents.iter(),
    };
    builder.append_data(&mut header, name, further.as_slice().chain(content))
}

struct Parts<'a> {
    file: &'a File,
    current: Range<u64>,
    rest: std::slice::Iter<'a, Range<u64>>,
}

impl Read for Parts<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.is_empty() {
            let Some(next) = self.rest.next() else {
                return Ok(0);
            };
            self.current = next.clone();
        }
        let left = usize::try_from(self.current.end - self.current.start).unwrap_or(usize::MAX);
        let wanted = left.min(buffer.len());
        let length = match self
            .file
            .read_at(&mut buffer[..wanted], self.current.start)?
        {
            // The header's size must hold even if the file shrinks meanwhile.
            0 => {
                buffer[..wanted].fill(0);
                wanted
            }
            length => length,
        };
        self.current.start += length as u64;
        Ok(length)
    }
}
