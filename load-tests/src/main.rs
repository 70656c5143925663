//! Berth's benchmarks.
fn main() {}
