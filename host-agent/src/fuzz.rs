//! This crate's parsers, for the fuzz targets.

pub use crate::journal::clean as clean_audit_detail;
pub use crate::pull::http::onward;
pub use crate::pull::manifest::{Digest, Manifest, Settings, choose, parse};
pub use crate::pull::repository::url_of;
pub use crate::volumes::nfs::node::Exports;
pub use crate::volumes::nfs::rpc::converse;
