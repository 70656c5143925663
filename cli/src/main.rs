//! The berth command: server roles and user commands.
fn main() {}
