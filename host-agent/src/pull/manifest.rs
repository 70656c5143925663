//! What a registry says that an image consists of.

use berth_model::limits::quoted;
use oci_client::config::Architecture;
use oci_client::manifest::{OciDescriptor, OciImageIndex, OciImageManifest, Platform};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest as _, Sha256};

use super::PullError;

const MAX_LAYERS: usize = 256;
const LINUX: &str = "linux";

/// Of the form `sha256:HEX`, and so safe in a URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Digest(String);

impl Digest {
    pub fn parse(text: &str) -> Result<Self, PullError> {
        let digits = text.strip_prefix("sha256:").unwrap_or_default();
        let unusable = |_| PullError::Image(format!("{} is not a SHA-256 digest", quoted(text)));
        hex::decode_to_slice(digits, &mut [0; 32]).map_err(unusable)?;
        Ok(Self(text.to_ascii_lowercase()))
    }

    pub fn of(hasher: Sha256) -> Self {
        Self(format!("sha256:{}", hex::encode(hasher.finalize())))
    }

    pub fn of_bytes(bytes: &[u8]) -> Self {
        Self::of(Sha256::new_with_prefix(bytes))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn verify(&self, actual: &Self) -> Result<(), PullError> {
        let damaged = || format!("what the registry sent for {} has another digest", self.0);
        (self == actual)
            .then_some(())
            .ok_or_else(|| PullError::Registry(damaged()))
    }
}

pub struct Part {
    pub digest: Digest,
    pub bytes: u64,
}

impl TryFrom<&OciDescriptor> for Part {
    type Error = PullError;

    fn try_from(descriptor: &OciDescriptor) -> Result<Self, PullError> {
        Ok(Self {
            digest: Digest::parse(&descriptor.digest)?,
            bytes: descriptor.size.unsigned_abs(),
        })
    }
}

pub struct Manifest {
    pub digest: Digest,
    pub config: Part,
    pub layers: Vec<Part>,
}

impl Manifest {
    pub fn new(digest: Digest, manifest: &OciImageManifest) -> Result<Self, PullError> {
        if manifest.layers.len() > MAX_LAYERS {
            return Err(PullError::Image(format!("it has over {MAX_LAYERS} layers")));
        }
        let layers = manifest.layers.iter().map(Part::try_from);
        Ok(Self {
            digest,
            config: Part::try_from(&manifest.config)?,
            layers: layers.collect::<Result<_, _>>()?,
        })
    }

    pub fn bytes(&self) -> u64 {
        let sizes = self.layers.iter().map(|layer| layer.bytes);
        sizes.fold(0, u64::saturating_add)
    }
}

/// The image for this machine. Of several, the one that asks the least of the CPU.
pub fn choose(index: &OciImageIndex) -> Result<Digest, PullError> {
    let fits = |platform: &&Platform| {
        platform.os.to_string() == LINUX && platform.architecture == Architecture::default()
    };
    let fitting = index.manifests.iter().filter_map(|entry| {
        let platform = entry.platform.as_ref().filter(fits)?;
        Some((&platform.variant, &entry.digest))
    });
    let (_, digest) = fitting
        .min_by_key(|(variant, _)| *variant)
        .ok_or_else(wrong_platform)?;
    Digest::parse(digest)
}

/// The part of an image's configuration that a template takes on.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Settings {
    pub env: Option<Vec<String>>,
    pub user: Option<String>,
    pub working_dir: Option<String>,
}

impl Settings {
    pub fn parse(config: &[u8]) -> Result<Self, PullError> {
        #[derive(Deserialize)]
        struct Config {
            os: String,
            architecture: Architecture,
            config: Option<Settings>,
        }
        let config: Config = parse("configuration", config)?;
        let fits = config.os == LINUX && config.architecture == Architecture::default();
        let settings = config.config.unwrap_or_default();
        fits.then_some(settings).ok_or_else(wrong_platform)
    }
}

/// The error leaves the text out, since any server may have been named as the registry.
pub fn parse<T: DeserializeOwned>(what: &str, json: &[u8]) -> Result<T, PullError> {
    let message =
        || format!("the registry's {what} is not in the form of OCI or of Docker's schema 2");
    serde_json::from_slice(json).map_err(|_| PullError::Registry(message()))
}

fn wrong_platform() -> PullError {
    let architecture = Architecture::default();
    PullError::Image(format!("it is not built for {LINUX}/{architecture}"))
}
