//! Firecracker boots only an ELF kernel, which Debian ships compressed inside a `vmlinuz`.

use std::io::{Seek, Write};

use tokio::process::Command;

use crate::driver::firecracker::tool;
use crate::driver::{DriverError, IoContext};

const ELF_MAGIC: &[u8] = b"\x7fELF";
const DECOMPRESSORS: [(&[u8], &str); 3] = [
    (b"\x02\x21\x4c\x18", "lz4"),
    (b"\xfd7zXZ", "xz"),
    (b"\x28\xb5\x2f\xfd", "zstd"),
];

// Places in the header of the x86 boot protocol.
const SETUP_SECTORS: usize = 0x1f1;
const SIGNATURE: usize = 0x202;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;
const SECTOR_BYTES: usize = 512;

pub async fn elf_image(vmlinuz: &[u8]) -> Result<Vec<u8>, DriverError> {
    let unknown = || DriverError::Unusable("the kernel package holds no x86 boot image".into());
    decompress(payload(vmlinuz).ok_or_else(unknown)?).await
}

fn payload(vmlinuz: &[u8]) -> Option<&[u8]> {
    let number = |at: usize| Some(u32::from_le_bytes(*vmlinuz.get(at..)?.first_chunk()?) as usize);
    vmlinuz.get(SIGNATURE..)?.strip_prefix(b"HdrS")?;
    let setup_bytes = (usize::from(*vmlinuz.get(SETUP_SECTORS)?) + 1) * SECTOR_BYTES;
    // The last four bytes are the unpacked size, which no decompressor expects.
    let length = number(PAYLOAD_LENGTH)?.checked_sub(4)?;
    let start = setup_bytes + number(PAYLOAD_OFFSET)?;
    vmlinuz.get(start..start + length)
}

/// Gives an ELF file as it is.
pub async fn decompress(packed: &[u8]) -> Result<Vec<u8>, DriverError> {
    if packed.starts_with(ELF_MAGIC) {
        return Ok(packed.to_vec());
    }
    let (_, program) = DECOMPRESSORS
        .into_iter()
        .find(|(magic, _)| packed.starts_with(magic))
        .ok_or_else(|| DriverError::Unusable("the kernel's compression is unknown".into()))?;
    let action = "unpack the kernel";
    let mut input = tempfile::tempfile().context(action)?;
    input.write_all(packed).context(action)?;
    input.rewind().context(action)?;
    tool::run(action, Command::new(program).arg("-dc").stdin(input)).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_payload_is_found_by_the_header_and_a_cut_image_has_none() {
        let mut image = vec![0; 3 * SECTOR_BYTES + 2];
        image[SETUP_SECTORS] = 2;
        image[SIGNATURE..][..4].copy_from_slice(b"HdrS");
        image[PAYLOAD_OFFSET] = 2;
        image[PAYLOAD_LENGTH] = 10;
        image.extend(b"kernelSIZE");
        assert_eq!(payload(&image), Some(&b"kernel"[..]));
        for length in 0..image.len() - 4 {
            assert_eq!(payload(&image[..length]), None);
        }
    }
}
