//! A guest reaches the gateway's two sockets in its own slot, and nothing else.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use berth_proto::wire::{GATEWAY_ADDRESS, GATEWAY_DNS_PORT, GATEWAY_TCP_PORT, GUEST_ADDRESS};
use socket2::{Socket, Type};

use crate::harness::{Sandbox, eventually, patience, run};

/// Reserved for documentation.
const ELSEWHERE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

/// Makes sure that nothing which the test sends can leave the slot.
async fn start_without_uplink() -> Sandbox {
    let sandbox = Sandbox::start().await;
    // Connecting a UDP socket looks up the route and sends nothing.
    let probe = sandbox.machine.slot().socket(Type::DGRAM).unwrap();
    let routed = probe.connect(&SocketAddr::from((ELSEWHERE, 9)).into());
    assert_eq!(routed.unwrap_err().kind(), ErrorKind::NetworkUnreachable);
    sandbox
}

fn bind_in_slot(sandbox: &Sandbox, kind: Type, port: u16) -> Socket {
    let socket = sandbox.machine.slot().socket(kind).unwrap();
    let address = SocketAddr::from((GATEWAY_ADDRESS, port));
    socket.bind(&address.into()).unwrap();
    socket.set_read_timeout(Some(patience())).unwrap();
    if kind == Type::STREAM {
        socket.listen(8).unwrap();
    }
    socket
}

async fn tcp_is_refused(sandbox: &Sandbox, address: Ipv4Addr, port: u16) -> bool {
    let script = format!("(echo > /dev/tcp/{address}/{port}) 2>&1; true");
    sandbox.sh(&script).await.contains("Connection refused")
}

#[test]
fn tcp_reaches_the_gateway_with_its_destination_or_is_refused_without_one() {
    run(async {
        let sandbox = start_without_uplink().await;
        assert!(tcp_is_refused(&sandbox, ELSEWHERE, 443).await);

        let gateway = bind_in_slot(&sandbox, Type::STREAM, GATEWAY_TCP_PORT);
        assert!(!tcp_is_refused(&sandbox, ELSEWHERE, 443).await);
        let (connection, _) = gateway.accept().unwrap();
        let destination = connection.original_dst_v4().unwrap().as_socket();
        assert_eq!(destination, Some((ELSEWHERE, 443).into()));
    });
}

#[test]
fn dns_for_any_server_reaches_the_gateway() {
    run(async {
        let sandbox = start_without_uplink().await;
        let resolver = bind_in_slot(&sandbox, Type::DGRAM, GATEWAY_DNS_PORT);
        let resolver = std::net::UdpSocket::from(resolver);
        let echo = std::thread::spawn(move || {
            for _ in 0..2 {
                let mut query = [0; 16];
                let (length, guest) = resolver.recv_from(&mut query).unwrap();
                resolver.send_to(&query[..length], guest).unwrap();
            }
        });
        for server in [GATEWAY_ADDRESS, ELSEWHERE] {
            let ask = format!("exec 3<> /dev/udp/{server}/53; echo query >&3; head -1 <&3");
            assert_eq!(sandbox.sh(&ask).await, "query");
        }
        echo.join().unwrap();
    });
}

#[test]
fn other_udp_is_refused_every_time_and_there_is_no_ipv6() {
    run(async {
        let sandbox = start_without_uplink().await;
        let _bystander = bind_in_slot(&sandbox, Type::DGRAM, 443);
        let seconds = patience().as_secs();
        let program = format!(
            "from socket import *
refused = 0
for address in ['{ELSEWHERE}', '{GATEWAY_ADDRESS}'] * 30:
    udp = socket(AF_INET, SOCK_DGRAM)
    udp.settimeout({seconds})
    udp.connect((address, 443))
    try:
        udp.send(b'x')
        udp.recv(1)
    except ConnectionRefusedError:
        refused += 1
print(refused)"
        );
        assert_eq!(sandbox.python(&program).await, "60");
        assert_eq!(sandbox.sh("ip -6 route show default").await, "");
    });
}

#[test]
fn a_guest_reaches_neither_the_host_nor_another_guest() {
    run(async {
        let (sandbox, other) = tokio::join!(start_without_uplink(), start_without_uplink());
        let on_host = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let port = on_host.local_addr().unwrap().port();
        let _in_slot = bind_in_slot(&sandbox, Type::STREAM, port);
        let _other_gateway = bind_in_slot(&other, Type::STREAM, GATEWAY_TCP_PORT);
        let serve = format!(
            "import socket, time; s = socket.create_server(('', {port})); time.sleep(3600)"
        );
        other
            .sh(&format!("python3 -c \"{serve}\" &> /dev/null &"))
            .await;
        let listening = async || !tcp_is_refused(&other, GUEST_ADDRESS, port).await;
        eventually("the other guest listens", listening).await;

        for address in [Ipv4Addr::LOCALHOST, GATEWAY_ADDRESS, GUEST_ADDRESS] {
            assert!(tcp_is_refused(&sandbox, address, port).await, "{address}");
        }
        on_host.set_nonblocking(true).unwrap();
        assert_eq!(on_host.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    });
}
