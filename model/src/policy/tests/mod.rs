mod addresses;
mod commands;
mod decisions;
mod files;
mod organisation;
mod requests;

use super::*;

fn policy_with(file: &str, request: serde_json::Value) -> SandboxPolicy {
    let registries = ["https://mirror.example.test/simple".to_owned()];
    let request = serde_json::from_value(request).unwrap();
    let policy = TeamPolicy::parse(file)
        .unwrap()
        .for_sandbox(&request, &registries);
    // Every decision is tested on what a host receives.
    let received = SandboxPolicy::from_json(&serde_json::to_string(&policy).unwrap()).unwrap();
    assert_eq!(received, policy);
    received
}

fn policy(file: &str) -> SandboxPolicy {
    policy_with(file, serde_json::json!({}))
}

fn action(policy: &SandboxPolicy, method: &str, url: &str) -> Action {
    policy.check(method, url).unwrap().action
}

fn reaches(policy: &SandboxPolicy, url: &str) -> bool {
    action(policy, "GET", url) == Action::Allow
}
