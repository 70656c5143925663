//! Debian's `docker-registry` on loopback, and small images to push to it.
//!
//! | Name | Way in |
//! |---|---|
//! | [`Registry::open`] | Plain HTTP, no login |
//! | [`WITH_PASSWORD`] | HTTPS and a password |
//! | [`WITH_TOKEN`] | A token from one other host, and then a redirect to another |

use std::fs;
use std::io::Read;
use std::net::{SocketAddr, TcpListener};
use std::process::Stdio;

use axum::Router;
use axum::response::{IntoResponse, Redirect, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::{HeaderMap, StatusCode, Uri, header};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::EntryType;
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::harness::eventually;

pub const WITH_PASSWORD: &str = "password.example.test";
pub const WITH_TOKEN: &str = "token.example.test:80";
pub const USER: &str = "ada";
pub const PASSWORD: &str = "open sesame";
const PASSWORD_HASH: &str = "$2b$04$j8NmUb15h1ywq7hPz5bd/OPTlRGshcPDXULLFm9Z35XvZJofUe25.";
const TOKEN_HOST: &str = "auth.example.test";
const STORAGE_HOST: &str = "storage.example.test:5000";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";

pub struct Registry {
    pub open: SocketAddr,
    /// The `[egress]` table that lets Berth reach it.
    pub egress: String,
    folder: TempDir,
    _servers: [Child; 2],
}

impl Registry {
    pub async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, text: String| {
            fs::write(folder.path().join(name), text).unwrap();
            folder.path().join(name)
        };
        let identity = rcgen::generate_simple_self_signed([WITH_PASSWORD.into()]).unwrap();
        let certificate = write("certificate", identity.cert.pem());
        let key = write("key", identity.signing_key.serialize_pem());
        let passwords = write("passwords", format!("{USER}:{PASSWORD_HASH}\n"));
        let guarded = json!({
            "http": { "tls": { "certificate": certificate, "key": key } },
            "auth": { "htpasswd": { "realm": "test", "path": passwords } },
        });
        let (open, open_server) = serve(&folder, json!({})).await;
        let (secure, secure_server) = serve(&folder, guarded).await;

        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let front = listener.local_addr().unwrap();
        tokio::spawn(axum::serve(listener, Router::new().fallback(token_front)).into_future());
        let egress = format!(
            "[egress]\nprivate_ranges_allowed = ['127.0.0.1/32']\nextra_roots = [{certificate:?}]\n\
             [egress.hosts]\n'{WITH_PASSWORD}:443' = '{secure}'\n'{WITH_TOKEN}' = '{front}'\n\
             '{TOKEN_HOST}:80' = '{front}'\n'{STORAGE_HOST}' = '{open}'\n"
        );
        Self {
            open,
            egress,
            folder,
            _servers: [open_server, secure_server],
        }
    }

    /// Tags it `latest`, and gives its entry for an index.
    pub async fn push(&self, name: &str, config: Value, layers: &[Vec<u8>]) -> Value {
        let mut descriptors = Vec::new();
        for layer in layers {
            let kind = "application/vnd.oci.image.layer.v1.tar";
            descriptors.push(self.push_blob(name, kind, layer).await);
        }
        let (kind, text) = (
            "application/vnd.oci.image.config.v1+json",
            config.to_string(),
        );
        let manifest = json!({
            "config": self.push_blob(name, kind, text.as_bytes()).await,
            "layers": descriptors,
        });
        let mut entry = self.push_manifest(name, MANIFEST, manifest).await;
        entry["platform"] = json!({ "os": config["os"], "architecture": config["architecture"] });
        entry
    }

    pub async fn push_index(&self, name: &str, entries: &[Value]) {
        let index = json!({ "manifests": entries });
        self.push_manifest(name, INDEX, index).await;
    }

    /// Changes a stored blob and leaves its size.
    pub fn replace_blob(&self, blob: &[u8], replacement: &[u8]) {
        let hash = hex::encode(Sha256::digest(blob));
        let path = format!("docker/registry/v2/blobs/sha256/{}/{hash}/data", &hash[..2]);
        fs::write(self.folder.path().join(path), replacement).unwrap();
    }

    async fn push_manifest(&self, name: &str, kind: &str, mut manifest: Value) -> Value {
        manifest["schemaVersion"] = 2.into();
        manifest["mediaType"] = kind.into();
        let url = format!("http://{}/v2/{name}/manifests/latest", self.open);
        let put = client().put(url).header(header::CONTENT_TYPE, kind);
        succeed(put.body(manifest.to_string())).await;
        descriptor(kind, manifest.to_string().as_bytes())
    }

    async fn push_blob(&self, name: &str, kind: &str, blob: &[u8]) -> Value {
        let url = format!("http://{}/v2/{name}/blobs/uploads/", self.open);
        let begun = succeed(client().post(url)).await;
        let descriptor = descriptor(kind, blob);
        let put = client().put(begun.headers()[header::LOCATION].to_str().unwrap());
        let put = put.query(&[("digest", &descriptor["digest"])]);
        succeed(put.body(blob.to_vec())).await;
        descriptor
    }
}

async fn serve(storage: &TempDir, mut config: Value) -> (SocketAddr, Child) {
    let address = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    config["version"] = "0.1".into();
    config["http"]["addr"] = address.to_string().into();
    config["storage"] = json!({ "filesystem": { "rootdirectory": storage.path() } });
    let file = storage.path().join(format!("{}.yml", address.port()));
    fs::write(&file, config.to_string()).unwrap();
    let mut command = Command::new("docker-registry");
    command.arg("serve").arg(file).kill_on_drop(true);
    let server = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    let server = server.expect("run infra/setup.sh --tests");
    let listens = async || tokio::net::TcpStream::connect(address).await.ok();
    eventually("the registry", listens).await;
    (address, server)
}

/// Works as the public registries do.
async fn token_front(uri: Uri, headers: HeaderMap) -> Response {
    let login = format!("Basic {}", STANDARD.encode(format!("{USER}:{PASSWORD}")));
    let sent = |credential: &str| {
        headers
            .get(header::AUTHORIZATION)
            .is_some_and(|sent| sent == credential)
    };
    let asks_for_token = uri.query().is_some_and(|query| {
        query.starts_with("service=test&scope=repository%3A") && query.ends_with("%3Apull")
    });
    if asks_for_token && sent(&login) {
        return r#"{"token": "granted"}"#.into_response();
    }
    if sent("Bearer granted") {
        return Redirect::temporary(&format!("http://{STORAGE_HOST}{uri}")).into_response();
    }
    let challenge = format!(r#"Bearer realm="http://{TOKEN_HOST}/token",service="test""#);
    (
        StatusCode::UNAUTHORIZED,
        [(header::WWW_AUTHENTICATE, challenge)],
    )
        .into_response()
}

pub fn client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

pub async fn succeed(request: reqwest::RequestBuilder) -> reqwest::Response {
    request.send().await.unwrap().error_for_status().unwrap()
}

fn descriptor(kind: &str, content: &[u8]) -> Value {
    let digest = format!("sha256:{}", hex::encode(Sha256::digest(content)));
    json!({ "mediaType": kind, "digest": digest, "size": content.len() })
}

pub fn config(architecture: &str, settings: Value) -> Value {
    json!({ "os": "linux", "architecture": architecture, "config": settings })
}

pub struct Layer(tar::Builder<Vec<u8>>);

impl Layer {
    pub fn new() -> Self {
        Self(tar::Builder::new(Vec::new()))
    }

    /// A shell and some tools, with no bash and no accounts.
    pub fn busybox() -> Self {
        let layer = Self::new().file("bin/busybox", 0, &fs::read("/bin/busybox").unwrap());
        let tools = "sh cat chmod chown mkdir id ls stat test head ln rm";
        tools.split(' ').fold(layer, |layer, tool| {
            layer.link(EntryType::Symlink, &format!("bin/{tool}"), "busybox")
        })
    }

    pub fn file(self, path: &str, owner: u64, content: &[u8]) -> Self {
        self.add(header_for(path, EntryType::Regular, owner), content)
    }

    pub fn link(self, kind: EntryType, path: &str, target: &str) -> Self {
        let mut header = header_for(path, kind, 0);
        header.set_link_name(target).unwrap();
        self.add(header, &[])
    }

    fn add(mut self, mut header: tar::Header, content: &[u8]) -> Self {
        header.set_size(content.len() as u64);
        header.set_cksum();
        self.0.append(&header, content).unwrap();
        self
    }

    pub fn plain(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }

    pub fn gzip(self) -> Vec<u8> {
        let (plain, mut packed) = (self.plain(), Vec::new());
        let mut encoder = flate2::read::GzEncoder::new(&plain[..], flate2::Compression::fast());
        encoder.read_to_end(&mut packed).unwrap();
        packed
    }

    pub fn zstd(self) -> Vec<u8> {
        zstd::encode_all(&self.plain()[..], 1).unwrap()
    }
}

fn header_for(path: &str, kind: EntryType, owner: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    // The library would refuse to write a name with `..` in it.
    header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
    header.set_entry_type(kind);
    header.set_mode(0o755);
    header.set_uid(owner);
    header.set_gid(owner);
    header
}
