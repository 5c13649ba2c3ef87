//! Which signal asks a container to stop.

use super::api::{Error, StartRequest};

/// In the order of their numbers in Linux on x86-64 and Arm, from 1.
const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP \
    TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
const RTMIN: i32 = 34;
const RTMAX: i32 = 64;

pub(super) fn of(request: &StartRequest) -> Result<i32, Error> {
    match request.container.stop_signal.as_str() {
        "" => parse(request.image.config.stop_signal().as_deref().unwrap_or_default()),
        own if cfg!(target_os = "linux") => parse(own),
        _ => Err(Error::Config("lifecycle.stopSignal needs Linux".into())),
    }
}

fn parse(text: &str) -> Result<i32, Error> {
    let name = text.trim().to_ascii_uppercase();
    let name = match name.strip_prefix("SIG").unwrap_or(&name) {
        "CLD" => "CHLD",
        "IOT" => "ABRT",
        "POLL" => "IO",
        name => name,
    };
    let real_time = |prefix, base: i32| match name.strip_prefix(prefix)? {
        "" => Some(base),
        offset => base.checked_add(offset.parse().ok()?).filter(|number| *number >= RTMIN),
    };
    (text.is_empty().then_some(libc::SIGTERM))
        .or_else(|| name.parse().ok())
        .or_else(|| (1..).zip(NAMES.split_whitespace()).find_map(|(number, known)| (known == name).then_some(number)))
        .or_else(|| real_time("RTMIN", RTMIN))
        .or_else(|| real_time("RTMAX", RTMAX))
        .filter(|number| (1..=RTMAX).contains(number))
        .ok_or_else(|| Error::Create(format!("the stop signal {text:?} is not a signal")))
}

#[cfg(test)]
mod tests {
    #[test]
    fn takes_names_numbers_and_real_time_signals() {
        let good = [
            ("", 15),
            ("SIGQUIT", 3),
            ("winch", libc::SIGWINCH),
            ("9", 9),
            ("SIGIOT", 6),
            ("SIGRTMIN+3", 37),
            ("RTMAX-1", 63),
        ];
        for (text, number) in good {
            assert_eq!(super::parse(text).unwrap(), number, "{text}");
        }
        assert!(["0", "65", "SIGNOPE", "RTMIN-1"].iter().all(|text| super::parse(text).is_err()));
    }
}
