//! Copies and compares large files that are mostly holes, without reading or filling those.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use berth_snapshotter::is_zeros;
use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

pub const PAGE_BYTES: usize = 4096;
const WINDOW_BYTES: usize = 1 << 20;

/// The first stretch of `within` that is not a hole.
pub fn next_data(file: &File, within: Range<u64>) -> io::Result<Option<Range<u64>>> {
    let Some(start) = seek(file, within.start, Whence::SeekData)? else {
        return Ok(None);
    };
    let end = seek(file, start, Whence::SeekHole)?.map_or(start, |end| end.min(within.end));
    Ok((start < end).then_some(start..end))
}

/// Leaves a hole for every page of zeros.
pub fn copy(source: &File, target: &File) -> io::Result<()> {
    let length = source.metadata()?.len();
    target.set_len(length)?;
    let mut buffer = vec![0; WINDOW_BYTES];
    let mut position = 0;
    while let Some(data) = next_data(source, position..length)? {
        let window = &mut buffer[..window_bytes(&data)];
        source.read_exact_at(window, data.start)?;
        write_nonzero_pages(target, window, data.start)?;
        position = data.start + window.len() as u64;
    }
    Ok(())
}

/// Writes the exclusive or of two files of one length, which has a hole wherever their pages are
/// equal. Gives the bytes written.
pub fn xor(first: &File, second: &File, target: &File) -> io::Result<u64> {
    let length = first.metadata()?.len();
    target.set_len(length)?;
    let (mut ours, mut theirs) = (vec![0; WINDOW_BYTES], vec![0; WINDOW_BYTES]);
    let (mut position, mut written) = (0, 0);
    loop {
        let [one, other] = [first, second].map(|file| next_data(file, position..length));
        let Some(start) = one?.into_iter().chain(other?).map(|data| data.start).min() else {
            return Ok(written);
        };
        let size = window_bytes(&(start..length));
        let (ours, theirs) = (&mut ours[..size], &mut theirs[..size]);
        first.read_exact_at(ours, start)?;
        second.read_exact_at(theirs, start)?;
        for (page, other) in ours.chunks_mut(PAGE_BYTES).zip(theirs.chunks(PAGE_BYTES)) {
            xor_page(page, other);
        }
        written += write_nonzero_pages(target, ours, start)?;
        position = start + size as u64;
    }
}

fn xor_page(page: &mut [u8], other: &[u8]) {
    if *page == *other {
        page.fill(0);
    } else if !is_zeros(other) {
        for (byte, other) in page.iter_mut().zip(other) {
            *byte ^= other;
        }
    }
}

fn window_bytes(left: &Range<u64>) -> usize {
    usize::try_from(left.end - left.start).map_or(WINDOW_BYTES, |left| left.min(WINDOW_BYTES))
}

fn seek(file: &File, from: u64, whence: Whence) -> io::Result<Option<u64>> {
    match lseek(file, from.cast_signed(), whence) {
        Ok(offset) => Ok(Some(offset.cast_unsigned())),
        Err(Errno::ENXIO) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

fn write_nonzero_pages(target: &File, data: &[u8], offset: u64) -> io::Result<u64> {
    let write = |run: Range<usize>| {
        let written = target.write_all_at(&data[run.clone()], offset + run.start as u64);
        written.map(|()| run.len() as u64)
    };
    let (mut run_start, mut written) = (0, 0);
    for (index, page) in data.chunks(PAGE_BYTES).enumerate() {
        if is_zeros(page) {
            written += write(run_start..index * PAGE_BYTES)?;
            run_start = index * PAGE_BYTES + page.len();
        }
    }
    Ok(written + write(run_start..data.len())?)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_copy_is_equal_and_takes_no_room_for_zeros() {
        let folder = tempfile::tempdir().unwrap();
        let [source, target] = ["source", "target"].map(|name| folder.path().join(name));
        let file = File::create_new(&source).unwrap();
        file.write_all_at(&vec![0; 3 << 20], 0).unwrap();
        for offset in [5, (1 << 20) - 2, 9 << 20] {
            file.write_all_at(b"data", offset).unwrap();
        }
        copy(&file, &File::create_new(&target).unwrap()).unwrap();
        assert!(fs::read(&source).unwrap() == fs::read(&target).unwrap());
        assert!(fs::metadata(target).unwrap().blocks() * 512 < 1 << 20);
    }
}
