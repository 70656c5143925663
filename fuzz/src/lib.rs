//! Fuzz targets for the parsers of guests' and tenants' bytes.
//!
//! A target panics when a property fails. It gives `None` when the parser refused the input before
//! any property was tried, so that the replay can tell that the seeds still reach them.

mod archives;
mod input;
mod jail;
mod targets;

use targets::{api, builds, client, gateway, guest, images, mcp, nfs, policy};

pub type Target = fn(&[u8]) -> Option<()>;

/// Each has its seeds, and the inputs that once made it fail, in `seeds/NAME`.
pub const TARGETS: &[(&str, Target)] = &[
    ("agent-file", client::agent_file),
    ("audit-detail", guest::audit_detail),
    ("build-context", builds::context),
    ("byte-range", api::byte_range),
    ("change-paths", guest::change_paths),
    ("changes", guest::changes),
    ("command", policy::command),
    ("copy-out", client::copy_out),
    ("credential-scan", client::credential_scan),
    ("csv-cell", api::csv_cell),
    ("dns", gateway::dns),
    ("dockerfile", builds::dockerfile),
    ("dotenv", client::dotenv),
    ("guest-frames", guest::frames),
    ("host-pattern", policy::host_pattern),
    ("injection", gateway::injection),
    ("layers", images::layers),
    ("mask", gateway::mask),
    ("mcp-challenge", mcp::challenge),
    ("mcp-events", mcp::events),
    ("mcp-tool-rule", mcp::tool_rule),
    ("multipart", api::multipart),
    ("network-request", policy::network_request),
    ("nfs-calls", nfs::calls),
    ("nfs-records", nfs::records),
    ("opening", gateway::opening),
    ("path-rule", policy::path_rule),
    ("policy-file", policy::file),
    ("proxy-reply", gateway::proxy_reply),
    ("registry", images::registry),
    ("request-head", gateway::request_head),
    ("routing", api::routing),
    ("signed-url", api::signed_url),
    ("snapshot-manifest", images::snapshot_manifest),
    ("tokens", api::tokens),
];
