//! One session with an MCP server, through every replica and across hosts.

use serde_json::json;

use super::on_fleet;
use crate::mcp::{NOTES, call, given, seen};

#[test]
#[ignore = "make test-fleet"]
fn a_server_on_another_host_keeps_its_session_through_both_replicas() {
    on_fleet(async |world| {
        world
            .cli(&[&["mcp", "add", "notes"], &NOTES[..]].concat())
            .ok()
            .await;
        let client = world.fleet.client_at(0).unwrap();
        let agent = client.create(&given(&["notes"])).await.unwrap();
        let home = call(&agent, "notes", "note", json!({})).await.unwrap();
        let holdings = world.holdings().await;
        assert!(
            holdings.iter().all(|count| *count < 2),
            "they share a host: {holdings:?}"
        );

        let (through, note) = (
            [world.at(0, &agent).await, world.at(1, &agent).await],
            json!({ "name": "note" }),
        );
        let calls = (0..6).map(|turn| through[turn % 2].mcp_request("notes", "tools/call", &note));
        for response in futures::future::try_join_all(calls).await.unwrap() {
            assert_eq!(response["result"]["content"][0]["text"], home, "{response}");
        }
        assert_eq!(seen(&agent, "notes").await.as_array().unwrap().len(), 7);
    });
}
