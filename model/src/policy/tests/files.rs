use super::*;

#[test]
fn the_default_text_and_an_empty_file_mean_the_default() {
    assert_eq!(
        TeamPolicy::parse(DEFAULT_POLICY_TEXT),
        Ok(TeamPolicy::default())
    );
    assert_eq!(TeamPolicy::parse(""), Ok(TeamPolicy::default()));
}

#[test]
fn a_file_as_people_save_it_means_the_same_as_a_clean_one() {
    let clean = "[egress]\ndefault = ['@git', 'a.test', 'b.test:8443', '*.xn--bcher-kva.test']\n";
    let saved = "\u{feff}[egress]\r\ndefault = [\r\n'@Git', ' A.Test. ',\r\n\
                 'HTTPS://b.test:8443/docs?x=1', '*.Bücher.test']\r\n";
    assert_eq!(
        TeamPolicy::parse(saved).unwrap(),
        TeamPolicy::parse(clean).unwrap()
    );
}

#[test]
fn every_setting_reaches_the_sandbox() {
    let policy = policy(
        "[egress]\nopen_all_tls = true\nmax_connections = 3\nmax_megabits_per_second = 8\n\
         [sandbox]\nroot = false\nmin_isolation = 'firecracker'\nmax_lifetime_seconds = 60\n\
         ports_need_token = true\n[approvals]\ntimeout_seconds = 7\nstarter_may_approve = false\n\
         [audit]\nrecord_keystrokes = true",
    );
    assert!(policy.root_denied() && policy.records_keystrokes());
    assert!(policy.opens_tls(&"github.com:443".parse().unwrap()));
    assert_eq!(policy.max_connections(), 3);
    assert_eq!(policy.max_bytes_per_second(), Some(1_000_000));
    assert_eq!(policy.approval_timeout().as_secs(), 7);
}

#[test]
fn an_error_names_its_line_and_cause() {
    for (text, line, cause) in [
        (
            "[egress]\r\ndefault = [\r\n'a.test',\r\n'a b',\r\n]",
            4,
            "is not a host",
        ),
        (
            "\u{feff}[egress]\ndefualt = []",
            2,
            "unknown field `defualt`",
        ),
        ("[egress]\ndefault = ['@all']", 2, "is not a preset"),
        (
            "[egress]\nceiling = ['https://me:pw@a.test']",
            2,
            "\"***@a.test\" has user information",
        ),
        ("[egress]\nceiling = ['a.test:0']", 2, "port"),
        ("[egress]\nceiling = ['a*.test']", 2, "is not a host"),
        (
            "\n[[egress.rules]]\nhost = 'a.test'",
            2,
            "missing field `action`",
        ),
        (
            "[[egress.rules]]\nhost = 'a.test'\naction = 'block'",
            3,
            "allow, deny or ask",
        ),
        (
            "[[egress.rules]]\nhost = 'https://a.test/safe'",
            2,
            "has a path",
        ),
        ("[egress]\nmax_connections = 9000", 2, "at most 8192"),
        ("[[egress.rules]]\npath = 'deploy'", 2, "begin it with /"),
        (
            "[[egress.rules]]\nmethods = ['GET, POST']",
            2,
            "not one HTTP method",
        ),
        (
            "\n[approvals]\ntimeout_seconds = 999999",
            3,
            "at most 86400",
        ),
        ("[egress]\ndefault = [“a.test”]", 2, "quote"),
    ] {
        let error = TeamPolicy::parse(text).unwrap_err();
        assert_eq!(error.line, Some(line), "{text:?}: {error}");
        assert!(error.to_string().contains(cause), "{text:?}: {error}");
    }
}

const COMMENTED: &str = r#"# Ours.
[egress]
default = [
  "@git", # source
  "a.test", # staging
]

# Careful here.
[[egress.rules]]
host = "*.test"
action = "allow"

[sandbox]
root = false # always
"#;

#[test]
fn allowing_a_host_changes_one_line() {
    let expected = COMMENTED.replace("# staging\n", "# staging\n  \"b.test\",\n");
    assert_eq!(allow_host(COMMENTED, "https://B.test/").unwrap(), expected);
    assert_eq!(allow_host(&expected, "b.test").unwrap(), expected);
    let crlf = |text: &str| text.replace('\n', "\r\n");
    assert_eq!(
        allow_host(&crlf(COMMENTED), "b.test").unwrap(),
        crlf(&expected)
    );
}

#[test]
fn denying_beats_presets_and_earlier_rules_and_allowing_undoes_it() {
    let inline = "egress = { rules = [{ host = '*', action = 'allow' }] }";
    for text in [
        COMMENTED,
        DEFAULT_POLICY_TEXT,
        "",
        inline,
        "egress.ceiling = ['*']",
    ] {
        for host in ["github.com", "a.test"] {
            let denied = deny_host(text, host).unwrap();
            assert_eq!(deny_host(&denied, host).unwrap(), denied);
            assert!(
                policy(&denied)
                    .check("GET", host)
                    .unwrap()
                    .rule
                    .unwrap()
                    .starts_with("deny")
            );
            assert!(reaches(&policy(&denied), "gitlab.com"), "{denied}");
            assert!(
                reaches(&policy(&allow_host(&denied, host).unwrap()), host),
                "{denied}"
            );
        }
    }
}

#[test]
fn denying_keeps_the_comments_of_other_entries() {
    let denied = deny_host(COMMENTED, "a.test").unwrap();
    for kept in [
        "# Ours.",
        "\"@git\", # source",
        "# Careful here.\n[[egress.rules]]\nhost = \"*.test\"",
        "# always",
    ] {
        assert!(denied.contains(kept), "{denied}");
    }
}

#[test]
fn a_host_above_the_ceiling_cannot_be_allowed() {
    let error = allow_host("egress.ceiling = ['*.a.test']", "b.test").unwrap_err();
    assert!(error.message.contains("ceiling"), "{error}");
}
