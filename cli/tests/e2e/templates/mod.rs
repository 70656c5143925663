//! Building templates from Dockerfiles.

mod images;
mod registry;

use std::fs;
use std::os::unix::fs::symlink;

use berth_sdk::{Command, Filter, NewBuild, NewSandbox, Sandbox};
use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::harness::{Berth, Cli, eventually, run};

/// A folder to build from.
struct Project(TempDir);

impl Project {
    fn new(files: &[(&str, &str)]) -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        for (name, content) in files {
            project.write(name, content);
        }
        project
    }

    fn write(&self, name: &str, content: &str) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    fn build(&self, berth: &Berth, name: &str) -> Cli {
        berth.cli(&["template", "build", name]).arg(self.0.path())
    }
}

/// Demands success, and gives the log.
async fn log_of(build: Cli) -> String {
    let output = build.output().await;
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{log}");
    log
}

async fn create(berth: &Berth, template: &str) -> Sandbox {
    let new = NewSandbox {
        template: Some(template.into()),
        ..NewSandbox::default()
    };
    berth.client().create(&new).await.unwrap()
}

/// What a script prints in a new sandbox of the template.
async fn run_in(berth: &Berth, template: &str, script: &str) -> String {
    let sandbox = create(berth, template).await;
    let output = sandbox.exec(Command::shell(script)).await.unwrap();
    sandbox.kill().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    output.stdout
}

async fn sandboxes_of(berth: &Berth, build: &str) -> usize {
    let filter = Filter {
        metadata: [("berth.build".into(), build.into())].into(),
        ..Filter::default()
    };
    berth.client().list(&filter).await.unwrap().len()
}

#[tokio::test]
async fn a_dockerfile_saved_on_windows_builds_as_docker_builds_it() {
    let dockerfile = r#"ARG IMAGE=e2bdev/base
from ${IMAGE}
arg WHO=nobody
env GREETING="hello $WHO" \
    # a comment inside
    PATH=/opt/bin:$PATH
workdir /srv/app
run cat <<EOF > made
$GREETING, by $(id -un)
EOF
copy --chmod=755 <<'EOF' /opt/bin/greet
#!/bin/sh
echo "$GREETING|$WHO"
EOF
expose 80
user nobody
"#;
    let dockerfile = format!("\u{feff}{}", dockerfile.replace('\n', "\r\n"));
    let (berth, project) = (
        Berth::shared().await,
        Project::new(&[("Dockerfile", &dockerfile)]),
    );
    let log = log_of(project.build(berth, "windows").arg("--build-arg=WHO=you")).await;
    assert!(
        log.contains("EXPOSE 80\nthis instruction has no effect"),
        "{log}"
    );
    let seen = run_in(berth, "windows", "pwd; id -un; cat made; greet").await;
    assert_eq!(seen, "/srv/app\nnobody\nhello you, by root\nhello you|\n");
}

#[tokio::test]
async fn copy_takes_every_source_and_nothing_that_is_ignored() {
    let dockerfile = "FROM base\nCOPY a b c /d/\nCOPY --chown=user:user link /e/renamed\n\
                      COPY tree *.txt /f/\nCOPY system /\n";
    let project = Project::new(&[
        ("Dockerfile", dockerfile),
        (".dockerignore", "**/secret*\n"),
        ("a", "1"),
        ("b", "2"),
        ("c", "3"),
        ("note.txt", ""),
        ("secret.txt", ""),
        ("tree/deep/leaf", ""),
        ("tree/deep/secret", ""),
        ("system/bin/tool", "4"),
    ]);
    symlink("b", project.0.path().join("link")).unwrap();
    let berth = Berth::shared().await;
    log_of(project.build(berth, "copies")).await;
    let script = "cat /d/a /d/b /d/c /e/renamed /usr/bin/tool; stat -c ' %U' /d/a /e/renamed; \
                  readlink /bin; find /f -type f | sort";
    let expected = "12324 root\n user\nusr/bin\n/f/deep/leaf\n/f/note.txt\n";
    assert_eq!(run_in(berth, "copies", script).await, expected);
}

#[tokio::test]
async fn a_rebuild_runs_only_what_changed_and_else_starts_no_sandbox() {
    let dockerfile = "FROM base\nRUN echo ran-$((1+1)); rm /usr/bin/wget\nCOPY input /input\n";
    let project = Project::new(&[("Dockerfile", dockerfile), ("input", "old")]);
    let berth = Berth::private("").await;
    assert!(
        log_of(project.build(&berth, "cached"))
            .await
            .contains("ran-2")
    );

    project.write("unused", "");
    let log = log_of(project.build(&berth, "cached")).await;
    assert_eq!(log.matches("CACHED").count(), 3, "{log}");
    project.write("input", "new");
    let log = log_of(project.build(&berth, "cached:next")).await;
    assert_eq!(log.matches("CACHED").count(), 1, "{log}");
    let creates = eventually("the trail", async || {
        let trail = berth.cli(&["audit", "ls", "--json"]).ok().await;
        let whole = trail.matches("\"template.built\"").count() == 3;
        whole.then(|| trail.matches("\"sandbox.create\"").count())
    });
    assert_eq!(creates.await, 4, "two for each build that ran a step");

    let script = "test ! -e /usr/bin/wget && cat /input";
    assert_eq!(run_in(&berth, "cached", script).await, "old");
    assert_eq!(run_in(&berth, "cached:next", script).await, "new");
    let log = log_of(project.build(&berth, "cached").arg("--no-cache")).await;
    assert!(log.contains("ran-2") && !log.contains("CACHED"), "{log}");

    project.write(
        "Dockerfile",
        "FROM base\nRUN head -c 9M /dev/urandom > /large",
    );
    berth
        .cli(&["quota", "set", "--max-stored", "8M"])
        .ok()
        .await;
    let error = project.build(&berth, "large").fails().await;
    assert!(error.contains("quota"), "{error}");
    berth
        .cli(&["quota", "set", "--max-stored", "1G"])
        .ok()
        .await;
    project.write("Dockerfile", dockerfile);
    berth.cli(&["template", "prune"]).ok().await;
    assert!(
        !log_of(project.build(&berth, "cached"))
            .await
            .contains("CACHED")
    );
}

#[tokio::test]
async fn the_start_command_is_running_and_a_template_can_be_built_upon() {
    let dockerfile = "FROM base\nENV FROM_PARENT=yes\nRUN echo kept > /kept\n\
                      CMD sleep 1; echo $$ > /server; exec sleep 9999\n\
                      HEALTHCHECK CMD grep -x sleep /proc/$(cat /server)/comm\n";
    let (berth, parent) = (
        Berth::shared().await,
        Project::new(&[("Dockerfile", dockerfile)]),
    );
    log_of(parent.build(berth, "parent").arg("--memory=256M")).await;
    let script = "cat /proc/$(cat /server)/comm; id -un";
    assert_eq!(run_in(berth, "parent", script).await, "sleep\nuser\n");
    let other_size = NewSandbox {
        template: Some("parent".into()),
        memory_mib: Some(384),
        ..NewSandbox::default()
    };
    let booted = berth.client().create(&other_size).await.unwrap();
    assert_eq!(booted.info().started_from.as_deref(), Some("boot"));
    assert_eq!(run(&booted, script).await, "sleep\nuser\n");
    booted.kill().await.unwrap();

    let child = Project::new(&[("Dockerfile", "FROM parent\nRUN echo $FROM_PARENT >> /kept")]);
    log_of(child.build(berth, "child:v1").arg("--tag=stable")).await;
    let templates = berth.client().templates().await.unwrap();
    let memory_of = |id: &str| {
        let found = templates.iter().find(|template| template.id == id);
        found.map(|template| template.memory_mib)
    };
    assert_eq!(memory_of("default/parent:default"), Some(256));
    assert_eq!(memory_of("default/child:stable"), Some(512));
    let tags = berth
        .cli(&["template", "tag", "child:v1", "default"])
        .json()
        .await;
    assert_eq!(tags.as_array().unwrap().len(), 3, "{tags}");
    let log = berth.cli(&["template", "logs", "child"]).ok().await;
    assert!(log.contains("[1/1] RUN echo"), "{log}");
    let id = tags[0]["build"].as_str().unwrap();
    assert_eq!(
        berth.cli(&["template", "logs", "--follow", id]).ok().await,
        log
    );
    berth.cli(&["template", "rm", "parent"]).ok().await;
    assert!(!berth.cli(&["template", "ls"]).ok().await.contains("parent"));
    assert_eq!(run_in(berth, "child", "cat /kept").await, "kept\nyes\n");
}

#[tokio::test]
async fn a_failure_names_its_line_and_cause_and_makes_no_template() {
    let berth = Berth::shared().await;
    for (instruction, causes) in [
        (
            "RUN echo why-$((2*2)) >&2; exit 7",
            &["why-4", "line 2", "exit status 7"][..],
        ),
        ("COPY absent /", &["line 2", "\"absent\" is not among"]),
        ("COPY --from=other a /", &["line 2", "--from"]),
        ("ADD a.tgz /", &["line 2", "archive"]),
        ("USER ghost", &["no user named \"ghost\""]),
        (
            "CMD exit 3\nHEALTHCHECK CMD false",
            &["start command", "exit status 3"],
        ),
        (
            "RUN curl -fsS http://unlisted.example.test/",
            &["error: 403"],
        ),
    ] {
        let dockerfile = format!("FROM base\n{instruction}\n");
        let project = Project::new(&[("Dockerfile", &dockerfile), ("a.tgz", "")]);
        let error = project.build(berth, "failing").fails().await;
        assert!(causes.iter().all(|cause| error.contains(cause)), "{error}");
    }
    let error = berth.cli(&["create", "failing"]).fails().await;
    assert!(error.contains("not found"), "{error}");
}

#[tokio::test]
async fn without_a_folder_only_a_built_in_template_is_built() {
    let berth = Berth::shared().await;
    assert_eq!(
        berth.cli(&["template", "build", "base"]).ok().await,
        "base\n"
    );
    let error = berth.cli(&["template", "build", "other"]).fails().await;
    assert!(error.contains("needs a Dockerfile"), "{error}");
}

#[tokio::test]
async fn under_gvisor_docker_is_refused_with_the_reason_and_no_build_starts() {
    let berth = Berth::shared().await;
    for command in [&["template", "build", "docker"][..], &["create", "docker"]] {
        let error = berth.cli(command).fails().await;
        let reason = "needs Firecracker, which no host runs: gVisor has no cgroups v2";
        assert!(error.contains(reason), "{error}");
    }
    let builds = berth.cli(&["template", "builds", "--json"]).ok().await;
    assert!(!builds.contains("\"docker\""), "{builds}");
}

#[tokio::test]
async fn a_flood_of_output_is_cut_and_the_build_goes_on() {
    let dockerfile = "FROM base\nRUN printf 'nul\\0\\377\\n'; seq 30000\nRUN exit 5";
    let project = Project::new(&[("Dockerfile", dockerfile)]);
    let log = project.build(Berth::shared().await, "flood").fails().await;
    let (_, end) = log.split_once("\n19999\nthe log is full").unwrap();
    assert!(end.contains("exit status 5") && end.len() < 500, "{end}");
}

async fn start_endless_build(berth: &Berth, name: &str) -> String {
    let new = NewBuild {
        name: name.into(),
        dockerfile: "FROM base\nRUN echo begun; sleep 3000".into(),
        ..NewBuild::default()
    };
    let id = berth.client().start_build(&new).await.unwrap().id;
    eventually("the step's output", async || {
        let mut log = berth.client().build(&id, 0).await.unwrap().log.into_iter();
        log.find(|line| line.message == "begun")
    })
    .await;
    assert_eq!(sandboxes_of(berth, &id).await, 1);
    id
}

async fn await_no_sandbox(berth: &Berth, build: &str) {
    let gone = async || (sandboxes_of(berth, build).await == 0).then_some(());
    eventually("the build's sandbox to end", gone).await;
}

#[tokio::test]
async fn removing_the_template_ends_its_build() {
    let berth = Berth::shared().await;
    let id = start_endless_build(berth, "unwanted").await;
    berth.client().remove_template("unwanted").await.unwrap();
    await_no_sandbox(berth, &id).await;
}

#[tokio::test]
async fn a_build_that_a_crash_interrupts_ends_as_an_error() {
    let mut berth = Berth::private("").await;
    let id = start_endless_build(&berth, "crashed").await;
    berth.stop(Signal::SIGKILL).await;
    berth.start().await;
    let failed = async || berth.client().build(&id, 0).await.unwrap().error;
    assert!(
        eventually("the failure", failed)
            .await
            .contains("interrupted")
    );
    await_no_sandbox(&berth, &id).await;
}
