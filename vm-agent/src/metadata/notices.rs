//! What EC2 announces about an instance.

use jiff::Timestamp;
use serde::Deserialize;

use crate::state::record::Cause;
use crate::time::Nanos;

/// Takes in one document, unless it is malformed.
type Reader = fn(&mut Notices, &str) -> Option<()>;

pub(super) const SOURCES: [(&str, Reader); 3] = [
    ("/latest/meta-data/spot/instance-action", read_spot),
    ("/latest/meta-data/events/maintenance/scheduled", read_scheduled),
    ("/latest/meta-data/events/recommendations/rebalance", read_rebalance),
];

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Notices {
    pub spot: Option<Notice>,
    /// The first scheduled event that stops, reboots or retires the instance.
    pub scheduled: Option<Notice>,
    pub rebalance: Option<Cause>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Notice {
    pub cause: Cause,
    pub time: Nanos,
}

impl Notices {
    /// Why a new pod should go elsewhere.
    pub fn risk(&self) -> Option<&Cause> {
        self.spot.iter().chain(&self.scheduled).map(|notice| &notice.cause).chain(&self.rebalance).next()
    }
}

fn notice(reason: &str, message: String, time: Timestamp) -> Option<Notice> {
    Some(Notice { cause: Cause::new(reason, message), time: time.as_nanosecond().try_into().ok()? })
}

fn read_spot(notices: &mut Notices, body: &str) -> Option<()> {
    #[derive(Deserialize)]
    struct Body {
        /// `terminate`, `stop` or `hibernate`.
        action: String,
        time: Timestamp,
    }
    let Body { action, time } = serde_json::from_str(body).ok()?;
    notices.spot = Some(notice("SpotInterruption", format!("EC2 will {action} the Spot instance at {time}"), time)?);
    Some(())
}

fn read_scheduled(notices: &mut Notices, body: &str) -> Option<()> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Event {
        code: String,
        not_before: String,
        state: String,
    }
    // `system-maintenance` leaves the instance running.
    const ENDS_PODS: [&str; 4] = ["instance-reboot", "instance-retirement", "instance-stop", "system-reboot"];
    let events: Vec<Event> = serde_json::from_str(body).ok()?;
    let due = events.iter().filter(|event| event.state == "active" && ENDS_PODS.contains(&&*event.code));
    let due = due.map(|Event { code, not_before, .. }| {
        let time = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(not_before).ok()?;
        notice("ScheduledMaintenance", format!("EC2 has scheduled {code} for the instance at {time}"), time)
    });
    notices.scheduled = due.collect::<Option<Vec<_>>>()?.into_iter().min_by_key(|notice| notice.time);
    Some(())
}

fn read_rebalance(notices: &mut Notices, body: &str) -> Option<()> {
    serde_json::from_str::<serde_json::Value>(body).ok()?.get("noticeTime")?;
    let message = "EC2 says that the Spot instance has a raised risk of interruption";
    notices.rebalance = Some(Cause::new("RebalanceRecommendation", message));
    Some(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_first_active_event_that_ends_pods_counts_until_it_is_called_off() {
        let event = |code, day: u8, state| json!({"Code": code, "NotBefore": format!("{day} Jan 2031 09:00:43 GMT"), "State": state});
        let events = json!([
            event("instance-stop", 21, "active"),
            event("system-maintenance", 1, "active"),
            event("system-reboot", 2, "canceled"),
            event("instance-retirement", 3, "active"),
        ]);
        let mut notices = Notices::default();
        read_scheduled(&mut notices, &events.to_string()).unwrap();
        let expected = "EC2 has scheduled instance-retirement for the instance at 2031-01-03T09:00:43Z";
        assert_eq!(notices.risk().unwrap().message, expected);

        assert!(SOURCES.iter().all(|(_, read)| read(&mut notices, "<html>").is_none()));
        assert_eq!(notices.risk().unwrap().message, expected);
        read_scheduled(&mut notices, "[]").unwrap();
        assert_eq!(notices.risk(), None);
    }
}
