//! Every SQL and Redis statement.

pub mod local;
