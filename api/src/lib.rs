//! The E2B, REST and gRPC front ends and the port proxy.
