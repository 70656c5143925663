use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use berth_model::{Isolation, SnapshotId, TeamId};
use tempfile::TempDir;

use super::*;

const MIB: usize = 1 << 20;

/// Counts a chunk as stored from the second time that it is pinned.
#[derive(Default)]
struct Seen(Mutex<HashSet<ChunkHash>>);

impl Ledger for Seen {
    async fn pin(
        &self,
        _: SnapshotId,
        chunks: Vec<(ChunkHash, usize)>,
    ) -> Result<Vec<Pin>, String> {
        let mut seen = self.0.lock().unwrap();
        let pin = |(hash, _)| Pin {
            serial: 1,
            stored: !seen.insert(hash),
        };
        Ok(chunks.into_iter().map(pin).collect())
    }
}

struct Bench {
    dir: TempDir,
    snapshotter: Snapshotter,
    ledger: Seen,
    scope: Scope,
}

impl Bench {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let objects = ObjectsConfig::default().open(&dir.path().join("objects"));
        Self {
            snapshotter: Snapshotter::new(objects.unwrap()),
            ledger: Seen::default(),
            scope: Scope::Team(TeamId::random()),
            dir,
        }
    }

    fn file(&self, bytes: &[u8]) -> PathBuf {
        let path = self.dir.path().join("source");
        fs::write(&path, bytes).unwrap();
        path
    }

    async fn store(&self, path: &Path, chunking: Chunking) -> (SnapshotId, usize) {
        let id = SnapshotId::random();
        let mut writer = self.snapshotter.writer(&self.ledger, id, self.scope);
        let image = writer.add(path, chunking).await.unwrap();
        let stored = writer.finish(Contents::Image { image }).await.unwrap();
        (id, stored.try_into().unwrap())
    }

    async fn load(&self, id: SnapshotId) -> Result<PathBuf, SnapshotError> {
        let manifest = self.snapshotter.manifest(id).await?;
        let Contents::Image { image } = &manifest.contents else {
            panic!("not an image");
        };
        let path = self.dir.path().join(SnapshotId::random().to_string());
        self.snapshotter.fetch(&manifest, image, &path).await?;
        Ok(path)
    }

    fn any_object(&self, folder: &str) -> PathBuf {
        let mut path = self.dir.path().join("objects").join(folder);
        while path.is_dir() {
            path = fs::read_dir(path).unwrap().next().unwrap().unwrap().path();
        }
        path
    }
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().finalize_xof().fill(&mut bytes);
    bytes
}

#[tokio::test]
async fn files_of_awkward_sizes_come_back_whole() {
    for chunking in [Chunking::Blocks, Chunking::LargeBlocks, Chunking::Content] {
        let bench = Bench::new();
        for length in [0, 1, MIB, 16 * MIB + 1] {
            let bytes = noise(length);
            let (id, _) = bench.store(&bench.file(&bytes), chunking).await;
            let loaded = fs::read(bench.load(id).await.unwrap()).unwrap();
            assert!(loaded == bytes, "{chunking:?}, {length} bytes");
        }
    }
}

#[tokio::test]
async fn holes_and_zeros_are_neither_stored_nor_written_back() {
    let (bench, far) = (Bench::new(), (8 << 30) + 4097);
    let path = bench.file(&vec![0; 20 * MIB]);
    let file = File::options().write(true).open(&path).unwrap();
    file.write_all_at(b"data", far).unwrap();
    file.set_len(10 << 30).unwrap();
    let (id, stored) = bench.store(&path, Chunking::Blocks).await;
    assert!(stored < 1000, "stored {stored} bytes");

    let (loaded, mut read) = (File::open(bench.load(id).await.unwrap()).unwrap(), [1; 6]);
    loaded.read_exact_at(&mut read, far - 1).unwrap();
    assert_eq!(&read, b"\0data\0");
    assert_eq!(loaded.metadata().unwrap().len(), 10 << 30);
    assert!(loaded.metadata().unwrap().blocks() < 4096);
}

#[tokio::test]
async fn an_insertion_into_an_archive_stores_little_more() {
    let (bench, mut bytes) = (Bench::new(), noise(20 * MIB));
    bench.store(&bench.file(&bytes), Chunking::Content).await;
    bytes.insert(1000, 7);
    let (id, stored) = bench.store(&bench.file(&bytes), Chunking::Content).await;
    assert!(stored < 2 * MIB, "stored {stored} bytes");
    assert!(fs::read(bench.load(id).await.unwrap()).unwrap() == bytes);
}

#[tokio::test]
async fn a_changed_cut_or_missing_object_is_an_error_that_names_the_snapshot() {
    let bench = Bench::new();
    let (id, _) = bench
        .store(&bench.file(&noise(MIB)), Chunking::Blocks)
        .await;
    for object in ["chunks", "manifests"].map(|folder| bench.any_object(folder)) {
        let sound = fs::read(&object).unwrap();
        let mut changed = sound.clone();
        changed[sound.len() / 2] ^= 1;
        for damaged in [Some(&changed[..]), Some(&sound[..sound.len() - 1]), None] {
            match damaged {
                Some(bytes) => fs::write(&object, bytes).unwrap(),
                None => fs::remove_file(&object).unwrap(),
            }
            let error = bench.load(id).await.unwrap_err().to_string();
            assert!(
                error.starts_with(&format!("snapshot {id} is damaged")),
                "{error}"
            );
        }
        fs::write(&object, sound).unwrap();
        bench.load(id).await.unwrap();
    }
}

const SAMPLE_ID: &str = "5a3b1c0e-7d42-4f6a-9b18-2c6e8f0d4a71";
const SAMPLE: &str = include_str!("../samples/manifest-v1.json");

#[tokio::test]
async fn the_stored_sample_of_format_1_opens() {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("samples/objects-v1");
    let snapshotter = Snapshotter::new(ObjectsConfig::default().open(&samples).unwrap());
    let id = SAMPLE_ID.parse().unwrap();
    let manifest = snapshotter.manifest(id).await.unwrap();
    assert_eq!(manifest, Manifest::parse(id, SAMPLE.as_bytes()).unwrap());
    let Contents::Sandbox {
        memory: Some(memory),
        ..
    } = &manifest.contents
    else {
        panic!("no memory in {manifest:?}");
    };
    assert_eq!(memory.isolation, Isolation::Gvisor);

    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("pages");
    snapshotter
        .fetch(&manifest, &memory.files["pages"], &path)
        .await
        .unwrap();
    assert_eq!(fs::read(path).unwrap(), b"\0\0\0\0sample\0\0");
}

#[test]
fn newer_foreign_and_escaping_manifests_are_refused() {
    let refusal = |from: &str, to: &str| {
        let json = SAMPLE.replace(from, to);
        let parsed = Manifest::parse(SAMPLE_ID.parse().unwrap(), json.as_bytes());
        parsed.unwrap_err().to_string()
    };
    assert!(refusal("\"version\": 1", "\"version\": 2").contains("has format 2"));
    assert!(refusal("5a3b1c0e", "00000000").contains("another snapshot's"));
    assert!(refusal("\"pages\"", "\"../pages\"").contains("outside its folder"));
}

#[test]
fn a_bad_location_is_refused_by_name() {
    let config = ObjectsConfig {
        url: Some("objects".into()),
        ..ObjectsConfig::default()
    };
    let error = config.open(Path::new("/nonexistent")).unwrap_err();
    assert!(error.to_string().starts_with("objects.url is \"objects\""));
}
