//! Runs every target on its seeds, among which is each input that once made it fail.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, panic};

use berth_fuzz::TARGETS;

fn seeds() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds")
}

fn listed(folder: &Path) -> BTreeSet<PathBuf> {
    let entries = fs::read_dir(folder).expect("list the seeds").flatten();
    entries.map(|entry| entry.path()).collect()
}

#[test]
fn every_folder_of_seeds_has_its_target() {
    let expected = TARGETS.iter().map(|(name, _)| seeds().join(name));
    assert_eq!(listed(&seeds()), expected.collect());
}

#[test]
fn every_seed_passes_and_some_seed_of_each_target_reaches_its_properties() {
    let mut failures = Vec::new();
    for (name, target) in TARGETS {
        let mut reached = false;
        for path in listed(&seeds().join(name)) {
            let seed = fs::read(&path).unwrap();
            match panic::catch_unwind(|| target(&seed)) {
                Ok(outcome) => reached |= outcome.is_some(),
                Err(_) => failures.push(format!("{} fails", path.display())),
            }
        }
        if !reached {
            failures.push(format!("{name} refuses all of its seeds"));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}
