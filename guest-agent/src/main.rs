//! PID 1 in a sandbox: processes, terminals, files and ports.
fn main() {}
