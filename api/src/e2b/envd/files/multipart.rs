//! Reads a multipart form in constant memory.
//!
//! The parser buffers all the input that it can get, and looks for the end of a part's headers
//! without limit. So it is handed a chunk only when it is stuck, and only so many in a row.

use std::io;
use std::pin::pin;

use bytes::Bytes;
use futures::channel::mpsc::{self, UnboundedSender};
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use multer::{Field, Multipart};

/// The most input that may go by without a byte of any file: headers, preamble and other fields.
const MAX_FRAMING_BYTES: usize = 1 << 20;

pub(crate) struct Form {
    parser: Multipart<'static>,
    feeder: Feeder,
}

struct Feeder {
    body: BoxStream<'static, io::Result<Bytes>>,
    parser: UnboundedSender<io::Result<Bytes>>,
}

impl Form {
    pub fn new(
        content_type: &str,
        body: BoxStream<'static, io::Result<Bytes>>,
    ) -> io::Result<Self> {
        let boundary = multer::parse_boundary(content_type).map_err(io::Error::other)?;
        let (parser, fed) = mpsc::unbounded();
        Ok(Self {
            parser: Multipart::new(fed, boundary),
            feeder: Feeder { body, parser },
        })
    }

    /// Skips parts that are not named `file`.
    pub async fn next_file(&mut self) -> io::Result<Option<Field<'static>>> {
        let parser = &mut self.parser;
        let step = async {
            loop {
                match parser.next_field().await? {
                    Some(part) if part.name() != Some("file") => {}
                    file_or_end => return Ok(file_or_end),
                }
            }
        };
        self.feeder.drive(step).await
    }

    pub fn content(&mut self, part: Field<'static>) -> impl Stream<Item = io::Result<Bytes>> {
        stream::try_unfold((&mut self.feeder, part), |(feeder, mut part)| async {
            let chunk = feeder.drive(part.chunk()).await?;
            Ok(chunk.map(|chunk| (chunk, (feeder, part))))
        })
    }
}

impl Feeder {
    async fn drive<T>(&mut self, step: impl Future<Output = multer::Result<T>>) -> io::Result<T> {
        let (mut step, mut fed_bytes) = (pin!(step), 0);
        loop {
            let chunk = tokio::select! {
                biased;
                outcome = &mut step => return outcome.map_err(io::Error::other),
                chunk = self.body.next(), if !self.parser.is_closed() => chunk.transpose()?,
            };
            if fed_bytes > MAX_FRAMING_BYTES {
                let message = format!("the form has over {MAX_FRAMING_BYTES} bytes between files");
                return Err(io::Error::other(message));
            }
            match chunk {
                Some(chunk) => {
                    fed_bytes += chunk.len();
                    self.parser
                        .unbounded_send(Ok(chunk))
                        .map_err(io::Error::other)?;
                }
                None => self.parser.close_channel(),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::TryStreamExt;

    use super::*;

    const FILE_HEAD: &str =
        "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"/a/b.txt\"\r\n\r\n";

    fn form(chunks: impl Iterator<Item = Bytes> + Send + 'static) -> Form {
        let body = stream::iter(chunks.map(Ok)).boxed();
        Form::new("multipart/form-data; boundary=b", body).unwrap()
    }

    fn bytewise(text: String) -> Form {
        form(text.into_bytes().into_iter().map(|byte| vec![byte].into()))
    }

    fn endless_after(head: &'static str) -> Form {
        let filler = std::iter::repeat(Bytes::from(vec![b'x'; 64 << 10]));
        form(std::iter::once(head.into()).chain(filler))
    }

    #[tokio::test]
    async fn files_survive_any_split_and_other_fields_are_skipped() {
        let other = "--b\r\nContent-Disposition: form-data; name=\"note\"\r\n\r\nhi\r\n";
        let mut form = bytewise(format!("{other}{FILE_HEAD}one\r\n-two\r\n--b--\r\n"));
        let part = form.next_file().await.unwrap().unwrap();
        assert_eq!(part.file_name(), Some("/a/b.txt"));
        let content: Vec<_> = form.content(part).try_collect().await.unwrap();
        assert_eq!(content.concat(), b"one\r\n-two");
        assert!(form.next_file().await.unwrap().is_none());
    }

    #[tokio::test]
    async fn a_cut_form_is_an_error_and_not_a_short_file() {
        let mut form = bytewise(format!("{FILE_HEAD}one"));
        let part = form.next_file().await.unwrap().unwrap();
        assert!(form.content(part).try_collect::<Vec<_>>().await.is_err());
    }

    #[tokio::test]
    async fn endless_input_is_passed_on_in_pieces_or_refused() {
        let mut form = endless_after(FILE_HEAD);
        let part = form.next_file().await.unwrap().unwrap();
        let pieces: Vec<_> = form.content(part).take(50).try_collect().await.unwrap();
        assert!(pieces.iter().all(|piece| piece.len() <= 128 << 10));

        let error = endless_after("--b\r\nname: ")
            .next_file()
            .await
            .unwrap_err();
        assert!(error.to_string().contains("between files"));
    }
}
