//! A sandbox that takes all that it may leaves the others answering.
//!
//! Each test sees the cap applied before it runs into it, and is bounded even without the cap.

use std::fs;
use std::path::Path;

use berth_sdk::{Command, Event, Input, Keep, NewBuild, NewSandbox, Process, Sandbox};

use crate::harness::{Berth, run};

const MIB: u64 = 1 << 20;
const MEMORY_MIB: u32 = 256;
/// The most that a runtime may add to the guest's memory for itself.
const RUNTIME_MEMORY_MIB: u32 = 256;
const MAX_PROCESSES: u64 = 256;
const DISK_MIB: u32 = 1024;
const CPU_PERIOD_MICROS: u64 = 100_000;

struct Street {
    server: &'static Berth,
    greedy: Sandbox,
    neighbour: Sandbox,
}

impl Street {
    /// Returns once the kernel shows the greedy sandbox's caps on CPU, memory and processes.
    async fn new(template: Option<String>) -> Self {
        let server = Berth::shared().await;
        let usual = NewSandbox {
            timeout_seconds: Some(3600),
            ..NewSandbox::default()
        };
        let small = NewSandbox {
            template,
            cpus: Some(1),
            memory_mib: Some(MEMORY_MIB),
            ..usual.clone()
        };
        let street = Self {
            greedy: server.client().create(&small).await.unwrap(),
            neighbour: server.client().create(&usual).await.unwrap(),
            server,
        };
        let cpu = street.cap("cpu", "cpu.cfs_quota_us", "cpu.max");
        assert_eq!(cpu, CPU_PERIOD_MICROS);
        let memory = street.cap("memory", "memory.limit_in_bytes", "memory.max");
        assert!(memory <= u64::from(MEMORY_MIB + RUNTIME_MEMORY_MIB) * MIB);
        assert!(street.cap("pids", "pids.max", "pids.max") < 16 * MAX_PROCESSES);
        street
    }

    /// From the greedy sandbox's cgroup, under either version.
    fn cap(&self, controller: &str, v1_file: &str, v2_file: &str) -> u64 {
        let records = fs::read_dir(self.server.data_dir().join("host/machines")).unwrap();
        let record = records.map(|entry| entry.unwrap().path()).find(|path| {
            fs::read_to_string(path).is_ok_and(|record| record.contains(self.greedy.id()))
        });
        let machine = record.unwrap().file_stem().unwrap().display().to_string();
        let name = format!("berth-{}-{machine}", self.server.installation());
        let root = Path::new("/sys/fs/cgroup");
        let text = fs::read_to_string(root.join(controller).join(&name).join(v1_file))
            .or_else(|_| fs::read_to_string(root.join(&name).join(v2_file)));
        let text = text.unwrap();
        text.split_whitespace().next().unwrap().parse().unwrap()
    }

    /// Returns at the command's first output. It runs until the handle is dropped.
    async fn begin(&self, command: Command) -> (Process, String) {
        let mut process = self.greedy.spawn(command, Input::Pipe).await.unwrap();
        match process.next().await.unwrap() {
            Event::Stdout(bytes) => (process, String::from_utf8_lossy(&bytes).into_owned()),
            other => panic!("{other:?}"),
        }
    }

    /// Commands, files both ways, and the life of a new sandbox.
    async fn assert_others_answer(&self) {
        let content = vec![b'x'; 4 << 20];
        self.neighbour.write("file", content.clone()).await.unwrap();
        assert_eq!(run(&self.neighbour, "wc -c < file").await, "4194304\n");
        assert!(self.neighbour.read("file").await.unwrap() == content);
        let client = self.server.client();
        let newcomer = client.create(&NewSandbox::default()).await.unwrap();
        assert_eq!(run(&newcomer, "echo hello").await, "hello\n");
        newcomer.kill().await.unwrap();
    }

    async fn clear(self) {
        self.greedy.kill().await.unwrap();
        self.neighbour.kill().await.unwrap();
    }
}

#[tokio::test]
async fn one_that_spins() {
    let street = Street::new(None).await;
    let spin =
        "for _ in $(seq 8); do timeout 600 sh -c 'while :; do :; done' & done; echo on; wait";
    let _spinning = street.begin(Command::shell(spin)).await;
    street.assert_others_answer().await;
    street.clear().await;
}

#[tokio::test]
async fn one_that_floods_its_output_whether_or_not_that_is_read() {
    let street = Street::new(None).await;
    let kept = street.greedy.exec(Command::shell("yes | head -c 4M")).await;
    let kept = kept.unwrap();
    assert!(kept.stdout_truncated && kept.stdout.len() as u64 <= MIB);

    let unread = Command::shell("head -c 256M /dev/zero; touch drained");
    let _unread = street.begin(unread).await;
    let (mut flood, _) = street
        .begin(Command::new("timeout").args(["600", "yes"]))
        .await;
    tokio::select! {
        () = street.assert_others_answer() => {}
        end = flood.wait() => panic!("the flood ended: {end:?}"),
    }
    // What nobody reads waits in the guest, and does not pile up in the server.
    run(&street.greedy, "test ! -e drained").await;
    street.clear().await;
}

#[tokio::test]
async fn one_that_runs_out_of_memory() {
    let street = Street::new(None).await;
    let hog = Command::new("python3").args(["-c", "[b'x' * (1 << 20) for _ in range(1024)]"]);
    let (outcome, ()) = tokio::join!(street.greedy.exec(hog), street.assert_others_answer());
    match outcome {
        Ok(output) => assert!(output.status.out_of_memory, "{output:?}"),
        Err(end) => assert!(end.to_string().contains("ran out of memory"), "{end}"),
    }
    street.assert_others_answer().await;
    street.greedy.kill().await.ok();
    street.neighbour.kill().await.unwrap();
}

#[tokio::test]
async fn one_that_has_all_its_processes() {
    let street = Street::new(None).await;
    let limit = run(&street.greedy, "ulimit -Hu").await;
    assert_eq!(limit.trim().parse(), Ok(MAX_PROCESSES));
    let program = format!(
        "import os
try:
    for _ in range({MAX_PROCESSES} + 10):
        os.posix_spawn('/bin/sleep', ['sleep', '600'], {{}})
    os.write(1, b'no cap')
except BlockingIOError:
    os.write(1, b'refused')
input()"
    );
    let fill = Command::new("python3").args(["-c", &program]);
    let (_holding, said) = street.begin(fill).await;
    assert_eq!(said, "refused");
    street.assert_others_answer().await;
    street.clear().await;
}

#[tokio::test]
async fn one_whose_disk_is_full_and_whose_holes_count_for_nothing() {
    let client = Berth::shared().await.client();
    let recipe = NewBuild {
        name: "small-disk".into(),
        dockerfile: "FROM base".into(),
        disk_mib: Some(DISK_MIB),
        ..NewBuild::default()
    };
    let build = client.start_build(&recipe).await.unwrap();
    client.follow_build(&build.id, |_| {}).await.unwrap();
    let street = Street::new(Some(recipe.name.clone())).await;
    let greedy = &street.greedy;
    let shown = run(greedy, "df -B1 --output=size . | tail -1").await;
    assert!(shown.trim().parse::<u64>().unwrap() <= u64::from(DISK_MIB) * MIB);

    let fill = format!(
        "dd if=/dev/zero of=fill bs=1M count={} 2>&1; true",
        DISK_MIB + 64
    );
    let (said, ()) = tokio::join!(run(greedy, &fill), street.assert_others_answer());
    assert!(said.contains("No space left on device"), "{said}");
    let refusal = greedy.write("more", vec![1; 4 << 20]).await.unwrap_err();
    assert_eq!(refusal.code(), Some("disk_full"), "{refusal}");
    street.assert_others_answer().await;

    // Longer than any export may be.
    let holes = "rm fill; echo first > holes; truncate -s 3G holes; echo last >> holes";
    run(greedy, holes).await;
    greedy.pause(Keep::FilesOnly).await.unwrap();
    greedy.resume(Keep::FilesOnly, None).await.unwrap();
    let ends = run(greedy, "head -c 6 holes; tail -c 5 holes; stat -c %s holes").await;
    assert_eq!(ends, "first\nlast\n3221225477\n");
    street.clear().await;
    client.remove_template(&recipe.name).await.unwrap();
}
