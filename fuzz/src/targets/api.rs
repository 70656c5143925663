//! What the front ends read from callers, apart from JSON.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use berth_api::fuzz;
use berth_model::template::Reference;
use berth_model::volume::plain_path;
use berth_model::{Credential, JoinToken};
use berth_scheduler::fuzz::rewrite_page_token;
use http::header::HOST;
use sha2::{Digest, Sha256};

use crate::input::{self, block_on, in_one_piece, pieces, text, texts};

const SANDBOX_DOMAIN: &str = "sbx.test";

/// With a sandbox domain, a request reaches a sandbox only under that sandbox's own name.
pub fn routing(input: &[u8]) -> Option<()> {
    let request = input::request(input)?;
    if let Some((_, port, own_origin)) = fuzz::target(&request, None) {
        assert!(port != 0 && !own_origin);
    }
    let (sandbox, _, own_origin) = fuzz::target(&request, Some(SANDBOX_DOMAIN))?;
    assert!(own_origin);
    let asked = match request.uri().authority() {
        Some(authority) => authority.as_str(),
        None => request.headers()[HOST].to_str().expect("a name is ASCII"),
    };
    let name = asked.split(':').next()?.trim_end_matches('.');
    let own_name = format!("-{sandbox}.{SANDBOX_DOMAIN}");
    assert!(name.to_ascii_lowercase().ends_with(&own_name));
    Some(())
}

/// A path and a user that were signed for a read, and those of a request that shows the signature.
pub fn signed_url(input: &[u8]) -> Option<()> {
    let [path, user, other_path, other_user] = texts(input)?;
    // No account has such a name, and the server refuses it.
    (!user.contains(':')).then_some(())?;
    let digest = Sha256::digest(format!("{path}:read:{user}:token"));
    let signature = format!("v1_{}", STANDARD_NO_PAD.encode(digest));
    let holds = |signature: &str, request| fuzz::is_signed(signature, request, None, "token");
    let is_same = (path, user) == (other_path, other_user);
    assert_eq!(holds(&signature, [other_path, "read", other_user]), is_same);
    assert!(!holds(&signature, [other_path, "write", other_user]));
    assert!(!holds(other_user, [other_user, "read", user]));
    Some(())
}

/// Credentials, page tokens, templates' names and volumes' paths, each of which has one meaning.
pub fn tokens(input: &[u8]) -> Option<()> {
    let text = text(input)?;
    if let Some(credential) = Credential::parse(text) {
        assert!(text.ends_with(credential.hint()));
        assert_eq!(credential.reveal(), text);
    }
    if let Ok(token) = text.parse::<JoinToken>() {
        assert!(text.contains(&token.reveal()));
    }
    if let Some(token) = rewrite_page_token(text) {
        assert_eq!(rewrite_page_token(&token), Some(token));
    }
    if let Ok(Reference { team, name, tag }) = text.parse() {
        let team = team.map(|team| format!("{team}/")).unwrap_or_default();
        let tag = tag.map(|tag| format!(":{tag}")).unwrap_or_default();
        assert_eq!(format!("{team}{name}{tag}"), text.to_ascii_lowercase());
    }
    let path = plain_path(text).ok()?;
    assert!(path.starts_with('/') && !path.contains("//"));
    assert!(!path.split('/').any(|name| matches!(name, "." | "..")));
    Some(())
}

/// An upload gives the same files however it is cut.
pub fn multipart(input: &[u8]) -> Option<()> {
    let [whole, cut] = [in_one_piece(input), pieces(input)]
        .map(|pieces| block_on(fuzz::uploaded_files(pieces)).ok());
    assert_eq!(whole, cut);
    whole.filter(|files| !files.is_empty()).map(drop)
}

/// A `Range` header, and the size that the guest claims.
pub fn byte_range(input: &[u8]) -> Option<()> {
    let [header, size] = texts(input)?;
    let size = size.parse().ok()?;
    assert!(fuzz::byte_range(header, size)?.end <= size);
    Some(())
}

/// A guest's text is one cell of an export, and no formula, also where `;` parts the cells.
pub fn csv_cell(input: &[u8]) -> Option<()> {
    let cell = fuzz::csv_cell(text(input)?);
    assert!(cell.bytes().all(|byte| matches!(byte, b' '..=b'~')));
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .from_reader(cell.as_bytes());
    let rows: Vec<_> = reader.records().flatten().collect();
    assert_eq!((rows.len(), rows[0].len()), (1, 1));
    let is_formula = |part: &str| part.trim_start().starts_with(['=', '+', '-', '@']);
    assert!(!rows[0][0].split(';').any(is_formula));
    Some(())
}
