//! DNS, egress decisions, TLS interception and credential injection.
