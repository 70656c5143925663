//! Berth's public, host and guest contracts.
