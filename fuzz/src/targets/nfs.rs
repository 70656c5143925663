//! The NFS server, on a real volume that is emptied before each input.
//!
//! A handle is the byte 0, an inode's number in 4 bytes with the lowest first, and 4 zeros. The
//! root is inode 2, root's private file is 11, and new files follow.

use std::fs::{self, OpenOptions};
use std::io::{self, Cursor, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::sync::{LazyLock, Mutex, PoisonError};

use berth_host_agent::fuzz::{Exports, converse};
use berth_host_agent::volumes::Images;
use berth_model::HostId;
use berth_model::volume::{SIZE_MIB, VolumeId};
use bytes::{Buf, BufMut};

use crate::input::{holds, parts};
use crate::jail;

const PRIVATE_PATH: &str = "/private";
const PRIVATE_TEXT: &[u8] = b"for the eyes of root alone";
const USER_ID: u32 = 1000;
const NFS_PROGRAM: u32 = 100_003;
const LAST_FRAGMENT: u32 = 1 << 31;
const MAX_REPLY_BYTES: usize = 264 << 10;

static VOLUME: LazyLock<Mutex<OwnedFd>> = LazyLock::new(|| {
    // In memory, since the server syncs after every change. The mount outlives the image's name.
    let folder = tempfile::tempdir_in("/dev/shm").expect("make a folder");
    let images = Images::new(HostId::random(), folder.path().into(), 0);
    let id = VolumeId::random();
    let formatted = images.format(id, *SIZE_MIB.start());
    formatted.expect("this target needs root");
    Mutex::new(images.mount(id, false).expect("mount the volume"))
});

/// A connection's bytes. Whatever comes back is a row of whole replies.
pub fn records(input: &[u8]) -> Option<()> {
    let replies = on_fresh_volume(|exports| serve(exports, input));
    (!replies.is_empty()).then_some(())
}

/// An ordinary user's calls, each a procedure's number in one byte and then its arguments. Every
/// call is answered, and none reads or changes root's private file.
pub fn calls(input: &[u8]) -> Option<()> {
    (!holds(input, PRIVATE_TEXT)).then_some(())?;
    let calls = (0..).zip(parts(input)).map(|(id, call)| record(id, call));
    let calls: Vec<_> = calls.collect::<Option<_>>()?;
    on_fresh_volume(|exports| {
        let replies = serve(exports, &calls.concat());
        assert_eq!(replies.len(), calls.len());
        for (id, reply) in (0..).zip(&replies) {
            assert_eq!((&reply[..]).get_u32(), id);
            assert!(!holds(reply, PRIVATE_TEXT));
        }
        let file = fs::symlink_metadata(PRIVATE_PATH).expect("the private file is there");
        assert_eq!((file.uid(), file.mode()), (0, 0o100_600));
        assert_eq!(fs::read(PRIVATE_PATH).ok().as_deref(), Some(PRIVATE_TEXT));
    });
    Some(())
}

fn record(id: u32, call: &[u8]) -> Option<Vec<u8>> {
    let (procedure, arguments) = call.split_first()?;
    let call = [id, 0, 2, NFS_PROGRAM, 3, u32::from(*procedure)];
    let unix_credential = [1, 20, 0, 0, USER_ID, USER_ID, 0];
    let no_verifier = [0, 0];
    let words = [&call[..], &unix_credential, &no_verifier].concat();
    let length = u32::try_from(size_of_val(&words[..]) + arguments.len()).ok()?;
    let mut record = Vec::new();
    record.put_u32(LAST_FRAGMENT | length);
    words.into_iter().for_each(|word| record.put_u32(word));
    record.extend(arguments);
    Some(record)
}

fn on_fresh_volume<T: Send>(work: impl FnOnce(&Exports) -> T + Send) -> T {
    let volume = VOLUME.lock().unwrap_or_else(PoisonError::into_inner);
    let exports = Exports::open(std::slice::from_ref(&*volume)).expect("export the volume");
    jail::within(&*volume, || {
        start_afresh().expect("empty the volume");
        work(&exports)
    })
}

/// Only in the jail, whose `/` is the volume.
fn start_afresh() -> io::Result<()> {
    for entry in fs::read_dir("/")? {
        let entry = entry?;
        match entry.file_type()?.is_dir() {
            true => fs::remove_dir_all(entry.path())?,
            false => fs::remove_file(entry.path())?,
        }
    }
    std::os::unix::fs::chown("/", Some(0), Some(0))?;
    fs::set_permissions("/", fs::Permissions::from_mode(0o1777))?;
    let mut options = OpenOptions::new();
    options.write(true).create_new(true).mode(0o600);
    options.open(PRIVATE_PATH)?.write_all(PRIVATE_TEXT)
}

/// Gives the replies, without their lengths.
fn serve(exports: &Exports, requests: &[u8]) -> Vec<Vec<u8>> {
    let mut connection = Connection {
        requests: Cursor::new(requests),
        replies: Vec::new(),
    };
    converse(exports, &mut connection).expect_err("only the connection's end stops the server");
    let (mut rest, mut replies) = (&connection.replies[..], Vec::new());
    while rest.has_remaining() {
        let length = (rest.get_u32() ^ LAST_FRAGMENT) as usize;
        assert!(length <= MAX_REPLY_BYTES);
        replies.push(rest.copy_to_bytes(length).to_vec());
    }
    replies
}

struct Connection<'a> {
    requests: Cursor<&'a [u8]>,
    replies: Vec<u8>,
}

impl Read for Connection<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.requests.read(buffer)
    }
}

impl Write for Connection<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.replies.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
