//! Getting a person's token, by a link or through the identity provider, and ending it.

use chrono::{DateTime, Utc};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::{Client, Error, Result};

/// Signs a person in, once: to the console, or with [`Login::by_link`].
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SignInLink {
    /// Whoever has it can be that person.
    pub url: String,
    /// When it stops working.
    pub expires_at: DateTime<Utc>,
}

/// A person's token, and the server that it is for.
#[derive(Clone)]
#[non_exhaustive]
pub struct Login {
    /// For [`Client::new`].
    pub url: String,
    /// For [`Client::new`].
    pub token: String,
}

/// A sign-in through the identity provider, which a person completes in a browser.
pub struct BrowserLogin {
    server: Client,
    public_url: String,
    /// Only this process knows it, so the code is useless to whoever else sees it.
    verifier: String,
}

#[derive(Deserialize)]
struct Methods {
    oidc: bool,
    public_url: String,
}

#[derive(Deserialize)]
struct Issued {
    token: String,
}

impl Login {
    /// Uses up a [`SignInLink`].
    pub async fn by_link(link: &str) -> Result<Self> {
        let (url, code) = link.trim().split_once("/sign-in#").ok_or_else(|| {
            Error::Invalid("that is not a sign-in link; `berth console` makes one".into())
        })?;
        Self::exchange(&Client::new(url, "")?, code, None).await
    }

    async fn exchange(server: &Client, code: &str, verifier: Option<&str>) -> Result<Self> {
        let call = server.call(Method::POST, &["tokens"])?;
        let call = call.json_body(&json!({ "code": code, "verifier": verifier }));
        let Issued { token } = call.json().await?;
        let url = server.url();
        Ok(Self { url, token })
    }
}

impl BrowserLogin {
    /// Fails if the server at `url` has no identity provider.
    pub async fn begin(url: &str) -> Result<Self> {
        let server = Client::new(url, "")?;
        let methods: Methods = server.call(Method::GET, &["sign-in"])?.json().await?;
        if !methods.oidc {
            return Err(Error::Invalid(format!(
                "{} has no identity provider; ask an operator for a sign-in link, which \
                 `berth console --person NAME` makes",
                server.url()
            )));
        }
        Ok(Self {
            server,
            // A browser is started with this, so it must be an origin and nothing else.
            public_url: Client::new(&methods.public_url, "")?.url(),
            verifier: hex::encode(rand::random::<[u8; 32]>()),
        })
    }

    /// Where the person starts. They end at `http://127.0.0.1:PORT/?code=CODE`, or without a port
    /// on a page that shows the code.
    pub fn url(&self, port: Option<u16>) -> String {
        let challenge = hex::encode(Sha256::digest(&self.verifier));
        let port = port.map(|port| format!("&port={port}")).unwrap_or_default();
        let origin = &self.public_url;
        format!("{origin}/berth/v1/oidc/start?challenge={challenge}{port}")
    }

    /// Uses up the code.
    pub async fn finish(&self, code: &str) -> Result<Login> {
        Login::exchange(&self.server, code, Some(&self.verifier)).await
    }
}

impl Client {
    /// A link for the caller, or as an operator for `person`.
    pub async fn sign_in_link(&self, person: Option<&str>) -> Result<SignInLink> {
        let call = self.call(Method::POST, &["sign-in-links"])?;
        call.json_body(&json!({ "person": person })).json().await
    }

    /// Ends this client's token, which must be a person's.
    pub async fn sign_out(&self) -> Result<()> {
        self.call(Method::DELETE, &["session"])?.done().await
    }

    /// Ends all of a person's tokens, sessions and links. Only an operator may.
    pub async fn sign_out_everywhere(&self, person: &str) -> Result<()> {
        let call = self.call(Method::POST, &["people", person, "sign-out"])?;
        call.done().await
    }
}
