//! What an image takes over from its host: package sources and extra certificate authorities.
//!
//! Every guest can read the result, so only named settings pass, and none with its credentials.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use url::Url;

use super::ImageError;
use super::build::{output_of, tool};

pub const SUITE: &str = "bookworm";
const EXTRA_ROOTS: &str = "/usr/local/share/ca-certificates";
/// A mirror that is a snapshot needs these.
const APT_OPTIONS: [&str; 2] = ["Acquire::Check-Valid-Until", "Acquire::Check-Date"];
const PIP_SETTINGS: [&str; 3] = ["index-url", "extra-index-url", "trusted-host"];
const PIP_DEFAULTS: &str = "\
[global]
cert = /etc/ssl/certs/ca-certificates.crt
disable-pip-version-check = true
root-user-action = ignore
";

#[derive(Default)]
pub struct Inherited {
    /// Lines of `sources.list`. Empty if the host uses no mirror of Debian.
    pub apt_sources: Vec<String>,
    pub apt_options: String,
    /// Paths in the image, and their contents.
    pub files: Vec<(String, String)>,
}

impl Inherited {
    /// This runs at every start, so it reads pip's and npm's files instead of waiting for them.
    pub async fn from_host() -> Result<Self, ImageError> {
        const ACTION: &str = "reading apt's settings";
        let (mut targets, mut options) = (tool("apt-get"), tool("apt-config"));
        // Without these apt first spends a second loading every package's record.
        for unneeded in [
            "State::lists=/dev/null",
            "State::status=/dev/null",
            "Cache::pkgcache=",
            "Cache::srcpkgcache=",
        ] {
            targets.arg(format!("-oDir::{unneeded}"));
        }
        targets.args(["indextargets", "--no-release-info", "--format"]);
        targets.args(["$(RELEASE) $(REPO_URI)", "Component: main"]);
        options.arg("dump").args(APT_OPTIONS);
        let (targets, apt_options) =
            tokio::try_join!(output_of(targets, ACTION), output_of(options, ACTION))?;

        let mut files = vec![
            ("etc/pip.conf".into(), pip_conf(&pip_layers())),
            ("etc/npmrc".into(), npmrc(&npm_layers())),
        ];
        files.extend(extra_roots(Path::new(EXTRA_ROOTS)));
        Ok(Self {
            apt_sources: apt_sources(&read("/etc/os-release"), &targets),
            apt_options,
            files,
        })
    }
}

/// `targets` holds a suite and an address on each line.
fn apt_sources(os_release: &str, targets: &str) -> Vec<String> {
    let release = BTreeMap::from_iter(settings(os_release));
    let (Some(&"debian"), Some(codename)) = (release.get("ID"), release.get("VERSION_CODENAME"))
    else {
        return Vec::new();
    };
    let mirror = |suffix: &str| {
        let prefix = format!("{codename}{suffix} ");
        let mut lines = targets.lines();
        lines.find_map(|line| apt_mirror(line.strip_prefix(&prefix)?))
    };
    // Vendors name their suites after Debian's too, but have none for updates.
    let updates = mirror("-updates");
    let Some(archive) = updates.clone().or_else(|| mirror("")) else {
        return Vec::new();
    };
    let sources = [
        ("", Some(archive)),
        ("-updates", updates),
        ("-security", mirror("-security")),
    ];
    let line = |(suffix, url): (_, Option<_>)| Some(format!("deb {} {SUITE}{suffix} main", url?));
    sources.into_iter().filter_map(line).collect()
}

/// Debian's cloud images name a file that lists the mirrors.
fn apt_mirror(address: &str) -> Option<String> {
    match address.strip_prefix("mirror+file:") {
        Some(list) => (read(list.trim_end_matches('/')).split_whitespace()).find_map(public_url),
        None => public_url(address),
    }
}

/// From the weakest to the strongest, each in the form of a configuration file.
fn pip_layers() -> Vec<String> {
    let mut files = vec!["/etc/xdg/pip/pip.conf".into(), "/etc/pip.conf".into()];
    files.extend(in_home(".pip/pip.conf"));
    files.extend(in_home(".config/pip/pip.conf"));
    files.extend(env::var_os("PIP_CONFIG_FILE").map(PathBuf::from));
    let variables = PIP_SETTINGS.iter().filter_map(|name| {
        let value = env::var(format!("PIP_{}", name.to_uppercase().replace('-', "_")));
        Some(format!("{name} = {}", value.ok()?))
    });
    files.iter().map(read).chain(variables).collect()
}

fn pip_conf(layers: &[String]) -> String {
    let mut chosen = BTreeMap::new();
    for layer in layers {
        // An indented line continues the value above it.
        for (name, values) in settings(&layer.replace("\n ", " ").replace("\n\t", " ")) {
            let (name, values) = (name.replace('_', "-"), values.split_whitespace());
            let values: Vec<_> = match name.as_str() {
                "index-url" | "extra-index-url" => values.filter_map(public_url).collect(),
                "trusted-host" => values.filter_map(public_host).collect(),
                _ => continue,
            };
            chosen.insert(name, values.join(" "));
        }
    }
    PIP_DEFAULTS.to_owned() + &lines_of(&chosen)
}

fn npm_layers() -> Vec<String> {
    let system = ["/usr/local/etc/npmrc", "/usr/etc/npmrc", "/etc/npmrc"];
    let files = system.map(PathBuf::from).into_iter();
    let variables = ["NPM_CONFIG_REGISTRY", "npm_config_registry"].into_iter();
    let variables = variables.filter_map(|name| Some(format!("registry={}", env::var(name).ok()?)));
    let files = files.chain(in_home(".npmrc"));
    files.map(read).chain(variables).collect()
}

fn npmrc(layers: &[String]) -> String {
    let mut chosen = BTreeMap::from([("update-notifier".to_owned(), "false".to_owned())]);
    for (name, value) in layers.iter().flat_map(|layer| settings(layer)) {
        if name == "registry" {
            chosen.extend(public_url(value).map(|url| (name.to_owned(), url)));
        }
    }
    lines_of(&chosen)
}

/// Only the certificates pass, since such a file sometimes holds the private key too.
fn extra_roots(folder: &Path) -> Vec<(String, String)> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    let mut roots = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = entry.path();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            roots.extend(extra_roots(&path));
        } else if path.extension().is_some_and(|ending| ending == "crt") {
            let text = read(&path);
            let bodies = text.split(BEGIN).skip(1);
            for (body, _) in bodies.filter_map(|rest| rest.split_once(END)) {
                let name = &blake3::hash(body.as_bytes()).to_hex()[..16];
                let path = format!("{}/host-{name}.crt", EXTRA_ROOTS.trim_start_matches('/'));
                roots.push((path, format!("{BEGIN}{body}{END}\n")));
            }
        }
    }
    roots
}

/// Drops the parts of a web address that carry credentials, and any other kind of address.
fn public_url(text: &str) -> Option<String> {
    let mut url = Url::parse(text).ok()?;
    url.set_username("").ok()?;
    url.set_password(None).ok()?;
    url.set_query(None);
    url.set_fragment(None);
    matches!(url.scheme(), "http" | "https").then(|| url.into())
}

fn public_host(text: &str) -> Option<String> {
    text.rsplit('@').next().map(str::to_owned)
}

fn settings(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    pairs.map(|(name, value)| (name.trim(), value.trim().trim_matches('"')))
}

fn lines_of(settings: &BTreeMap<String, String>) -> String {
    let set = settings.iter().filter(|(_, value)| !value.is_empty());
    set.map(|(name, value)| format!("{name} = {value}\n"))
        .collect()
}

fn in_home(name: &str) -> Option<PathBuf> {
    Some(env::home_dir()?.join(name))
}

/// A file that is absent holds no settings.
fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRIXIE: &str = "ID=debian\nVERSION_CODENAME=trixie\n";

    #[test]
    fn debian_mirrors_are_told_from_vendors_and_lose_their_passwords() {
        let targets = "trixie https://vendor.test/\n\
                       trixie http://me:secret@mirror.test/debian/\n\
                       trixie-updates http://me:secret@mirror.test/debian/\n\
                       trixie-security http://mirror.test/security/\n";
        assert_eq!(
            apt_sources(TRIXIE, targets),
            [
                "deb http://mirror.test/debian/ bookworm main",
                "deb http://mirror.test/debian/ bookworm-updates main",
                "deb http://mirror.test/security/ bookworm-security main",
            ]
        );
    }

    #[test]
    fn a_list_of_mirrors_gives_its_first() {
        let list = tempfile::NamedTempFile::new().unwrap();
        fs::write(&list, "https://one.test/debian\nhttps://two.test/debian\n").unwrap();
        let targets = format!("trixie mirror+file:{}/\n", list.path().display());
        let expected = ["deb https://one.test/debian bookworm main"];
        assert_eq!(apt_sources(TRIXIE, &targets), expected);
    }

    #[test]
    fn an_ubuntu_mirror_is_not_inherited() {
        let release = "ID=ubuntu\nVERSION_CODENAME=noble\n";
        assert!(apt_sources(release, "noble http://mirror.test/ubuntu/\n").is_empty());
    }

    #[test]
    fn pip_keeps_its_indexes_and_nothing_private() {
        let file = "[global]\nindex-url = https://old.test/\nproxy = http://me:secret@proxy.test\n\
                    extra_index_url =\n  https://secret@a.test/x?token=secret\n  file:///wheels\n";
        let variable = "index-url = https://me:secret@new.test/simple";
        let expected = "extra-index-url = https://a.test/x\nindex-url = https://new.test/simple\n";
        let conf = pip_conf(&[file.into(), variable.into()]);
        assert_eq!(conf.strip_prefix(PIP_DEFAULTS), Some(expected));
    }

    #[test]
    fn npm_keeps_its_registry_and_no_token() {
        let file = "registry=https://me:secret@npm.test/\n//npm.test/:_authToken=secret\n";
        let expected = "registry = https://npm.test/\nupdate-notifier = false\n";
        assert_eq!(npmrc(&[file.into()]), expected);
    }

    #[test]
    fn a_key_beside_a_certificate_stays_on_the_host() {
        let folder = tempfile::tempdir().unwrap();
        let certificate = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
        let key = "-----BEGIN PRIVATE KEY-----\nBBBB\n-----END PRIVATE KEY-----\n";
        fs::create_dir(folder.path().join("corp")).unwrap();
        fs::write(
            folder.path().join("corp/ca.crt"),
            [certificate, key].concat(),
        )
        .unwrap();
        let roots = extra_roots(folder.path());
        assert_eq!(roots.len(), 1);
        assert_eq!(roots[0].1, certificate);
    }
}
