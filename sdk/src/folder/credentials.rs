//! Decides, without I/O, what of a file may enter a sandbox. The same rules hold for the working
//! tree and for every version in the history.

use std::sync::LazyLock;

use regex::bytes::Regex;

/// Larger files are judged by their names alone.
pub(super) const MAX_SCANNED_BYTES: u64 = 16 << 20;
const MARKER: &[u8] = b"berth-withheld";
const MIN_PASSWORD_BYTES: usize = 8;

/// Why, and the names. One that ends in `/` is a folder, and `*` stands for a start or an end.
const NAMES: [(&str, &str); 4] = [
    (
        "environment file",
        ".env .env.* .env-* .env_* *.env .envrc .envrc.* .dev.vars .flaskenv .env/ .envs/",
    ),
    (
        "key",
        "id_rsa* id_dsa* id_ecdsa* id_ed25519* *_rsa *_ed25519 *.key *.p8 *.p12 *.pfx *.jks \
         *.keystore *.ppk *.kdbx *.keytab .ssh/ .gnupg/",
    ),
    (
        "credentials file",
        ".netrc _netrc .git-credentials .gitcookies .pypirc .pgpass .my.cnf .htpasswd .s3cfg .boto \
         .vault-token .dockercfg .terraformrc kubeconfig *.kubeconfig credentials .credentials* \
         credentials.json credentials.toml credentials.yml credentials.yaml credentials.ini \
         secrets.json secrets.toml secrets.yml secrets.yaml .secrets .secrets/ client_secret*.json \
         service-account*.json service_account*.json *.tfstate *.tfstate.backup .aws/ .azure/ \
         .kube/",
    ),
    ("another tool's history", ".hg/ .svn/ .jj/ *.bundle"),
];
/// What is meant to be shared, whatever the rest of its name says.
const SHARED_ENDS: [&str; 6] = [
    ".example",
    ".sample",
    ".template",
    ".dist",
    ".defaults",
    ".pub",
];
/// Tools' settings, in which any password or token is one.
const SETTINGS: &str = ".npmrc .yarnrc .yarnrc.yml bunfig.toml .gitmodules .gitconfig .lfsconfig \
                        pip.conf pip.ini .condarc .gemrc gradle.properties";

/// In each pattern, the one group is the secret.
const ANYWHERE: &[&str] = &[
    r#"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:\\[rn]|\s)*([\w+/=\s\\:,."'-]+?)(?:\\[rn]|\s)*-----END"#,
    r"\b(gh[pousr]_\w{20,})",
    r"\b(github_pat_\w{20,})",
    r"\b(gl(?:pat|dt|rt)-[\w-]{20,})",
    r"\b(npm_[[:alnum:]]{30,})",
    r"\b(pypi-AgE[\w-]{20,})",
    r"\b(sk-(?:ant|proj|svcacct|admin|or|live)-[\w-]{16,})",
    r"\b(sk-[[:alnum:]]{32,})",
    r"\b([sr]k_live_\w{16,})",
    r"\b((?:AKIA|ASIA)[A-Z0-9]{16})\b",
    r"\b(AIza[\w-]{35})",
    r"\b(xox[abeprs]-[\w-]{16,})",
    r"\b((?:hf|gsk|e2b|berth)_[[:alnum:]]{32,})",
    r#"(?:aws_secret_access_key|AWS_SECRET_ACCESS_KEY)["']?[ \t]*[=:][ \t]*["']?([\w/+]{40})"#,
    r":_authToken=([\w+/=.-]+)",
    r#"://[[:graph:]&&[^/:@"'<>`]]*:([[:graph:]&&[^/@"'<>`]]+)@"#,
    r"://([\w-]{20,})(?::x-oauth-basic|:)?@",
    r"[?&](?:private_|access_)?token=([\w-]{20,})",
];
const IN_SETTINGS: &[&str] = &[
    r#"(?i:auth|token|password|secret|extraheader)[\w.-]*(?:[ \t]*=|:[ \t]|"[ \t]|[ \t]+")[ \t]*"?([^\r\n"]+)"#,
    r"https?://([^\s/]+)@",
];
/// Passwords in examples and tests.
const STAND_INS: &str = "true false password passwd secret postgres changeme mypassword example \
                         x-oauth-basic";

static ANY_FILE: LazyLock<Regex> = LazyLock::new(|| either(ANYWHERE));
static SETTINGS_FILE: LazyLock<Regex> = LazyLock::new(|| either(&[IN_SETTINGS, ANYWHERE].concat()));

fn either(patterns: &[&str]) -> Regex {
    // A word also begins after an escape, as in JSON's `\n` and a URL's `%20`.
    let patterns = patterns
        .join("|")
        .replace(r"\b(", r"(?:\b|\\[nrt]|%[[:xdigit:]]{2})(");
    Regex::new(&format!("(?-u){patterns}")).expect("the patterns are constants")
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Send,
    /// Send this in its place.
    Redact(Vec<u8>),
    Withhold(&'static str),
}

/// Why a file is withheld whatever it holds.
pub(crate) fn by_name(path: &str) -> Option<&'static str> {
    let path = path.to_lowercase();
    let (folders, name) = path.rsplit_once('/').unwrap_or(("", &path));
    if folders.ends_with(".docker") && name == "config.json" {
        return Some("credentials file");
    }
    let is_shared = SHARED_ENDS.iter().any(|end| name.ends_with(end));
    static PATTERNS: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
        let each = |(why, names): (&'static str, &'static str)| {
            names.split(' ').map(move |name| (why, name))
        };
        NAMES.into_iter().flat_map(each).collect()
    });
    let matches = |pattern: &str| match (pattern.strip_suffix('/'), pattern.split_once('*')) {
        (Some(folder), _) => folders.split('/').any(|name| name == folder),
        _ if is_shared => false,
        (None, Some((start, end))) => name.starts_with(start) && name.ends_with(end),
        (None, None) => name == pattern,
    };
    let found = PATTERNS.iter().find(|(_, pattern)| matches(pattern));
    found.map(|(why, _)| *why)
}

/// For a file that its name does not withhold.
pub(crate) fn by_content(path: &str, content: &[u8]) -> Verdict {
    let name = path.rsplit('/').next().unwrap_or_default().to_lowercase();
    let first_line = content
        .trim_ascii_start()
        .split(|&byte| byte == b'\n')
        .next();
    let first_line = first_line.unwrap_or_default().trim_ascii_end();
    let is_armoured = first_line.starts_with(b"-----BEGIN ");
    let is_private = is_armoured && first_line.windows(11).any(|words| words == b"PRIVATE KEY");
    if is_private || first_line.starts_with(b"AGE-SECRET-KEY-") {
        return Verdict::Withhold("key");
    }
    let holds_certificate = || content.windows(11).any(|words| words == b"CERTIFICATE");
    if name.ends_with(".pem") && !is_armoured && !holds_certificate() {
        return Verdict::Withhold("key");
    }
    let is_settings = SETTINGS.split(' ').any(|settings| settings == name);
    match redact(content, is_settings) {
        None => Verdict::Send,
        Some(_) if content.contains(&0) => Verdict::Withhold("binary file with a credential"),
        Some(redacted) => Verdict::Redact(redacted),
    }
}

/// `None` if it holds no credential.
pub(super) fn redact(text: &[u8], is_settings: bool) -> Option<Vec<u8>> {
    if !is_settings {
        return cut_out(&ANY_FILE, text, false);
    }
    // A setting's value runs to the end of its line, and may hold a token after a variable.
    let redacted = cut_out(&SETTINGS_FILE, text, true);
    cut_out(&ANY_FILE, redacted.as_deref().unwrap_or(text), false).or(redacted)
}

fn cut_out(patterns: &Regex, text: &[u8], is_settings: bool) -> Option<Vec<u8>> {
    if !patterns.is_match(text) {
        return None;
    }
    let (mut redacted, mut copied) = (Vec::new(), 0);
    for groups in patterns.captures_iter(text) {
        let found = groups.iter().skip(1).flatten().next();
        if let Some(secret) = found.filter(|found| is_secret(found.as_bytes(), is_settings)) {
            redacted.extend([&text[copied..secret.start()], MARKER].concat());
            copied = secret.end();
        }
    }
    (copied > 0).then(|| [&redacted, &text[copied..]].concat())
}

fn is_secret(value: &[u8], is_settings: bool) -> bool {
    let value = String::from_utf8_lossy(value).to_lowercase();
    let value = value.trim().trim_matches(['"', '\'']);
    let is_variable = value.starts_with(['$', '{', '*', '[']) || value.starts_with("%(");
    let is_example = STAND_INS.split(' ').any(|word| word == value) || value.as_bytes() == MARKER;
    let shortest = if is_settings { 1 } else { MIN_PASSWORD_BYTES };
    value.len() >= shortest && !is_variable && !is_example
}

/// A remote's address without whatever could be a credential. `None` for a path on this machine.
pub(crate) fn public_url(address: &str) -> Option<String> {
    let public = match reqwest::Url::parse(address) {
        Ok(mut url) if url.has_host() => {
            url.set_password(None).ok()?;
            if url.scheme() != "ssh" {
                url.set_username("").ok()?;
            }
            url.set_query(None);
            url.set_fragment(None);
            url.to_string()
        }
        // As in `git@example.com:project`.
        Err(_) if address.starts_with("git@") && address.contains(':') => address.to_owned(),
        _ => return None,
    };
    redact(public.as_bytes(), false).is_none().then_some(public)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redacted(path: &str, text: &str) -> String {
        match by_content(path, text.as_bytes()) {
            Verdict::Send => text.to_owned(),
            Verdict::Redact(text) => String::from_utf8(text).unwrap(),
            Verdict::Withhold(why) => format!("withheld: {why}"),
        }
    }

    #[test]
    fn names_withhold_credentials_and_not_their_examples() {
        for path in [
            ".env",
            "a/.ENV.local",
            "prod.env",
            "k/id_ed25519",
            ".aws/config",
            "a.key",
        ] {
            assert!(by_name(path).is_some(), "{path}");
        }
        for path in [
            ".env.example",
            "id_rsa.pub",
            "src/env.rs",
            "src/credentials.rs",
            "keys.md",
        ] {
            assert_eq!(by_name(path), None, "{path}");
        }
    }

    #[test]
    fn a_credential_is_cut_out_and_the_rest_stays() {
        let token = format!("ghp_{}", "a1".repeat(18));
        let key = |body| {
            format!(
                "-----BEGIN RSA {0}-----\\n{body}\\n-----END RSA {0}-----",
                "PRIVATE KEY"
            )
        };
        for (path, text, expected) in [
            (
                ".npmrc",
                "a=b\r\n//r.test/:_authToken=x1\r\n",
                "a=b\r\n//r.test/:_authToken=berth-withheld\r\n",
            ),
            ("a.json", &format!(r"1\n{token}"), r"1\nberth-withheld"),
            (".yarnrc", "_auth \"x1\"\n", "_auth \"berth-withheld\"\n"),
            (".npmrc", "_auth = dTpw\n", "_auth = berth-withheld\n"),
            (
                ".yarnrc.yml",
                "npmAuthToken: x1\n",
                "npmAuthToken: berth-withheld\n",
            ),
            (
                ".gitmodules",
                "url = https://x1@g.test/a\n",
                "url = https://berth-withheld@g.test/a\n",
            ),
            (
                "a.py",
                "u = 'pg://me:8f3kq0zz@db/a'",
                "u = 'pg://me:berth-withheld@db/a'",
            ),
            ("a.py", &format!("t = '{token}'"), "t = 'berth-withheld'"),
            (
                "a.json",
                &format!("[\"{}\"]", key("MIIEvQIB\\nAAAA")),
                &format!("[\"{}\"]", key("berth-withheld")),
            ),
            (
                "deploy",
                &key("MIIEvQIB").replace("\\n", "\n"),
                "withheld: key",
            ),
            (
                "a.db",
                &format!("\0 {token}"),
                "withheld: binary file with a credential",
            ),
        ] {
            assert_eq!(redacted(path, text), expected);
        }
        for (path, text) in [
            (
                ".npmrc",
                "//r.test/:_authToken=${NPM_TOKEN}\nalways-auth=true\n",
            ),
            (
                ".gitmodules",
                "[submodule \"auth\"]\n\tpath = auth\n\turl = git@g.test:auth\n",
            ),
            (
                "a.py",
                "u = 'postgres://me:password@db/a'; task-runner-for-all",
            ),
            (
                "ca.pem",
                "-----BEGIN CERTIFICATE-----\nMIIB\n-----END CERTIFICATE-----\n",
            ),
        ] {
            assert_eq!(redacted(path, text), text);
        }
    }

    #[test]
    fn a_remote_keeps_its_host_and_path_alone() {
        for (address, expected) in [
            (
                "https://me:pw@g.test/a.git?t=1",
                Some("https://g.test/a.git"),
            ),
            ("https://token@g.test/a", Some("https://g.test/a")),
            ("ssh://git:pw@g.test/a", Some("ssh://git@g.test/a")),
            ("git@g.test:a", Some("git@g.test:a")),
            ("me:pw@g.test:a", None),
            ("ext::tool --token x", None),
            ("../a", None),
        ] {
            assert_eq!(public_url(address).as_deref(), expected, "{address}");
        }
    }
}
