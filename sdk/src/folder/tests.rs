//! Copies and applies against real folders and the real git, with no sandbox.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use tempfile::TempDir;

use super::*;
use crate::{Commit, FileChange, Mode};

const COMMIT: &str = "git add -A; git commit -qm";
const LINES: &str = "1\n2\n3\n4\n5\n6\n7\n";

fn sh(folder: &Path, script: &str) -> String {
    let mut command = Command::new("bash");
    command
        .args(["-ec", script])
        .current_dir(folder)
        .env("GIT_CONFIG_GLOBAL", "/dev/null");
    for role in ["AUTHOR", "COMMITTER"] {
        command
            .env(format!("GIT_{role}_NAME"), "Me")
            .env(format!("GIT_{role}_EMAIL"), "me@a.test");
    }
    let output = command.output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

fn made_by(script: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    sh(folder.path(), script);
    folder
}

/// Unpacks what a sandbox would get, and gives its home.
fn copy(folder: &Path, options: &CopyOptions) -> (TempDir, Copied) {
    let (mut archive, home) = (Vec::new(), tempfile::tempdir().unwrap());
    let copied = pack::pack(&Folder::open(folder).unwrap(), options, &mut archive).unwrap();
    tar::Archive::new(archive.as_slice()).unpack(&home).unwrap();
    (home, copied)
}

/// Every file, and every object of every repository.
fn everything_in(home: &TempDir) -> String {
    let script = "find . -type f -exec cat {} +
        for head in $(find . -name HEAD); do
          git --git-dir=${head%/HEAD} fsck --strict --no-dangling >&2
          git --git-dir=${head%/HEAD} cat-file --batch-all-objects --batch
        done";
    sh(home.path(), script)
}

fn withheld(copied: &Copied) -> Vec<&str> {
    copied
        .withheld
        .iter()
        .map(|item| item.path.as_str())
        .collect()
}

#[test]
fn no_credential_enters_from_the_files_the_history_the_settings_or_a_submodule() {
    let token = format!("ghp_PLANTED{}", "0".repeat(29));
    let outer = made_by(&format!(
        "mkdir outside; echo PLANTED > outside/file
        git init -q lib; cd lib; echo A=PLANTED > .env; echo code > lib.c; {COMMIT} lib; cd ..
        git init -q top; cd top
        echo A=PLANTED > old.env; echo 'token = {token}' > a.py; mkdir moved; touch moved/file
        {COMMIT} 'first, with {token}'; git tag -a v1 -m 'tag {token}'
        git rm -q old.env; echo clean > a.py; echo ignored > .gitignore
        printf 'fund=false\n//r.test/:_authToken=PLANTED\n' > .npmrc
        git -c protocol.file.allow=always submodule -q add ../lib lib
        git config -f .gitmodules submodule.lib.url https://me:PLANTED@g.test/lib; {COMMIT} second
        git remote add origin https://me:PLANTED@g.test/top
        git -C lib remote set-url origin https://PLANTED@g.test/lib
        git config http.extraHeader 'Authorization: PLANTED'; echo PLANTED > .git/hooks/pre-push
        echo PLANTED > a.py; git stash -q
        echo PLANTED > ignored; echo PLANTED > lib/id_rsa; echo new > untracked
        git init -q --bare backup; echo PLANTED > backup/description
        git worktree add -q linked; rm -r moved; ln -s ../outside moved"
    ));
    let (home, copied) = copy(&outer.path().join("top"), &CopyOptions::default());
    assert!(!everything_in(&home).contains("PLANTED"));
    for path in [
        ".git/config",
        ".npmrc",
        "backup",
        "lib/.env",
        "lib/id_rsa",
        "linked/.npmrc",
        "old.env",
    ] {
        assert!(withheld(&copied).contains(&path), "{path} in {copied:?}");
    }
    let seen = sh(
        &home.path().join("work"),
        "git log --format=%s; git describe --abbrev=0; git branch --show-current
        git remote get-url origin; cat .npmrc untracked lib/lib.c; git -C lib log --format=%s",
    );
    let expected = "second\nfirst, with berth-withheld\nv1\nberth/work\nhttps://g.test/top\n\
                    fund=false\n//r.test/:_authToken=berth-withheld\nnew\ncode\nlib\n";
    assert_eq!((seen.as_str(), copied.history_rewritten), (expected, true));
}

#[test]
fn a_clean_history_keeps_its_ids_and_uncommitted_work_stays_uncommitted() {
    let outer = made_by(&format!(
        "git init -q top; cd top; echo 1 > a; echo 1 > 'b \"é\"'; touch gone; {COMMIT} one
        echo 2 > a; {COMMIT} two; git worktree add -q --detach ../linked
        git clone -q --depth 1 file://$PWD ../shallow
        echo 3 > a; rm gone; ln -s ./x//y link; echo A=1 > .env"
    ));
    let (top, look) = (
        outer.path().join("top"),
        "git log --format=%H; git status --short",
    );
    let trusted = vec![".env".into()];
    let (home, copied) = copy(
        &top,
        &CopyOptions {
            trusted,
            ..CopyOptions::default()
        },
    );
    assert_eq!(sh(&home.path().join("work"), look), sh(&top, look));
    assert_eq!((copied.files, copied.history_rewritten), (4, false));

    let depth = CopyOptions {
        depth: Some(1),
        ..CopyOptions::default()
    };
    for (folder, options, expected) in [
        ("linked", &CopyOptions::default(), "two\none\n"),
        ("linked", &depth, "two\n"),
        ("shallow", &CopyOptions::default(), "two\n"),
    ] {
        let (home, _) = copy(&outer.path().join(folder), options);
        everything_in(&home);
        let seen = sh(
            &home.path().join("work"),
            "git log --format=%s; git status --short",
        );
        assert_eq!(seen, expected);
    }
}

#[test]
fn a_plain_folder_and_a_subfolder_get_a_history_of_one_commit() {
    let files = "echo 1 > a; echo b > .gitignore; touch b .env; head -c 17M /dev/zero > large";
    let outer = made_by(&format!(
        "mkdir plain; cd plain; {files}; git init -q ../top; mkdir ../top/sub; cd ../top/sub; {files}"
    ));
    for folder in ["plain", "top/sub"] {
        let (home, copied) = copy(&outer.path().join(folder), &CopyOptions::default());
        let seen = sh(
            &home.path().join("work"),
            "git status --short; git ls-files; ls",
        );
        assert_eq!(seen, ".gitignore\na\nlarge\na\nlarge\n");
        assert_eq!(withheld(&copied), [".env"]);
    }
}

fn change(path: &str, old: Option<&str>, new: Option<&str>) -> FileChange {
    FileChange {
        path: path.into(),
        old_mode: old.map(|_| Mode::File),
        mode: new.map(|_| Mode::File),
        old_content: old.map(Into::into),
        content: new.map(Into::into),
        ..FileChange::default()
    }
}

fn with_mode(mode: Mode, change: FileChange) -> FileChange {
    FileChange {
        mode: Some(mode),
        ..change
    }
}

fn renamed(from: &str, change: FileChange) -> FileChange {
    FileChange {
        old_path: Some(from.into()),
        ..change
    }
}

fn state_of(folder: &Path) -> String {
    sh(
        folder,
        "find . -printf '%p %y %m %l\n' | sort; find . -type f -exec sha1sum {} + | sort",
    )
}

#[test]
fn changes_merge_with_newer_edits_and_twice_is_as_once() {
    let folder = made_by(
        "seq 7 | tee old | sed s/1/mine/ > merged; chmod 600 old
        mkdir was-folder; echo x | tee was-folder/f was-file > tool; ln merged hard-link",
    );
    let edited = LINES.replace('7', "theirs");
    let changes = [
        change("merged", Some(LINES), Some(&edited)),
        renamed("old", change("deep/er/new", Some(LINES), Some(&edited))),
        with_mode(Mode::Executable, change("tool", Some("x\n"), Some("x\n"))),
        with_mode(Mode::Symlink, change("link", None, Some("tool"))),
        change("binary", None, Some("\0\x01")),
    ];
    transaction::apply(folder.path(), &changes).unwrap();
    let once = state_of(folder.path());
    transaction::apply(folder.path(), &changes).unwrap();
    assert_eq!(state_of(folder.path()), once);

    let swaps = [
        change("was-folder", None, Some("file\n")),
        change("was-folder/f", Some("x\n"), None),
        change("was-file", Some("x\n"), None),
        change("was-file/f", None, Some("inner\n")),
    ];
    transaction::apply(folder.path(), &swaps).unwrap();
    let seen = sh(
        folder.path(),
        "test -x link; test ! -e old; grep -qx theirs deep/er/new; stat -c %a deep/er/new
        sed -n '1p;$p' merged; tail -1 hard-link; cat was-folder was-file/f binary",
    );
    assert_eq!(seen, "600\nmine\ntheirs\n7\nfile\ninner\n\0\x01");
}

#[test]
fn one_conflicting_or_hostile_change_leaves_everything_as_it_was() {
    let outer = made_by(
        "mkdir outside; echo x > outside/f; git init -q top; cd top; git init -q --bare store
        seq 7 | sed s/4/mine/ > both; mkdir folder; echo x | tee folder/f .env > good
        ln -s ../outside out; ln -s .git inner; ln -s ../outside/f file-link",
    );
    let before = state_of(outer.path());
    let added = |path| change(path, None, Some("x"));
    let link = |path, target| with_mode(Mode::Symlink, change(path, None, Some(target)));
    let absolute = outer.path().join("outside/new");
    for bad in [
        vec![change(
            "both",
            Some(LINES),
            Some(&LINES.replace('4', "theirs")),
        )],
        vec![change("both", Some(LINES), None)],
        vec![change("absent", Some("a"), Some("b"))],
        vec![added("both")],
        vec![added("../outside/new")],
        vec![added(absolute.to_str().unwrap())],
        vec![added("out/new")],
        vec![change("out/f", Some("x\n"), None)],
        vec![change("file-link", Some("x\n"), Some("y\n"))],
        vec![added("inner/hooks/pre-commit")],
        vec![added(".GIT/hooks/pre-commit")],
        vec![added("store/hooks/post-update")],
        vec![change("new/HEAD", None, Some("ref: refs/heads/main"))],
        vec![link("new", "../outside")],
        vec![renamed(".env", change("public", Some(""), Some("")))],
        vec![renamed("both", change("moved", Some(LINES), Some(LINES)))],
        vec![link("new", ".env")],
        vec![link("new", "out/f")],
        vec![added("twice"), added("twice")],
        // These pass the plan, and so have to be undone.
        vec![link("new", "out"), added("new/file")],
        vec![added("new/a/b"), added("new/a")],
        vec![
            added("a/HEAD"),
            added("a/commondir"),
            added("a/z/y"),
            added("a/z"),
        ],
    ] {
        let good = [
            change("good", Some("x\n"), Some("y\n")),
            change("folder/f", Some("x\n"), None),
        ];
        let outcome = transaction::apply(&outer.path().join("top"), &[&good, &*bad].concat());
        assert!(
            matches!(outcome, Err(Error::Conflict(_))),
            "{bad:?}: {outcome:?}"
        );
        assert_eq!(state_of(outer.path()), before, "{bad:?}");
    }
}

#[test]
fn a_branch_is_made_without_running_anything_that_is_configured() {
    let outer = made_by(&format!(
        "git init -q top; cd top; (echo token; seq 7) > a; echo '* filter=f merge=m' > .gitattributes
        {COMMIT} one; mkdir own-hooks"
    ));
    let (top, ran) = (outer.path().join("top"), outer.path().join("ran"));
    let program = outer.path().join("program");
    fs::write(&program, format!("#!/bin/sh\ntouch {}\n", ran.display())).unwrap();
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    for hook in ["reference-transaction", "post-index-change", "post-commit"] {
        symlink(&program, top.join("own-hooks").join(hook)).unwrap();
    }
    let keys = "core.fsmonitor filter.f.clean filter.f.smudge merge.m.driver gpg.program";
    let configure = format!(
        "for key in {keys}; do git config $key {}; done",
        program.display()
    );
    sh(
        &top,
        &format!(
            "git config core.hooksPath own-hooks; git config commit.gpgSign true; {configure}"
        ),
    );

    let (old, new) = (
        format!("withheld\n{LINES}"),
        format!("withheld\n{LINES}8\n"),
    );
    let commit = |files| Commit {
        author: "A <\ngent".into(),
        email: "a@a.test".into(),
        time: chrono::Utc::now(),
        message: "Work\x1b[2J\n".into(),
        files,
    };
    let commits = [
        commit(vec![change("a", Some(&old), Some(&new))]),
        commit(vec![change("\"b\"", None, Some("added\n"))]),
    ];
    let folder = Folder::open(&top).unwrap();
    let begin = || branch::NewBranch::check(&top, "work", folder.head().unwrap());
    let moves_a_secret = renamed("a", change("public", Some(&new), Some(&new)));
    for hostile in [change(".git/x", None, Some("")), moves_a_secret] {
        let hostile = [commits[0].clone(), commit(vec![hostile])];
        assert!(begin().unwrap().make(&hostile).is_err());
    }
    begin().unwrap().make(&commits).unwrap();
    assert!(begin().is_err());
    copy(&top, &CopyOptions::default());
    transaction::apply(&top, &commits[0].files).unwrap();
    assert!(!ran.exists());

    let seen = sh(
        &top,
        "git log --format='%an: %s' work; git show work:a 'work:\"b\"'",
    );
    assert_eq!(
        seen,
        format!("A gent: Work[2J\nA gent: Work[2J\nMe: one\ntoken\n{LINES}8\nadded\n")
    );
    let files = vec![
        change("own-hooks/pre-push", None, Some("")),
        change("a", None, Some("")),
    ];
    let mut changes = Changes {
        id: String::new(),
        files,
        commits: Vec::new(),
    };
    folder.flag(&mut changes);
    assert!(changes.files[0].runs_later.is_some() && changes.files[1].runs_later.is_none());
}
