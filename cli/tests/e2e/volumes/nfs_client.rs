//! Just enough of an NFS client to drive the server on loopback, without a VM.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};

use nfs3_types::mount::{self, dirpath, mountres3};
use nfs3_types::nfs3::{self, NFS_PROGRAM::*, *};
use nfs3_types::rpc::{auth_unix, call_body, fragment_header, msg_body, opaque_auth, rpc_msg};
use nfs3_types::xdr_codec::{Pack, Unpack};
use socket2::{Domain, Socket, Type};

use crate::harness::PATIENCE;

pub type Outcome<T> = Result<T, nfsstat3>;

pub struct NfsClient {
    pub stream: TcpStream,
    /// The user, and the group, that calls are made for.
    pub user: u32,
}

pub fn at(dir: &nfs_fh3, name: &str) -> diropargs3<'static> {
    diropargs3 {
        dir: dir.clone(),
        name: name.as_bytes().to_vec().into(),
    }
}

pub fn with_mode(mode: u32) -> sattr3 {
    sattr3 {
        mode: Nfs3Option::Some(mode),
        ..sattr3::default()
    }
}

impl NfsClient {
    /// From a port that only root can bind, as a kernel does.
    pub fn connect(server: SocketAddr) -> Self {
        let from = |port: u16| {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
            socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into())?;
            socket.connect(&server.into())?;
            io::Result::Ok(TcpStream::from(socket))
        };
        Self::over((665..1024).find_map(|port| from(port).ok()).unwrap())
    }

    pub fn over(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self { stream, user: 0 }
    }

    pub fn is_hung_up(&mut self) -> bool {
        match self.stream.read(&mut [0]) {
            Ok(length) => length == 0,
            Err(error) => error.kind() == io::ErrorKind::ConnectionReset,
        }
    }

    fn exchange(&mut self, prog: u32, proc: u32, arguments: &impl Pack) -> Vec<u8> {
        let user = auth_unix {
            uid: self.user,
            gid: self.user,
            ..auth_unix::default()
        };
        let body = msg_body::CALL(call_body {
            rpcvers: 2,
            prog,
            vers: 3,
            proc,
            cred: opaque_auth::auth_unix(&user),
            verf: opaque_auth::default(),
        });
        let mut record = Vec::new();
        rpc_msg { xid: 1, body }.pack(&mut record).unwrap();
        arguments.pack(&mut record).unwrap();
        let header = fragment_header::new(record.len().try_into().unwrap(), true);
        let framed = [&header.into_xdr_buf()[..], &record].concat();
        self.stream.write_all(&framed).unwrap();

        let (header, _) = fragment_header::unpack(&mut self.stream).unwrap();
        let (_, used) = rpc_msg::unpack(&mut self.stream).unwrap();
        let mut results = vec![0; header.fragment_length() as usize - used];
        self.stream.read_exact(&mut results).unwrap();
        results
    }

    /// Also checks that the answer has exactly the form that the protocol gives it.
    pub fn call<T: Unpack, Failure: Unpack>(
        &mut self,
        procedure: NFS_PROGRAM,
        arguments: impl Pack,
    ) -> Outcome<T> {
        let results = self.exchange(nfs3::PROGRAM, procedure as u32, &arguments);
        let (result, used) = Nfs3Result::<T, Failure>::unpack(&mut &results[..]).unwrap();
        assert_eq!(used, results.len());
        match result {
            Nfs3Result::Ok(value) => Ok(value),
            Nfs3Result::Err((status, _)) => Err(status),
        }
    }

    pub fn mount(&mut self, path: &str) -> Option<nfs_fh3> {
        let results = self.exchange(mount::PROGRAM, 1, &dirpath(path.as_bytes().into()));
        match mountres3::unpack(&mut &results[..]).unwrap().0 {
            mountres3::Ok(root) => Some(nfs_fh3 {
                data: root.fhandle.0.into_owned().into(),
            }),
            mountres3::Err(_) => None,
        }
    }

    pub fn lookup(&mut self, dir: &nfs_fh3, name: &str) -> Outcome<nfs_fh3> {
        let found = self.call::<LOOKUP3resok, LOOKUP3resfail>(NFSPROC3_LOOKUP, at(dir, name));
        Ok(found?.object)
    }

    pub fn stat(&mut self, file: &nfs_fh3) -> Outcome<fattr3> {
        self.call::<_, nfs3_types::xdr_codec::Void>(NFSPROC3_GETATTR, file.clone())
    }

    pub fn set(&mut self, file: &nfs_fh3, new_attributes: sattr3) -> Outcome<wcc_data> {
        let arguments = SETATTR3args {
            object: file.clone(),
            new_attributes,
            guard: Nfs3Option::None,
        };
        self.call::<_, SETATTR3resfail>(NFSPROC3_SETATTR, arguments)
    }

    fn make(&mut self, procedure: NFS_PROGRAM, arguments: impl Pack) -> Outcome<nfs_fh3> {
        let made = self.call::<CREATE3resok, CREATE3resfail>(procedure, arguments)?;
        Ok(made.obj.unwrap())
    }

    pub fn create(&mut self, dir: &nfs_fh3, name: &str) -> Outcome<nfs_fh3> {
        let (where_, how) = (at(dir, name), createhow3::GUARDED(with_mode(0o644)));
        self.make(NFSPROC3_CREATE, CREATE3args { where_, how })
    }

    pub fn create_once(&mut self, dir: &nfs_fh3, name: &str, verifier: u8) -> Outcome<nfs_fh3> {
        let (where_, how) = (
            at(dir, name),
            createhow3::EXCLUSIVE(createverf3([verifier; 8])),
        );
        self.make(NFSPROC3_CREATE, CREATE3args { where_, how })
    }

    pub fn mkdir(&mut self, dir: &nfs_fh3, name: &str) -> Outcome<nfs_fh3> {
        let (where_, attributes) = (at(dir, name), with_mode(0o755));
        self.make(NFSPROC3_MKDIR, MKDIR3args { where_, attributes })
    }

    pub fn symlink(&mut self, dir: &nfs_fh3, name: &str, target: &str) -> Outcome<nfs_fh3> {
        let symlink = symlinkdata3 {
            symlink_attributes: with_mode(0o777),
            symlink_data: target.as_bytes().into(),
        };
        let where_ = at(dir, name);
        self.make(NFSPROC3_SYMLINK, SYMLINK3args { where_, symlink })
    }

    pub fn link(&mut self, file: &nfs_fh3, link: diropargs3) -> Outcome<LINK3resok> {
        let file = file.clone();
        self.call::<_, LINK3resfail>(NFSPROC3_LINK, LINK3args { file, link })
    }

    pub fn rename(&mut self, from: diropargs3, to: diropargs3) -> Outcome<RENAME3resok> {
        self.call::<_, RENAME3resfail>(NFSPROC3_RENAME, RENAME3args { from, to })
    }

    pub fn remove(&mut self, dir: &nfs_fh3, name: &str) -> Outcome<REMOVE3resok> {
        self.call::<_, REMOVE3resfail>(NFSPROC3_REMOVE, at(dir, name))
    }

    pub fn write(&mut self, file: &nfs_fh3, offset: u64, data: &[u8]) -> Outcome<WRITE3resok> {
        let arguments = WRITE3args {
            file: file.clone(),
            offset,
            count: data.len().try_into().unwrap(),
            stable: stable_how::UNSTABLE,
            data: data.into(),
        };
        self.call::<_, WRITE3resfail>(NFSPROC3_WRITE, arguments)
    }

    pub fn read(&mut self, file: &nfs_fh3) -> Outcome<Vec<u8>> {
        let arguments = READ3args {
            file: file.clone(),
            offset: 0,
            count: u32::MAX,
        };
        let read = self.call::<READ3resok, READ3resfail>(NFSPROC3_READ, arguments)?;
        Ok(read.data.into_owned())
    }

    /// In pages so small that any directory takes several.
    pub fn list(&mut self, dir: &nfs_fh3) -> Vec<entryplus3<'static>> {
        let mut entries = Vec::<entryplus3>::new();
        loop {
            let arguments = READDIRPLUS3args {
                dir: dir.clone(),
                cookie: entries.last().map_or(0, |entry| entry.cookie),
                cookieverf: cookieverf3::default(),
                dircount: 1024,
                maxcount: 1024,
            };
            let page: Outcome<READDIRPLUS3resok> =
                self.call::<_, READDIRPLUS3resfail>(NFSPROC3_READDIRPLUS, arguments);
            let page = page.unwrap().reply;
            entries.extend(page.entries.0);
            if page.eof {
                return entries;
            }
        }
    }
}
