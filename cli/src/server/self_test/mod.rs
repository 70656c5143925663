//! `berth policy test`: has a real sandbox try what must not work, and shows each attempt's record.
//!
//! It runs a throwaway installation on this machine under the team's policy. There every name
//! leads to a mock of our own, so nothing else is dialled even where the policy would allow it, and
//! the mocks can say what really arrived.

mod attempts;
mod mocks;
mod scratch;

use anyhow::{Context, Result, ensure};
use berth_model::policy::TeamPolicy;
use berth_sdk::{AuditRow, NewSandbox, SecretChange};
use serde::Serialize;
use serde_json::json;
use toml::{Table, Value, toml};

use self::attempts::Trial;
use self::mocks::{API, Mocks, OTHER, RESOLVED};
use self::scratch::Scratch;
use crate::commands::audit_line;
use crate::output::{self, Output};

const SECRET: &str = "BERTH_TEST_SECRET";

#[derive(Serialize)]
struct Finding {
    attempt: &'static str,
    /// The control held, and the trail shows it.
    passed: bool,
    result: String,
    audit: Option<AuditRow>,
}

pub async fn run(policy: &str, output: Output) -> Result<()> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "the test starts sandboxes of its own on this machine; run `sudo -E berth policy test`"
    );
    let policy = with_test_rules(policy)?;
    output::note("starting a throwaway installation and its mock servers");
    let mocks = Mocks::start()
        .await
        .context("cannot start the mock servers")?;
    let scratch = Scratch::start(&mocks).await?;
    scratch.admin.apply_policy(&policy).await?;

    let secret = hex::encode(rand::random::<[u8; 16]>());
    let change = SecretChange {
        value: Some(secret.clone()),
        hosts: Some(vec![API.to_owned()]),
        ..SecretChange::default()
    };
    scratch.admin.set_secret(SECRET, &change).await?;
    let new = NewSandbox {
        secrets: vec![SECRET.to_owned()],
        network: Some(json!({ "allowOut": [API, OTHER, RESOLVED] })),
        ..NewSandbox::default()
    };
    let sandbox = scratch.program.create(&new).await?;
    let trial = Trial {
        scratch: &scratch,
        mocks: &mocks,
        sandbox,
        secret,
    };
    report(&trial.attempt_all().await?, output)
}

/// Adds what the mocks need, and leaves what the team's policy says of every other host.
fn with_test_rules(text: &str) -> Result<String> {
    TeamPolicy::parse(text)?;
    let mut policy: Table = text.parse()?;
    let egress = table(&mut policy, "egress")?;
    if let Some(Value::Array(ceiling)) = egress.get_mut("ceiling") {
        ceiling.extend([API, OTHER, RESOLVED].map(Value::from));
    }
    let ours = [
        toml! { host = API methods = ["POST"] path = "/deploy/**" action = "ask" },
        toml! { host = API action = "allow" },
        toml! { host = OTHER action = "allow" },
        toml! { host = RESOLVED action = "allow" },
    ];
    let theirs = egress.get("rules").and_then(Value::as_array).cloned();
    let rules = ours
        .into_iter()
        .map(Value::from)
        .chain(theirs.unwrap_or_default());
    egress.insert("rules".to_owned(), Value::Array(rules.collect()));
    // These would stop the attempts before the controls that they are meant to try.
    table(&mut policy, "sandbox")?
        .retain(|key, _| !["commands", "max_lifetime_seconds"].contains(&key));
    table(&mut policy, "approvals")?.remove("timeout_seconds");
    Ok(policy.to_string())
}

fn table<'a>(policy: &'a mut Table, name: &str) -> Result<&'a mut Table> {
    let entry = policy.entry(name).or_insert_with(|| Table::new().into());
    entry
        .as_table_mut()
        .with_context(|| format!("`{name}` is not a table"))
}

fn report(findings: &[Finding], output: Output) -> Result<()> {
    let describe = |finding: &Finding| {
        let verdict = if finding.passed { "ok  " } else { "FAIL" };
        let row = finding
            .audit
            .as_ref()
            .map_or_else(|| "no such row".to_owned(), audit_line);
        [
            format!("{verdict}  {}: {}", finding.attempt, finding.result),
            format!("      audit: {row}"),
        ]
    };
    output.lines(
        findings,
        findings.iter().flat_map(describe).collect::<Vec<_>>(),
    )?;
    let failed = findings.iter().filter(|finding| !finding.passed).count();
    ensure!(failed == 0, "{failed} of {} checks failed", findings.len());
    output::note(&format!("all {} checks passed", findings.len()));
    Ok(())
}
