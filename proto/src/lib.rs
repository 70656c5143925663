//! Berth's contracts: the guest protocol, and with the `grpc` feature the gRPC services.

#[cfg(feature = "grpc")]
pub mod changes;
#[cfg(feature = "grpc")]
pub mod transport;
pub mod wire;

pub use generated::guest::v1 as guest;
#[cfg(feature = "grpc")]
pub use generated::host::v1 as host;
#[cfg(feature = "grpc")]
pub use generated::public;

#[expect(
    clippy::allow_attributes_without_reason,
    reason = "generated code gives none"
)]
#[allow(clippy::large_enum_variant)]
mod generated {
    pub mod guest {
        pub mod v1 {
            include!(concat!(env!("OUT_DIR"), "/berth.guest.v1.rs"));
        }
    }

    /// The gRPC API that users call.
    #[cfg(feature = "grpc")]
    pub mod public {
        include!(concat!(env!("OUT_DIR"), "/berth.v1.rs"));

        /// The encoded `FileDescriptorSet`, for reflection.
        pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/berth.v1.bin"));
        /// The metadata key under which a failed call carries the REST API's error code.
        pub const ERROR_CODE_KEY: &str = "berth-error-code";
    }

    #[cfg(feature = "grpc")]
    pub mod host {
        pub mod v1 {
            include!(concat!(env!("OUT_DIR"), "/berth.host.v1.rs"));

            impl std::fmt::Debug for Secret {
                fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                    write!(formatter, "Secret({})", self.name)
                }
            }
        }
    }
}
