//! An uploaded tar as a list of its entries. No name in it is ever used on this machine.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use flate2::read::MultiGzDecoder;
use tar::{EntryType, Header};

pub const MAX_UNPACKED_BYTES: u64 = 2 << 30;
/// The headers and names of all entries together, which are held in memory.
const MAX_HEADER_BYTES: u64 = 128 << 20;
const MAX_PATH_BYTES: usize = 4095;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// Parents come before what they hold.
pub type Entries = BTreeMap<PathBuf, Entry>;

#[derive(Clone)]
pub struct Entry {
    pub mode: u32,
    pub modified: u64,
    pub content: Content,
}

#[derive(Clone)]
pub enum Content {
    Directory,
    Symlink(PathBuf),
    Inline(Bytes),
    Stored {
        file: Arc<File>,
        offset: u64,
        size: u64,
        hash: blake3::Hash,
    },
}

impl Entry {
    pub fn is_directory(&self) -> bool {
        matches!(self.content, Content::Directory)
    }

    pub fn size(&self) -> u64 {
        match &self.content {
            Content::Directory | Content::Symlink(_) => 0,
            Content::Inline(bytes) => bytes.len() as u64,
            Content::Stored { size, .. } => *size,
        }
    }
}

pub fn read(upload: File) -> io::Result<Entries> {
    let file = Arc::new(decompressed(upload)?);
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive = tar::Archive::new(Rationed(BufReader::new(&*file), &allowance));
    let mut entries = Entries::new();
    for entry in archive.entries()? {
        let mut entry = entry?;
        allowance.set(allowance.get().saturating_add(entry.size()));
        let name = confined(&entry.path()?)?;
        let refusal = |what| io::Error::other(format!("{name:?} {what}"));
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        if name.as_os_str().len().max(target.as_os_str().len()) > MAX_PATH_BYTES {
            let message = format!("a name in it is over {MAX_PATH_BYTES} bytes long");
            return Err(io::Error::other(message));
        }
        let content = match entry.header().entry_type() {
            EntryType::XGlobalHeader => continue,
            EntryType::Directory => Content::Directory,
            EntryType::Symlink => Content::Symlink(target),
            EntryType::Link => match entries.get(&confined(&target)?) {
                Some(first) if matches!(first.content, Content::Stored { .. }) => {
                    first.content.clone()
                }
                _ => return Err(refusal("is a hard link to no file")),
            },
            EntryType::Regular | EntryType::Continuous => Content::Stored {
                file: file.clone(),
                offset: entry.raw_file_position(),
                size: entry.size(),
                hash: blake3::Hasher::new().update_reader(&mut entry)?.finalize(),
            },
            _ => return Err(refusal("is not a file, a folder or a link")),
        };
        let entry = Entry {
            mode: entry.header().mode()?,
            modified: entry.header().mtime().unwrap_or(0),
            content,
        };
        entries.insert(name, entry);
    }
    Ok(entries)
}

fn decompressed(mut upload: File) -> io::Result<File> {
    let mut magic = [0; 2];
    upload.read_exact_at(&mut magic, 0)?;
    upload.rewind()?;
    if magic != GZIP_MAGIC {
        return Ok(upload);
    }
    let mut plain = tempfile::tempfile()?;
    let mut content = MultiGzDecoder::new(upload).take(MAX_UNPACKED_BYTES + 1);
    if io::copy(&mut content, &mut plain)? > MAX_UNPACKED_BYTES {
        let mib = MAX_UNPACKED_BYTES >> 20;
        return Err(io::Error::other(format!("it unpacks to over {mib} MiB")));
    }
    plain.rewind()?;
    Ok(plain)
}

fn confined(name: &Path) -> io::Result<PathBuf> {
    let part = |component| match component {
        Component::Normal(part) => Some(Ok(part)),
        Component::CurDir => None,
        _ => Some(Err(io::Error::other(format!("{name:?} leaves the folder")))),
    };
    name.components().filter_map(part).collect()
}

/// Fails once more has been read than the cell allows.
struct Rationed<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(length as u64);
        let too_many = || io::Error::other("it has too many files");
        self.1.set(left.ok_or_else(too_many)?);
        Ok(length)
    }
}

/// Gives a plain tar in a file without a name, ready to be read.
pub fn write(entries: &Entries) -> io::Result<File> {
    let mut file = tempfile::tempfile()?;
    let mut archive = tar::Builder::new(BufWriter::new(&file));
    for (name, entry) in entries {
        let mut header = Header::new_gnu();
        header.set_mode(entry.mode);
        header.set_mtime(entry.modified);
        header.set_size(entry.size());
        header.set_entry_type(EntryType::Regular);
        match &entry.content {
            Content::Directory => {
                header.set_entry_type(EntryType::Directory);
                archive.append_data(&mut header, name, io::empty())?;
            }
            Content::Symlink(target) => {
                header.set_entry_type(EntryType::Symlink);
                archive.append_link(&mut header, name, target)?;
            }
            Content::Inline(bytes) => archive.append_data(&mut header, name, &bytes[..])?,
            Content::Stored {
                file, offset, size, ..
            } => {
                let mut source = &**file;
                source.seek(io::SeekFrom::Start(*offset))?;
                archive.append_data(&mut header, name, source.take(*size))?;
            }
        }
    }
    archive.into_inner()?.flush()?;
    file.rewind()?;
    Ok(file)
}
