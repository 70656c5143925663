//! A credential reaches its host, and is nowhere else.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use nix::unistd::{Whence, lseek};

use super::{API, OTHER, governed, run, sandbox};
use crate::harness::{Berth, Mock};

const VALUE: &str = "sk-live-5f0c9a7e41d2b8366e1f";
/// Anything larger is address space that a runtime has only reserved.
const MAX_MAPPING_BYTES: u64 = 256 << 20;

fn last_authorization(mock: &Mock) -> String {
    mock.last_request().header("authorization").to_owned()
}

fn holds(paths: &[PathBuf], text: &str) -> bool {
    let mut grep = std::process::Command::new("grep");
    grep.env("LC_ALL", "C").args(["-rqsazF", text]).args(paths);
    grep.status().unwrap().success()
}

/// Copies out the memory of the guest and of the runtime around it.
fn dump_memory(server: &Berth, into: &Path) {
    let (mut dump, installation) = (File::create(into).unwrap(), server.installation());
    for process in fs::read_dir("/proc")
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        let groups = fs::read_to_string(process.join("cgroup")).unwrap_or_default();
        if groups.contains(&installation) {
            // A process may end meanwhile. The planted string shows that enough was read.
            dump_heap(&process, &mut dump).ok();
            dump_memory_files(&process, &mut dump).ok();
        }
    }
}

fn dump_heap(process: &Path, dump: &mut File) -> io::Result<()> {
    let mut memory = File::open(process.join("mem"))?;
    // There the guest's memory is itself one large mapping.
    let whole = fs::read_to_string(process.join("comm"))?.trim() == "firecracker";
    for mapping in fs::read_to_string(process.join("maps"))?
        .lines()
        .filter(|line| line.contains(" rw-p "))
    {
        let mut bounds = mapping
            .split(['-', ' '])
            .map(|hex| u64::from_str_radix(hex, 16).unwrap());
        let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
        if whole || end - start <= MAX_MAPPING_BYTES {
            memory.seek(SeekFrom::Start(start))?;
            io::copy(&mut (&memory).take(end - start), dump)?;
        }
    }
    Ok(())
}

/// gVisor keeps the guest's pages in a sparse file that lives in memory.
fn dump_memory_files(process: &Path, dump: &mut File) -> io::Result<()> {
    for descriptor in fs::read_dir(process.join("fd"))? {
        let path = descriptor?.path();
        if !fs::read_link(&path).is_ok_and(|target| target.to_string_lossy().contains("memfd:")) {
            continue;
        }
        let (file, mut end) = (File::open(path)?, 0);
        while let Ok(start) = lseek(&file, end, Whence::SeekData) {
            end = lseek(&file, start, Whence::SeekHole)?;
            lseek(&file, start, Whence::SeekSet)?;
            io::copy(&mut (&file).take(end.abs_diff(start)), dump)?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn the_host_gets_the_value_and_nothing_else_holds_it() {
    let (mut server, mock) = governed("").await;
    let set = server.cli(&["secret", "set", "API_KEY", "--host", API]);
    set.input(format!("{VALUE}\r\n")).ok().await;
    let sandbox = sandbox(&server, &["API_KEY"]).await;
    let call = |host| format!("curl -sS -H \"Authorization: Bearer $API_KEY\" https://{host}/echo");

    // The answer, which echoes the header, stays in the memory of a live process.
    let keep = format!(
        "answer=$({}); planted=$(echo plan)ted-in-memory; (sleep 900; :) &>/dev/null &",
        call(API)
    );
    run(&sandbox, &keep).await;
    assert_eq!(last_authorization(&mock), format!("Bearer {VALUE}"));
    let scratch = tempfile::tempdir().unwrap();
    let dump = [scratch.path().join("memory")];
    dump_memory(&server, &dump[0]);
    assert!(holds(&dump, "planted-in-memory") && !holds(&dump, VALUE));

    let rebind = server.cli(&["secret", "bind", "API_KEY", "--host", OTHER]);
    assert!(
        rebind
            .env("BERTH_TOKEN", server.program_key())
            .fails()
            .await
            .contains("only a person")
    );
    run(&sandbox, &call(OTHER)).await;
    assert!(last_authorization(&mock).starts_with("Bearer berth_placeholder_"));

    let old_key = fs::read_to_string(server.data_dir().join("master.key")).unwrap();
    server
        .cli(&["rotate-key", "--data-dir"])
        .arg(server.data_dir())
        .ok()
        .await;
    server.stop(Signal::SIGQUIT).await;
    server.start().await;
    assert!(
        !fs::read_to_string(server.data_dir().join("master.key"))
            .unwrap()
            .contains(&old_key)
    );
    run(
        &sandbox,
        &format!(
            "{} --retry 30 --retry-all-errors --retry-delay 1 --fail",
            call(API)
        ),
    )
    .await;
    assert_eq!(last_authorization(&mock), format!("Bearer {VALUE}"));

    server.cli(&["audit", "verify"]).ok().await;
    let trail = server.cli(&["audit", "export"]).ok().await;
    assert!(trail.contains("secret.use") && !trail.contains(VALUE));
    assert!(!server.log().contains(VALUE));
    let stored =
        ["postgres", "redis", "objects", "host/journal"].map(|name| server.data_dir().join(name));
    assert!(holds(&stored, "API_KEY") && !holds(&stored, VALUE));
}

#[tokio::test]
async fn an_import_stores_all_of_a_file_or_none_of_it() {
    let server = Berth::shared().await;
    let imported = async || {
        let secrets = server.client().secrets().await.unwrap().into_iter();
        let ours = secrets.filter(|secret| secret.name.starts_with("IMPORT_"));
        ours.map(|secret| (secret.name, secret.hosts))
            .collect::<Vec<_>>()
    };
    let import = |file: &str| {
        server
            .cli(&["secret", "import", "-", "--host", "API.Example.test."])
            .input(file)
    };

    let error = import("IMPORT_A=hunter2\nIMPORT_B=${HOME}\n").fails().await;
    assert!(
        error.contains("line 2") && !error.contains("hunter2"),
        "{error}"
    );
    assert_eq!(imported().await, []);

    import("\u{feff}# keys\r\nexport IMPORT_A=\"one\"\r\nIMPORT_EMPTY=\r\n")
        .ok()
        .await;
    let from_shell = server.cli(&["secret", "import", "IMPORT_B", "--host", API]);
    from_shell.env("IMPORT_B", "two").ok().await;
    let bound = |name: &str| (name.to_owned(), vec![API.to_owned()]);
    assert_eq!(imported().await, [bound("IMPORT_A"), bound("IMPORT_B")]);
}
