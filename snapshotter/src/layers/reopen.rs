//! Reads the names in a root image that we or `mkfs.erofs` made, so that layers can be laid over it.
//! Files' contents stay where they are.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use bytes::Buf;

use super::erofs::{
    BLOCK, BLOCK_BYTES, ENTRY_BYTES, Extent, FIFO, FILE, FOLDER, INODE_BYTES, MAGIC,
    SUPERBLOCK_OFFSET, SYMLINK,
};
use super::tree::{Attributes, Content, ROOT, Tree};
use super::{LayerError, MAX_ENTRIES};

const SHORT_INODE_BYTES: usize = 32;
const KIND_BITS: u16 = 0o170_000;
const PLAIN: u16 = 0;
/// The last part of a block follows the inode.
const INLINE_TAIL: u16 = 2;
const MAX_LISTING_BYTES: u64 = 1 << 30;

struct Reader<'a> {
    file: &'a File,
    table_offset: u64,
    /// Short inodes have no time of their own.
    built_at: u64,
}

struct Inode {
    kind: u16,
    attributes: Attributes,
    data: Extent,
    tail_offset: Option<u64>,
}

pub fn read_tree(file: &File) -> Result<Tree, LayerError> {
    let superblock = read_at(file, SUPERBLOCK_OFFSET, 44)?;
    if (&superblock[..]).get_u32_le() != MAGIC {
        return Err(unreadable().into());
    }
    let reader = Reader {
        file,
        table_offset: u64::from((&superblock[40..]).get_u32_le()) * BLOCK,
        built_at: (&superblock[24..]).get_u64_le(),
    };
    let root = u64::from((&superblock[14..]).get_u16_le());
    let (mut tree, mut seen) = (Tree::new(), HashMap::from([(root, ROOT)]));
    let mut pending = vec![(ROOT, reader.inode(root)?)];
    while let Some((folder, inode)) = pending.pop() {
        let listing = reader.data(&inode)?;
        for block in listing.chunks(BLOCK_BYTES) {
            for (name, number) in entries_in(block).ok_or_else(unreadable)? {
                match seen.get(&number) {
                    // `.` and `..`.
                    Some(node) if tree.nodes()[*node].content.is_folder() => {}
                    Some(node) => drop(tree.attach(folder, name, *node)),
                    None => {
                        let inode = reader.inode(number)?;
                        let Some(content) = reader.content(&inode)? else {
                            continue;
                        };
                        let node = tree.create(folder, name, content);
                        tree.set_attributes(node, inode.attributes);
                        seen.insert(number, node);
                        pending.extend((inode.kind == FOLDER).then_some((node, inode)));
                    }
                }
            }
        }
        if seen.len() > MAX_ENTRIES {
            return Err(LayerError::TooManyEntries);
        }
    }
    Ok(tree)
}

impl Reader<'_> {
    fn inode(&self, number: u64) -> io::Result<Inode> {
        let offset = number.saturating_mul(SHORT_INODE_BYTES as u64);
        let offset = offset.saturating_add(self.table_offset);
        let mut bytes = read_at(self.file, offset, SHORT_INODE_BYTES)?;
        let format = (&bytes[..]).get_u16_le();
        let is_long = format & 1 == 1;
        if is_long {
            bytes = read_at(self.file, offset, INODE_BYTES)?;
        }
        let field = |at: usize, width: usize| (&bytes[at..]).get_uint_le(width);
        let id = |at: usize, width: usize| u32::try_from(field(at, width)).unwrap_or(0);
        let (size, uid, gid, modified) = match is_long {
            true => (field(8, 8), id(24, 4), id(28, 4), field(32, 8)),
            false => (field(8, 4), id(24, 2), id(26, 2), self.built_at),
        };
        let (extended_attributes, mode) = (field(2, 2), (&bytes[4..]).get_u16_le());
        Ok(Inode {
            kind: mode & KIND_BITS,
            attributes: Attributes {
                mode: mode & !KIND_BITS,
                uid,
                gid,
                modified,
            },
            data: Extent {
                block: id(16, 4),
                bytes: size,
            },
            tail_offset: match (format >> 1, extended_attributes) {
                (PLAIN, _) => None,
                (INLINE_TAIL, 0) => Some(offset + bytes.len() as u64),
                _ => return Err(unreadable()),
            },
        })
    }

    /// Gives `None` for a device or a socket.
    fn content(&self, inode: &Inode) -> io::Result<Option<Content>> {
        Ok(match inode.kind {
            FILE if inode.tail_offset.is_some() && inode.data.bytes > 0 => return Err(unreadable()),
            FILE => Some(Content::File(inode.data)),
            FOLDER => Some(Content::folder()),
            SYMLINK => Some(Content::Symlink(self.data(inode)?)),
            FIFO => Some(Content::Fifo),
            _ => None,
        })
    }

    fn data(&self, inode: &Inode) -> io::Result<Vec<u8>> {
        let Extent { block, bytes } = inode.data;
        let bytes = usize::try_from(bytes)
            .ok()
            .filter(|_| bytes <= MAX_LISTING_BYTES);
        let bytes = bytes.ok_or_else(unreadable)?;
        let tail_bytes = inode.tail_offset.map_or(0, |_| bytes % BLOCK_BYTES);
        let mut data = read_at(self.file, u64::from(block) * BLOCK, bytes - tail_bytes)?;
        data.extend(read_at(
            self.file,
            inode.tail_offset.unwrap_or(0),
            tail_bytes,
        )?);
        Ok(data)
    }
}

/// Names and inode numbers. The first name starts where the entries end.
fn entries_in(block: &[u8]) -> Option<Vec<(&[u8], u64)>> {
    let name_start = |entry: &[u8]| usize::from((&entry[8..]).get_u16_le());
    let entries = block.get(..name_start(block.get(..ENTRY_BYTES)?))?;
    let entries = entries.chunks_exact(ENTRY_BYTES);
    let ends = entries.clone().skip(1).map(name_start).chain([block.len()]);
    let named = entries.zip(ends).map(|(mut entry, end)| {
        let padded = block.get(name_start(entry)..end)?;
        Some((padded.split(|byte| *byte == 0).next()?, entry.get_u64_le()))
    });
    named.collect()
}

fn read_at(file: &File, offset: u64, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
}

fn unreadable() -> io::Error {
    io::Error::other("the root image is not in the plain form of EROFS")
}
