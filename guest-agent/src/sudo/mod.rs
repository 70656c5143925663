//! `sudo` without a setuid bit, which gVisor ignores: a client that asks PID 1 to run the command.
//!
//! The client sends one byte with its standard streams, its directory and its identity attached,
//! then an `Order`, then a `Relay` for each signal. PID 1 answers with one `Outcome`. Both ends are
//! the same binary, so these messages may change freely.

mod arguments;
pub mod client;
pub mod server;

#[derive(Clone, PartialEq, prost::Message)]
struct Order {
    #[prost(string, tag = 1)]
    user: String,
    /// Empty asks only whether the caller may use sudo.
    #[prost(bytes = "vec", repeated, tag = 2)]
    argv: Vec<Vec<u8>>,
    /// As `NAME=value`; the last for a name wins.
    #[prost(bytes = "vec", repeated, tag = 3)]
    env: Vec<Vec<u8>>,
    /// Starts in the user's home instead of the caller's directory.
    #[prost(bool, tag = 4)]
    at_home: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Relay {
    #[prost(int32, tag = 1)]
    signal: i32,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Outcome {
    /// As `waitpid` gives it.
    #[prost(int32, tag = 1)]
    status: i32,
    #[prost(string, optional, tag = 2)]
    refusal: Option<String>,
}

fn split_assignment(word: &[u8]) -> Option<(&[u8], &[u8])> {
    let equals = word.iter().position(|byte| *byte == b'=')?;
    (equals > 0).then(|| (&word[..equals], &word[equals + 1..]))
}
