//! The two namespaces of a test, and the outside one's name server.

use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::process::Command;
use std::sync::{Arc, Mutex};

use berth_gateway::Sockets;
use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::rdata::TXT;
use hickory_proto::rr::{RData, Record, RecordType};
use nix::sched::{CloneFlags, setns, unshare};
use socket2::SockRef;

const LISTENER_PORT: u16 = 1022;
pub const RESOLVER: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 53);

pub struct Namespaces {
    guest: File,
    outside: File,
}

impl Namespaces {
    /// Leaves this thread, and so all that it starts, in the outside namespace.
    pub fn enter() -> Self {
        let guest = fresh_namespace();
        let redirect = format!(
            "table ip guest {{ chain output {{ type nat hook output priority -100; \
             meta l4proto tcp redirect to :{LISTENER_PORT}; }}; }}"
        );
        run("nft", &[&redirect]);
        Self {
            guest,
            outside: fresh_namespace(),
        }
    }

    pub fn as_guest<T>(&self, make_socket: impl FnOnce() -> T) -> T {
        setns(&self.guest, CloneFlags::CLONE_NEWNET).unwrap();
        let socket = make_socket();
        setns(&self.outside, CloneFlags::CLONE_NEWNET).unwrap();
        socket
    }

    /// `None` while an earlier gateway still holds them.
    pub fn sockets(&self) -> Option<Sockets> {
        self.as_guest(|| {
            let tcp = TcpListener::bind((Ipv4Addr::LOCALHOST, LISTENER_PORT)).ok()?;
            SockRef::from(&tcp).listen(1024).unwrap();
            Some(Sockets {
                tcp,
                dns: UdpSocket::bind(RESOLVER).ok()?,
            })
        })
    }
}

/// Every address in it is its own loopback.
fn fresh_namespace() -> File {
    unshare(CloneFlags::CLONE_NEWNET).expect("the gateway's tests need root");
    run("ip", &["link", "set", "lo", "up"]);
    run("ip", &["route", "add", "local", "default", "dev", "lo"]);
    File::open("/proc/thread-self/ns/net").unwrap()
}

fn run(program: &str, arguments: &[&str]) {
    let status = Command::new(program).args(arguments).status();
    assert!(status.unwrap().success(), "{program} {arguments:?}");
}

/// Answers from a fixed table, and notes every name that it is asked for.
#[derive(Clone, Default)]
pub struct NameServer {
    asked: Arc<Mutex<Vec<String>>>,
}

impl NameServer {
    pub async fn start(address: SocketAddr, table: &'static [(&str, Ipv4Addr)]) -> Self {
        let socket = tokio::net::UdpSocket::bind(address).await.unwrap();
        let server = Self::default();
        let asked = server.asked.clone();
        tokio::spawn(async move {
            let mut datagram = [0; 512];
            while let Ok((length, client)) = socket.recv_from(&mut datagram).await {
                let mut message = Message::from_vec(&datagram[..length])
                    .unwrap()
                    .into_response();
                message.metadata.recursion_available = true;
                let question = message.queries[0].clone();
                let name = question.name.to_ascii().trim_end_matches('.').to_owned();
                let entry = table.iter().find(|(known, _)| *known == name);
                let record = |data| Record::from_rdata(question.name.clone(), 60, data);
                match (entry, question.query_type) {
                    (None, _) => message.metadata.response_code = ResponseCode::NXDomain,
                    (Some((_, address)), RecordType::A) => {
                        message.answers.push(record(RData::A((*address).into())))
                    }
                    (Some(_), RecordType::TXT) => message.answers.push(record(RData::TXT(
                        TXT::try_new([*b"note"].into_iter()).unwrap(),
                    ))),
                    _ => {}
                }
                asked.lock().unwrap().push(name);
                socket
                    .send_to(&message.to_vec().unwrap(), client)
                    .await
                    .unwrap();
            }
        });
        server
    }

    pub fn was_asked_for(&self, part: &str) -> bool {
        self.asked
            .lock()
            .unwrap()
            .iter()
            .any(|name| name.contains(part))
    }
}
