//! Posts a message, signed as the Standard Webhooks specification says.

use std::time::Duration;

use aws_lc_rs::hmac::{self, HMAC_SHA256};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::{Client, ClientBuilder, StatusCode, Url};

use crate::now;

pub(crate) const ANSWER_WAIT: Duration = Duration::from_secs(10);

pub(crate) fn client() -> ClientBuilder {
    Client::builder()
        .timeout(ANSWER_WAIT)
        .redirect(reqwest::redirect::Policy::none())
}

/// An error leaves the URL out, since such URLs often hold a token.
pub(crate) async fn post(
    client: &Client,
    url: &Url,
    key: &[u8],
    id: &str,
    body: &str,
) -> reqwest::Result<StatusCode> {
    let (key, timestamp) = (hmac::Key::new(HMAC_SHA256, key), now().timestamp());
    let signature = hmac::sign(&key, format!("{id}.{timestamp}.{body}").as_bytes());
    let signature = format!("v1,{}", BASE64_STANDARD.encode(signature));
    let request = client
        .post(url.clone())
        .header("content-type", "application/json")
        .header("webhook-id", id)
        .header("webhook-timestamp", timestamp)
        .header("webhook-signature", signature);
    let answer = request.body(body.to_owned()).send().await;
    Ok(answer.map_err(reqwest::Error::without_url)?.status())
}
