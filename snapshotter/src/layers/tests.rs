//! Images are read back with `fsck.erofs`, which shares no code with their writer.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::*;

const LIMIT: u64 = 8 << 20;

/// Each entry is `FOLDER/`, `FILE=CONTENT`, `SYMLINK->TARGET` or `HARD_LINK<-TARGET`.
fn layer(entries: &[&str]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for entry in entries {
        let kinds = [
            ("->", EntryType::Symlink),
            ("<-", EntryType::Link),
            ("=", EntryType::Regular),
        ];
        let mut found = kinds
            .iter()
            .filter_map(|(sign, kind)| Some((entry.split_once(sign)?, *kind)));
        let ((name, rest), kind) = found.next().unwrap_or(((entry, ""), EntryType::Directory));
        let (content, target) = if kind.is_file() {
            (rest, "")
        } else {
            ("", rest)
        };
        let mut header = tar::Header::new_old();
        // The library would refuse to write the names that must be refused.
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_size(content.len() as u64);
        header.set_cksum();
        archive.append(&header, content.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

struct Unpacked(TempDir);

impl Unpacked {
    fn of(layers: &[Vec<u8>]) -> Result<Self, LayerError> {
        Self::over(&[], layers)
    }

    fn over(image: &[u8], layers: &[Vec<u8>]) -> Result<Self, LayerError> {
        let unpacked = Self(tempfile::tempdir().unwrap());
        fs::write(unpacked.image(), image).unwrap();
        let file = File::options()
            .read(true)
            .write(true)
            .open(unpacked.image());
        let mut unpacker = Unpacker::new(file.unwrap(), LIMIT)?;
        for layer in layers {
            unpacker.add_layer(&layer[..])?;
        }
        unpacker.finish(&["proc"])?;
        let mut check = Command::new("fsck.erofs");
        check.arg(format!("--extract={}", unpacked.at("").display()));
        let output = check.arg(unpacked.image()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        Ok(unpacked)
    }

    fn image(&self) -> PathBuf {
        self.0.path().join("image")
    }

    fn at(&self, path: &str) -> PathBuf {
        self.0.path().join("root").join(path)
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.at(path)).unwrap()
    }

    fn names(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.at(folder)).unwrap();
        let name = |entry: io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string();
        let mut names = Vec::from_iter(entries.map(name).map(Result::unwrap));
        names.sort();
        names
    }
}

#[test]
fn whiteouts_hide_what_lower_layers_made_wherever_they_stand() {
    let lower = layer(&[
        "gone=erased",
        "d/old=",
        "d/sub/old=",
        "e/old=",
        "kept=1",
        "was/x=",
    ]);
    let upper = layer(&[
        ".wh.gone=",
        "d/sub/new=",
        "d/.wh..wh..opq=",
        "d/late=",
        "e/new=",
        ".wh.e=",
        ".wh.absent=",
        "was=a file",
    ]);
    let root = Unpacked::of(&[lower, upper]).unwrap();
    assert_eq!(root.names(""), ["d", "e", "kept", "proc", "was"]);
    assert_eq!(root.names("d"), ["late", "sub"]);
    assert_eq!([root.names("d/sub"), root.names("e")], [["new"]; 2]);
    assert_eq!(root.read("was"), "a file");
    let image = fs::read(root.image()).unwrap();
    assert!(!image.windows(6).any(|bytes| bytes == b"erased"));
}

#[test]
fn a_hard_link_keeps_its_content_when_the_first_name_is_replaced() {
    let layers = [layer(&["a=first", "b<-./a"]), layer(&["c<-/a", "a=second"])];
    let root = Unpacked::of(&layers).unwrap();
    assert_eq!(
        ["a", "b", "c"].map(|name| root.read(name)),
        ["second", "first", "first"]
    );
}

#[test]
fn links_lead_no_further_than_the_root() {
    let links = layer(&["usr/bin/", "bin->usr/bin", "up->../../..", "abs->/usr"]);
    let files = layer(&["bin/a=1", "up/usr/b=2", "/abs/c=3"]);
    let root = Unpacked::of(&[links, files]).unwrap();
    assert_eq!(
        ["usr/bin/a", "usr/b", "usr/c"].map(|name| root.read(name)),
        ["1", "2", "3"]
    );
}

#[test]
fn a_folder_may_fill_many_blocks() {
    let names =
        Vec::from_iter((0..900).map(|number| format!("-{number:03}{}", "x".repeat(number % 60))));
    let entries = Vec::from_iter(names.iter().map(|name| format!("many/{name}=")));
    let entries = Vec::from_iter(entries.iter().map(String::as_str));
    assert_eq!(
        Unpacked::of(&[layer(&entries)]).unwrap().names("many"),
        names
    );
}

#[test]
fn a_layer_goes_over_an_image_of_ours_or_of_mkfs() {
    let many = Vec::from_iter((0..400).map(|number| format!("many/file-{number:03}={number}")));
    let mut entries = vec!["empty=", "gone=1", "kept=2", "link->many"];
    entries.extend(many.iter().map(String::as_str));
    let first = Unpacked::of(&[layer(&entries)]).unwrap();
    let ours = fs::read(first.image()).unwrap();
    let mut mkfs = Command::new("mkfs.erofs");
    mkfs.args(["--quiet", "-Enoinline_data", "-x-1"]);
    assert!(
        mkfs.args([first.image(), first.at("")])
            .status()
            .unwrap()
            .success()
    );
    for image in [ours, fs::read(first.image()).unwrap()] {
        let root = Unpacked::over(&image, &[layer(&[".wh.gone=", "link/new=3"])]).unwrap();
        assert_eq!(root.names(""), ["empty", "kept", "link", "many", "proc"]);
        assert_eq!(root.names("many").len(), 401);
        let contents = ["empty", "kept", "many/new", "many/file-399"].map(|name| root.read(name));
        assert_eq!(contents, ["", "2", "3", "399"]);
    }
}

#[test]
fn layers_may_be_compressed_or_empty() {
    let mut gzip = Vec::new();
    let plain = layer(&["gzip=1"]);
    let mut encoder = flate2::read::GzEncoder::new(&plain[..], Default::default());
    encoder.read_to_end(&mut gzip).unwrap();
    let zstd = zstd::encode_all(&layer(&["zstd=2"])[..], 0).unwrap();
    let root = Unpacked::of(&[gzip, Vec::new(), zstd]).unwrap();
    assert_eq!(root.read("gzip") + &root.read("zstd"), "12");
}

#[test]
fn bad_layers_are_refused_with_the_cause() {
    let half = format!("big={}", "x".repeat(5 << 20));
    for (layer, cause) in [
        (
            layer(&["../outside=x"]),
            "\"../outside\" leaves the image's root",
        ),
        (layer(&["a/../../b/"]), "leaves the image's root"),
        (layer(&["a<-../../etc/passwd"]), "leaves the image's root"),
        (layer(&["a<-absent"]), "hard link to no file"),
        (layer(&["d/", "d/a<-d"]), "hard link to no file"),
        (layer(&["a->b", "b->a", "a/c="]), "loop of links"),
        (layer(&[".=x"]), "replace the image's root"),
        (layer(&[&format!(".wh.{half}")[..]; 4]), "limit of 8 MiB"),
        (layer(&[&half, &half]), "limit of 8 MiB"),
        (layer(&[&half])[..9000].to_vec(), "middle of a file"),
    ] {
        let error = Unpacked::of(&[layer]).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
