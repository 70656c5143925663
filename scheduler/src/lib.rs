//! Placement, lifecycle operations and reconciliation.
