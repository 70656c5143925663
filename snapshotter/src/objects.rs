//! Where objects are kept: a folder, or an S3 bucket.

use std::fmt;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, ObjectStore, RetryConfig};
use serde::Deserialize;

const MAX_RETRIES: usize = 3;

/// The `[objects]` table of the operator's configuration.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ObjectsConfig {
    /// `s3://BUCKET/PREFIX`, or the absolute path of a folder.
    pub url: Option<String>,
    /// For S3 servers other than Amazon's.
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub access_key_id: Option<String>,
    pub secret_access_key: Option<String>,
    /// Take credentials from the machine's role. It is never tried unasked.
    pub instance_credentials: bool,
    /// The limit on each request, and on retrying one.
    pub timeout_seconds: u64,
}

impl Default for ObjectsConfig {
    fn default() -> Self {
        Self {
            url: None,
            endpoint: None,
            region: None,
            access_key_id: None,
            secret_access_key: None,
            instance_credentials: false,
            timeout_seconds: 30,
        }
    }
}

impl fmt::Debug for ObjectsConfig {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "ObjectsConfig({:?})", self.url)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ObjectsError {
    #[error("objects.url is {0:?}; give s3://BUCKET/PREFIX or an absolute path")]
    Url(String),
    #[error(
        "S3 needs objects.access_key_id and objects.secret_access_key, the AWS_* variables of those names, or objects.instance_credentials = true"
    )]
    NoCredentials,
    #[error("make the folder for objects: {0}")]
    Folder(#[from] io::Error),
    #[error("open the object store: {0}")]
    Store(#[from] object_store::Error),
}

impl ObjectsConfig {
    pub fn open(&self, default_dir: &Path) -> Result<Arc<dyn ObjectStore>, ObjectsError> {
        let Some(url) = &self.url else {
            return folder(default_dir);
        };
        match url.strip_prefix("s3://") {
            Some(rest) => self.bucket(rest),
            None if url.starts_with('/') => folder(Path::new(url)),
            None => Err(ObjectsError::Url(url.clone())),
        }
    }

    fn bucket(&self, location: &str) -> Result<Arc<dyn ObjectStore>, ObjectsError> {
        let (bucket, prefix) = location.split_once('/').unwrap_or((location, ""));
        let timeout = Duration::from_secs(self.timeout_seconds);
        let plain_http = self
            .endpoint
            .as_ref()
            .is_some_and(|url| url.starts_with("http://"));
        let client = ClientOptions::new()
            .with_timeout(timeout)
            .with_allow_http(plain_http);
        let mut builder = AmazonS3Builder::from_env()
            .with_bucket_name(bucket)
            .with_client_options(client)
            .with_retry(RetryConfig {
                max_retries: MAX_RETRIES,
                retry_timeout: timeout,
                ..RetryConfig::default()
            });
        for (key, value) in [
            (AmazonS3ConfigKey::Endpoint, &self.endpoint),
            (AmazonS3ConfigKey::Region, &self.region),
            (AmazonS3ConfigKey::AccessKeyId, &self.access_key_id),
            (AmazonS3ConfigKey::SecretAccessKey, &self.secret_access_key),
        ] {
            if let Some(value) = value {
                builder = builder.with_config(key, value);
            }
        }
        let has_key = builder
            .get_config_value(&AmazonS3ConfigKey::AccessKeyId)
            .is_some();
        if !has_key && !self.instance_credentials {
            return Err(ObjectsError::NoCredentials);
        }
        Ok(Arc::new(PrefixStore::new(builder.build()?, prefix)))
    }
}

fn folder(dir: &Path) -> Result<Arc<dyn ObjectStore>, ObjectsError> {
    use std::os::unix::fs::DirBuilderExt;
    std::fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir)?;
    // A pause is answered only when its snapshot would survive a power cut.
    Ok(Arc::new(
        LocalFileSystem::new_with_prefix(dir)?.with_fsync(true),
    ))
}
