//! ONC RPC over one connection: bounded records in, one reply for each.

use std::io::{self, Read, Write};

use nfs3_types::mount::{self, dirpath, fhandle3, mountres3, mountres3_ok, mountstat3};
use nfs3_types::nfs3::{self, NFS_PROGRAM as Procedure, nfsstat3};
use nfs3_types::rpc::{
    accept_stat_data, accepted_reply, auth_flavor, call_body, fragment_header, msg_body,
    opaque_auth, reply_body, rpc_msg,
};
use nfs3_types::xdr_codec::{self, Pack, Unpack};

use super::access::User;
use super::node::{Exports, Fault};

/// The most that one READ or WRITE moves.
pub const MAX_DATA_BYTES: u32 = 256 << 10;
const MAX_RECORD_BYTES: usize = MAX_DATA_BYTES as usize + (8 << 10);
const MNT: u32 = 1;
const UMNT: u32 = 3;
/// How many absent attributes follow the status of a call that failed.
const NO_ATTRIBUTES: usize = 0;
const ATTRIBUTES: usize = 1;
const ONE_CHANGE: usize = 2;

/// One call, and who makes it.
pub struct Session<'a> {
    pub exports: &'a Exports,
    pub user: User,
}

/// Ends at the first record that is too long or is no call.
pub fn converse(exports: &Exports, mut stream: impl Read + Write) -> io::Result<()> {
    loop {
        let record = read_record(&mut stream)?;
        let mut arguments = record.as_slice();
        let (message, _) = rpc_msg::unpack(&mut arguments).map_err(io::Error::other)?;
        let msg_body::CALL(call) = message.body else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let (status, results) = match dispatch(exports, &call, arguments) {
            Ok(results) => (accept_stat_data::SUCCESS, results),
            Err(status) => (status, Vec::new()),
        };
        stream.write_all(&frame(message.xid, status, &results).map_err(io::Error::other)?)?;
    }
}

fn read_record(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut record = Vec::new();
    loop {
        let mut header = [0; 4];
        stream.read_exact(&mut header)?;
        let (header, start) = (fragment_header::from(header), record.len());
        let end = start + header.fragment_length() as usize;
        if end > MAX_RECORD_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        record.resize(end, 0);
        stream.read_exact(&mut record[start..])?;
        if header.eof() {
            return Ok(record);
        }
    }
}

fn frame(xid: u32, reply_data: accept_stat_data, results: &[u8]) -> xdr_codec::Result<Vec<u8>> {
    let verf = opaque_auth::default();
    let body = msg_body::REPLY(reply_body::MSG_ACCEPTED(accepted_reply {
        verf,
        reply_data,
    }));
    let message = rpc_msg { xid, body };
    let length = message.packed_size() + results.len();
    let length = u32::try_from(length).map_err(|_| xdr_codec::Error::ObjectTooLarge(length))?;
    let mut frame = fragment_header::new(length, true).into_xdr_buf().to_vec();
    message.pack(&mut frame)?;
    frame.extend(results);
    Ok(frame)
}

type Results = Result<Vec<u8>, accept_stat_data>;

fn dispatch(exports: &Exports, call: &call_body, arguments: &[u8]) -> Results {
    match (call.prog, call.vers, call.proc) {
        (nfs3::PROGRAM, nfs3::VERSION, number) => {
            let user = User::of(&call.cred);
            let procedure = number.try_into();
            let procedure = procedure.map_err(|_| accept_stat_data::PROC_UNAVAIL)?;
            Session { exports, user }.dispatch(procedure, arguments)
        }
        (mount::PROGRAM, mount::VERSION, 0 | UMNT) => Ok(Vec::new()),
        (mount::PROGRAM, mount::VERSION, MNT) => encode(&export(exports, &decode(arguments)?)),
        (mount::PROGRAM, mount::VERSION, _) => Err(accept_stat_data::PROC_UNAVAIL),
        (nfs3::PROGRAM | mount::PROGRAM, ..) => {
            Err(accept_stat_data::PROG_MISMATCH { low: 3, high: 3 })
        }
        _ => Err(accept_stat_data::PROG_UNAVAIL),
    }
}

fn export(exports: &Exports, path: &dirpath) -> mountres3<'static> {
    let find = || {
        let index = str::from_utf8(&path.0).ok()?.strip_prefix('/')?;
        exports.root(index.parse().ok()?).ok()?.handle().ok()
    };
    find().map_or(mountres3::Err(mountstat3::MNT3ERR_NOENT), |root| {
        mountres3::Ok(mountres3_ok {
            fhandle: fhandle3(root.data),
            auth_flavors: vec![auth_flavor::AUTH_UNIX as u32],
        })
    })
}

impl Session<'_> {
    fn dispatch(&self, procedure: Procedure, input: &[u8]) -> Results {
        use Procedure::*;
        match procedure {
            NFSPROC3_NULL => Ok(Vec::new()),
            NFSPROC3_GETATTR => reply(self.getattr(decode(input)?), NO_ATTRIBUTES),
            NFSPROC3_LOOKUP => reply(self.lookup(decode(input)?), ATTRIBUTES),
            NFSPROC3_ACCESS => reply(self.access(decode(input)?), ATTRIBUTES),
            NFSPROC3_READLINK => reply(self.readlink(decode(input)?), ATTRIBUTES),
            NFSPROC3_READ => reply(self.read(decode(input)?), ATTRIBUTES),
            NFSPROC3_READDIR => reply(self.readdir(decode(input)?), ATTRIBUTES),
            NFSPROC3_READDIRPLUS => reply(self.readdirplus(decode(input)?), ATTRIBUTES),
            NFSPROC3_FSSTAT => reply(self.fsstat(decode(input)?), ATTRIBUTES),
            NFSPROC3_FSINFO => reply(self.fsinfo(decode(input)?), ATTRIBUTES),
            NFSPROC3_PATHCONF => reply(self.pathconf(decode(input)?), ATTRIBUTES),
            NFSPROC3_SETATTR => reply(self.setattr(decode(input)?), ONE_CHANGE),
            NFSPROC3_WRITE => reply(self.write(decode(input)?), ONE_CHANGE),
            NFSPROC3_COMMIT => reply(self.commit(decode(input)?), ONE_CHANGE),
            NFSPROC3_CREATE => reply(self.create(decode(input)?), ONE_CHANGE),
            NFSPROC3_MKDIR => reply(self.mkdir(decode(input)?), ONE_CHANGE),
            NFSPROC3_SYMLINK => reply(self.symlink(decode(input)?), ONE_CHANGE),
            NFSPROC3_REMOVE => reply(self.remove(decode(input)?), ONE_CHANGE),
            NFSPROC3_RMDIR => reply(self.rmdir(decode(input)?), ONE_CHANGE),
            NFSPROC3_RENAME => reply(self.rename(decode(input)?), 2 * ONE_CHANGE),
            NFSPROC3_LINK => reply(self.link(decode(input)?), ATTRIBUTES + ONE_CHANGE),
            // A volume holds no device, pipe or socket, so nothing that opens a file can hang.
            NFSPROC3_MKNOD => reply::<u32>(Err(Fault(nfsstat3::NFS3ERR_NOTSUPP)), ONE_CHANGE),
        }
    }
}

fn reply<T: Pack>(outcome: Result<T, Fault>, absent_attributes: usize) -> Results {
    Ok(match outcome {
        Ok(results) => [encode(&nfsstat3::NFS3_OK)?, encode(&results)?].concat(),
        Err(Fault(status)) => {
            [encode(&status)?, encode(&false)?.repeat(absent_attributes)].concat()
        }
    })
}

fn decode<T: Unpack>(mut input: &[u8]) -> Result<T, accept_stat_data> {
    let (value, _) = T::unpack(&mut input).map_err(|_| accept_stat_data::GARBAGE_ARGS)?;
    Ok(value)
}

fn encode(value: &impl Pack) -> Results {
    let mut bytes = Vec::with_capacity(value.packed_size());
    let packed = value.pack(&mut bytes);
    packed
        .map(|_| bytes)
        .map_err(|_| accept_stat_data::SYSTEM_ERR)
}
