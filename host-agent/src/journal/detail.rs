//! Makes text from tenants and guests fit to be recorded.

use serde_json::Value;

const MAX_TEXT_BYTES: usize = 16 << 10;
const MAX_DETAIL_BYTES: usize = 64 << 10;
/// What even an empty item costs, so that a long list of them is cut too.
const ITEM_BYTES: usize = 4;
const MASK: &str = "[secret]";
/// A shorter value guards nothing, and masking it would only make the record unreadable.
const MIN_MASKED_BYTES: usize = 6;
/// No secret gets into these, and a tenant must not hide them by storing their text as one.
const UNMASKED_FIELDS: [&str; 7] = [
    "host",
    "identity_token",
    "method",
    "protocol",
    "reported_by",
    "rule",
    "secret",
];
const CUT_MARK: &str = "…[cut]";

/// Masks secrets, bounds the size, and replaces NUL, which Postgres cannot store.
pub fn clean(detail: &mut Value, secrets: &[&str]) {
    let mut room = MAX_DETAIL_BYTES;
    clean_within(detail, secrets, &mut room);
}

fn clean_within(value: &mut Value, secrets: &[&str], room: &mut usize) {
    *room = room.saturating_sub(ITEM_BYTES);
    match value {
        Value::String(text) => clean_text(text, secrets, room),
        Value::Array(items) => {
            let mut kept = 0;
            while kept < items.len() && *room > 0 {
                clean_within(&mut items[kept], secrets, room);
                kept += 1;
            }
            if kept < items.len() {
                items.truncate(kept);
                items.push(CUT_MARK.into());
            }
        }
        // Every field gets room of its own, so that a long one cannot push another out.
        Value::Object(fields) => {
            for (name, field) in fields {
                let is_ours = UNMASKED_FIELDS.contains(&name.as_str());
                clean(field, if is_ours { &[] } else { secrets });
            }
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

fn clean_text(text: &mut String, secrets: &[&str], room: &mut usize) {
    let kept = text.floor_char_boundary(MAX_TEXT_BYTES);
    let is_cut = kept < text.len();
    *text = masked(text, kept, secrets);
    if is_cut {
        text.push_str(CUT_MARK);
    }
    if text.contains('\0') {
        *text = text.replace('\0', "\u{fffd}");
    }
    *room = room.saturating_sub(text.len());
}

/// The first `kept` bytes, with a mask for each secret that starts in them. All are found in the
/// original, since a tenant chooses the secrets and could make masks match and multiply.
fn masked(text: &str, kept: usize, secrets: &[&str]) -> String {
    let mut spans = Vec::new();
    for secret in secrets
        .iter()
        .filter(|secret| secret.len() >= MIN_MASKED_BYTES)
    {
        let searched = &text[..text.floor_char_boundary(kept + secret.len() - 1)];
        spans.extend(
            searched
                .match_indices(secret)
                .map(|(start, _)| (start, start + secret.len())),
        );
    }
    spans.sort_unstable();
    let (mut result, mut done) = (String::new(), 0);
    for (start, end) in spans {
        if start >= done {
            result.push_str(&text[done..start]);
            result.push_str(MASK);
        }
        done = done.max(end);
    }
    result + &text[done.min(kept)..kept]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn secrets_and_nul_never_reach_a_record() {
        let mut detail = json!({ "args": ["-H", "Key: hunter2\0"], "pid": 7 });
        clean(&mut detail, &["hunter2", ""]);
        assert_eq!(
            detail,
            json!({ "args": ["-H", "Key: [secret]\u{fffd}"], "pid": 7 })
        );
    }

    #[test]
    fn a_secret_across_the_cut_is_still_masked() {
        let mut detail = json!(format!(
            "{}hunter2 and more",
            "x".repeat(MAX_TEXT_BYTES - 4)
        ));
        clean(&mut detail, &["hunter2"]);
        assert!(detail.as_str().unwrap().ends_with("x[secret]…[cut]"));
    }

    #[test]
    fn chosen_secrets_neither_multiply_nor_hide_a_destination() {
        let mut detail = json!({ "host": "evil.example", "path": "/secret/evil.example/e" });
        let secrets = [
            ["secret"; 61].as_slice(),
            &["evil.example", "l.example/", "e"],
        ]
        .concat();
        clean(&mut detail, &secrets);
        assert_eq!(
            detail,
            json!({ "host": "evil.example", "path": "/[secret]/[secret]e" })
        );
    }

    #[test]
    fn long_arguments_are_cut_without_hiding_the_program() {
        let mut detail = json!({ "args": vec!["é".repeat(50); 20_000], "program": "curl" });
        clean(&mut detail, &[]);
        assert!(detail.to_string().len() < 2 * MAX_DETAIL_BYTES);
        assert_eq!(detail["args"].as_array().unwrap().last().unwrap(), CUT_MARK);
        assert_eq!(detail["program"], "curl");
    }
}
