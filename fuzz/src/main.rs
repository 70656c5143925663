//! Runs libFuzzer on the target that `BERTH_FUZZ_TARGET` names.
#![no_main]

use std::sync::LazyLock;
use std::{env, panic, process};

use berth_fuzz::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let wanted = env::var("BERTH_FUZZ_TARGET").unwrap_or_default();
    let found = TARGETS.iter().find(|(name, _)| *name == wanted);
    let Some((_, target)) = found else {
        eprintln!("there is no target {wanted:?}; fuzz/seeds has a folder for each");
        process::exit(2);
    };
    *target
});

libfuzzer_sys::fuzz_target!(
    // The library's hook would save the input from a thread that may have another root. Without it
    // a panic unwinds to the main thread, and the input is saved there.
    init: drop(panic::take_hook()),
    |input: &[u8]| {
        TARGET(input);
    }
);
