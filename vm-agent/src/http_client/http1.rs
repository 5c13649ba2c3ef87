//! HTTP/1 as leniently as Go reads it. Pods answer probes with shell scripts and old servers, which hyper refuses.

use std::io::{self, ErrorKind};

use http::header::{CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use http::{HeaderName, HeaderValue, Request, Response, StatusCode};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::HttpError;

/// Go's limit on a reply's headers. Here it covers the whole reply.
const MAX_REPLY_BYTES: u64 = 10 << 20;

pub(super) async fn exchange(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    request: &Request<()>,
    max_body: usize,
) -> Result<Response<Vec<u8>>, HttpError> {
    // A server may have answered and closed without reading.
    let _ = stream.write_all(&encode(request)).await.and(stream.flush().await);
    let mut reader = BufReader::new(stream.take(MAX_REPLY_BYTES));
    let mut reply = read_head(&mut reader).await.map_err(HttpError::Http1)?;
    while reply.status().is_informational() && reply.status() != StatusCode::SWITCHING_PROTOCOLS {
        reply = read_head(&mut reader).await.map_err(HttpError::Http1)?;
    }
    let body = read_body(&mut reader, &reply, max_body as u64).await.map_err(HttpError::Body)?;
    Ok(reply.map(|()| body))
}

/// With `Host` first and names in title case, as Go writes them.
fn encode(request: &Request<()>) -> Vec<u8> {
    let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
    let mut text = format!("{} {target} HTTP/1.1\r\n", request.method()).into_bytes();
    let mut headers: Vec<_> = request.headers().iter().collect();
    headers.sort_by_key(|(name, _)| *name != HOST);
    for (name, value) in headers {
        for word in name.as_str().as_bytes().split_inclusive(|byte| *byte == b'-') {
            text.push(word[0].to_ascii_uppercase());
            text.extend(&word[1..]);
        }
        text.extend([b": ", value.as_bytes(), b"\r\n"].concat());
    }
    text.extend(b"\r\n");
    text
}

async fn read_head(reader: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Response<()>> {
    let first = read_line(reader).await?;
    let mut words = first.split(' ').filter(|word| !word.is_empty());
    let status = words.next().filter(|version| version.starts_with("HTTP/")).and_then(|_| words.next()?.parse().ok());
    let mut reply = Response::new(());
    *reply.status_mut() = status.ok_or_else(|| io::Error::other(format!("malformed HTTP response {first:.80?}")))?;
    loop {
        let line = read_line(reader).await?;
        if line.is_empty() {
            return Ok(reply);
        }
        // A folded or misnamed header is passed over.
        if let Some((name, value)) = line.split_once(':')
            && let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value.trim()))
        {
            let _ = reply.headers_mut().try_insert(name, value);
        }
    }
}

async fn read_body(reader: &mut (impl AsyncBufRead + Unpin), head: &Response<()>, limit: u64) -> io::Result<Vec<u8>> {
    let header = |name| head.headers().get(name).and_then(|value: &HeaderValue| value.to_str().ok());
    let mut body = Vec::new();
    if matches!(head.status().as_u16(), 101 | 204 | 304) {
        return Ok(body);
    }
    if header(TRANSFER_ENCODING).is_some_and(|coding| coding.eq_ignore_ascii_case("chunked")) {
        loop {
            let line = read_line(reader).await?;
            let size = u64::from_str_radix(line.split(';').next().unwrap_or_default().trim(), 16);
            let wanted = size.map_err(io::Error::other)?.min(limit - body.len() as u64);
            read_exactly(reader, wanted, &mut body).await?;
            if wanted == 0 || body.len() as u64 == limit {
                return Ok(body);
            }
            read_line(reader).await?;
        }
    }
    match header(CONTENT_LENGTH).and_then(|length| length.parse::<u64>().ok()) {
        Some(length) => read_exactly(reader, length.min(limit), &mut body).await?,
        // However the connection ends, that is the end of the body.
        None => drop(reader.take(limit).read_to_end(&mut body).await),
    }
    Ok(body)
}

async fn read_exactly(reader: &mut (impl AsyncRead + Unpin), length: u64, into: &mut Vec<u8>) -> io::Result<()> {
    let read = reader.take(length).read_to_end(into).await?;
    if read as u64 == length { Ok(()) } else { Err(ErrorKind::UnexpectedEof.into()) }
}

/// A line may end without a carriage return.
async fn read_line(reader: &mut (impl AsyncBufRead + Unpin)) -> io::Result<String> {
    let mut line = Vec::new();
    reader.read_until(b'\n', &mut line).await?;
    let line = line.strip_suffix(b"\n").ok_or(ErrorKind::UnexpectedEof)?;
    Ok(String::from_utf8_lossy(line.strip_suffix(b"\r").unwrap_or(line)).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The server answers before it is asked, and closes.
    async fn read(reply: &str) -> Option<(u16, String)> {
        let stream = tokio::io::join(reply.as_bytes(), tokio::io::sink());
        let reply = exchange(stream, &Request::new(()), 4).await.ok()?;
        Some((reply.status().as_u16(), String::from_utf8(reply.into_body()).unwrap()))
    }

    #[tokio::test]
    async fn untidy_replies_are_read_and_broken_ones_are_not() {
        let many = format!("HTTP/1.1 200 OK\r\n{}\r\n", format!("Cookie: {}\r\n", "x".repeat(2000)).repeat(500));
        for (reply, expected) in [
            ("HTTP/1.0 200\n\nok", Some((200, "ok"))),
            ("HTTP/1.1  200  Fine \r\nServed by: us\r\nA: b;\r\n\tc\r\nB : d\r\n\r\n", Some((200, ""))),
            ("HTTP/2.0 503 No\r\ncontent-length: 2\r\n\r\nnothing", Some((503, "no"))),
            ("HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 204 None\r\nContent-Length: 9\r\n\r\n", Some((204, ""))),
            (
                "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1;x\r\na\r\n2\r\nbc\r\n0\r\n\r\n",
                Some((200, "abc")),
            ),
            ("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nffff\r\nabcdef", Some((200, "abcd"))),
            ("HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nabcdef", Some((200, "abcd"))),
            (&many, Some((200, ""))),
            ("HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nab", None),
            ("HTTP/1.1 200 OK\r\n", None),
            ("SSH-2.0 200\r\n\r\n", None),
            ("", None),
        ] {
            assert_eq!(read(reply).await, expected.map(|(status, body)| (status, body.into())), "{reply:.80}");
        }
    }

    #[test]
    fn a_request_is_written_as_go_writes_it() {
        let request = Request::get("http://a.test/b?c").header("x-my-key", "1").header(HOST, "d").body(()).unwrap();
        assert_eq!(encode(&request), b"GET /b?c HTTP/1.1\r\nHost: d\r\nX-My-Key: 1\r\n\r\n");
    }
}
