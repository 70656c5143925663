//! What the `base` template promises, under the driver's kernel.

use crate::harness::{Sandbox, run};

#[test]
fn the_user_has_a_home_sudo_and_shared_folders() {
    run(async {
        let sandbox = Sandbox::start().await;
        let script = "echo $(id -un) $(id -gn) $HOME $(umask) $(sudo id -u)
                      touch ~/a /code/a /tmp/a /usr/local/bin/a && ! touch /etc/a 2> /dev/null";
        assert_eq!(sandbox.sh(script).await, "user user /home/user 0022 0");
    });
}

#[test]
fn the_languages_and_tools_work() {
    run(async {
        let sandbox = Sandbox::start().await;
        let script = "set -e
            for tool in apt-get curl g++ npm pgrep ps ss ssh; do command -v $tool > /dev/null; done
            python -c 'import ssl; print(ssl.create_default_context().cert_store_stats()[\"x509\"] > 0)'
            node -p '1 + 1'
            echo 'int main() { return 3; }' > three.c; make -s three; ./three || echo $?
            git init -q repository; git -C repository rev-parse --is-inside-work-tree";
        assert_eq!(sandbox.sh(script).await, "True\n2\n3\ntrue");
    });
}

#[test]
fn the_user_installs_a_wheel_without_flags() {
    run(async {
        let sandbox = Sandbox::start().await;
        let make_wheel = r"from zipfile import ZipFile
with ZipFile('demo-1-py3-none-any.whl', 'w') as wheel:
    wheel.writestr('demo.py', 'print(__file__)')
    wheel.writestr('demo-1.dist-info/METADATA', 'Metadata-Version: 2.1\nName: demo\nVersion: 1\n')
    wheel.writestr('demo-1.dist-info/WHEEL', 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n')
    wheel.writestr('demo-1.dist-info/RECORD', '')";
        sandbox.python(make_wheel).await;
        sandbox.sh("pip install demo-1-py3-none-any.whl").await;
        let place = sandbox.python("import demo").await;
        assert!(place.starts_with("/usr/local/lib/"), "{place}");
    });
}
