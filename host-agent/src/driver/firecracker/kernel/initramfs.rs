//! Packs the guest agent and the modules that it loads into a cpio archive of the `newc` kind.

use std::io::{self, Write};

use libc::{S_IFCHR, S_IFDIR, S_IFREG};

use super::modules::{Module, Modules};

const CONSOLE_DEVICE: (usize, usize) = (5, 1);

pub fn pack(agent: &[u8], modules: &Modules) -> io::Result<Vec<u8>> {
    let mut archive = Archive::default();
    archive.add("dev", S_IFDIR | 0o755, &[])?;
    archive.add("dev/console", S_IFCHR | 0o600, &[])?;
    archive.add("init", S_IFREG | 0o755, agent)?;
    archive.add_modules("modules", &modules.needed)?;
    archive.add_modules("optional-modules", &modules.optional)?;
    archive.add("TRAILER!!!", 0, &[])?;
    Ok(archive.bytes)
}

#[derive(Default)]
struct Archive {
    bytes: Vec<u8>,
    entries: usize,
}

impl Archive {
    fn add_modules(&mut self, folder: &str, modules: &[Module]) -> io::Result<()> {
        self.add(folder, S_IFDIR | 0o755, &[])?;
        let mut order = Vec::new();
        for Module { name, code } in modules {
            self.add(&format!("{folder}/{name}.ko"), S_IFREG | 0o644, code)?;
            writeln!(order, "{name}.ko")?;
        }
        self.add(&format!("{folder}/order"), S_IFREG | 0o644, &order)
    }

    fn add(&mut self, name: &str, mode: u32, content: &[u8]) -> io::Result<()> {
        self.entries += 1;
        let (major, minor) = match mode & libc::S_IFMT {
            S_IFCHR => CONSOLE_DEVICE,
            _ => (0, 0),
        };
        let (inode, owner, links, modified, checksum) = (self.entries, 0, 1, 0, 0);
        let identity = [inode, mode as usize, owner, owner, links, modified];
        let layout = [content.len(), 0, 0, major, minor, name.len() + 1, checksum];
        self.bytes.extend(b"070701");
        for field in identity.into_iter().chain(layout) {
            write!(self.bytes, "{field:08x}")?;
        }
        write!(self.bytes, "{name}\0")?;
        self.align();
        self.bytes.extend(content);
        self.align();
        Ok(())
    }

    fn align(&mut self) {
        self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
    }
}
