//! The user commands, run as a person or a script runs them.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::sync::{Arc, Mutex};

use berth_sdk::Command;
use nix::sys::signal::{Signal, kill};
use nix::sys::termios::{LocalFlags, tcgetattr};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Child;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::{ServerConfig, crypto};

use crate::harness::{Berth, Cli, PATIENCE, berth, eventually};
use crate::rest::{await_processes, new_sandbox};

async fn assert_one_line(cli: Cli, advice: &str) {
    let error = cli.fails().await;
    assert!(
        error.lines().count() == 1 && error.contains(advice),
        "{advice}: {error}"
    );
}

fn signal(child: &Child, signal: Signal) {
    kill(Pid::from_raw(child.id().unwrap().cast_signed()), signal).unwrap();
}

async fn exit_code(child: &mut Child) -> Option<i32> {
    tokio::time::timeout(PATIENCE, child.wait())
        .await
        .unwrap()
        .unwrap()
        .code()
}

#[tokio::test]
async fn what_is_missing_gets_one_line_that_says_how_to_fix_it() {
    let at = |url| berth(&["ls"]).env("BERTH_URL", url).env("BERTH_TOKEN", "x");
    assert_one_line(berth(&["ls"]), "berth env").await;
    assert_one_line(
        berth(&["ls"]).env("BERTH_URL", "http://127.0.0.1:1"),
        "BERTH_TOKEN",
    )
    .await;
    assert_one_line(at("localhost:7070".into()), "http://").await;
    // Bound but not listening, so the port is ours and refuses.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    assert_one_line(
        at(format!("http://{}", closed.local_addr().unwrap())),
        "berth up",
    )
    .await;
    assert!(
        berth(&["completions", "bash"])
            .ok()
            .await
            .contains("--idempotency-key")
    );

    let berth = Berth::shared().await;
    assert_one_line(berth.cli(&["ls"]).env("BERTH_TOKEN", "wrong"), "key").await;
    assert_one_line(berth.cli(&["create", "nope"]), "nope").await;
    assert_one_line(berth.cli(&["cp", "a", "b"]), "SANDBOX:PATH").await;
    assert!(
        berth
            .cli(&["create", "--timeout", "-5"])
            .fails()
            .await
            .contains("positive")
    );
}

#[tokio::test]
async fn sandboxes_are_created_listed_followed_and_removed_by_name() {
    let berth = Berth::shared().await;
    let label = ["--metadata", "test=cli-life"];
    let made = berth.cli(
        &[
            &["create", "--name", "cli-life", "--timeout", "1h"],
            &label[..],
        ]
        .concat(),
    );
    let made = made.json().await;
    let id = made["id"].as_str().unwrap();
    let list = || berth.cli(&[&["ls"], &label[..]].concat());
    assert_eq!(list().json().await, json!([made]));
    let table = list().ok().await;
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(row[..4], [id, "cli-life", "base", "running"]);
    assert_eq!(
        row[4..6],
        [&made["isolation"], &made["started_from"]].map(|cell| cell.as_str().unwrap())
    );

    let mut follow = berth
        .cli(&["logs", "-f", "cli-life", "--json"])
        .command
        .spawn()
        .unwrap();
    berth
        .cli(&[
            "exec",
            "-d",
            id,
            "--",
            "python3",
            "-m",
            "http.server",
            "8124",
        ])
        .ok()
        .await;
    let port = async || berth.cli(&["ports", id]).json().await.get(0).cloned();
    assert_eq!(eventually("the port", port).await["port"], 8124);
    let mut followed = BufReader::new(follow.stdout.take().unwrap()).lines();
    for line in berth.cli(&["logs", id]).json().await.as_array().unwrap() {
        let printed = followed.next_line().await.unwrap().unwrap();
        assert_eq!(&serde_json::from_str::<Value>(&printed).unwrap(), line);
    }

    assert_one_line(berth.cli(&["rm", "mistyped", "cli-life"]), "mistyped").await;
    assert_eq!(list().json().await, json!([]));
    assert_eq!(exit_code(&mut follow).await, Some(0));
}

#[tokio::test]
async fn a_pool_fills_to_its_target_and_serves_a_create() {
    let berth = Berth::private("[scheduler]\npool_target = 0").await;
    assert_eq!(
        berth.cli(&["pool", "set", "base", "1"]).json().await["target"],
        1
    );
    let full = json!([{"template": "base", "ready": 1, "target": 1}]);
    let probe = async || (berth.cli(&["pool", "ls"]).json().await == full).then_some(());
    eventually("the pool to fill", probe).await;
    assert_eq!(berth.cli(&["create"]).json().await["started_from"], "pool");
}

#[tokio::test]
async fn exec_passes_input_output_and_status_on() {
    let berth = Berth::shared().await;
    let sandbox = new_sandbox(berth).await;
    let exec = |args: &[&str]| berth.cli(&[&["exec", sandbox.id()], args].concat());
    let status = async |args| exec(args).output().await.status.code();

    let bytes: Vec<u8> = (0..=255).cycle().take(5 << 20).collect();
    let script = "cat; echo oops >&2; exit 7";
    let output = exec(&["--", "sh", "-c", script])
        .input(bytes.clone())
        .output()
        .await;
    assert_eq!(
        (output.status.code(), &output.stderr[..]),
        (Some(7), &b"oops\n"[..])
    );
    assert!(output.stdout == bytes);
    assert_eq!(exec(&["--", "head", "-c", "0"]).input(bytes).ok().await, "");
    assert_eq!(
        exec(&["echo", "$HOME", "--json"]).ok().await,
        "$HOME --json\n"
    );
    let as_json = exec(&["--json", "-u", "root", "--", "whoami"]).ok().await;
    assert_eq!(
        serde_json::from_str::<Value>(&as_json).unwrap()["stdout"],
        "root\n"
    );

    assert_eq!(
        status(&["--timeout", "1", "--", "sleep", "300"]).await,
        Some(124)
    );
    assert_eq!(status(&["--", "no-such-program"]).await, Some(125));
    assert_one_line(exec(&["--", "no-such-program\x1b[2J"]), "no-such-program\\").await;
    let shell = berth.cli(&["shell", sandbox.id()]).input("echo $((6 * 7))");
    assert_eq!(shell.ok().await, "42\n");
    sandbox.kill().await.unwrap();
}

#[tokio::test]
async fn exec_passes_a_signal_on_and_ends_quietly_on_a_closed_pipe() {
    let berth = Berth::shared().await;
    let sandbox = new_sandbox(berth).await;
    let spawn = async |script| {
        let mut cli = berth.cli(&["exec", sandbox.id(), "--", "bash", "-c", script]);
        let mut child = cli.command.spawn().unwrap();
        child.stdout.as_mut().unwrap().read_u8().await.unwrap();
        child
    };
    let mut trapping = spawn("trap 'exit 5' INT; echo; while :; do sleep 1; done").await;
    signal(&trapping, Signal::SIGINT);
    assert_eq!(exit_code(&mut trapping).await, Some(5));

    let mut endless = spawn("yes").await;
    drop(endless.stdout.take());
    let output = endless.wait_with_output().await.unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(141), vec![]));
    await_processes(&sandbox, 0).await;
    sandbox.kill().await.unwrap();
}

/// A terminal of the test's own, with all that was shown on it.
struct Terminal {
    keyboard: File,
    device: File,
    screen: Arc<Mutex<String>>,
}

impl Terminal {
    fn open() -> Self {
        let pair = nix::pty::openpty(None, None).unwrap();
        let (keyboard, device) = (File::from(pair.master), File::from(pair.slave));
        let screen = Arc::<Mutex<String>>::default();
        let (mut display, shown) = (keyboard.try_clone().unwrap(), screen.clone());
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(length @ 1..) = display.read(&mut bytes) {
                shown
                    .lock()
                    .unwrap()
                    .push_str(&String::from_utf8_lossy(&bytes[..length]));
            }
        });
        Self {
            keyboard,
            device,
            screen,
        }
    }

    fn run(&self, mut cli: Cli) -> Child {
        let device = || self.device.try_clone().unwrap();
        let command = cli.command.env("TERM", "xterm");
        command
            .stdin(device())
            .stdout(device())
            .stderr(device())
            .spawn()
            .unwrap()
    }

    fn resize(&self, rows: &str, cols: &str) {
        let mut stty = std::process::Command::new("stty");
        stty.args(["rows", rows, "cols", cols])
            .stdin(self.device.try_clone().unwrap());
        assert!(stty.status().unwrap().success());
    }

    fn is_raw(&self) -> bool {
        !tcgetattr(&self.device)
            .unwrap()
            .local_flags
            .contains(LocalFlags::ICANON)
    }

    /// Types `keys` until `answer` shows.
    async fn expect(&self, keys: &str, answer: &str) {
        eventually(answer, async || {
            (&self.keyboard).write_all(keys.as_bytes()).unwrap();
            self.screen.lock().unwrap().contains(answer).then_some(())
        })
        .await;
    }
}

#[tokio::test]
async fn shell_is_a_real_terminal_and_always_restores_ours() {
    let berth = Berth::shared().await;
    let sandbox = new_sandbox(berth).await;
    let terminal = Terminal::open();
    terminal.resize("31", "101");
    let open_shell = async || {
        let shell = terminal.run(berth.cli(&["shell", sandbox.id()]));
        eventually("raw mode", async || terminal.is_raw().then_some(())).await;
        shell
    };

    let mut shell = open_shell().await;
    terminal.expect("stty size\r", "31 101").await;
    terminal.resize("42", "122");
    signal(&shell, Signal::SIGWINCH);
    terminal.expect("stty size\r", "42 122").await;
    (&terminal.keyboard)
        .write_all(b"sh -c 'echo $((6 * 7))up; sleep 300' || exit 9\r")
        .unwrap();
    terminal.expect("", "42up").await;
    // Ctrl-\, after which bash goes on with the line.
    (&terminal.keyboard).write_all(b"\x1c").unwrap();
    assert_eq!(
        (exit_code(&mut shell).await, terminal.is_raw()),
        (Some(9), false)
    );

    let mut shell = open_shell().await;
    signal(&shell, Signal::SIGTERM);
    assert_eq!(
        (exit_code(&mut shell).await, terminal.is_raw()),
        (Some(143), false)
    );
    await_processes(&sandbox, 0).await;

    let mut shell = open_shell().await;
    sandbox.kill().await.unwrap();
    assert_eq!(
        (exit_code(&mut shell).await, terminal.is_raw()),
        (Some(125), false)
    );
    terminal.expect("", "has ended").await;
}

#[tokio::test]
async fn cp_copies_files_and_directories_both_ways() {
    let berth = Berth::shared().await;
    let sandbox = new_sandbox(berth).await;
    let folder = tempfile::tempdir().unwrap();
    let local = |name: &str| folder.path().join(name);
    let cp = |args: &[&str]| {
        let mut cli = berth.cli(&["cp"]);
        cli.command.current_dir(&folder);
        args.iter()
            .fold(cli, |cli, arg| cli.arg(arg.replace('@', sandbox.id())))
    };
    let long = format!("deep/{}", "é ".repeat(80));
    fs::create_dir_all(local("tree/deep/empty")).unwrap();
    fs::write(local("tree").join(&long), vec![9; 3 << 20]).unwrap();
    fs::write(local("tree/run"), "#!/bin/sh\necho ran").unwrap();
    fs::set_permissions(local("tree/run"), fs::Permissions::from_mode(0o755)).unwrap();
    symlink("../run", local("tree/deep/link")).unwrap();

    let quiet = cp(&["tree", "@:"]).output().await;
    assert_eq!(
        (quiet.status.code(), quiet.stdout, quiet.stderr),
        (Some(0), vec![], vec![])
    );
    assert_eq!(cp(&["tree/run", "@:bin/"]).json().await["path"], "bin/run");
    let output = sandbox
        .exec(Command::shell("tree/deep/link && bin/run"))
        .await
        .unwrap();
    assert_eq!(output.stdout, "ran\nran\n");

    cp(&["@:tree", "back"]).ok().await;
    assert!(fs::read(local("back").join(&long)).unwrap() == vec![9; 3 << 20]);
    assert_eq!(
        fs::read_link(local("back/deep/link")).unwrap(),
        Path::new("../run")
    );
    assert!(local("back/deep/empty").is_dir());
    cp(&["@:tree/deep/.", "back"]).ok().await;
    assert!(local("back/empty").is_dir());
    cp(&["@:bin/run", "."]).ok().await;
    assert_eq!(
        local("run").metadata().unwrap().permissions().mode() & 0o700,
        0o700
    );

    assert_one_line(cp(&["@:missing", "run"]), "missing").await;
    assert_one_line(cp(&["missing", "@:"]), "missing").await;
    assert_one_line(
        cp(&[&format!("@:tree/{long}"), "run", "--max-size", "1M"]),
        "--max-size",
    )
    .await;
    assert_eq!(
        fs::read_to_string(local("run")).unwrap(),
        "#!/bin/sh\necho ran"
    );

    let terminal = Terminal::open();
    let mut watched = terminal.run(cp(&[&format!("@:tree/{long}"), "large"]));
    assert_eq!(exit_code(&mut watched).await, Some(0));
    terminal.expect("", "/3.00 MiB").await;
    sandbox.kill().await.unwrap();
}

#[tokio::test]
async fn cp_writes_nothing_outside_its_target() {
    let berth = Berth::shared().await;
    let sandbox = new_sandbox(berth).await;
    let (target, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let plant = r#"mkdir -p one two/door; ln -s "$OUT" one/$'\e[2J'; echo x > two/door/file"#;
    let plant = Command::shell(plant).env("OUT", outside.path().to_str().unwrap());
    assert!(sandbox.exec(plant).await.unwrap().status.success());
    let cp = |from| {
        berth
            .cli(&["cp", &format!("{}:{from}", sandbox.id())])
            .arg(target.path())
    };

    let notes = String::from_utf8(cp("one/.").output().await.stderr).unwrap();
    assert!(
        notes.contains(r"\u{1b}[2J: a symlink that leads outside"),
        "{notes}"
    );
    assert_eq!(fs::read_dir(&target).unwrap().count(), 0);
    symlink(&outside, target.path().join("door")).unwrap();
    assert_one_line(cp("two/."), "symlink").await;
    assert_one_line(cp("two/door"), "symlink").await;
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
    sandbox.kill().await.unwrap();
}

/// Ends TLS in front of the server, as a load balancer would. Gives its URL and certificate.
async fn tls_front(server_url: &str) -> (String, String) {
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = issued.signing_key.serialize_der().try_into().unwrap();
    let provider = Arc::new(crypto::aws_lc_rs::default_provider());
    let config =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = config.unwrap().with_no_client_auth();
    let mut config = config
        .with_single_cert(vec![issued.cert.der().clone()], key)
        .unwrap();
    config.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    let server = server_url.trim_start_matches("http://").to_owned();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (handshake, server) = (acceptor.accept(client), server.clone());
            tokio::spawn(async move {
                let (mut client, mut server) =
                    (handshake.await?, TcpStream::connect(server).await?);
                tokio::io::copy_bidirectional(&mut client, &mut server).await
            });
        }
    });
    (url, issued.cert.pem())
}

#[tokio::test]
async fn https_works_with_a_trusted_certificate_only() {
    let berth = Berth::shared().await;
    let sandbox = new_sandbox(berth).await;
    let (url, certificate) = tls_front(berth.url()).await;
    let roots = tempfile::NamedTempFile::new().unwrap();
    fs::write(&roots, certificate).unwrap();
    let echo = || {
        berth
            .cli(&["exec", sandbox.id(), "echo", "hi"])
            .env("BERTH_URL", &url)
    };
    assert_eq!(echo().env("SSL_CERT_FILE", roots.path()).ok().await, "hi\n");
    assert_one_line(echo(), "certificate").await;
    sandbox.kill().await.unwrap();
}
