//! What comes from container registries and from the object store.

use std::fs::File;
use std::path::Path;

use berth_host_agent::fuzz::{Digest, Manifest, Settings, choose, onward, parse, url_of};
use berth_model::SnapshotId;
use berth_snapshotter::Contents;
use berth_snapshotter::fuzz::{parse_manifest, store_and_load};
use berth_snapshotter::layers::Unpacker;
use oci_client::Reference;
use oci_client::manifest::OciManifest;

use crate::archives::{archive, listed_names};
use crate::input::{parts, texts};

const MAX_IMAGE_BYTES: u64 = 1 << 20;
const SNAPSHOT: &str = "5a3b1c0e-7d42-4f6a-9b18-2c6e8f0d4a71";

/// Layers. The image keeps its limit, and reads back with the programs that the layers left.
pub fn layers(input: &[u8]) -> Option<()> {
    let image = tempfile::tempfile().expect("make a file");
    let open = |image: &File| Unpacker::new(image.try_clone()?, MAX_IMAGE_BYTES);
    let mut unpacker = open(&image).expect("an empty image opens");
    let layers = parts(input);
    for layer in &layers {
        unpacker.add_layer(&archive(layer)[..]).ok()?;
    }
    let programs = |unpacker: &Unpacker| {
        let names = layers.iter().flat_map(|layer| listed_names(layer));
        Vec::from_iter(names.filter(|name| unpacker.has_program(name)))
    };
    let written = programs(&unpacker);
    unpacker.finish(&[]).ok()?;
    assert!(image.metadata().expect("a file has a size").len() <= MAX_IMAGE_BYTES);
    let reopened = open(&image).expect("an image that was written can be read");
    assert_eq!(programs(&reopened), written);
    Some(())
}

/// An image's name, where its registry sends the client for a token, and a document from it.
pub fn registry(input: &[u8]) -> Option<()> {
    let [name, realm, json] = texts(input)?;
    let reference: Reference = name.parse().ok()?;
    let repository = url_of(&reference)?;
    assert!(repository.path().starts_with("/v2/") && repository.username().is_empty());
    if let Ok(realm) = onward(&repository, realm) {
        assert!(["https", repository.scheme()].contains(&realm.scheme()));
    }
    let digests = match parse("manifest", json.as_bytes()) {
        Ok(OciManifest::ImageIndex(index)) => vec![choose(&index).ok()?],
        Ok(OciManifest::Image(image)) => {
            let manifest = Manifest::new(Digest::of_bytes(json.as_bytes()), &image).ok()?;
            let parts = manifest.layers.into_iter().chain([manifest.config]);
            parts.map(|part| part.digest).collect()
        }
        Err(_) => return Settings::parse(json.as_bytes()).ok().map(drop),
    };
    let names = digests.iter().map(Digest::as_str).chain(reference.tag());
    for path in names.map(|name| format!("manifests/{name}")) {
        let url = onward(&repository, &path).expect("a part has an address");
        assert_eq!(url.as_str(), format!("{repository}{path}"));
    }
    Some(())
}

/// A snapshot's manifest survives being stored, and names no file outside its folder.
pub fn snapshot_manifest(input: &[u8]) -> Option<()> {
    let id: SnapshotId = SNAPSHOT.parse().ok()?;
    let manifest = parse_manifest(id, input).ok()?;
    assert_eq!(store_and_load(&manifest).ok().as_ref(), Some(&manifest));
    let Contents::Sandbox { memory, .. } = manifest.contents else {
        return Some(());
    };
    for name in memory?.files.keys() {
        assert_eq!(Path::new(name).file_name(), Some(name.as_ref()));
    }
    Some(())
}
