//! What the gateway reads from guests, and from the servers and proxies that tenants name.

use std::io::Cursor;
use std::sync::LazyLock;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use berth_gateway::fuzz::{self, Detached, Masker};
use berth_gateway::{Intermediate, Secret};
use berth_model::policy::{AddressGuard, Endpoint, Host, SandboxPolicy, TeamPolicy};
use hickory_proto::op::Message;
use http::header::{AUTHORIZATION, CONNECTION, CONTENT_LENGTH, HOST, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderMap, HeaderValue};
use rcgen::{CertificateParams, KeyPair};
use tokio::io::AsyncReadExt;

use crate::input::{self, block_on, holds, in_one_piece, parts, pieces, reader, text};

const SECRET: &str = "the-real-value";
const PLACEHOLDER: &str = "@p@";

static GATEWAY: LazyLock<Detached> = LazyLock::new(|| {
    let key = KeyPair::generate().expect("make a key");
    let certificate = CertificateParams::default().self_signed(&key);
    let intermediate = Intermediate {
        certificate: certificate.expect("make a certificate").der().to_vec(),
        key: key.serialize_der(),
        issued_unix_seconds: 0,
    };
    block_on(async { Detached::new(intermediate) }).expect("set the gateway up")
});

/// A connection's first bytes mean the same however they are cut, and none is lost.
pub fn opening(input: &[u8]) -> Option<()> {
    let [whole, cut] = [in_one_piece(input), pieces(input)].map(|pieces| {
        let (mut guest, mut seen) = (reader(pieces), Vec::new());
        let opening = block_on(fuzz::sniff(&mut guest, &mut seen, Duration::from_secs(600)));
        assert!(input.starts_with(&seen));
        opening.expect("memory can be read")
    });
    assert_eq!(whole, cut);
    (whole != fuzz::Opening::Other).then_some(())
}

/// An answer can be sent, is for its query, and gives no address but a stand-in.
pub fn dns(input: &[u8]) -> Option<()> {
    static POLICY: LazyLock<SandboxPolicy> = LazyLock::new(|| {
        let request = r#"{"allowOut": ["*.test"], "egressProxy": {"address": "p.test:1080"}}"#;
        let request = serde_json::from_str(request).expect("a valid request");
        TeamPolicy::default().for_sandbox(&request, &[])
    });
    let response = block_on(GATEWAY.answer_dns(POLICY.clone(), input))?;
    let sent = response.to_vec().expect("the answer can be written");
    let received = Message::from_vec(&sent).expect("the answer can be read");
    assert_eq!(sent[..2], input[..2]);
    for record in &received.answers {
        let address = record.data.ip_addr().expect("only addresses are given");
        assert!(AddressGuard::default().check(address).is_err());
    }
    (!received.answers.is_empty()).then_some(())
}

/// A server sees the host that was decided on, and no framing or upgrade that the gateway does not.
pub fn request_head(input: &[u8]) -> Option<()> {
    let (mut head, ()) = input::request(input)?.into_parts();
    let methods = fuzz::methods(&head).ok()?;
    assert!(methods.contains(&head.method.to_string()));
    let stated = fuzz::stated_host(&head, 443).ok()?;
    let upgrade = fuzz::allowed_upgrade(&head.headers, true);
    fuzz::prepare_request(&mut head.headers, false, upgrade.as_ref());

    let headers = &head.headers;
    for value in headers.get_all(HOST) {
        let value = value.to_str().expect("an accepted host is ASCII");
        let url = url::Url::parse(&format!("https://{value}/"));
        if let Some(name) = url.ok().as_ref().and_then(url::Url::host_str) {
            assert_eq!(name.parse::<Host>().ok(), stated);
        }
    }
    assert!(!(headers.contains_key(CONTENT_LENGTH) && headers.contains_key(TRANSFER_ENCODING)));
    assert_eq!(headers.contains_key(CONNECTION), upgrade.is_some());
    let is_websocket = |to: &HeaderValue| to.as_bytes().eq_ignore_ascii_case(b"websocket");
    assert!(headers.get_all(UPGRADE).iter().all(is_websocket));
    Some(())
}

/// Headers. A secret goes only over TLS to its own host, and an echo of it is masked.
pub fn injection(input: &[u8]) -> Option<()> {
    let written = input::headers(text(input)?).filter(|headers| !reveals_secret(headers))?;
    let inject = |endpoint: &str, over_tls| {
        let secret = Secret {
            name: "key".into(),
            value: SECRET.into(),
            placeholder: PLACEHOLDER.into(),
            hosts: vec!["a.test".into()],
            expires_unix_ms: 0,
        };
        let (endpoint, mut headers): (Endpoint, _) = (endpoint.parse().ok()?, written.clone());
        let masker = block_on(GATEWAY.inject(vec![secret], &endpoint, over_tls, &mut headers))?;
        Some((headers, masker))
    };
    assert_eq!(inject("b.test:443", true)?.0, written);
    assert_eq!(inject("a.test:80", false)?.0, written);

    let (mut sent, masker) = inject("a.test:443", true)?;
    assert_eq!(sent.get(HOST), written.get(HOST));
    let was_filled = reveals_secret(&sent);
    masker.headers(&mut sent);
    assert!(!reveals_secret(&sent));
    was_filled.then_some(())
}

fn reveals_secret(headers: &HeaderMap) -> bool {
    let login = |value: &HeaderValue| {
        let (_scheme, encoded) = value.to_str().ok()?.split_once(' ')?;
        STANDARD.decode(encoded.trim()).ok()
    };
    let logins = headers.get_all(AUTHORIZATION).iter().filter_map(login);
    let plain = headers.values().map(|value| value.as_bytes().to_vec());
    let mut values = plain.chain(logins);
    values.any(|value| holds(&value, SECRET.as_bytes()))
}

/// A response, and then secrets. It keeps its length, and none of them gets through.
pub fn mask(input: &[u8]) -> Option<()> {
    let parts = parts(input);
    let (response, secrets) = parts.split_first()?;
    let is_masked = |secret: &&&[u8]| secret.len() >= 6 && !secret.contains(&b'*');
    let secrets = Vec::from_iter(secrets.iter().filter(is_masked));
    let mut masker = Masker::default();
    secrets.iter().for_each(|secret| masker.add(secret));

    let mut sent = Vec::new();
    for piece in pieces(response) {
        sent.extend(masker.feed(piece));
    }
    sent.extend(masker.finish());
    assert_eq!(sent.len(), response.len());
    assert!(!secrets.iter().any(|secret| holds(&sent, secret)));
    let had_secret = secrets.iter().any(|secret| holds(response, secret));
    let is_sound = |(sent, byte): (&u8, &u8)| sent == byte || had_secret && *sent == b'*';
    assert!(sent.iter().zip(*response).all(is_sound));
    had_secret.then_some(())
}

/// A proxy's reply ends in the same place whatever the tunnel then carries.
pub fn proxy_reply(input: &[u8]) -> Option<()> {
    let target: Endpoint = "a.test:443".parse().ok()?;
    let by_socks = input.first() == Some(&5);
    let carried = |reply: Vec<u8>| {
        block_on(async {
            let proxy = tokio::io::join(Cursor::new(reply), tokio::io::sink());
            let mut tunnel = fuzz::tunnel(proxy, by_socks, &target).await.ok()?;
            let mut rest = Vec::new();
            tunnel.read_to_end(&mut rest).await.ok()?;
            Some(rest)
        })
    };
    let rest = carried(input.to_vec())?;
    let reply = input.strip_suffix(&rest[..]).expect("no byte is made up");
    assert_eq!(carried([reply, b"next"].concat()), Some(b"next".to_vec()));
    Some(())
}
