//! Turns a container image's layers into one EROFS root image.
//!
//! The tree of names is kept in memory and contents go straight into the image, so no name from a
//! layer is ever used on this machine, and keeping owners needs no privilege.

mod erofs;
mod reopen;
#[cfg(test)]
mod tests;
mod tree;

use std::fs::File;
use std::io::{self, BufRead, Read, Seek, SeekFrom};

use flate2::bufread::MultiGzDecoder;
use tar::EntryType;

use self::erofs::Image;
use self::tree::{Attributes, Content, Tree};

/// In all layers together, counting folders that a path only implies.
const MAX_ENTRIES: usize = 2_000_000;
const MAX_NAME_BYTES: usize = 255;
const MAX_PATH_BYTES: usize = 4095;
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
const ZSTD_MAGIC: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd];
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// The record with which the guest agent marks a real file whose name looks like a whiteout.
const LITERAL: &[u8] = b"BERTH.literal";
const SHOWN_PATH_BYTES: usize = 200;

#[derive(Debug, thiserror::Error)]
pub enum LayerError {
    #[error("the entry {path:?} {problem}")]
    Entry { path: String, problem: &'static str },
    #[error("the image unpacks to over the limit of {0} MiB")]
    TooLarge(u64),
    #[error("the image has over {MAX_ENTRIES} files")]
    TooManyEntries,
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub struct Unpacker {
    tree: Tree,
    image: Image,
    entries: usize,
    max_bytes: u64,
    /// Of tar, so that what is skipped and takes no room still has its limit.
    bytes_left: u64,
}

impl Unpacker {
    /// `image` is empty, or a copy of a root image that is to be the lowest layer.
    pub fn new(mut image: File, max_bytes: u64) -> Result<Self, LayerError> {
        Ok(Self {
            tree: match image.seek(SeekFrom::End(0))? {
                0 => Tree::new(),
                _ => reopen::read_tree(&image)?,
            },
            image: Image::new(image, max_bytes)?,
            entries: 0,
            max_bytes,
            // A small file takes at most twice as much in a tar as in the image.
            bytes_left: max_bytes.saturating_mul(2),
        })
    }

    /// Lays a tar over those before it. It may be compressed with gzip or zstd.
    pub fn add_layer(&mut self, layer: impl BufRead) -> Result<(), LayerError> {
        self.tree.begin_layer();
        let mut tar = decompressed(layer)?.take(self.bytes_left);
        let added = self.add_entries(&mut tar);
        self.bytes_left = tar.limit();
        match self.bytes_left {
            0 => Err(LayerError::TooLarge(self.max_bytes >> 20)),
            _ => added,
        }
    }

    fn add_entries(&mut self, tar: impl Read) -> Result<(), LayerError> {
        for entry in tar::Archive::new(tar).entries()? {
            self.add_entry(entry?)?;
            self.entries += 1;
            if self.entries.max(self.tree.nodes().len()) > MAX_ENTRIES {
                return Err(LayerError::TooManyEntries);
            }
        }
        Ok(())
    }

    /// Whether the path leads to an executable file, through the image's own links.
    pub fn has_program(&self, path: &str) -> bool {
        let found = self.tree.find(path.as_bytes());
        found.is_some_and(|node| {
            matches!(node.content, Content::File(_)) && node.attributes.mode & 0o111 != 0
        })
    }

    /// Completes the image, in whose root each of `folders` will be a folder.
    pub fn finish(mut self, folders: &[&str]) -> Result<(), LayerError> {
        for name in folders {
            self.tree.ensure_top_folder(name.as_bytes());
        }
        self.image.finish(self.tree.nodes())
    }

    fn add_entry(&mut self, mut entry: tar::Entry<'_, impl Read>) -> Result<(), LayerError> {
        let path = entry.path_bytes().into_owned();
        let refuse = |problem| LayerError::Entry {
            path: String::from_utf8_lossy(&path[..path.len().min(SHOWN_PATH_BYTES)]).into(),
            problem,
        };
        let names = names_in(&path).map_err(refuse)?;
        let mut records = entry.pax_extensions()?.into_iter().flatten().flatten();
        let is_literal = records.any(|record| record.key_bytes() == LITERAL);
        match names.split_last().filter(|_| !is_literal) {
            Some((&OPAQUE, folder)) => return self.tree.hide(folder, None).map_err(refuse),
            Some((name, folder)) if name.starts_with(WHITEOUT) => {
                let hidden = Some(&name[WHITEOUT.len()..]);
                return self.tree.hide(folder, hidden).map_err(refuse);
            }
            _ => {}
        }
        let attributes = attributes_of(entry.header()).map_err(refuse)?;
        let target = entry.link_name_bytes().unwrap_or_default().into_owned();
        let content = match entry.header().entry_type() {
            EntryType::Directory => Content::folder(),
            // How the oldest archives mark a folder.
            EntryType::Regular if path.ends_with(b"/") => Content::folder(),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                Content::File(self.image.append(entry.size(), &mut entry)?)
            }
            EntryType::Symlink if (1..=MAX_PATH_BYTES).contains(&target.len()) => {
                Content::Symlink(target)
            }
            EntryType::Symlink => return Err(refuse("is a link with no usable target")),
            EntryType::Link => {
                let target = names_in(&target).map_err(refuse)?;
                return self.tree.link(&names, &target).map_err(refuse);
            }
            EntryType::Fifo => Content::Fifo,
            // A sandbox has its own devices.
            EntryType::Char | EntryType::Block | EntryType::XGlobalHeader => return Ok(()),
            _ => return Err(refuse("is of an unknown kind")),
        };
        self.tree.put(&names, attributes, content).map_err(refuse)
    }
}

fn decompressed<'a>(mut layer: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    let mut start = layer.by_ref().take(ZSTD_MAGIC.len() as u64);
    start.read_to_end(&mut magic)?;
    let whole = io::Cursor::new(magic.clone()).chain(layer);
    Ok(match magic {
        _ if magic.starts_with(GZIP_MAGIC) => Box::new(MultiGzDecoder::new(whole)),
        _ if magic == ZSTD_MAGIC => Box::new(zstd::Decoder::with_buffer(whole)?),
        _ => Box::new(whole),
    })
}

/// Some builders write paths from `/`, which is the image's root.
fn names_in(path: &[u8]) -> Result<Vec<&[u8]>, &'static str> {
    let names = Vec::from_iter(tree::split(path));
    if names.contains(&&b".."[..]) {
        return Err("leaves the image's root");
    }
    let too_long = names.iter().any(|name| name.len() > MAX_NAME_BYTES);
    if too_long || path.len() > MAX_PATH_BYTES || path.contains(&0) {
        return Err("has a name that no file can have");
    }
    Ok(names)
}

/// Go, in which most layers are written, reads a blank number as 0.
fn attributes_of(header: &tar::Header) -> Result<Attributes, &'static str> {
    let id = |id: io::Result<u64>| u32::try_from(id.unwrap_or(0));
    let too_high = |_| "has an owner whose number is too high";
    Ok(Attributes {
        mode: (header.mode().unwrap_or(0) & 0o7777) as u16,
        uid: id(header.uid()).map_err(too_high)?,
        gid: id(header.gid()).map_err(too_high)?,
        modified: header.mtime().unwrap_or(0),
    })
}
