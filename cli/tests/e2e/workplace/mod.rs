//! `run`, `diff` and `apply`, with real sandboxes and real repositories.

mod agents;
mod terminal;

use std::path::Path;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::harness::{Berth, Cli};

/// A folder of the user's.
struct Project<'a> {
    server: &'a Berth,
    folder: TempDir,
}

impl<'a> Project<'a> {
    fn new(server: &'a Berth, script: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let project = Self { server, folder };
        project.sh(script);
        project
    }

    fn path(&self) -> &Path {
        self.folder.path()
    }

    fn sh(&self, script: &str) -> String {
        let mut command = Command::new("bash");
        command.args(["-ec", script]).current_dir(self.path());
        let output = command
            .env("GIT_CONFIG_GLOBAL", "/dev/null")
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Every name, mode and content, those in `.git` included.
    fn state(&self) -> String {
        self.sh("find . -printf '%p %m %l\n' | sort; find . -type f -exec sha1sum {} + | sort")
    }

    fn berth(&self, args: &[&str]) -> Cli {
        let mut cli = self.server.cli(args);
        cli.command.current_dir(self.path());
        cli
    }

    async fn inside(&self, name: &str, script: &str) -> String {
        self.berth(&["exec", name, "--", "bash", "-ec", script])
            .ok()
            .await
    }
}

const REPOSITORY: &str = "git init -q; git config user.name Me; git config user.email me@a.test";

#[tokio::test]
async fn of_two_agents_the_first_applies_and_the_second_conflicts_and_neither_sees_a_secret() {
    let project = Project::new(
        Berth::shared().await,
        &format!(
            "{REPOSITORY}; seq 20 > shared; seq 100 > old; touch gone tool; echo A=PLANTED > .env
            echo ignored > .gitignore; echo PLANTED > ignored; git add -A; git commit -qm first
            echo //r.test/:_authToken=PLANTED > .npmrc; git remote add origin https://me:PLANTED@g.test/a
            mkdir lib; cd lib; {REPOSITORY}; echo PLANTED > id_rsa; echo 1 > code
            git add -A; git commit -qm lib"
        ),
    );
    let start = |name| {
        project
            .berth(&["run", "shell", "--detach", "--name", name])
            .json()
    };
    let (first, _) = tokio::join!(start("first-agent"), start("second-agent"));
    let withheld = first["copy"]["withheld"].as_array().unwrap().iter();
    let withheld: Vec<_> = withheld
        .map(|item| item["path"].as_str().unwrap())
        .collect();
    assert_eq!(withheld, [".env", ".git/config", ".npmrc", "lib/id_rsa"]);
    for name in ["first-agent", "second-agent"] {
        let search =
            "git branch --show-current; git log --format=%s; { env; find ~ -type f -exec cat {} +
            for git in .git lib/.git ~/.berth/baseline; do
              git --git-dir=$git cat-file --batch-all-objects --batch
            done; } | grep -ac 'PLANTE[D]' || true";
        assert_eq!(
            project.inside(name, search).await,
            format!("berth/{name}\nfirst\n0\n")
        );
    }

    let work = "sed -i 's/^5$/first/' shared; mv old new; rm gone; chmod +x tool; printf '\\0\\377' > binary
        echo 2 > lib/code; echo x > ignored; git init -q made; echo y > made/Makefile; rm -rf .git";
    project.inside("first-agent", work).await;
    project
        .inside(
            "second-agent",
            "sed -i 's/^5$/second/' shared; echo z > extra",
        )
        .await;
    project.sh("sed -i 's/^20$/mine/' shared");
    let changes = project.berth(&["diff", "first-agent"]).json().await;
    let files = changes["files"].as_array().unwrap().iter();
    let listed: Vec<_> = files
        .map(|file| format!("{} {}", file["status"], file["path"]))
        .collect();
    let expected = "added binary, deleted gone, modified lib/code, added made/Makefile, renamed new, \
                    modified shared, modified tool";
    assert_eq!(listed.join(", ").replace('"', ""), expected);
    let shown = project.berth(&["diff", "first-agent"]).ok().await;
    assert!(
        shown.contains("-5\n+first\n") && shown.contains("! made/Makefile may run"),
        "{shown}"
    );

    let before = project.state();
    let refusal = project.berth(&["apply", "first-agent"]).fails().await;
    assert!(
        refusal.contains("--yes") && project.state() == before,
        "{refusal}"
    );
    project
        .berth(&["apply", "first-agent"])
        .input("y\n")
        .ok()
        .await;
    let look = "test -x tool -a ! -e gone -a ! -e old; sed -n '5p;$p' shared; tail -1 new
        od -An -tx1 binary; cat lib/code ignored .env .npmrc";
    let expected =
        "first\nmine\n100\n 00 ff\n2\nPLANTED\nA=PLANTED\n//r.test/:_authToken=PLANTED\n";
    assert_eq!(project.sh(look), expected);

    let before = project.state();
    let conflict = project
        .berth(&["apply", "second-agent", "--yes"])
        .fails()
        .await;
    assert!(conflict.contains("conflict in shared"), "{conflict}");
    assert_eq!(project.state(), before);
    project
        .berth(&["apply", "second-agent", "--yes", "extra"])
        .ok()
        .await;

    // What was applied is the base of what follows.
    project
        .inside("first-agent", "sed -i 's/^first$/again/' shared")
        .await;
    let applied = project
        .berth(&["apply", "first-agent", "--yes"])
        .json()
        .await;
    assert_eq!(applied["files"].as_array().unwrap().len(), 1);
    assert_eq!(project.sh("sed -n 5p shared; cat extra"), "again\nz\n");

    let trail = [
        "audit",
        "ls",
        "--sandbox",
        "second-agent",
        "--kind",
        "changes",
    ];
    let rows = project.berth(&trail).json().await;
    assert_eq!(rows[0]["detail"]["paths"], json!(["extra", "shared"]));
    assert_eq!(
        (&rows[1]["kind"], &rows[1]["outcome"]),
        (&json!("changes.apply"), &json!("conflict"))
    );
    project
        .berth(&["rm", "first-agent", "second-agent"])
        .ok()
        .await;
}

#[tokio::test]
async fn commits_come_back_as_a_branch_and_the_files_stay() {
    let project = Project::new(
        Berth::shared().await,
        &format!("{REPOSITORY}; echo 1 > a; echo A=1 > .env; git add -A; git commit -qm first"),
    );
    let work =
        "echo 2 > a; git commit -qam second; git mv a b; git commit -qm third; touch c; exit 3";
    let ran = project
        .berth(&["run", "shell", "--name", "brancher", "--", "-c", work])
        .output()
        .await;
    assert_eq!(ran.status.code(), Some(3), "{ran:?}");
    project
        .berth(&["apply", "brancher", "--yes", "--branch"])
        .ok()
        .await;
    let look = "git status --short; cat a; git log --format='%an %s' berth/brancher
        git ls-tree --name-only berth/brancher";
    assert_eq!(
        project.sh(look),
        "1\nMe third\nMe second\nMe first\n.env\nb\n"
    );
    project.berth(&["rm", "brancher"]).ok().await;
}

#[tokio::test]
async fn hostile_changes_are_shown_as_text_and_never_applied() {
    let project = Project::new(Berth::shared().await, "echo 1 > a");
    let work = r#"printf '\033]0;x\007\r\302\233' > a; touch $'\033[2J' $'\377'; ln -s /etc out
        mkdir .g$'\342\200\214'it; touch .g$'\342\200\214'it/config"#;
    project
        .berth(&["run", "shell", "--name", "hostile", "--", "-c", work])
        .ok()
        .await;
    let shown = project.berth(&["diff", "hostile"]).ok().await;
    assert!(shown.contains(r"+\u{1b}]0;x\u{7}\r"), "{shown}");
    assert!(
        !shown.contains(|letter: char| letter.is_control() && letter != '\n'),
        "{shown}"
    );
    assert_eq!(shown.matches("cannot be applied").count(), 4, "{shown}");
    let before = project.state();
    let refusal = project.berth(&["apply", "hostile", "--yes"]).fails().await;
    assert!(
        refusal.contains("cannot be applied") && !refusal.contains('\x1b'),
        "{refusal}"
    );

    let reviewed = project.berth(&["diff", "hostile", "a"]).json().await;
    project.inside("hostile", "echo swapped > a").await;
    let apply = [
        "apply",
        "hostile",
        "a",
        "--yes",
        "--id",
        reviewed["id"].as_str().unwrap(),
    ];
    assert!(
        project
            .berth(&apply)
            .fails()
            .await
            .contains("review them again")
    );
    let elsewhere = Project::new(project.server, "");
    assert!(elsewhere.berth(&apply).fails().await.contains("--into"));

    // The sandbox's git says whatever its owner likes.
    let forge = r#"cat > /usr/local/bin/git <<'GIT'
#!/bin/bash
[ "$1" = diff-index ] || exec /usr/bin/git "$@"
printf ':000000 100644 %040d %s A\0../escaped\0' 0 $(/usr/bin/git hash-object -w a)
GIT
chmod +x /usr/local/bin/git"#;
    project.inside("hostile", forge).await;
    let refusal = project.berth(&["apply", "hostile", "--yes"]).fails().await;
    assert!(
        refusal.contains("does not lie inside the folder"),
        "{refusal}"
    );
    assert_eq!(project.state(), before);
    project.berth(&["rm", "hostile"]).ok().await;
}
