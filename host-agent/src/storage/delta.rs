//! Stores a checkpoint's file as the pages in which it differs from an earlier version.
//!
//! A guest's writes are scattered, so they touch most chunks of its memory but few of the pages.
//! Where a driver has put `NAME.base` beside `NAME`, what is stored is that base, whose chunks the
//! store has already after the first time, and `NAME.delta`: the exclusive or of the two.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::sparse;

/// Extensions.
const BASE: &str = "base";
const DELTA: &str = "delta";

/// Gives the files that stand for the checkpoint. Deltas are written into `scratch`.
pub fn split(checkpoint: &Path, scratch: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = files_in(checkpoint)?;
    for base in with_extension(&files, BASE) {
        let whole = base.with_extension("");
        let name = whole.file_name().unwrap_or_default();
        let delta = scratch.join(name).with_added_extension(DELTA);
        if write_delta(&whole, &base, &delta)? {
            files.retain(|file| *file != whole);
            files.push(delta);
        } else {
            // What is restored from here then takes the whole file as its base.
            fs::remove_file(&base)?;
            files.retain(|file| *file != base);
        }
    }
    Ok(files)
}

/// Turns the files that [`split`] gave into a checkpoint again.
pub fn join(folder: &Path) -> io::Result<()> {
    for delta in with_extension(&files_in(folder)?, DELTA) {
        let base = File::open(delta.with_extension(BASE))?;
        let whole = File::create_new(delta.with_extension(""))?;
        sparse::xor(&base, &File::open(&delta)?, &whole)?;
        whole.set_permissions(base.metadata()?.permissions())?;
        fs::remove_file(delta)?;
    }
    Ok(())
}

/// False if the two have drifted so far apart that the base is no longer worth keeping.
fn write_delta(whole: &Path, base: &Path, delta: &Path) -> io::Result<bool> {
    let (whole, base) = (File::open(whole)?, File::open(base)?);
    let metadata = whole.metadata()?;
    if metadata.len() != base.metadata()?.len() {
        return Ok(false);
    }
    let changed_bytes = sparse::xor(&whole, &base, &File::create_new(delta)?)?;
    Ok(changed_bytes <= metadata.blocks() * 512 / 2)
}

fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    paths.collect()
}

fn with_extension(files: &[PathBuf], extension: &str) -> Vec<PathBuf> {
    let has_it = |file: &&PathBuf| file.extension().is_some_and(|found| found == extension);
    files.iter().filter(has_it).cloned().collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::sparse::PAGE_BYTES;

    const PAGES: usize = 1024;

    /// Each of the given pages is full of its byte, and all others are holes.
    fn write_pages(path: &Path, pages: impl IntoIterator<Item = (usize, u8)>) {
        let file = File::create_new(path).unwrap();
        file.set_len((PAGES * PAGE_BYTES) as u64).unwrap();
        for (page, byte) in pages {
            let offset = (page * PAGE_BYTES) as u64;
            file.write_all_at(&[byte; PAGE_BYTES], offset).unwrap();
        }
    }

    /// Gives the names that are stored, each with its number of pages that are not zeros.
    fn store_and_fetch(checkpoint: &Path) -> Vec<(String, usize)> {
        let [scratch, fetched] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let mut stored = Vec::new();
        for file in split(checkpoint, scratch.path()).unwrap() {
            let (name, content) = (file.file_name().unwrap(), fs::read(&file).unwrap());
            fs::write(fetched.path().join(name), &content).unwrap();
            let pages = content.chunks(PAGE_BYTES);
            let pages = pages.filter(|page| !berth_snapshotter::is_zeros(page));
            stored.push((name.display().to_string(), pages.count()));
        }
        join(fetched.path()).unwrap();
        let originals = files_in(checkpoint).unwrap();
        assert_eq!(files_in(fetched.path()).unwrap().len(), originals.len());
        for original in originals {
            let copy = fetched.path().join(original.file_name().unwrap());
            assert!(fs::read(original).unwrap() == fs::read(copy).unwrap());
        }
        stored.sort();
        stored
    }

    #[test]
    fn only_the_pages_that_were_written_added_or_freed_are_in_the_delta() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name| folder.path().join(name);
        write_pages(&at("memory.base"), (0..400).map(|page| (page, 1)));
        let kept = (0..400).filter(|page| *page != 7).map(|page| (page, 1));
        write_pages(&at("memory"), kept.chain([(0, 2), (300, 3), (1023, 4)]));
        write_pages(&at("disk.ext4"), [(5, 5)]);
        let stored = [("disk.ext4", 1), ("memory.base", 400), ("memory.delta", 4)];
        assert_eq!(
            store_and_fetch(folder.path()),
            stored.map(|(name, pages)| (name.to_owned(), pages))
        );
    }

    #[test]
    fn a_base_that_has_little_in_common_or_another_length_is_given_up() {
        for truncated in [false, true] {
            let folder = tempfile::tempdir().unwrap();
            let at = |name| folder.path().join(name);
            write_pages(&at("memory"), (0..400).map(|page| (page, 1)));
            match truncated {
                true => fs::write(at("memory.base"), [1; PAGE_BYTES]).unwrap(),
                false => write_pages(&at("memory.base"), (300..700).map(|page| (page, 1))),
            }
            assert_eq!(store_and_fetch(folder.path()), [("memory".to_owned(), 400)]);
            assert!(!at("memory.base").exists());
        }
    }
}
