//! Files, directories, archives and watches.

use berth_proto::guest::{
    Entry, FileChange, GetUsage, ListDir, MakeDir, Move, ReadArchive, ReadFile, Remove, Stat,
    Watch, WriteArchive, WriteFile,
};

use super::*;
use crate::harness::{MIB, RESOURCES, run};

pub fn write(path: &str) -> Call {
    Call::WriteFile(WriteFile {
        path: path.into(),
        ..WriteFile::default()
    })
}

pub fn read(path: &str) -> Call {
    Call::ReadFile(ReadFile {
        path: path.into(),
        ..ReadFile::default()
    })
}

fn rename(source: &str, destination: &str) -> Call {
    let (source, destination) = (source.into(), destination.into());
    Call::Move(Move {
        source,
        destination,
    })
}

fn entries(answers: Result<Vec<Body>, GuestError>) -> Vec<Entry> {
    let entry = |body| match body {
        Body::Entry(entry) => entry,
        other => panic!("expected an entry, got {other:?}"),
    };
    answers.unwrap().into_iter().map(entry).collect()
}

#[test]
fn new_files_and_their_parents_are_the_users_and_read_back() {
    run(async {
        let sandbox = Sandbox::start().await;
        let content: Vec<u8> = (0..=255).cycle().take(3 << 20).collect();
        let request = Call::WriteFile(WriteFile {
            path: "/opt/a/file".into(),
            metadata: [("author".into(), "me".into())].into(),
            mode: None,
        });
        let entry = entries(upload(&sandbox, request, &content).await).remove(0);
        assert_eq!((entry.size, &*entry.permissions), (3 << 20, "-rw-r--r--"));
        assert_eq!(entry.metadata["author"], "me");
        let owners = sandbox
            .sh("echo $(stat -c %U:%G /opt /opt/a /opt/a/file)")
            .await;
        assert_eq!(owners, "root:root user:user user:user");

        assert!(download(&sandbox, read("/opt/a/file")).await.unwrap() == content);
        let (path, offset, length) = ("/opt/a/file".into(), 258, Some(2));
        let range = download(
            &sandbox,
            Call::ReadFile(ReadFile {
                path,
                offset,
                length,
            }),
        )
        .await;
        assert_eq!(range.unwrap(), [2, 3]);
        assert!(
            download(&sandbox, read("/proc/version"))
                .await
                .unwrap()
                .starts_with(b"Linux")
        );

        let entry = entries(upload(&sandbox, write("/opt/a/file"), b"x").await).remove(0);
        assert_eq!((entry.size, entry.metadata.len()), (1, 0));
    });
}

#[test]
fn the_wrong_kind_of_file_is_refused_at_once() {
    use ErrorCode::{AlreadyExists, Invalid, NotFound};
    run(async {
        let sandbox = Sandbox::start().await;
        sandbox.sh("mkfifo fifo; touch file").await;
        let list = |path: &str| {
            Call::ListDir(ListDir {
                path: path.into(),
                depth: 1,
            })
        };
        for (call, code) in [
            (read("missing"), NotFound),
            (read("~"), Invalid),
            (read("fifo"), Invalid),
            (read("/dev/zero"), Invalid),
            (write("fifo"), Invalid),
            (write("~"), Invalid),
            (write("file/below"), Invalid),
            (list("file"), Invalid),
            (list("missing"), NotFound),
            (rename("missing", "other"), NotFound),
            (
                Call::Stat(Stat {
                    path: "file/below".into(),
                }),
                NotFound,
            ),
            (Call::MakeDir(MakeDir { path: "~".into() }), AlreadyExists),
            (
                Call::MakeDir(MakeDir {
                    path: "file".into(),
                }),
                Invalid,
            ),
            (
                Call::Remove(Remove {
                    path: String::new(),
                }),
                Invalid,
            ),
        ] {
            assert_eq!(
                refusal(upload(&sandbox, call.clone(), b"").await),
                code,
                "{call:?}"
            );
        }
    });
}

#[test]
fn trees_are_listed_moved_and_removed() {
    run(async {
        let sandbox = Sandbox::start().await;
        sandbox
            .sh("mkdir -p t/a/b t/c; touch t/a/b/deep; ln -s a t/link")
            .await;
        for (from, to) in [
            ("t", "/dev/shm/t"),
            ("/dev/shm/t", "new/t"),
            ("/etc/skel", "skel"),
        ] {
            ask(&sandbox, rename(from, to)).await.unwrap();
            sandbox.sh(&format!("test ! -e {from}")).await;
        }
        let owners = sandbox
            .sh("echo $(stat -c %U new/t/a/b/deep skel/.bashrc)")
            .await;
        assert_eq!(owners, "user root");
        let list = Call::ListDir(ListDir {
            path: "new/t".into(),
            depth: 2,
        });
        let listed = entries(ask(&sandbox, list).await);
        let names: Vec<_> = listed.iter().map(|entry| &entry.name).collect();
        assert_eq!(names, ["a", "b", "c", "link"]);
        assert!(listed[2].size > 0);
        assert_eq!(
            listed[3].symlink_target.as_deref(),
            Some("/home/user/new/t/a")
        );
        for _ in 0..2 {
            ask(&sandbox, Call::Remove(Remove { path: "new".into() }))
                .await
                .unwrap();
        }
        sandbox.sh("test ! -e new").await;
    });
}

#[test]
fn a_directory_travels_as_a_tar() {
    run(async {
        let sandbox = Sandbox::start().await;
        sandbox
            .sh("mkdir -p a/empty; seq 99999 > a/run; chmod 750 a/run; ln -s run a/link")
            .await;
        let tar = download(
            &sandbox,
            Call::ReadArchive(ReadArchive { path: "a".into() }),
        )
        .await;
        let unpack = Call::WriteArchive(WriteArchive {
            path: "/opt/b".into(),
        });
        upload(&sandbox, unpack.clone(), &tar.unwrap())
            .await
            .unwrap();
        let show = |dir| format!("cd {dir}; find -printf '%p %M %u %l\\n' | sort; md5sum run");
        assert_eq!(
            sandbox.sh(&show("/opt/b")).await,
            sandbox.sh(&show("a")).await
        );
        assert_eq!(
            refusal(upload(&sandbox, unpack, &[7; 600]).await),
            ErrorCode::Invalid
        );
    });
}

#[test]
fn an_upload_to_a_full_disk_says_so_and_leaves_nothing() {
    run(async {
        let sandbox = Sandbox::start().await;
        let shown = sandbox.sh("df -B1 --output=size /tmp | tail -1").await;
        assert!(shown.parse::<u64>().unwrap() <= RESOURCES.disk_bytes());
        sandbox
            .sh("head -c 2M /dev/zero > spare; cat /dev/zero > fill; rm spare")
            .await;
        let usage = ask(&sandbox, Call::GetUsage(GetUsage {})).await.unwrap();
        assert!(matches!(usage[..], [Body::Usage(usage)] if usage.disk_used_bytes > 256 * MIB));
        let outcome = upload(&sandbox, write("big"), &vec![1; 48 << 20]).await;
        assert_eq!(refusal(outcome), ErrorCode::DiskFull);
        sandbox.sh("test ! -e big && sudo true").await;
    });
}

#[test]
fn a_watch_reports_each_change_in_a_tree() {
    use FileChange::{Chmod, Create, Remove, Rename, Write};
    run(async {
        let sandbox = Sandbox::start().await;
        let watch = Call::Watch(Watch {
            path: "/opt".into(),
            recursive: true,
            include_entry: true,
            ..Watch::default()
        });
        let mut watch = sandbox.guest().open(watch).await.unwrap();
        assert!(matches!(next(&mut watch).await, Ok(Some(Body::Ready(_)))));
        let mut expect = async |changes: &[(FileChange, &str)]| {
            for (change, name) in changes {
                let Some(Body::FileEvent(event)) = next(&mut watch).await.unwrap() else {
                    panic!("expected an event");
                };
                assert_eq!((event.change(), &*event.name), (*change, *name));
                assert_eq!(event.entry.is_some(), !matches!(change, Remove | Rename));
            }
        };
        sandbox.sh("sudo mkdir /opt/d").await;
        expect(&[(Create, "d")]).await;
        // E2B's own tests count these three.
        upload(&sandbox, write("/opt/d/a"), b"x").await.unwrap();
        expect(&[(Create, "d/a"), (Chmod, "d/a"), (Write, "d/a")]).await;
        sandbox.sh("sudo mv /opt/d/a /opt/b").await;
        expect(&[(Rename, "d/a"), (Create, "b")]).await;
        sandbox.sh("sudo rm /opt/b").await;
        expect(&[(Remove, "b")]).await;
    });
}
