//! Cuts a file into chunks, leaving out holes and zeros.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytes::Bytes;
use fastcdc::v2020::FastCDC;
use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

use crate::manifest::{ChunkHash, MAX_CHUNK_BYTES};

/// How much of a file is in memory at once.
const WINDOW_BYTES: usize = 16 << 20;
const MIN_CONTENT_CHUNK_BYTES: usize = 64 << 10;
const USUAL_CHUNK_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chunking {
    /// For memory and disks, where data stays at its offset.
    Blocks,
    /// For an image, which never changes and so gains nothing from small chunks.
    LargeBlocks,
    /// For archives, where one insertion moves all that follows.
    Content,
}

pub(crate) struct Piece {
    pub offset: u64,
    pub hash: ChunkHash,
    pub bytes: Bytes,
}

pub(crate) struct Chunker {
    file: File,
    chunking: Chunking,
    position: u64,
    pub size: u64,
}

impl Chunker {
    pub fn open(path: &Path, chunking: Chunking) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(Self {
            size: file.metadata()?.len(),
            file,
            chunking,
            position: 0,
        })
    }

    /// The pieces of the next window that holds any, and none at the end of the file.
    pub fn next_pieces(&mut self) -> io::Result<Vec<Piece>> {
        let mut pieces = Vec::new();
        while pieces.is_empty() && self.skip_hole()? {
            let left = usize::try_from(self.size - self.position).unwrap_or(usize::MAX);
            let mut window = vec![0; left.min(WINDOW_BYTES)];
            self.file.read_exact_at(&mut window, self.position)?;
            let mut window = Bytes::from(window);
            for length in self.cuts(&window, left <= WINDOW_BYTES) {
                let (offset, bytes) = (self.position, window.split_to(length));
                self.position += length as u64;
                if !is_zeros(&bytes) {
                    let hash = ChunkHash::of(&bytes);
                    pieces.push(Piece {
                        offset,
                        hash,
                        bytes,
                    });
                }
            }
        }
        Ok(pieces)
    }

    fn block_bytes(&self) -> Option<usize> {
        match self.chunking {
            Chunking::Blocks => Some(USUAL_CHUNK_BYTES),
            Chunking::LargeBlocks => Some(MAX_CHUNK_BYTES),
            Chunking::Content => None,
        }
    }

    /// False if only a hole, or nothing, is left.
    fn skip_hole(&mut self) -> io::Result<bool> {
        let from = i64::try_from(self.position).map_err(io::Error::other)?;
        let data = match lseek(&self.file, from, Whence::SeekData) {
            Err(Errno::ENXIO) => return Ok(false),
            other => other?.unsigned_abs(),
        };
        let alignment = self.block_bytes().unwrap_or(1) as u64;
        self.position = data - data % alignment;
        Ok(self.position < self.size)
    }

    fn cuts(&self, window: &[u8], is_last: bool) -> Vec<usize> {
        if let Some(block) = self.block_bytes() {
            return window.chunks(block).map(<[u8]>::len).collect();
        }
        let chunks = FastCDC::new(
            window,
            MIN_CONTENT_CHUNK_BYTES,
            USUAL_CHUNK_BYTES,
            MAX_CHUNK_BYTES,
        );
        let mut cuts: Vec<_> = chunks.map(|chunk| chunk.length).collect();
        if !is_last {
            // The window's end made that cut and not the content, so it is read again.
            cuts.pop();
        }
        cuts
    }
}

pub fn is_zeros(bytes: &[u8]) -> bool {
    static ZEROS: [u8; 4096] = [0; 4096];
    bytes
        .chunks(ZEROS.len())
        .all(|page| *page == ZEROS[..page.len()])
}
