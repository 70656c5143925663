//! The parts of a guest's memory that it was using when its snapshot was taken.
//!
//! A restore asks for them all at once, so that the guest does not wait for the disk at each first
//! touch. The list is only advice: a wrong one costs time and nothing else. Its file has one byte
//! for each block of the memory, which is 1 if the block is in the set.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::unistd::Pid;

use super::jail::names;
use crate::sparse::{self, PAGE_BYTES};

/// Linux cuts advice short at the device's read-ahead, which is rarely less than this.
const BLOCK_BYTES: u64 = 64 << 10;
const MAX_BLOCKS: usize = 4096;
const PAGE: u64 = PAGE_BYTES as u64;
/// In an entry of `/proc/PID/pagemap`.
const PRESENT: u64 = 1 << 63;
const ENTRY_BYTES: u64 = 8;

/// For each block, how many of its pages the guest has left alone since it was restored.
#[derive(Default)]
pub struct Untouched(Vec<u64>);

impl Untouched {
    /// It must be read before a full snapshot, which touches every page.
    pub fn read(process: Pid, memory_bytes: u64) -> io::Result<Self> {
        let maps = fs::read_to_string(format!("/proc/{process}/maps"))?;
        let pagemap = File::open(format!("/proc/{process}/pagemap"))?;
        let mut pages = vec![0; index(memory_bytes.div_ceil(BLOCK_BYTES))];
        // A process that its guest has taken over could map the file any number of times.
        let mut budget = memory_bytes;
        for (addresses, offset) in maps.lines().filter_map(memory_mapping) {
            let bytes = addresses.end.saturating_sub(addresses.start).min(budget);
            budget -= bytes;
            let mut entries = vec![0; index(bytes / PAGE * ENTRY_BYTES)];
            pagemap.read_exact_at(&mut entries, addresses.start / PAGE * ENTRY_BYTES)?;
            for (page, entry) in (offset / PAGE..).zip(entries.as_chunks().0) {
                if u64::from_ne_bytes(*entry) & PRESENT == 0
                    && let Some(count) = pages.get_mut(index(page / (BLOCK_BYTES / PAGE)))
                {
                    *count += 1;
                }
            }
        }
        Ok(Self(pages))
    }

    /// Writes the working set into a checkpoint: all that holds data and was not left alone.
    pub fn write_the_rest(&self, checkpoint: &Path) -> io::Result<()> {
        let memory = File::open(checkpoint.join(names::MEMORY))?;
        let length = memory.metadata()?.len();
        let mut set = vec![0; index(length.div_ceil(BLOCK_BYTES))];
        let mut position = 0;
        while let Some(data) = sparse::next_data(&memory, position..length)? {
            let blocks = data.start / BLOCK_BYTES..data.end.div_ceil(BLOCK_BYTES);
            position = blocks.end * BLOCK_BYTES;
            for block in blocks.map(index) {
                set[block] = u8::from(self.0.get(block) != Some(&(BLOCK_BYTES / PAGE)));
            }
        }
        fs::write(checkpoint.join(names::WORKING_SET), set)
    }
}

/// Starts to read a checkpoint's working set into the page cache of `memory`, and does not wait.
pub fn prefetch(checkpoint: &Path, memory: &Path) -> io::Result<()> {
    let set = fs::read(checkpoint.join(names::WORKING_SET))?;
    let (memory, bytes) = (File::open(memory)?, BLOCK_BYTES.cast_signed());
    let wanted = (0..).zip(set).filter(|(_, wanted)| *wanted == 1);
    for (block, _) in wanted.take(MAX_BLOCKS) {
        let advice = PosixFadviseAdvice::POSIX_FADV_WILLNEED;
        posix_fadvise(&memory, block * bytes, bytes, advice)?;
    }
    Ok(())
}

/// From a line of `/proc/PID/maps`, the addresses at which the memory file is mapped, and from
/// which offset.
fn memory_mapping(line: &str) -> Option<(Range<u64>, u64)> {
    let line = line.strip_suffix(names::MEMORY)?.strip_suffix('/')?;
    let number = |text: &str| u64::from_str_radix(text, 16).ok();
    let mut fields = line.split(' ');
    let (start, end) = fields.next()?.split_once('-')?;
    Some((number(start)?..number(end)?, number(fields.nth(1)?)?))
}

fn index(number: u64) -> usize {
    usize::try_from(number).unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_mappings_of_the_memory_file_count() {
        let line = |path| format!("7f10000-7f30000 rw-p 00200000 fe:10 131    {path}");
        let mapping = Some((0x7f1_0000..0x7f3_0000, 0x20_0000));
        assert_eq!(memory_mapping(&line("/memory")), mapping);
        for other in ["/new-memory", "/firecracker", ""] {
            assert_eq!(memory_mapping(&line(other)), None);
        }
    }

    #[test]
    fn the_set_leaves_out_holes_and_blocks_of_which_no_page_was_touched() {
        let folder = tempfile::tempdir().unwrap();
        let memory = File::create_new(folder.path().join(names::MEMORY)).unwrap();
        memory.set_len(5 * BLOCK_BYTES).unwrap();
        for block in [0, 1, 3] {
            let offset = block * BLOCK_BYTES + PAGE;
            memory.write_all_at(b"data", offset).unwrap();
        }
        let untouched = Untouched(vec![15, 16, 0, 0, 16]);
        untouched.write_the_rest(folder.path()).unwrap();
        let set = fs::read(folder.path().join(names::WORKING_SET)).unwrap();
        assert_eq!(set, [1, 0, 0, 1, 0]);
    }
}
