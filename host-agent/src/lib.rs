//! Drivers, pools, network slots and template builds.
