//! `/containerLogs`.

use std::convert::Infallible;
use std::io::Write;
use std::num::NonZeroU64;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use futures::{FutureExt, Stream, StreamExt, stream};
use http::{StatusCode, Uri, header};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::ContainerStatus;

use super::context::ApiContext;
use super::error::HttpError;
use super::pods::{ContainerPath, KnownPod};
use super::query::Query;
use crate::error_chain;
use crate::kubelet::status::has_run;
use crate::pod::{LogOptions, LogRecord, LogStream, describe_missing_run};

/// Records that are ready together leave in chunks of up to about this size.
const CHUNK: usize = 64 * 1024;

pub(super) async fn container_logs(
    State(context): State<Arc<ApiContext>>,
    Path(path): Path<ContainerPath>,
    uri: Uri,
) -> Result<Response, HttpError> {
    let (options, format) = parse_options(&Query::of(&uri), context.clock.now())?;
    let pod = context.pods.find(&path.pod).await?;
    let container = if options.daemon_set.is_some() {
        // A path has no empty part, and no container has this name.
        path.container.strip_prefix('-').unwrap_or(&path.container)
    } else {
        check_container(&context, &pod, &path, options.previous).await.map(|()| &*path.container)?
    };
    let records = context.pods.lifecycle.logs(&pod.uid, container, options).await?;
    let body = Body::from_stream(format.render(records).chain(flush()).map(Ok::<_, Infallible>));
    Ok(([(header::CONTENT_TYPE, "text/plain")], body).into_response())
}

async fn check_container(
    context: &ApiContext,
    pod: &KnownPod,
    path: &ContainerPath,
    previous: bool,
) -> Result<(), HttpError> {
    let (container, name) = (&path.container, &path.pod.name);
    if !pod.has_container(container) {
        return Err(HttpError::new(
            StatusCode::NOT_FOUND,
            format!("container {container:?} not found in pod {name:?}"),
        ));
    }
    let status = context.pods.container_status(pod, container).await?.unwrap_or_default();
    check_has_run(&status, previous, container, name).map_err(HttpError::bad_request)
}

/// Sends what is buffered ahead of the body's end. For a WebSocket client, the API server drops bytes that reach it
/// together with that end.
fn flush() -> impl Stream<Item = Vec<u8>> {
    stream::once(tokio::task::yield_now()).flat_map(|()| stream::empty())
}

fn parse_options(query: &Query, now: Timestamp) -> Result<(LogOptions, Format), HttpError> {
    let invalid = |text| Err(HttpError::new(StatusCode::UNPROCESSABLE_ENTITY, text));
    let seconds = query.parse::<NonZeroU64>("sinceSeconds", "a number above 0")?;
    let since = match (seconds, query.parse::<Timestamp>("sinceTime", "an RFC 3339 time")?) {
        (Some(_), Some(_)) => return invalid("at most one of sinceTime and sinceSeconds may be given"),
        // An age too large to subtract selects the whole log.
        (Some(seconds), None) => {
            i64::try_from(seconds.get()).ok().and_then(|age| now.checked_sub(SignedDuration::from_secs(age)).ok())
        }
        (None, time) => time,
    };
    if query.all("stream").any(|stream| stream != "All") {
        return invalid("this node keeps stdout and stderr together, so stream must be All");
    }
    let tail_lines = query.parse("tailLines", "a number from 0 up")?;
    // The API server passes no such parameter on from `pods/log`, so it takes the right to `nodes/proxy`.
    let daemon_set = query.all("daemonSet").next().map(ToString::to_string);
    let options =
        LogOptions { previous: query.flag("previous"), follow: query.flag("follow"), tail_lines, since, daemon_set };
    let limit = query.parse::<NonZeroU64>("limitBytes", "a number above 0")?;
    let bytes_left = limit.map_or(u64::MAX, NonZeroU64::get);
    Ok((options, Format { timestamps: query.flag("timestamps"), bytes_left, mid_line: false }))
}

fn check_has_run(status: &ContainerStatus, previous: bool, container: &str, pod: &str) -> Result<(), String> {
    let ran_before = status.last_state.as_ref().is_some_and(|state| state.terminated.is_some());
    let has_log = if previous { ran_before } else { has_run(status) };
    if has_log { Ok(()) } else { Err(describe_missing_run(pod, container, status.state.as_ref(), previous)) }
}

struct Format {
    timestamps: bool,
    bytes_left: u64,
    mid_line: bool,
}

impl Format {
    fn render(self, records: LogStream) -> impl Stream<Item = Vec<u8>> {
        stream::unfold(Some((self, records.fuse())), |state| async move {
            let (mut format, mut records) = state?;
            let mut chunk = Vec::new();
            let mut next = Some(records.next().await?);
            while let Some(record) = next {
                match record {
                    Ok(record) => format.append(&record, &mut chunk),
                    Err(error) => {
                        // The API server hides a broken body from its client, so the cause goes into the text.
                        let line_break = if format.mid_line { "\n" } else { "" };
                        chunk.extend(format!("{line_break}the log was cut short: {}\n", error_chain(&error)).bytes());
                        return Some((chunk, None));
                    }
                }
                if format.bytes_left == 0 {
                    return Some((chunk, None));
                }
                next = if chunk.len() < CHUNK { records.next().now_or_never().flatten() } else { None };
            }
            Some((chunk, Some((format, records))))
        })
    }

    fn append(&mut self, record: &LogRecord, chunk: &mut Vec<u8>) {
        let start = chunk.len();
        for line in record.data.split_inclusive(|byte| *byte == b'\n') {
            if self.timestamps && !self.mid_line {
                // Writing to a Vec cannot fail.
                let _ = write!(chunk, "{:.9} ", record.time);
            }
            chunk.extend_from_slice(line);
            self.mid_line = !line.ends_with(b"\n");
        }
        let kept = self.bytes_left.min((chunk.len() - start) as u64);
        chunk.truncate(start + kept as usize);
        self.bytes_left -= kept;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::LifecycleError;

    fn parse(query: &str) -> Result<(LogOptions, Format), HttpError> {
        parse_options(&Query::of(&format!("/?{query}").parse().unwrap()), Timestamp::from_second(100).unwrap())
    }

    fn records(parts: &'static [&'static str]) -> LogStream {
        let record = |(second, part): (i64, &&'static str)| {
            Ok(LogRecord { time: Timestamp::new(second, 500).unwrap(), data: (*part).into() })
        };
        stream::iter((0..).zip(parts).map(record)).boxed()
    }

    async fn rendered(query: &str, records: LogStream) -> String {
        String::from_utf8(parse(query).unwrap().1.render(records).concat().await).unwrap()
    }

    #[tokio::test]
    async fn only_the_start_of_a_line_gets_a_timestamp() {
        assert_eq!(
            rendered("timestamps=true", records(&["a", "b\n", "", "\n", "c"])).await,
            "1970-01-01T00:00:00.000000500Z ab\n1970-01-01T00:00:03.000000500Z \n1970-01-01T00:00:04.000000500Z c"
        );
    }

    #[tokio::test]
    async fn the_byte_limit_counts_timestamps_and_ends_a_followed_log() {
        let endless = || records(&["one\n", "two\n"]).chain(stream::pending()).boxed();
        assert_eq!(rendered("limitBytes=6", endless()).await, "one\ntw");
        assert_eq!(rendered("limitBytes=8", endless()).await, "one\ntwo\n");
        assert_eq!(rendered("limitBytes=4&timestamps=true", endless()).await, "1970");
    }

    #[tokio::test]
    async fn a_log_that_breaks_off_says_so() {
        let broken = records(&["half"]).chain(stream::iter([Err(LifecycleError::other("instance lost"))])).boxed();
        assert_eq!(rendered("", broken).await, "half\nthe log was cut short: instance lost\n");
    }

    #[test]
    fn options_are_read_and_bad_ones_named() {
        let since = Timestamp::from_second(70).ok();
        let all = LogOptions { previous: true, follow: true, tail_lines: Some(0), since, daemon_set: None };
        assert_eq!(parse("previous=true&follow=1&tailLines=0&sinceSeconds=30").unwrap().0, all);
        assert_eq!(parse("sinceTime=1970-01-01T01:01:10%2B01:00").unwrap().0.since, since);
        assert_eq!(parse("follow=false&sinceSeconds=9223372036854775807").unwrap().0, LogOptions::default());
        let both = "sinceSeconds=1&sinceTime=2020-01-01T00:00:00Z";
        for query in ["tailLines=-1", "limitBytes=0", "sinceSeconds=0", "sinceTime=noon", "stream=Stdout", both] {
            let error = parse(query).err().unwrap();
            assert_eq!(error.status, StatusCode::UNPROCESSABLE_ENTITY);
            assert!(error.text.contains(query.split('=').next().unwrap()), "{error:?}");
        }
    }

    #[test]
    fn a_run_without_a_log_is_refused_in_the_kubelets_words() {
        let check = |status, previous| check_has_run(&serde_json::from_value(status).unwrap(), previous, "c", "p");
        let waiting = |reason| json!({"state": {"waiting": {"reason": reason}}});
        for (reason, words) in [
            ("PodInitializing", "PodInitializing"),
            ("ErrImagePull", "image can't be pulled"),
            ("ImagePullBackOff", "trying and failing to pull image"),
        ] {
            assert_eq!(
                check(waiting(reason), false),
                Err(format!(r#"container "c" in pod "p" is waiting to start: {words}"#))
            );
        }
        let running = json!({"state": {"running": {}}});
        assert_eq!(check(running.clone(), false), Ok(()));
        assert_eq!(check(running, true).unwrap_err(), r#"previous terminated container "c" in pod "p" not found"#);
        let mut backing_off = waiting("CrashLoopBackOff");
        backing_off["lastState"] = json!({"terminated": {"exitCode": 1}});
        assert_eq!((check(backing_off.clone(), false), check(backing_off, true)), (Ok(()), Ok(())));
    }
}
