//! A file each way, against plain TCP into the same guest; and how far the memory of `berth up` rises
//! while a large file goes in and comes out again.
//!
//! The baseline touches no file. The same with a file is shown beside it, to tell the cost of the
//! guest's disk from Berth's own.

mod plain;

use std::fs;
use std::io;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::{Stream, TryStreamExt, stream};
use reqwest::Body;
use tokio_util::io::{ReaderStream, StreamReader};

use self::plain::PlainTcp;
use super::{MIB, NO_POOL};
use crate::e2b::{E2b, Sandbox};
use crate::report::{Figure, Target, median};
use crate::server::Server;
use crate::{Options, subject};

const PATH: &str = "/home/user/large.bin";
/// Together they move `--transfer-mib` on each route.
const ROUNDS: u32 = 5;
const TARGET_RISE_MIB: f64 = 100.0;

/// One direction's MiB/s, in each round.
#[derive(Default)]
struct Speeds {
    api: Vec<f64>,
    plain: Vec<f64>,
    plain_with_file: Vec<f64>,
}

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    subject::measure(options, NO_POOL, async |e2b, server| {
        let sandbox = e2b.create(None).await?;
        let Some(server) = server else {
            let mut figures = compare(options, e2b, &sandbox, None).await?;
            figures.push(Figure::skipped("rise of the server's memory"));
            return Ok(figures);
        };
        let peak = Peak::reset(server.pid())?;
        let plain = PlainTcp::to(server, &sandbox)?;
        let mut figures = compare(options, e2b, &sandbox, Some(&plain)).await?;
        figures.extend(through_rest(server, &sandbox, options.transfer_mib).await?);
        let name = format!(
            "rise of the server's memory, {} MiB each way",
            options.transfer_mib
        );
        let rise = Figure::new(name, peak.rise_mib()?, "MiB");
        figures.push(rise.with_target(Target::Under(TARGET_RISE_MIB)));
        Ok(figures)
    })
    .await
}

async fn compare(
    options: &Options,
    e2b: &E2b,
    sandbox: &Sandbox,
    plain: Option<&PlainTcp<'_>>,
) -> Result<Vec<Figure>> {
    let content = Content::new(options.transfer_mib.div_ceil(ROUNDS));
    let (mut up, mut down) = (Speeds::default(), Speeds::default());
    for _ in 0..ROUNDS {
        let start = Instant::now();
        e2b.upload(sandbox, PATH, Body::wrap_stream(content.chunks()))
            .await?;
        up.api.push(content.speed_since(start));
        let start = Instant::now();
        content
            .check(e2b.download(sandbox, PATH).await?.bytes_stream())
            .await?;
        down.api.push(content.speed_since(start));
        e2b.run(sandbox, "rm", &[PATH]).await?;

        if let Some(plain) = plain {
            up.plain.push(plain.upload(&content, None).await?);
            down.plain.push(plain.download(&content, None).await?);
            up.plain_with_file
                .push(plain.upload(&content, Some(PATH)).await?);
            down.plain_with_file
                .push(plain.download(&content, Some(PATH)).await?);
            e2b.run(sandbox, "rm", &[PATH]).await?;
        }
    }
    let mut figures = up.figures("upload");
    figures.extend(down.figures("download"));
    Ok(figures)
}

impl Speeds {
    fn figures(&self, direction: &str) -> Vec<Figure> {
        let name = |what: &str| format!("{direction}: {what}");
        let speed = |what, speeds: &[f64]| Figure::new(name(what), median(speeds), "MiB/s");
        let ratio =
            |what, speeds: &[f64]| Figure::new(name(what), median(&self.api) / median(speeds), "x");
        let api = speed("through E2B's API", &self.api);
        if self.plain.is_empty() {
            return vec![api, Figure::skipped(name("ratio to plain TCP"))];
        }
        vec![
            speed("plain TCP", &self.plain),
            speed("plain TCP and a file", &self.plain_with_file),
            api,
            ratio("ratio to plain TCP", &self.plain).with_target(Target::AtLeast(0.7)),
            ratio("ratio to plain TCP and a file", &self.plain_with_file),
        ]
    }
}

async fn through_rest(server: &Server, sandbox: &Sandbox, mib: u32) -> Result<[Figure; 2]> {
    let (sandbox, content) = (server.client.get(&sandbox.id).await?, Content::new(mib));
    let start = Instant::now();
    sandbox
        .upload(PATH, StreamReader::new(content.chunks()), None)
        .await?;
    let up = Figure::new(
        "upload: through the REST API",
        content.speed_since(start),
        "MiB/s",
    );
    let start = Instant::now();
    let download = sandbox.download(PATH).await?;
    content
        .check(ReaderStream::with_capacity(download, MIB))
        .await?;
    let down = Figure::new(
        "download: through the REST API",
        content.speed_since(start),
        "MiB/s",
    );
    Ok([up, down])
}

/// One incompressible MiB, repeated.
struct Content {
    block: Bytes,
    mib: u32,
}

impl Content {
    fn new(mib: u32) -> Self {
        let mut block = vec![0; MIB];
        blake3::Hasher::new().finalize_xof().fill(&mut block);
        let block = block.into();
        Self { block, mib }
    }

    fn bytes(&self) -> usize {
        self.mib as usize * MIB
    }

    fn speed_since(&self, start: Instant) -> f64 {
        f64::from(self.mib) / start.elapsed().as_secs_f64()
    }

    fn chunks(&self) -> impl Stream<Item = io::Result<Bytes>> + use<> {
        stream::iter(std::iter::repeat_n(self.block.clone(), self.mib as usize).map(Ok))
    }

    /// Compares, since hashing would take a share of the CPUs that the transfer runs on.
    async fn check<E>(&self, chunks: impl Stream<Item = Result<Bytes, E>>) -> Result<()>
    where
        anyhow::Error: From<E>,
    {
        let (mut chunks, mut seen) = (std::pin::pin!(chunks), 0);
        while let Some(mut chunk) = chunks.try_next().await? {
            while !chunk.is_empty() {
                let expected = &self.block[seen % MIB..];
                let piece = chunk.split_to(chunk.len().min(expected.len()));
                ensure!(
                    expected.starts_with(&piece),
                    "the download differs from the upload"
                );
                seen += piece.len();
            }
        }
        ensure!(seen == self.bytes(), "the download has {seen} bytes");
        Ok(())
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
