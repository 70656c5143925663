//! Every SQL and Redis statement.
