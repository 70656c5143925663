//! The reference servers for files and git, from their registries.

use berth_sdk::{Command, NewSandbox, VolumeMount};
use serde_json::json;

use super::{apply, assert_refused, call, given, tool_names};
use crate::harness::{Berth, eventually, run};

/// The official Python client, which mcp-server-git brings along.
const CLIENT: &str = r#"
import asyncio
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client

async def main():
    async with streamable_http_client("http://mcp.berth.internal/git") as (read, write, *_):
        async with ClientSession(read, write) as session:
            await session.initialize()
            await session.call_tool("git_add", {"repo_path": "/data/repo", "files": ["plan.txt"]})
            result = await session.call_tool("git_commit", {"repo_path": "/data/repo", "message": "Plan"})
            print(result.content[0].text)

asyncio.run(main())
"#;

#[tokio::test]
#[ignore = "downloads the servers; run `make test-mcp`"]
async fn the_filesystem_and_git_servers_work_on_a_volume_under_the_teams_rules() {
    let server = Berth::private("[scheduler]\npool_target = 0").await;
    server
        .client()
        .create_volume("work", Some(64))
        .await
        .unwrap();
    let add = |words: &[&str]| server.cli(&[&["mcp", "add", "-v", "work:/data"], words].concat());
    add(&[
        "files",
        "--",
        "npx",
        "-y",
        "@modelcontextprotocol/server-filesystem",
        "/data",
    ])
    .ok()
    .await;
    let git = [
        "git",
        "--json",
        "--install",
        "pip install mcp-server-git",
        "--",
        "mcp-server-git",
    ];
    let git: serde_json::Value = serde_json::from_str(&add(&git).slow().ok().await).unwrap();
    assert_eq!(git["stdio"]["allow_out"], json!([]));
    let rules = "mcp.rules = [
        { server = 'files', tool = 'move_file', action = 'deny' },
        { server = 'git', tool = 'git_commit', action = 'ask' },
    ]";
    apply(&server, rules).await;
    let new = NewSandbox {
        template: git["stdio"]["template"].as_str().map(str::to_owned),
        volumes: vec![VolumeMount {
            name: "work".into(),
            path: "/data".into(),
            read_only: false,
        }],
        ..given(&["files", "git"])
    };
    let agent = server.client().create(&new).await.unwrap();
    run(&agent, "git init -q /data/repo").await;

    let tools = tool_names(&agent, "").await;
    let has = |name: &str| tools.iter().any(|tool| tool == name);
    assert!(
        has("files-write_file") && has("git-git_log") && !has("files-move_file"),
        "{tools:?}"
    );
    let plan = json!({ "path": "/data/repo/plan.txt", "content": "ship it" });
    call(&agent, "files", "write_file", plan).await.unwrap();
    let away = json!({ "source": "/data/repo/plan.txt", "destination": "/data/gone" });
    assert_refused(call(&agent, "files", "move_file", away).await, "forbids it");

    let review = async {
        let held = async || server.client().approvals().await.unwrap().pop();
        let id = eventually("the commit to be held", held).await.id;
        assert_eq!(
            run(&agent, "git -C /data/repo log --all --oneline").await,
            ""
        );
        // Past the wait after which the answer turns into a stream.
        tokio::time::sleep(std::time::Duration::from_secs(11)).await;
        server.cli(&["approvals", "approve", &id]).ok().await;
    };
    let commit = agent.exec(Command::new("python3").args(["-c", CLIENT]));
    let output = tokio::join!(commit, review).0.unwrap();
    assert!(output.stdout.contains("committed"), "{output:?}");
    assert_eq!(
        run(&agent, "git -C /data/repo show HEAD:plan.txt").await,
        "ship it"
    );
}
