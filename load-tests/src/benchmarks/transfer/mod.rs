//! How far the memory of `berth up` rises while a large file goes in and comes out again.

use std::fs;
use std::io;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::{Stream, TryStreamExt, stream};
use reqwest::Body;
use tokio_util::io::{ReaderStream, StreamReader};

use super::MIB;
use crate::Options;
use crate::report::{Figure, Target};
use crate::server::Server;

const PATH: &str = "/home/user/large.bin";
const TARGET_MIB: f64 = 100.0;

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let server = Server::start(&options.berth, "[scheduler]\npool_target = 0").await?;
    let created = server.e2b.create(None).await?;
    let sandbox = server.client.get(&created.id).await?;
    let file = File::new(options.transfer_mib);
    let peak = Peak::reset(server.pid())?;

    let e2b = &server.e2b;
    let e2b_upload = e2b.upload(&created, PATH, Body::wrap_stream(file.chunks()));
    let e2b_download = async {
        file.check(e2b.download(&created, PATH).await?.bytes_stream())
            .await
    };
    let rest_upload = async {
        sandbox
            .upload(PATH, StreamReader::new(file.chunks()), None)
            .await?;
        Ok(())
    };
    let rest_download = async {
        let download = sandbox.download(PATH).await?;
        file.check(ReaderStream::with_capacity(download, MIB)).await
    };
    let mut figures = vec![
        file.speed("upload through E2B's API", e2b_upload).await?,
        file.speed("download through E2B's API", e2b_download)
            .await?,
    ];
    sandbox.remove(PATH).await?;
    let name = format!("rise of the server's memory, {} MiB each way", file.mib);
    figures.extend([
        file.speed("upload through the REST API", rest_upload)
            .await?,
        file.speed("download through the REST API", rest_download)
            .await?,
        Figure::new(name, peak.rise_mib()?, "MiB").with_target(Target::Under(TARGET_MIB)),
    ]);
    Ok(figures)
}

/// One incompressible MiB, repeated.
struct File {
    block: Bytes,
    mib: u32,
    hash: blake3::Hash,
}

impl File {
    fn new(mib: u32) -> Self {
        let mut block = vec![0; MIB];
        let mut hasher = blake3::Hasher::new();
        hasher.finalize_xof().fill(&mut block);
        for _ in 0..mib {
            hasher.update(&block);
        }
        let (block, hash) = (block.into(), hasher.finalize());
        Self { block, mib, hash }
    }

    fn chunks(&self) -> impl Stream<Item = io::Result<Bytes>> + use<> {
        stream::iter(std::iter::repeat_n(self.block.clone(), self.mib as usize).map(Ok))
    }

    async fn check<E>(&self, chunks: impl Stream<Item = Result<Bytes, E>>) -> Result<()>
    where
        anyhow::Error: From<E>,
    {
        let mut hasher = blake3::Hasher::new();
        let mut chunks = std::pin::pin!(chunks);
        while let Some(chunk) = chunks.try_next().await? {
            hasher.update(&chunk);
        }
        ensure!(
            hasher.finalize() == self.hash,
            "the download differs from the upload"
        );
        Ok(())
    }

    async fn speed(
        &self,
        name: &str,
        transfer: impl Future<Output = Result<()>>,
    ) -> Result<Figure> {
        let start = Instant::now();
        transfer.await.with_context(|| name.to_owned())?;
        let speed = f64::from(self.mib) / start.elapsed().as_secs_f64();
        Ok(Figure::new(name, speed, "MiB/s"))
    }
}

/// The kernel's own high-water mark, which unlike sampling misses no spike.
struct Peak {
    pid: u32,
    resident_before_mib: f64,
}

impl Peak {
    fn reset(pid: u32) -> Result<Self> {
        const RESET_HIGH_WATER_MARK: &str = "5";
        fs::write(format!("/proc/{pid}/clear_refs"), RESET_HIGH_WATER_MARK)?;
        let resident_before_mib = status_mib(pid, "VmRSS:")?;
        Ok(Self {
            pid,
            resident_before_mib,
        })
    }

    fn rise_mib(&self) -> Result<f64> {
        Ok(status_mib(self.pid, "VmHWM:")? - self.resident_before_mib)
    }
}

fn status_mib(pid: u32, field: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix(field));
    let kib = line.with_context(|| format!("the server's status has no {field}"))?;
    Ok(kib.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}
