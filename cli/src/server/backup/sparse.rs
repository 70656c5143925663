//! Copies and hashes files whose holes may be far larger than their data.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use berth_snapshotter::is_zeros;
use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

/// Part of the stored format, since a digest covers whole blocks.
const BLOCK_BYTES: u64 = 64 << 10;

/// BLAKE3 over the length, and the offset and bytes of each block that is not all zeros. So it is
/// the same whether or not a copy kept the holes.
pub fn digest(file: &File) -> io::Result<String> {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&file.metadata()?.len().to_le_bytes());
    each_block(file, |offset, block| {
        hasher.update(&offset.to_le_bytes()).update(block);
        Ok(())
    })?;
    Ok(hasher.finalize().to_string())
}

/// `to` must be empty.
pub fn copy(from: &File, to: &File) -> io::Result<()> {
    to.set_len(from.metadata()?.len())?;
    each_block(from, |offset, block| to.write_all_at(block, offset))
}

fn each_block(file: &File, mut take: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
    let (length, mut offset, mut block) = (file.metadata()?.len(), 0, Vec::new());
    while offset < length {
        let data = match lseek(file, offset.cast_signed(), Whence::SeekData) {
            Err(Errno::ENXIO) => break,
            found => found?.cast_unsigned(),
        };
        offset = data - data % BLOCK_BYTES;
        let bytes = BLOCK_BYTES.min(length.saturating_sub(offset));
        block.resize(bytes.try_into().map_err(io::Error::other)?, 0);
        file.read_exact_at(&mut block, offset)?;
        if !is_zeros(&block) {
            take(offset, &block)?;
        }
        offset += BLOCK_BYTES;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn file_with(length: u64, offset: u64, bytes: &[u8]) -> File {
        let file = tempfile::tempfile().unwrap();
        file.set_len(length).unwrap();
        file.write_all_at(bytes, offset).unwrap();
        file
    }

    #[test]
    fn a_copy_keeps_the_data_and_the_holes() {
        let (original, copied) = (
            file_with(1 << 36, (1 << 35) - 2, b"data"),
            file_with(0, 0, b""),
        );
        copy(&original, &copied).unwrap();
        let mut read = [0; 4];
        copied.read_exact_at(&mut read, (1 << 35) - 2).unwrap();
        assert_eq!(&read, b"data");
        assert!(copied.metadata().unwrap().blocks() < 4096);
        assert_eq!(digest(&original).unwrap(), digest(&copied).unwrap());
    }

    #[test]
    fn a_digest_tells_place_and_length_but_not_holes_from_zeros() {
        let of = |length, offset, bytes: &[u8]| digest(&file_with(length, offset, bytes)).unwrap();
        assert_eq!(of(1 << 20, 0, b""), of(1 << 20, 0, &vec![0; 1 << 20]));
        assert_ne!(of(1 << 20, 0, b"a"), of(1 << 20, BLOCK_BYTES, b"a"));
        assert_ne!(of(1 << 20, 0, b"a"), of(1 << 21, 0, b"a"));
    }
}
