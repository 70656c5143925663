//! Berth's identifiers and rules, free of I/O.
