//! Programs trust the installation's root with no set-up.

use berth_proto::guest::Trust;

use super::*;
use crate::harness::run;

const CERTIFY: &str = "set -e; mkdir /tmp/site; cd /tmp/site
    new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
    $new -subj /CN=root -keyout root.key -out root.pem 2> /dev/null
    $new -subj /CN=site -keyout site.key -out site.pem -CA root.pem -CAkey root.key \
        -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE 2> /dev/null
    git init -q --bare repo; git -C repo update-server-info; cat root.pem";

const SERVE: &str = "cd /tmp/site; exec python3 -c \"
import http.server, ssl
server = http.server.ThreadingHTTPServer(('127.0.0.1', 8443), http.server.SimpleHTTPRequestHandler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain('site.pem', 'site.key')
server.socket = context.wrap_socket(server.socket, server_side=True)
print('listening', flush=True)
server.serve_forever()\"";

const CLIENTS: [&str; 5] = [
    "curl -fsS $URL",
    "git ls-remote $URL/repo",
    "/usr/lib/apt/apt-helper download-file $URL/root.pem /tmp/fetched$RANDOM",
    "python3 -c \"import urllib.request as u, pip._vendor.requests as r; u.urlopen('$URL'); r.get('$URL')\"",
    "node -e \"require('https').get('$URL', answer => answer.resume())\"",
];

#[test]
fn clients_trust_the_root_also_under_sudo_and_after_the_bundle_is_rebuilt() {
    run(async {
        let sandbox = Sandbox::start().await;
        let certificate_pem = sandbox.sh(CERTIFY).await;
        Running::start(&sandbox, bash(SERVE))
            .await
            .expect("listening")
            .await;
        let fetch = |client: &str| format!("URL=https://localhost:8443; {client}");
        let refused = sandbox.sh(&fetch(&format!("! {}", CLIENTS[0]))).await;
        assert!(refused.contains("certificate"), "{refused}");

        ask(&sandbox, Call::Trust(Trust { certificate_pem }))
            .await
            .unwrap();
        for client in CLIENTS {
            sandbox.sh(&fetch(client)).await;
        }
        // With no public roots selected it makes the bundle from ours alone, and quickly.
        let rebuild = "sudo sh -c ': > /etc/ca-certificates.conf; rm /etc/ssl/certs/*; update-ca-certificates'";
        sandbox.sh(rebuild).await;
        for client in CLIENTS {
            sandbox.sh(&fetch(&format!("sudo {client}"))).await;
        }
    });
}
