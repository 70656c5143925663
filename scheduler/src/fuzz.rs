//! This crate's parsers, for the fuzz targets.

use berth_model::{Pairs, SandboxId};

use crate::PageRequest;
use crate::builds::Word;
pub use crate::builds::archive::{Content, Entries, read as read_archive, write as write_archive};
pub use crate::mcp::lines::Events;
pub use crate::mcp::oauth::discovery::parameter as challenge_parameter;
pub use crate::mcp::rpc::Heard;
use crate::types::time_token;

pub fn expand(word: &Word, variables: &Pairs) -> Result<String, String> {
    word.expand(variables)
}

/// The token as a listing would have written it.
pub fn rewrite_page_token(token: &str) -> Option<String> {
    let page = PageRequest {
        limit: None,
        token: Some(token.to_owned()),
    };
    let (time, id) = page.after::<SandboxId>().ok()??;
    Some(time_token(time, id))
}
