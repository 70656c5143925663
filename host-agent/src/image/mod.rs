//! Root images: the `base` template, built once per recipe into a cache that installations share.
//!
//! An image's folder appears in the cache complete or not at all, and never changes afterwards.

mod build;
mod inherited;
mod progress;
mod recipe;

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::driver::{blocking, ignore_missing};
pub use build::pack;
pub(crate) use build::{MOUNT_POINTS, check_tools};
use inherited::Inherited;
pub(crate) use inherited::SUITE;
pub use progress::Progress;
use progress::{Display, Step};
use recipe::Recipe;

const IMAGE_FILE: &str = "root.erofs";
const MANIFEST_FILE: &str = "image.json";
const LOCK_POLL: Duration = Duration::from_millis(200);

#[derive(Clone, Debug)]
pub struct BaseImage {
    pub path: PathBuf,
    /// The BLAKE3 hash of the image, in hexadecimal.
    pub digest: String,
    /// The hosts that apt, pip and npm fetch from, with the port unless it is the scheme's own.
    pub registries: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("{what} is missing; run: apt-get install {package}")]
    Missing {
        what: &'static str,
        package: &'static str,
    },
    #[error("{action} failed: {message}")]
    Failed {
        action: &'static str,
        message: String,
    },
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
}

/// Its format is versioned by [`recipe::FORMAT`], which is part of the folder's name.
#[derive(Serialize, Deserialize)]
struct Manifest {
    digest: String,
    registries: Vec<String>,
}

/// Gives the `base` image, building it first if the cache does not hold it.
pub async fn base(cache_dir: &Path, progress: Progress) -> Result<BaseImage, ImageError> {
    let recipe = Recipe::base(Inherited::from_host().await?);
    let images = std::path::absolute(cache_dir.join("images")).map_err(at(cache_dir))?;
    let folder = images.join(format!("base-{}", recipe.key()));
    if let Some(image) = load(&folder) {
        return Ok(image);
    }

    build::check_tools()?;
    fs::create_dir_all(&images).map_err(at(&images))?;
    let display = Display::start(progress);
    let lock = lock(&folder.with_extension("lock"), &display).await?;
    if load(&folder).is_none() {
        let scratch = folder.with_extension("partial");
        remove_tree(&scratch).await?;
        if let Err(error) = build_into(&folder, &scratch, &recipe, &lock, &display).await {
            // The build's error says more, and the next build clears what is left.
            let _ = remove_tree(&scratch).await;
            return Err(error);
        }
        build::discard(&scratch).map_err(at(&scratch))?;
    }
    display.finish();
    load(&folder).ok_or_else(|| at(&folder)(io::ErrorKind::NotFound.into()))
}

/// Gives an image that was built earlier, perhaps on another machine.
pub fn prebuilt(folder: &Path) -> Result<BaseImage, ImageError> {
    let folder = std::path::absolute(folder).map_err(at(folder))?;
    let cause = format!("holds no {IMAGE_FILE} and {MANIFEST_FILE}; `berth prepare` makes them");
    load(&folder).ok_or_else(|| at(&folder)(io::Error::other(cause)))
}

/// The lines of `sources.list` and `apt.conf` with which this host reaches Debian's packages.
pub(crate) async fn debian_sources() -> Result<(Vec<String>, String), ImageError> {
    let inherited = Inherited::from_host().await?;
    Ok((inherited.apt_sources, inherited.apt_options))
}

fn load(folder: &Path) -> Option<BaseImage> {
    let manifest = fs::read(folder.join(MANIFEST_FILE)).ok()?;
    let Manifest { digest, registries } = serde_json::from_slice(&manifest).ok()?;
    let path = folder.join(IMAGE_FILE);
    path.is_file().then_some(BaseImage {
        path,
        digest,
        registries,
    })
}

/// Polls, so that the wait can be cancelled. The holder's own time is limited.
async fn lock(path: &Path, display: &Display) -> Result<File, ImageError> {
    let mut options = File::options();
    let options = options.read(true).append(true).create(true);
    let file = options.open(path).map_err(at(path))?;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => display.enter(Step::Waiting),
            Err(TryLockError::Error(error)) => return Err(at(path)(error)),
        }
        tokio::time::sleep(LOCK_POLL).await;
    }
}

async fn build_into(
    folder: &Path,
    scratch: &Path,
    recipe: &Recipe,
    lock: &File,
    display: &Display,
) -> Result<(), ImageError> {
    // The tree holds set-user-ID programs and world-writable folders, so nobody else may enter.
    let private = fs::DirBuilder::new().mode(0o700).create(scratch);
    private.map_err(at(scratch))?;
    let log = folder.with_extension("log");
    let tree = build::bootstrap(recipe, scratch, &log, lock, display).await?;

    display.enter(Step::Packing);
    let staged = scratch.join("image");
    fs::create_dir(&staged).map_err(at(&staged))?;
    pack(&tree.root, &staged.join(IMAGE_FILE)).await?;
    remove_tree(folder).await?;
    let destination = folder.to_owned();
    let published = blocking(move || publish(&staged, &destination, tree.registries)).await;
    published.map_err(at(folder))
}

fn publish(staged: &Path, folder: &Path, registries: Vec<String>) -> io::Result<()> {
    let image = File::open(staged.join(IMAGE_FILE))?;
    let digest = blake3::Hasher::new().update_reader(&image)?.finalize();
    // Runtimes read it under user IDs of their own.
    image.set_permissions(fs::Permissions::from_mode(0o444))?;
    image.sync_all()?;

    let digest = digest.to_string();
    let manifest = File::create(staged.join(MANIFEST_FILE))?;
    serde_json::to_writer_pretty(&manifest, &Manifest { digest, registries })?;
    manifest.sync_all()?;
    fs::rename(staged, folder)
}

async fn remove_tree(path: &Path) -> Result<(), ImageError> {
    ignore_missing(tokio::fs::remove_dir_all(path).await).map_err(at(path))
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> ImageError {
    let path = path.to_owned();
    move |source| ImageError::Io { path, source }
}
