//! Commands: their surroundings, their streams, and how they end.

use std::time::Duration;

use berth_proto::guest::{Attach, CloseInput, ListProcesses, SendInput};
use libc::{SIGKILL, SIGTERM};
use tokio::time::sleep;

use super::*;
use crate::harness::run;

/// A child, one in a new session, one that is an orphan as well, and such an orphan of root's.
const SCATTER: &str = "sleep 300 & setsid sleep 301 & (setsid sleep 302 &)
                       sudo sh -c 'setsid sleep 303 &'; wait";

#[test]
fn a_kill_reaches_every_descendant_and_no_other_process_also_after_a_restore() {
    run(async {
        let source = Sandbox::start().await;
        source.sh("sleep 400 &").await;
        let pid = Running::start(&source, bash(SCATTER)).await.pid;
        sleepers_number(&source, 5).await;
        let copy = Sandbox::restore(&source.checkpoint().await).await;
        for sandbox in [&source, &copy] {
            let command = Running::attach(sandbox, pid).await;
            ask(sandbox, signal(pid, SIGKILL)).await.unwrap();
            let exit = command.exit().await;
            assert_eq!(
                (exit.code, exit.signal, exit.timed_out),
                (-1, SIGKILL, false)
            );
            sleepers_number(sandbox, 1).await;
            sandbox.sh("pgrep -fx 'sleep 400'").await;
            assert_eq!(
                refusal(ask(sandbox, signal(pid, SIGKILL)).await),
                ErrorCode::NotFound
            );
        }
    });
}

#[test]
fn a_time_limit_ends_the_command_and_its_next_step_never_runs() {
    run(async {
        let sandbox = Sandbox::start().await;
        let start = Start {
            timeout_ms: 1000,
            ..bash("(setsid sh -c 'sleep 300; touch /tmp/late' &); sleep 300; touch /tmp/late")
        };
        assert!(Running::start(&sandbox, start).await.exit().await.timed_out);
        sleepers_number(&sandbox, 0).await;
        sandbox.sh("test ! -e /tmp/late").await;
    });
}

#[test]
fn a_copy_made_while_calls_are_open_answers() {
    run(async {
        let mut sandbox = Sandbox::start().await;
        for round in 1..=4 {
            let _open = Running::start(&sandbox, bash("sleep 300")).await;
            sandbox = Sandbox::restore(&sandbox.checkpoint().await).await;
            sleepers_number(&sandbox, round).await;
        }
    });
}

async fn detached_work_is_still_there_after(pause: Duration) {
    let sandbox = Sandbox::start().await;
    let flood = "head -c 32M /dev/zero; touch flooded; while sleep 0.1; do echo tick; done";
    let pid = Running::start(&sandbox, bash(flood)).await.pid;
    sandbox
        .sh("until test -e flooded; do sleep 0.05; done")
        .await;
    sleep(pause).await;
    let listed = ask(&sandbox, Call::ListProcesses(ListProcesses {}))
        .await
        .unwrap();
    assert!(matches!(&listed[..], [Body::Process(process)] if process.pid == pid));
    let mut command = Running::attach(&sandbox, pid).await;
    assert_eq!(command.pid, pid);
    command.expect("tick\ntick\n").await;
}

#[test]
fn detached_work_runs_on_and_can_be_attached() {
    run(detached_work_is_still_there_after(Duration::ZERO));
}

#[test]
#[ignore = "waits 130 s"]
fn detached_work_outlasts_every_time_out() {
    run(detached_work_is_still_there_after(Duration::from_secs(130)));
}

#[test]
fn a_late_attach_gets_the_exit_and_other_signals_can_be_caught() {
    run(async {
        let sandbox = Sandbox::start().await;
        let script = "trap 'exit 7' TERM; echo ready; while sleep 0.1; do :; done; sleep 300";
        let mut command = Running::start(&sandbox, bash(script)).await;
        let pid = command.pid;
        command.expect("ready").await;
        assert_eq!(
            refusal(ask(&sandbox, signal(pid, 999)).await),
            ErrorCode::Invalid
        );
        ask(&sandbox, signal(pid, SIGTERM)).await.unwrap();
        assert_eq!(command.exit().await.code, 7);
        assert_eq!(Running::attach(&sandbox, pid).await.exit().await.code, 7);
        let init = Call::Attach(Attach { process: by_pid(1) });
        assert_eq!(refusal(ask(&sandbox, init).await), ErrorCode::NotFound);
    });
}

#[test]
fn input_is_closed_unless_asked_for() {
    run(async {
        let sandbox = Sandbox::start().await;
        assert_eq!(sandbox.sh("cat").await, "");
        let cat = || Start {
            stdin: true,
            ..bash("cat /dev/stdin > /dev/stdout")
        };

        let mut command = Running::start(&sandbox, cat()).await;
        command.type_in("in the call").await;
        command.call.send(&Frame::end()).await.unwrap();
        assert_eq!(command.text().await, "in the call");

        let command = Running::start(&sandbox, cat()).await;
        let process = by_pid(command.pid);
        let feed = async {
            let send = Call::SendInput(SendInput {
                process: process.clone(),
            });
            upload(&sandbox, send, &vec![b'x'; 3 << 20]).await.unwrap();
            ask(&sandbox, Call::CloseInput(CloseInput { process }))
                .await
                .unwrap();
        };
        assert_eq!(tokio::join!(command.text(), feed).0.len(), 3 << 20);

        let process = by_pid(Running::start(&sandbox, bash("sleep 300")).await.pid);
        let sent = upload(&sandbox, Call::SendInput(SendInput { process }), b"x").await;
        assert_eq!(refusal(sent), ErrorCode::Invalid);
    });
}

#[test]
fn a_child_that_holds_the_pipes_neither_delays_the_exit_nor_dies() {
    run(async {
        let sandbox = Sandbox::start().await;
        let child = "until test -e go; do sleep 0.05; done; head -c 1M /dev/zero && touch wrote";
        assert_eq!(sandbox.sh(&format!("({child}) & echo ok")).await, "ok");
        sandbox
            .sh("touch go; until test -e wrote; do sleep 0.05; done")
            .await;
        let no_zombie = async || !sandbox.sh("ps -eo stat=").await.contains('Z');
        eventually("the orphan is reaped", no_zombie).await;
    });
}

#[test]
fn a_lone_reader_that_pauses_loses_nothing() {
    run(async {
        let sandbox = Sandbox::start().await;
        let command = Running::start(&sandbox, bash("seq 5000000; touch done")).await;
        sleep(Duration::from_secs(1)).await;
        sandbox.sh("test ! -e done").await;
        let expected: String = (1..=5_000_000).map(|line| format!("{line}\n")).collect();
        assert!(command.text().await == expected);
    });
}

#[test]
fn a_stalled_reader_is_dropped_and_stalls_nobody() {
    run(async {
        let sandbox = Sandbox::start().await;
        let start = Start {
            stdin: true,
            ..bash("read; head -c 48M /dev/zero")
        };
        let stalled = Running::start(&sandbox, start).await;
        let mut reader = Running::attach(&sandbox, stalled.pid).await;
        reader.type_in("\n").await;
        assert_eq!(reader.finish().await.unwrap().0.len(), 48 << 20);
        assert_eq!(
            refusal(stalled.finish().await.map(|(_, exit)| exit)),
            ErrorCode::Exhausted
        );
    });
}

#[test]
fn a_command_starts_with_layered_variables_and_a_clean_slate() {
    run(async {
        let sandbox = Sandbox::start().await;
        let env = [("A", "sandbox"), ("B", "sandbox"), ("LOGNAME", "sandbox")];
        let claim = Claim {
            env: env.map(|(name, value)| (name.into(), value.into())).into(),
            default_workdir: "/code".into(),
            hostname: "named".into(),
            ..Claim::default()
        };
        configure(&sandbox, claim).await;
        let mut start = bash("echo $A $B $LOGNAME $USER $HOME $PWD $(hostname -i) $(ls /dev/fd/)");
        start.command.as_mut().unwrap().env = [("B".into(), "own".into())].into();
        let shown = Running::start(&sandbox, start).await.text().await;
        assert_eq!(
            shown,
            "sandbox own sandbox user /home/user /code 127.0.1.1 0 1 2 3\n"
        );
        let piped = sandbox
            .sh("trap -p; yes | true; echo ${PIPESTATUS[0]}")
            .await;
        assert_eq!(piped, (128 + libc::SIGPIPE).to_string());
        let nobody = sandbox.guest().run("nobody", "id -un").await.unwrap();
        assert_eq!(nobody.output, "nobody\n");
    });
}

#[test]
fn a_command_that_cannot_start_says_why() {
    run(async {
        let sandbox = Sandbox::start().await;
        for (program, cwd, cause) in [
            ("true", "missing", "cwd '/home/user/missing' does not exist"),
            ("true", "/root", "permission denied"),
            ("nonesuch", "", "nonesuch: command not found"),
            ("/etc/passwd", "", "permission denied"),
            ("a\0b", "", "NUL"),
            ("", "", "no program"),
        ] {
            let command = Some(Command {
                program: program.into(),
                cwd: cwd.into(),
                ..Command::default()
            });
            let outcome = ask(
                &sandbox,
                Call::Start(Start {
                    command,
                    ..Start::default()
                }),
            )
            .await;
            assert!(format!("{outcome:?}").contains(cause), "{outcome:?}");
            assert_eq!(refusal(outcome), ErrorCode::Invalid);
        }
        assert_eq!(
            refusal(sandbox.guest().run("ghost", "true").await),
            ErrorCode::UnknownUser
        );
    });
}
