//! Everything that goes into an image's build, and the cache key that follows from it.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use super::inherited::Inherited;

/// Raise it when packing or the manifest changes, so that cached images are built anew.
pub const FORMAT: u32 = 1;
const KEY_CHARACTERS: usize = 16;

macro_rules! embedded {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../../templates/base/", $name)))),*]
    };
}

const BASE_FILES: [(&str, &str); 5] = embedded![
    "build.sh",
    "customize.sh",
    "dpkg.cfg",
    "packages.txt",
    "registries.sh"
];

pub struct Recipe {
    /// The arguments of `build.sh`.
    pub apt_sources: Vec<String>,
    files: BTreeMap<String, String>,
}

impl Recipe {
    pub fn base(inherited: Inherited) -> Self {
        let mut files = BTreeMap::from(BASE_FILES.map(|(name, text)| (name.into(), text.into())));
        files.insert("apt.conf".into(), inherited.apt_options);
        for (path, text) in inherited.files {
            files.insert(format!("inherited/{path}"), text);
        }
        Self {
            apt_sources: inherited.apt_sources,
            files,
        }
    }

    pub fn key(&self) -> String {
        let inputs = serde_json::json!([FORMAT, self.apt_sources, self.files]);
        blake3::hash(inputs.to_string().as_bytes()).to_hex()[..KEY_CHARACTERS].to_owned()
    }

    pub fn write_into(&self, folder: &Path) -> io::Result<()> {
        for (name, text) in &self.files {
            let path = folder.join(name);
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            fs::write(path, text)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_follows_everything_that_is_inherited() {
        let key = |change: fn(&mut Inherited)| {
            let mut inherited = Inherited::default();
            change(&mut inherited);
            Recipe::base(inherited).key()
        };
        let plain = key(|_| {});
        assert_eq!(plain, key(|_| {}));
        assert_ne!(plain, key(|host| host.apt_options.push('x')));
        assert_ne!(plain, key(|host| host.apt_sources.push("deb x".into())));
        assert_ne!(plain, key(|host| host.files.push(Default::default())));
    }
}
