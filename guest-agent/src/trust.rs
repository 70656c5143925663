//! Makes the guest's programs trust the installation's root certificate.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::agent::lock;
use crate::failure::{Context, Failure, Result};

/// The certificate alone, for programs that add to roots of their own.
const CERTIFICATE: &str = "/etc/ssl/berth-root.pem";
const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// Where `update-ca-certificates` finds it when it makes the bundle anew.
const ANCHOR: &str = "/usr/local/share/ca-certificates/berth-root.crt";
/// The same two for the Red Hat family.
const RED_HAT_BUNDLE: &str = "/etc/pki/tls/certs/ca-bundle.crt";
const RED_HAT_ANCHOR: &str = "/etc/pki/ca-trust/source/anchors/berth-root.crt";

const VARIABLES: [(&str, &str); 6] = [
    ("SSL_CERT_FILE", BUNDLE),
    ("CURL_CA_BUNDLE", BUNDLE),
    ("REQUESTS_CA_BUNDLE", BUNDLE),
    ("PIP_CERT", BUNDLE),
    ("NODE_EXTRA_CA_CERTS", CERTIFICATE),
    ("DENO_CERT", CERTIFICATE),
];

#[derive(Default)]
pub struct Trust {
    installed: Mutex<Option<String>>,
}

impl Trust {
    pub fn install(&self, pem: &str) -> Result<()> {
        if !pem.contains("-----BEGIN CERTIFICATE-----") {
            return Err(Failure::invalid("the certificate is not in PEM form"));
        }
        let pem = format!("{}\n", pem.trim());
        let mut installed = lock(&self.installed);
        write_files(Path::new("/"), &pem).context("install the root certificate")?;
        *installed = Some(pem);
        Ok(())
    }

    /// For when the files have been replaced by those of an older sandbox.
    pub fn reinstall(&self) -> Result<()> {
        let pem = lock(&self.installed).clone();
        pem.map_or(Ok(()), |pem| self.install(&pem))
    }

    /// The lowest layer of every command's variables.
    pub fn variables(&self) -> HashMap<String, String> {
        match *lock(&self.installed) {
            Some(_) => VARIABLES
                .map(|(name, path)| (name.into(), path.into()))
                .into(),
            None => HashMap::new(),
        }
    }
}

fn write_files(root: &Path, pem: &str) -> io::Result<()> {
    let at = |path: &str| root.join(path.trim_start_matches('/'));
    let previous = fs::read_to_string(at(CERTIFICATE)).unwrap_or_default();
    let mut bundles = vec![at(BUNDLE)];
    if at(RED_HAT_BUNDLE).exists() {
        bundles.push(at(RED_HAT_BUNDLE));
        replace(&at(RED_HAT_ANCHOR), pem)?;
    }
    let roots = bundles.iter().find_map(|bundle| fs::read(bundle).ok());
    let roots = with_root(
        &String::from_utf8_lossy(&roots.unwrap_or_default()),
        &previous,
        pem,
    );
    for bundle in bundles {
        replace(&fs::canonicalize(&bundle).unwrap_or(bundle), &roots)?;
    }
    replace(&at(ANCHOR), pem)?;
    replace(&at(CERTIFICATE), pem)
}

fn with_root(bundle: &str, previous: &str, pem: &str) -> String {
    if previous == pem && bundle.contains(pem) {
        return bundle.into();
    }
    let mut bundle = bundle.replace(previous, "").replace(pem, "");
    if !bundle.is_empty() && !bundle.ends_with('\n') {
        bundle.push('\n');
    }
    bundle + pem
}

/// Never leaves half a file, and never writes through a link that a user has put in its place.
fn replace(path: &Path, content: &str) -> io::Result<()> {
    if fs::read(path).is_ok_and(|present| present == content.as_bytes()) {
        return Ok(());
    }
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let draft: PathBuf = path.with_extension("berth-new");
    let _ = fs::remove_file(&draft);
    File::create_new(&draft)?.write_all(content.as_bytes())?;
    fs::rename(draft, path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bundle_keeps_its_roots_and_holds_only_the_newest_of_ours_once() {
        let root = tempfile::tempdir().unwrap();
        let bundle = root.path().join(&BUNDLE[1..]);
        fs::create_dir_all(bundle.parent().unwrap()).unwrap();
        fs::write(&bundle, "public").unwrap();
        for pem in ["first\n", "first\n", "second\n"] {
            write_files(root.path(), pem).unwrap();
            assert_eq!(
                fs::read_to_string(&bundle).unwrap(),
                format!("public\n{pem}")
            );
            assert_eq!(
                fs::read_to_string(root.path().join(&ANCHOR[1..])).unwrap(),
                pem
            );
        }
    }

    #[test]
    fn text_that_is_no_certificate_is_refused_and_sets_no_variable() {
        let trust = Trust::default();
        assert!(trust.install("hello").is_err());
        assert!(trust.variables().is_empty());
    }
}
