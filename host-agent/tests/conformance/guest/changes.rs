//! A sandbox's changed files, carried into a fresh one.

use berth_proto::guest::{ExportChanges, ImportChanges, Sync};

use super::*;
use crate::harness::run;

const CHANGE: &str = r#"set -e; cd /opt
    mkdir -m 2750 private; seq 99999 > private/data; chown -R user:nogroup private
    ln private/data twin; ln -s private/data link; chown -h user link; mkfifo fifo
    install -m 4711 /bin/true setuid; truncate -s 8M sparse; touch .wh.twin $'odd\n\xff'
    python3 -c "import os; os.setxattr('twin', 'user.e2b.note', b'two\nlines')"
    echo more >> /etc/debian_version; chmod 600 /etc/issue.net; rm /etc/issue
    rm -r /etc/apt/apt.conf.d /etc/skel; mkdir /etc/skel; touch /etc/skel/only
    rm -r /etc/profile.d; touch /etc/profile.d; rm /etc/shells; mkdir /etc/shells"#;

const SHOW: &str = r#"cd /; shown='opt etc/apt etc/skel etc/issue* etc/debian* etc/profile.d etc/shells'
    find $shown -type d -printf '%p %M %u:%g\n' -o -printf '%p %M %u:%g %n %s %T@ %l\n' | sort
    md5sum opt/twin opt/sparse etc/debian_version
    python3 -c "import os; print(os.getxattr('/opt/private/data', 'user.e2b.note'))""#;

#[test]
fn every_kind_of_change_survives_two_exports() {
    run(async {
        let as_root = async |sandbox: &Sandbox, script| {
            let finished = sandbox.guest().run("root", script).await.unwrap();
            assert_eq!(finished.exit.code, 0, "{finished:?}");
            finished.output
        };
        let mut sandbox = Sandbox::start().await;
        as_root(&sandbox, CHANGE).await;
        let expected = as_root(&sandbox, SHOW).await;
        for _ in 0..2 {
            ask(&sandbox, Call::Sync(Sync {})).await.unwrap();
            let tar = download(&sandbox, Call::ExportChanges(ExportChanges {}))
                .await
                .unwrap();
            assert!(
                tar.len() < 16 << 20,
                "more than the changes: {} bytes",
                tar.len()
            );
            sandbox = Sandbox::start().await;
            upload(&sandbox, Call::ImportChanges(ImportChanges {}), &tar)
                .await
                .unwrap();
            assert_eq!(as_root(&sandbox, SHOW).await, expected);
            assert_eq!(
                sandbox.sh("sudo cat /etc/hostname").await,
                sandbox.spec.id.as_str()
            );
        }
    });
}
