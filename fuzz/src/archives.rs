//! Tars that get past the library's checks, which random changes to a real one would not.

use tar::{EntryType, Header};

const BLOCK_BYTES: usize = 512;
const FIELD_BYTES: usize = 100;
const SIGNS: [(&str, EntryType); 3] = [
    ("->", EntryType::Symlink),
    ("<-", EntryType::Link),
    ("=", EntryType::Regular),
];

/// Text lists entries: `FOLDER`, `FILE=CONTENT`, `SYMLINK->TARGET` or `HARD_LINK<-TARGET`.
/// Anything else is an archive already.
pub fn archive(input: &[u8]) -> Vec<u8> {
    match listing(input) {
        Some(listing) => listing.lines().flat_map(entry).collect(),
        None => with_checksums(input),
    }
}

/// The names of the entries that `input` lists.
pub fn listed_names(input: &[u8]) -> impl Iterator<Item = &str> {
    let lines = listing(input).unwrap_or_default().lines();
    lines.map(|line| fields(line).0)
}

fn listing(input: &[u8]) -> Option<&str> {
    crate::input::text(input).filter(|text| !text.contains('\0'))
}

fn fields(line: &str) -> (&str, &str, EntryType) {
    let signed = SIGNS.iter().find_map(|(sign, kind)| {
        let (name, rest) = line.split_once(sign)?;
        Some((name, rest, *kind))
    });
    signed.unwrap_or((line, "", EntryType::Directory))
}

fn entry(line: &str) -> Vec<u8> {
    let (name, rest, kind) = fields(line);
    let (content, target) = match kind.is_file() {
        true => (rest, ""),
        false => ("", rest),
    };
    let mut header = Header::new_old();
    // The library would refuse to write the names that matter most.
    header.as_old_mut().name = field(name);
    header.as_old_mut().linkname = field(target);
    header.set_entry_type(kind);
    header.set_mode(0o6755);
    header.set_size(content.len() as u64);
    header.set_cksum();
    let mut bytes = [header.as_bytes(), content.as_bytes()].concat();
    bytes.resize(bytes.len().next_multiple_of(BLOCK_BYTES), 0);
    bytes
}

fn field(text: &str) -> [u8; FIELD_BYTES] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

/// Mends each block that has a size where a header has one.
fn with_checksums(input: &[u8]) -> Vec<u8> {
    let mut bytes = input.to_vec();
    for block in bytes.chunks_exact_mut(BLOCK_BYTES) {
        let mut header = Header::from_byte_slice(block).clone();
        if header.entry_size().is_ok() {
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
    }
    bytes
}
