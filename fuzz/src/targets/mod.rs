//! The targets, by who sends the bytes and where they arrive.

pub mod api;
pub mod builds;
pub mod client;
pub mod gateway;
pub mod guest;
pub mod images;
pub mod mcp;
pub mod nfs;
pub mod policy;
