//! Certificate files, good and bad. `infra/test-ingress.sh` has real clients use them.

use std::fs;

use berth_api::Tls;

use crate::harness::berth;

fn pair() -> (String, String) {
    let made = rcgen::generate_simple_self_signed(["api.berth.test".to_owned()]).unwrap();
    (made.cert.pem(), made.signing_key.serialize_pem())
}

fn load(certificate: &str, key: &str) -> Result<(), String> {
    let dir = tempfile::tempdir().unwrap();
    let paths = (dir.path().join("chain.pem"), dir.path().join("key.pem"));
    fs::write(&paths.0, certificate).unwrap();
    fs::write(&paths.1, key).unwrap();
    let loaded = Tls::load(&paths.0, &paths.1);
    loaded.map(drop).map_err(|error| error.to_string())
}

#[test]
fn files_are_read_as_tools_and_editors_write_them() {
    let (certificate, key) = pair();
    let both = format!("{key}{certificate}");
    assert_eq!(load(&both, &both), Ok(()));
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(load(&windows(&certificate), &windows(&key)), Ok(()));
    let annotated = format!("subject=CN = api.berth.test\n{certificate}");
    assert_eq!(load(&annotated, &key), Ok(()));
}

#[test]
fn an_unusable_file_is_named_and_never_quoted() {
    let ((certificate, key), (_, other_key)) = (pair(), pair());
    for (certificate, key, expected) in [
        (&key[..], &certificate[..], "chain.pem holds no certificate"),
        (&certificate[..100], &key, "chain.pem holds no certificate"),
        (&certificate, "", "key.pem holds no unencrypted private key"),
        (&certificate, &other_key, "key.pem is not the key of"),
    ] {
        let error = load(certificate, key).unwrap_err();
        assert!(
            error.contains(expected) && !error.contains("BEGIN"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn half_a_tls_configuration_never_falls_back_to_plain_http() {
    let dir = tempfile::tempdir().unwrap();
    let up = berth(&["up", "--listen", "127.0.0.1:0", "--data-dir"]).arg(dir.path());
    let error = up.env("BERTH_API_TLS_KEY", "key.pem").fails().await;
    assert!(error.contains("must be set together"), "{error}");
    berth(&["down", "--data-dir"]).arg(dir.path()).ok().await;
}
