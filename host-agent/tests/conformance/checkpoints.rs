//! What a checkpoint holds, and how far its copies are apart.

use std::collections::HashSet;
use std::fs;

use berth_proto::guest::{Command, Start, TerminalSize, frame::Body, request::Call};
use tokio::time::timeout;

use crate::harness::{Sandbox, eventually, new_folder, patience, run};

#[test]
fn two_restores_keep_memory_and_files_but_share_nothing() {
    run(async {
        let source = Sandbox::start().await;
        source.start_counter().await;
        let write = "head -c 4M /dev/urandom > /tmp/data; sudo rm /etc/issue; md5sum /tmp/data";
        let sum = source.sh(write).await;
        eventually("it has counted", async || source.count().await > 5).await;
        let counted = source.count().await;

        let checkpoint = source.checkpoint().await;
        let first = Sandbox::restore(&checkpoint).await;
        let second = Sandbox::restore(&checkpoint).await;
        fs::remove_dir_all(&checkpoint.folder).unwrap();

        let mut random_numbers = HashSet::new();
        for sandbox in [&source, &first, &second] {
            assert!(sandbox.count().await >= counted);
            sandbox.keeps_counting().await;
            let kept = sandbox.sh("test ! -e /etc/issue && md5sum /tmp/data").await;
            assert_eq!(kept, sum);
            // Neither would hold if an earlier round had written to this disk.
            sandbox
                .sh("mkdir /tmp/mine && echo >> /tmp/data && sync")
                .await;
            let random = sandbox.sh("od -An -N16 -tx8 /dev/urandom").await;
            assert!(random_numbers.insert(random));
        }
    });
}

#[test]
fn a_copy_with_a_busy_terminal_outlives_its_source_and_is_copied_in_turn() {
    run(async {
        let mut sandbox = Sandbox::start().await;
        for round in 1..=3 {
            sandbox.sh(&format!("echo {round} >> rounds")).await;
            let reader = flood_a_terminal(&sandbox).await;
            sandbox = Sandbox::restore(&sandbox.checkpoint().await).await;
            reader.abort();
            sandbox.sh("kill $(pgrep -x yes)").await;
        }
        assert_eq!(sandbox.sh("cat rounds").await, "1\n2\n3");
    });
}

/// Starts `yes` in a terminal, and reads its output for as long as any comes.
async fn flood_a_terminal(sandbox: &Sandbox) -> tokio::task::JoinHandle<()> {
    let start = Start {
        command: Some(Command {
            program: "yes".into(),
            ..Command::default()
        }),
        terminal: Some(TerminalSize { cols: 80, rows: 24 }),
        ..Start::default()
    };
    let mut call = sandbox.guest().open(Call::Start(start)).await.unwrap();
    let first_output =
        async { while !matches!(call.next().await.unwrap(), Some(Body::Output(_))) {} };
    timeout(patience(), first_output).await.unwrap();
    tokio::spawn(async move { while let Ok(Some(_)) = call.next().await {} })
}

#[test]
fn a_machine_runs_on_after_a_failed_checkpoint() {
    run(async {
        let sandbox = Sandbox::start().await;
        sandbox.start_counter().await;
        let not_a_folder = new_folder().join("file");
        fs::write(&not_a_folder, "").unwrap();
        sandbox.machine.checkpoint(&not_a_folder).await.unwrap_err();
        sandbox.keeps_counting().await;
    });
}
