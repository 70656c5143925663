//! One repository of a container registry: logging in, manifests, and blobs that are verified.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use berth_gateway::Outbound;
use berth_model::limits::quoted;
use berth_model::policy::Host;
use berth_proto::host::ImageSource;
use bytes::Bytes;
use http::StatusCode;
use http::header::{self, HeaderMap, HeaderValue};
use http_auth::ChallengeRef;
use oci_client::Reference;
use oci_client::manifest::{self as oci, OciManifest};
use reqwest::Response;
use serde::Deserialize;
use sha2::{Digest as _, Sha256};
use url::Url;

use super::PullError;
use super::http::{body, cut_short, get, onward};
use super::manifest::{self, Digest, Manifest, Part, Settings};

const MAX_DOCUMENT_BYTES: usize = 4 << 20;
const MAX_NESTED_INDEXES: usize = 2;
const MANIFEST_TYPES: [&str; 4] = [
    oci::OCI_IMAGE_INDEX_MEDIA_TYPE,
    oci::OCI_IMAGE_MEDIA_TYPE,
    oci::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    oci::IMAGE_MANIFEST_MEDIA_TYPE,
];

pub struct Repository<'a> {
    outbound: &'a Outbound,
    reference: Reference,
    /// Ends in `/v2/NAME/`.
    url: Url,
    login: Option<HeaderValue>,
    authorization: Option<HeaderValue>,
}

impl<'a> Repository<'a> {
    pub fn open(outbound: &'a Outbound, source: ImageSource) -> Result<Self, PullError> {
        let unreadable = || PullError::Image("that is not the name of a container image".into());
        let reference: Reference = source.reference.parse().map_err(|_| unreadable())?;
        let login = STANDARD.encode(format!("{}:{}", source.username, source.password));
        Ok(Self {
            outbound,
            url: url_of(&reference).ok_or_else(unreadable)?,
            reference,
            login: credential("Basic", &login).filter(|_| !source.username.is_empty()),
            authorization: None,
        })
    }

    /// The name under which this manifest will not change.
    pub fn pinned(&self, manifest: &Manifest) -> String {
        let digest = manifest.digest.as_str().to_owned();
        self.reference.clone_with_digest(digest).whole()
    }

    pub async fn manifest(&mut self) -> Result<Manifest, PullError> {
        let tag = self.reference.tag().unwrap_or("latest").to_owned();
        let mut wanted = self.reference.digest().map(Digest::parse).transpose()?;
        for _ in 0..=MAX_NESTED_INDEXES {
            let name = wanted.as_ref().map_or(tag.as_str(), Digest::as_str);
            let response = self.request(&format!("manifests/{name}")).await?;
            let json = body(response, MAX_DOCUMENT_BYTES).await?;
            let digest = Digest::of_bytes(&json);
            wanted.map_or(Ok(()), |wanted| wanted.verify(&digest))?;
            match manifest::parse("manifest", &json)? {
                OciManifest::Image(image) => return Manifest::new(digest, &image),
                OciManifest::ImageIndex(index) => wanted = Some(manifest::choose(&index)?),
            }
        }
        Err(PullError::Image("its indexes lead to no image".into()))
    }

    pub async fn settings(&mut self, manifest: &Manifest) -> Result<Settings, PullError> {
        let response = self.blob(&manifest.config).await?.response;
        let json = body(response, MAX_DOCUMENT_BYTES).await?;
        manifest.config.digest.verify(&Digest::of_bytes(&json))?;
        Settings::parse(&json)
    }

    pub async fn blob(&mut self, part: &Part) -> Result<Blob, PullError> {
        let path = format!("blobs/{}", part.digest.as_str());
        Ok(Blob {
            response: self.request(&path).await?,
            digest: part.digest.clone(),
            bytes_left: part.bytes,
            hasher: Sha256::new(),
        })
    }

    /// Logs in when it is asked to, which may be again once a token has expired.
    async fn request(&mut self, path: &str) -> Result<Response, PullError> {
        let url = onward(&self.url, path)?;
        let (mut response, from_registry) = get(self.outbound, &url, self.headers()).await?;
        if response.status() == StatusCode::UNAUTHORIZED && from_registry {
            self.authorization = self.answer_challenge(response.headers()).await?;
            (response, _) = get(self.outbound, &url, self.headers()).await?;
        }
        self.successful(response)
    }

    fn headers(&self) -> HeaderMap {
        let accepted = MANIFEST_TYPES.map(|kind| (header::ACCEPT, HeaderValue::from_static(kind)));
        let mut headers = HeaderMap::from_iter(accepted);
        headers.extend(authorized_by(&self.authorization));
        headers
    }

    async fn answer_challenge(
        &self,
        headers: &HeaderMap,
    ) -> Result<Option<HeaderValue>, PullError> {
        let texts = headers.get_all(header::WWW_AUTHENTICATE).iter();
        let bearer = texts
            .filter_map(|text| http_auth::parse_challenges(text.to_str().ok()?).ok())
            .flatten()
            .find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"));
        match bearer {
            Some(challenge) => self.token(&challenge).await,
            None => Ok(self.login.clone()),
        }
    }

    async fn token(&self, challenge: &ChallengeRef<'_>) -> Result<Option<HeaderValue>, PullError> {
        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }
        let parameter = |wanted: &str| {
            let mut parameters = challenge.params.iter();
            let found = parameters.find(|(name, _)| name.eq_ignore_ascii_case(wanted));
            found.map(|(_, value)| value.to_unescaped())
        };
        let mut realm = onward(&self.url, &parameter("realm").unwrap_or_default())?;
        let scope = format!("repository:{}:pull", self.reference.repository());
        let service = parameter("service").map(|service| ("service", service));
        (realm.query_pairs_mut().extend_pairs(service)).append_pair("scope", &scope);
        let (response, _) = get(self.outbound, &realm, authorized_by(&self.login)).await?;
        let json = body(self.successful(response)?, MAX_DOCUMENT_BYTES).await?;
        let grant: Grant = manifest::parse("token", &json)?;
        let token = grant.token.or(grant.access_token);
        Ok(token.and_then(|token| credential("Bearer", &token)))
    }

    fn successful(&self, response: Response) -> Result<Response, PullError> {
        let (status, registry) = (response.status(), quoted(self.reference.registry()));
        let cause = match status {
            _ if status.is_success() => return Ok(response),
            StatusCode::NOT_FOUND => "has no such image",
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => match self.login {
                Some(_) => "refuses the login, or has no such image",
                None => "needs a login, or has no such image",
            },
            StatusCode::TOO_MANY_REQUESTS => "limits pulls; log in, or try again later",
            _ => "failed",
        };
        let message = format!("the registry {registry} {cause} ({status})");
        Err(PullError::Registry(message))
    }
}

/// What it gives counts only once it has ended without an error.
pub struct Blob {
    response: Response,
    digest: Digest,
    bytes_left: u64,
    hasher: Sha256,
}

impl Blob {
    pub async fn next(&mut self) -> Result<Option<Bytes>, PullError> {
        let part = self.response.chunk().await.map_err(cut_short)?;
        let left = match &part {
            Some(part) => self.bytes_left.checked_sub(part.len() as u64),
            None => Some(0).filter(|_| self.bytes_left == 0),
        };
        self.bytes_left = left.ok_or_else(|| {
            let digest = self.digest.as_str();
            PullError::Registry(format!(
                "what the registry sent for {digest} has another size"
            ))
        })?;
        match &part {
            Some(part) => self.hasher.update(part),
            None => self.digest.verify(&Digest::of(self.hasher.clone()))?,
        }
        Ok(part)
    }
}

/// Plain HTTP is for loopback, as with Docker, and for a name that spells out port 80.
pub fn url_of(reference: &Reference) -> Option<Url> {
    let (registry, name) = (reference.resolve_registry(), reference.repository());
    let secure = Url::parse(&format!("https://{registry}/v2/{name}/")).ok()?;
    let is_local = match secure.host_str()?.parse().ok()? {
        Host::Name(name) => name == "localhost",
        Host::Address(address) => address.is_loopback(),
    };
    match is_local || secure.port() == Some(80) {
        true => Url::parse(&format!("http://{registry}/v2/{name}/")).ok(),
        false => Some(secure),
    }
}

fn credential(scheme: &str, secret: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("{scheme} {secret}")).ok()?;
    value.set_sensitive(true);
    Some(value)
}

fn authorized_by(credential: &Option<HeaderValue>) -> HeaderMap {
    let pair = credential
        .clone()
        .map(|value| (header::AUTHORIZATION, value));
    HeaderMap::from_iter(pair)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_lead_where_they_lead_docker() {
        for (name, url) in [
            ("python:3.12", "https://index.docker.io/v2/library/python/"),
            ("ghcr.io/acme/app", "https://ghcr.io/v2/acme/app/"),
            ("images.test:5000/a", "https://images.test:5000/v2/a/"),
            ("images.test:80/a", "http://images.test/v2/a/"),
            ("localhost:5000/a", "http://localhost:5000/v2/a/"),
        ] {
            assert_eq!(url_of(&name.parse().unwrap()).unwrap().as_str(), url);
        }
    }
}
