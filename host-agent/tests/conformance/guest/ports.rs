//! Forwarded ports, and who can reach the agent's own.

use berth_host_agent::guest::{Guest, GuestKey};
use berth_proto::guest::{Dial, Hello, ListPorts, Ping};
use berth_proto::wire::{self, AGENT_PORT, GUEST_ADDRESS};

use super::*;
use crate::harness::run;

fn dial(port: u16) -> Call {
    Call::Dial(Dial { port: port.into() })
}

#[test]
fn a_port_is_reached_on_whichever_address_it_listens() {
    run(async {
        let sandbox = Sandbox::start().await;
        assert_eq!(
            refusal(ask(&sandbox, dial(8000)).await),
            ErrorCode::PortClosed
        );
        let own = GUEST_ADDRESS.to_string();
        for (port, address) in [(8001, "127.0.0.1"), (8002, "::1"), (8003, &own)] {
            let serve = format!(
                "from socket import *
family = AF_INET6 if ':' in '{address}' else AF_INET
server = create_server(('{address}', {port}), family=family)
print('listening', flush=True)
peer, _ = server.accept()
peer.sendall(peer.makefile('rb').read().upper())"
            );
            let script = bash(&format!("python3 - <<'END'\n{serve}\nEND"));
            let mut server = Running::start(&sandbox, script).await;
            server.expect("listening").await;
            let listed = ask(&sandbox, Call::ListPorts(ListPorts {})).await.unwrap();
            let (port_number, address) = (port.into(), address.to_owned());
            assert_eq!(
                listed,
                [Body::Port(berth_proto::guest::Port {
                    port: port_number,
                    address
                })]
            );

            let answers = upload(&sandbox, dial(port), b"hello").await.unwrap();
            assert!(matches!(&answers[..], [Body::Ready(_), Body::Data(data)] if data == "HELLO"));
            assert_eq!(server.exit().await.code, 0);
        }
    });
}

#[test]
fn neither_a_guest_process_with_the_key_nor_a_dial_can_command_the_agent() {
    run(async {
        let sandbox = Sandbox::start().await;
        assert_eq!(
            refusal(ask(&sandbox, dial(AGENT_PORT)).await),
            ErrorCode::Denied
        );

        let hello = Hello {
            version: wire::VERSION,
            key: sandbox.guest().key.0,
            request: Some(as_user("root", Call::Start(bash("touch /tmp/commanded")))),
        };
        let mut bytes = Vec::new();
        wire::encode(&hello, &mut bytes).unwrap();
        let program = format!(
            "import socket
for address in ['127.0.0.1', '{GUEST_ADDRESS}']:
    agent = socket.create_connection((address, {AGENT_PORT}))
    try:
        agent.sendall(bytes({bytes:?}))
        print(len(agent.recv(99)))
    except ConnectionError:
        print(0)"
        );
        assert_eq!(sandbox.python(&program).await, "0\n0");
        sandbox
            .sh("test ! -e /tmp/commanded && ! kill -0 1 && ! ls /run/berth/private")
            .await;
    });
}

#[test]
fn a_new_key_shuts_out_the_old_one_and_its_calls_but_spares_their_processes() {
    run(async {
        let sandbox = Sandbox::start().await;
        let command = Running::start(&sandbox, bash("sleep 300")).await;
        let watch = Call::Watch(berth_proto::guest::Watch::default());
        let mut watch = sandbox.guest().open(watch).await.unwrap();
        next(&mut watch).await.unwrap();

        let key = GuestKey::random();
        for _ in 0..2 {
            sandbox
                .guest()
                .claim(key.clone(), Claim::default())
                .await
                .unwrap();
        }
        assert!(command.finish().await.is_err());
        assert!(next(&mut watch).await.is_err());
        for key in [sandbox.guest().key, GuestKey::default()] {
            let stranger = Guest {
                key,
                ..sandbox.guest()
            };
            assert_eq!(
                refusal(stranger.call(Call::Ping(Ping {})).await),
                ErrorCode::WrongKey
            );
        }
        let owner = Guest {
            key,
            ..sandbox.guest()
        };
        assert_eq!(owner.run("", "pgrep -x sleep").await.unwrap().exit.code, 0);
    });
}
