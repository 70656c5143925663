//! Writes the plainest EROFS, which is also all that gVisor can map: no compression, no inline
//! data and no extended attributes.
//!
//! Block 0 holds the superblock. Files follow as they arrive, then folders and links, then inodes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use bytes::BufMut;
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};

use super::LayerError;
use super::tree::{Children, Content, Node, ROOT};

const BLOCK_BITS: u8 = 12;
pub const BLOCK_BYTES: usize = 1 << BLOCK_BITS;
pub const BLOCK: u64 = BLOCK_BYTES as u64;
const BUFFER_BYTES: usize = 1 << 20;
pub const MAGIC: u32 = 0xe0f5_e1e2;
pub const SUPERBLOCK_OFFSET: u64 = 1024;
pub const INODE_BYTES: usize = 64;
/// An inode's number is its offset in the table, in units of 32 bytes.
const NUMBERS_PER_INODE: u16 = 2;
/// The 64-byte form, with its data in consecutive blocks.
const EXTENDED_AND_PLAIN: u16 = 1;
pub const ENTRY_BYTES: usize = 12;
const SUPERBLOCK_BYTES: usize = 128;

pub const FIFO: u16 = 0o010_000;
pub const FOLDER: u16 = 0o040_000;
pub const FILE: u16 = 0o100_000;
pub const SYMLINK: u16 = 0o120_000;

/// Bytes that start on a block.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub block: u32,
    pub bytes: u64,
}

pub struct Image {
    file: BufWriter<File>,
    blocks: u32,
    max_bytes: u64,
}

/// A node that is in the finished image.
struct Inode {
    node: usize,
    parent: usize,
    links: u32,
}

/// The inodes in the order of the table, and each node's place among them.
struct Table<'a> {
    nodes: &'a [Node],
    inodes: Vec<Inode>,
    places: Vec<Option<u32>>,
}

impl Image {
    /// What the file already holds stays in place.
    pub fn new(mut file: File, max_bytes: u64) -> Result<Self, LayerError> {
        let end = file.seek(SeekFrom::End(0))?.max(1).next_multiple_of(BLOCK);
        file.seek(SeekFrom::Start(end))?;
        let mut image = Self {
            file: BufWriter::with_capacity(BUFFER_BYTES, file),
            blocks: 0,
            max_bytes,
        };
        image.blocks = image.check_room(end)?;
        Ok(image)
    }

    /// Gives the number of blocks that the image would have with `bytes` more.
    fn check_room(&self, bytes: u64) -> Result<u32, LayerError> {
        let blocks = u32::try_from(u64::from(self.blocks) + bytes.div_ceil(BLOCK)).ok();
        let fitting = blocks.filter(|blocks| u64::from(*blocks) * BLOCK <= self.max_bytes);
        fitting.ok_or(LayerError::TooLarge(self.max_bytes >> 20))
    }

    pub fn append(&mut self, bytes: u64, content: impl Read) -> Result<Extent, LayerError> {
        let (block, end) = (self.blocks, self.check_room(bytes)?);
        if io::copy(&mut content.take(bytes), &mut self.file)? < bytes {
            return Err(io::Error::other("it ends in the middle of a file").into());
        }
        let padding = bytes.next_multiple_of(BLOCK) - bytes;
        io::copy(&mut io::repeat(0).take(padding), &mut self.file)?;
        self.blocks = end;
        Ok(Extent { block, bytes })
    }

    fn append_bytes(&mut self, bytes: &[u8]) -> Result<Extent, LayerError> {
        self.append(bytes.len() as u64, bytes)
    }

    pub fn finish(mut self, nodes: &[Node]) -> Result<(), LayerError> {
        let table = Table::of(nodes);
        // The first place stays empty: programs pass over a folder's entry whose number is 0.
        let mut inodes = vec![0; INODE_BYTES];
        for (serial, inode) in (1..).zip(&table.inodes) {
            let node = &nodes[inode.node];
            let data = match &node.content {
                Content::File(extent) => *extent,
                Content::Symlink(target) => self.append_bytes(target)?,
                Content::Folder(children) => self.append_bytes(&table.listing(inode, children)?)?,
                Content::Fifo => Extent::default(),
            };
            put_inode(&mut inodes, node, data, serial, inode.links);
        }
        let table_block = self.append_bytes(&inodes)?.block;
        self.file.flush()?;

        let superblock = superblock(table.inodes.len() as u64, self.blocks, table_block);
        let file = self.file.get_ref();
        file.write_all_at(&superblock, SUPERBLOCK_OFFSET)?;
        for (node, place) in nodes.iter().zip(&table.places) {
            if let (Content::File(extent), None) = (&node.content, place) {
                erase(file, *extent)?;
            }
        }
        Ok(())
    }
}

impl<'a> Table<'a> {
    fn of(nodes: &'a [Node]) -> Self {
        let mut table = Self {
            nodes,
            inodes: Vec::new(),
            places: vec![None; nodes.len()],
        };
        table.count_name(ROOT, ROOT);
        let mut next = 0;
        while let Some(folder) = table.inodes.get(next).map(|inode| inode.node) {
            if let Content::Folder(children) = &nodes[folder].content {
                for child in children.values() {
                    table.count_name(child.node, folder);
                    // A folder's `..` is a name of its parent.
                    table.inodes[next].links += u32::from(nodes[child.node].content.is_folder());
                }
            }
            next += 1;
        }
        table
    }

    fn count_name(&mut self, node: usize, parent: usize) {
        let place = *self.places[node].get_or_insert_with(|| {
            // A folder's `.` is one of its names.
            let links = u32::from(self.nodes[node].content.is_folder());
            let place = u32::try_from(self.inodes.len()).unwrap_or(u32::MAX);
            self.inodes.push(Inode {
                node,
                parent,
                links,
            });
            place
        });
        self.inodes[place as usize].links += 1;
    }

    fn number(&self, node: usize) -> u64 {
        (u64::from(self.places[node].unwrap_or(0)) + 1) * u64::from(NUMBERS_PER_INODE)
    }

    /// Each block has its entries and then their names, and all are in the order of the names.
    fn listing(&self, folder: &Inode, children: &Children) -> io::Result<Vec<u8>> {
        let mut all = BTreeMap::from([(&b"."[..], folder.node), (&b".."[..], folder.parent)]);
        all.extend(children.iter().map(|(name, child)| (&name[..], child.node)));
        let (mut all, mut listing) = (all.into_iter().peekable(), Vec::new());
        while all.peek().is_some() {
            listing.resize(listing.len().next_multiple_of(BLOCK_BYTES), 0);
            let mut used = 0;
            let mut fits = |(name, _): &(&[u8], usize)| {
                used += ENTRY_BYTES + name.len();
                used <= BLOCK_BYTES
            };
            let entries = Vec::from_iter(std::iter::from_fn(|| all.next_if(&mut fits)));
            let mut name_offset = entries.len() * ENTRY_BYTES;
            for (name, node) in &entries {
                listing.put_u64_le(self.number(*node));
                listing.put_u16_le(name_offset.try_into().map_err(io::Error::other)?);
                listing.put_u16_le(kind_of(&self.nodes[*node].content).entry_type);
                name_offset += name.len();
            }
            listing.extend(entries.iter().flat_map(|(name, _)| *name));
        }
        Ok(listing)
    }
}

struct Kind {
    mode: u16,
    entry_type: u16,
}

fn kind_of(content: &Content) -> Kind {
    let (mode, entry_type) = match content {
        Content::File(_) => (FILE, 1),
        Content::Folder(_) => (FOLDER, 2),
        Content::Fifo => (FIFO, 5),
        Content::Symlink(_) => (SYMLINK, 7),
    };
    Kind { mode, entry_type }
}

fn put_inode(table: &mut Vec<u8>, node: &Node, data: Extent, serial: u32, links: u32) {
    table.put_u16_le(EXTENDED_AND_PLAIN);
    table.put_u16_le(0); // Extended attributes.
    table.put_u16_le(kind_of(&node.content).mode | node.attributes.mode);
    table.put_u16_le(0); // Reserved.
    table.put_u64_le(data.bytes);
    table.put_u32_le(data.block);
    table.put_u32_le(serial);
    table.put_u32_le(node.attributes.uid);
    table.put_u32_le(node.attributes.gid);
    table.put_u64_le(node.attributes.modified);
    table.put_u32_le(0); // Nanoseconds.
    table.put_u32_le(links);
    table.resize(table.len().next_multiple_of(INODE_BYTES), 0);
}

fn superblock(inodes: u64, blocks: u32, table_block: u32) -> Vec<u8> {
    let mut bytes = Vec::new();
    bytes.put_u32_le(MAGIC);
    bytes.put_u64_le(0); // No checksum, and no optional features.
    bytes.put_u8(BLOCK_BITS);
    bytes.put_u8(0); // No extension of the superblock.
    bytes.put_u16_le(NUMBERS_PER_INODE); // The root's number.
    bytes.put_u64_le(inodes);
    bytes.put_bytes(0, 12); // The time of the build.
    bytes.put_u32_le(blocks);
    bytes.put_u32_le(table_block);
    bytes.resize(SUPERBLOCK_BYTES, 0);
    bytes
}

/// What a later layer replaced or hid must take no room, and must not be readable from the disk.
fn erase(file: &File, extent: Extent) -> io::Result<()> {
    let (start, bytes) = (
        u64::from(extent.block) * BLOCK,
        extent.bytes.next_multiple_of(BLOCK),
    );
    if bytes == 0 {
        return Ok(());
    }
    let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    match fallocate(file, hole, start.cast_signed(), bytes.cast_signed()) {
        Err(Errno::EOPNOTSUPP) => (start..start + bytes)
            .step_by(BLOCK_BYTES)
            .try_for_each(|offset| file.write_all_at(&[0; BLOCK_BYTES], offset)),
        outcome => Ok(outcome?),
    }
}
