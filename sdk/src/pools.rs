//! Pools of sandboxes that are restored ahead of demand.

use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::client::Page;
use crate::{Client, Result};

/// One template's pool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pool {
    /// The template's name.
    pub template: String,
    /// How many sandboxes wait to be claimed.
    pub ready: u32,
    /// How many should.
    pub target: u32,
}

impl Client {
    /// Every template's pool.
    pub async fn pools(&self) -> Result<Vec<Pool>> {
        let call = self.call(Method::GET, &["pools"])?;
        call.json().await.map(|page: Page<_>| page.items)
    }

    /// Sets how many sandboxes of a template are kept ready. Only an administrator may.
    pub async fn set_pool(&self, template: &str, target: u32) -> Result<Pool> {
        let call = self.call(Method::PUT, &["pools", template])?;
        call.json_body(&json!({ "target": target })).json().await
    }
}
