//! Terminals, as an interactive shell uses them.

use berth_proto::guest::{Resize, TerminalSize};

use super::*;
use crate::harness::run;

async fn shell(sandbox: &Sandbox) -> Running {
    let start = Start {
        terminal: Some(TerminalSize { cols: 90, rows: 30 }),
        ..bash("PS1='ready> ' exec bash --norc -i")
    };
    let mut shell = Running::start(sandbox, start).await;
    shell.expect("ready> ").await;
    shell
}

#[test]
fn a_terminal_has_a_size_and_tells_of_a_new_one() {
    run(async {
        let sandbox = Sandbox::start().await;
        let mut shell = shell(&sandbox).await;
        let report = "trap \"stty size; exit\" WINCH; stty size; while sleep 0.1; do :; done";
        shell.type_in(&format!("bash -c '{report}'\n")).await;
        shell.expect("30 90").await;
        let (process, size) = (
            by_pid(shell.pid),
            Some(TerminalSize {
                cols: 100,
                rows: 40,
            }),
        );
        ask(&sandbox, Call::Resize(Resize { process, size }))
            .await
            .unwrap();
        shell.expect("40 100").await;
        shell.expect("ready> ").await;
        shell.type_in("seq 20000; exit 3\n").await;
        shell.expect("19999\r\n20000\r\n").await;
        assert_eq!(shell.exit().await.code, 3);
    });
}

#[test]
fn control_c_ends_the_job_and_spares_the_shell_also_through_sudo() {
    run(async {
        let sandbox = Sandbox::start().await;
        let mut shell = shell(&sandbox).await;
        for job in ["sleep 300\n", "sudo sleep 300\n"] {
            shell.type_in(job).await;
            sleepers_number(&sandbox, 1).await;
            shell.type_in("\x03").await;
            shell.expect("ready> ").await;
            shell.type_in("echo status $?\n").await;
            shell.expect("status 130").await;
            shell.expect("ready> ").await;
            sleepers_number(&sandbox, 0).await;
        }
    });
}

#[test]
fn a_root_shell_reads_the_terminal() {
    run(async {
        let sandbox = Sandbox::start().await;
        let mut shell = shell(&sandbox).await;
        shell.type_in("sudo -i\n").await;
        shell.expect("# ").await;
        shell.type_in("echo $(id -un) in $PWD; exit\n").await;
        shell.expect("root in /root").await;
        shell.expect("ready> ").await;
    });
}

#[test]
fn endless_output_that_nobody_reads_holds_up_no_other_call() {
    run(async {
        let sandbox = Sandbox::start().await;
        for terminal in [None, Some(TerminalSize::default())] {
            let mut flood = Running::start(
                &sandbox,
                Start {
                    terminal,
                    ..bash("yes")
                },
            )
            .await;
            flood.expect("y").await;
            let pid = flood.pid;
            drop(flood);
            assert_eq!(sandbox.sh("sleep 0.3; echo alive").await, "alive");
            ask(&sandbox, signal(pid, libc::SIGKILL)).await.unwrap();
        }
    });
}

#[test]
fn a_terminal_survives_a_restore() {
    run(async {
        let source = Sandbox::start().await;
        let mut first = shell(&source).await;
        first.type_in("kept=$((6 * 7))\n").await;
        first.expect("ready> ").await;
        let copy = Sandbox::restore(&source.checkpoint().await).await;
        let mut again = Running::attach(&copy, first.pid).await;
        again.type_in("echo is $kept\n").await;
        again.expect("is 42").await;
    });
}
