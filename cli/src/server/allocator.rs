//! Keeps glibc from holding on to the buffers of a snapshot.
//!
//! Left alone, it raises its thresholds to the largest buffer that was ever freed. Each of its arenas,
//! eight for every core, then keeps one such buffer for good.

use nix::libc::{M_MMAP_THRESHOLD, M_TRIM_THRESHOLD, c_int, mallopt};

/// Above a chunk and a transfer's frame, which are too frequent to map each time.
const LARGE_BYTES: c_int = 2 << 20;
const KEPT_BYTES_PER_ARENA: c_int = 4 << 20;

/// Call it before there are threads.
#[expect(unsafe_code, reason = "no safe wrapper for mallopt")]
pub fn return_large_buffers() {
    // SAFETY: both take plain numbers, and no other thread is allocating.
    unsafe {
        mallopt(M_MMAP_THRESHOLD, LARGE_BYTES);
        mallopt(M_TRIM_THRESHOLD, KEPT_BYTES_PER_ARENA);
    }
}
