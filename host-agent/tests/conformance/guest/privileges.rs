//! Who becomes root, and what is left when policy says that nobody does.

use super::files::{read, write};
use super::*;
use crate::harness::run;

#[test]
fn sudo_passes_on_streams_directory_and_status() {
    run(async {
        let sandbox = Sandbox::start().await;
        for (script, expected) in [
            (
                "echo hi | sudo tee /etc/made > /dev/null; stat -c %U /etc/made",
                "root",
            ),
            ("cd /code; sudo -n pwd", "/code"),
            ("sudo -u nobody -- id -un", "nobody"),
            ("sudo sudo -u user id -un", "user"),
            ("sudo sh -c 'exit 9'; echo $?", "9"),
            (
                "A=1 sudo B=2 sh -c 'echo $A$B $HOME $SUDO_USER'",
                "2 /root user",
            ),
            ("A=1 sudo -E sh -c 'echo $A'", "1"),
            ("sudo -i echo '$PWD' 'a  b'", "/root a  b"),
            (
                "echo pwd > plain; chmod +x plain; sudo ./plain",
                "/home/user",
            ),
            ("sudo -v && sudo -k && sudo yes | head -1", "y"),
            (
                "sudo nonesuch; echo $?",
                "sudo: nonesuch: command not found\n1",
            ),
        ] {
            assert_eq!(
                sandbox.sh(&format!("exec 2>&1; {script}")).await,
                expected,
                "{script}"
            );
        }
    });
}

#[test]
fn a_command_under_sudo_gets_signals_and_dies_with_its_caller() {
    run(async {
        let sandbox = Sandbox::start().await;
        let script =
            "exec sudo sh -c 'trap \"exit 5\" TERM; echo ready; while :; do sleep 1; done'";
        let mut command = Running::start(&sandbox, bash(script)).await;
        command.expect("ready").await;
        ask(&sandbox, signal(command.pid, libc::SIGTERM))
            .await
            .unwrap();
        assert_eq!(command.exit().await.code, 5);

        let script = "exec sudo sh -c '(setsid sleep 300 &); sleep 301'";
        let caller = Running::start(&sandbox, bash(script)).await.pid;
        sleepers_number(&sandbox, 2).await;
        sandbox.sh(&format!("kill -9 {caller}")).await;
        sleepers_number(&sandbox, 0).await;
    });
}

#[test]
fn another_user_needs_the_group_and_cannot_pose_as_root() {
    run(async {
        let sandbox = Sandbox::start().await;
        sandbox.sh("sudo useradd other").await;
        let as_other = async |script| sandbox.guest().run("other", script).await.unwrap().output;
        assert!(
            as_other("sudo id -u")
                .await
                .contains("other may not use sudo")
        );
        let pose = "python3 -c \"
import os, struct
from socket import *
agent = socket(AF_UNIX)
agent.connect('/run/berth/sudo.sock')
agent.sendmsg([b'0'], [(SOL_SOCKET, SCM_CREDENTIALS, struct.pack('iii', os.getpid(), 0, 0))])\"";
        assert!(as_other(pose).await.contains("PermissionError"));
        sandbox.sh("sudo usermod -aG sudo other").await;
        assert_eq!(as_other("sudo id -u").await, "0\n");
    });
}

#[test]
fn with_root_denied_nothing_gives_root() {
    run(async {
        let sandbox = Sandbox::start().await;
        sandbox
            .sh("sudo install -m 4755 /usr/bin/id /opt/id; ln -s /etc/shadow link")
            .await;
        let service = "/run/berth/privileged/service";
        sandbox
            .sh(&format!("sudo touch {service} && test -e {service}"))
            .await;
        let earlier = Start {
            stdin: true,
            ..bash("read; /opt/id -u")
        };
        let mut earlier = Running::start(&sandbox, earlier).await;
        let claim = Claim {
            root_denied: true,
            ..Claim::default()
        };
        configure(&sandbox, claim).await;

        earlier.type_in("\n").await;
        assert_eq!(earlier.text().await, "1000\n");
        assert_eq!(sandbox.sh("/opt/id -u").await, "1000");
        sandbox.sh(&format!("test ! -e {service}")).await;
        assert!(
            sandbox
                .sh("! sudo true")
                .await
                .contains("policy denies root")
        );
        for request in [
            as_user("root", Call::Start(bash("true"))),
            as_user("0", write("/tmp/file")),
            read("link").into(),
            read("/proc/self/mem").into(),
            read("/run/berth/private/disk/upper/etc/hosts").into(),
            write("link").into(),
            write("/etc/new/file").into(),
        ] {
            let outcome = upload(&sandbox, request.clone(), b"").await;
            assert_eq!(refusal(outcome), ErrorCode::Denied, "{request:?}");
        }
        upload(&sandbox, write("own/file"), b"mine").await.unwrap();
        assert_eq!(sandbox.sh("cat own/file").await, "mine");
    });
}
