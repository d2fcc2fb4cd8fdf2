//! Reads quantities as people type them.

use std::time::Duration;

use bytesize::ByteSize;
use gpu_select::Count;

pub(crate) fn size(text: &str) -> Result<u64, String> {
    let text = text.trim();
    // A small number without a unit is refused, because someone who types 20 does not mean 20
    // bytes.
    if text
        .parse::<f64>()
        .is_ok_and(|bare| bare > 0.0 && bare < bytesize::MB as f64)
    {
        return Err(format!("give a unit, such as {text}GiB or {text}MiB"));
    }
    let size = text
        .parse::<ByteSize>()
        .ok()
        .filter(|_| text.starts_with(|c: char| c != '-'));
    size.map(|size| size.as_u64())
        .ok_or_else(|| "give a size such as 20G, 20GiB or 500 mb".into())
}

/// A bare number is seconds. Letter case is ignored, so `5M` is minutes and not months.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let parsed = match text.trim().parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text.to_lowercase()).ok(),
    };
    parsed.ok_or_else(|| "give a duration such as 90s, 2h or 1h 30m".into())
}

pub(crate) fn count(text: &str) -> Result<Count, &'static str> {
    match text.trim().parse() {
        Ok(count @ 1..) => Ok(Count::Exactly(count)),
        _ if text.eq_ignore_ascii_case("all") => Ok(Count::All),
        _ => Err("give a number from 1 up, or `all`"),
    }
}

/// `8.6`, `8`, or `86` and `sm_86` as compilers write it.
pub(crate) fn capability(text: &str) -> Result<(u32, u32), &'static str> {
    let lower = text.trim().to_ascii_lowercase();
    let digits = lower.trim_start_matches("sm_");
    let parsed = match (digits.split_once('.'), digits.parse::<u32>()) {
        (Some((major, minor)), _) => major.parse().ok().zip(minor.parse().ok()),
        (None, Ok(joined @ 30..)) => Some((joined / 10, joined % 10)),
        (None, major) => major.ok().zip(Some(0)),
    };
    parsed.ok_or("give a capability such as 8.0")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for text in ["20G", "20g", "20 gb", " 20GB ", "20000M", "20000000000"] {
            assert_eq!(size(text), Ok(20_000_000_000), "{text}");
        }
        for text in ["20GiB", "20Gi", "20 gib", "20480MiB"] {
            assert_eq!(size(text), Ok(20 << 30), "{text}");
        }
        assert_eq!((size("1.5GiB"), size("0")), (Ok(3 << 29), Ok(0)));
        for text in [
            "", "20", "0.5", "-1", "-1G", "G", "20 gigs", "1,5G", "nan", "inf",
        ] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations() {
        for text in [
            "5400",
            "5400s",
            "90m",
            "90M",
            "90 min",
            "1.5h",
            "1h30m",
            "1 hour 30 minutes",
        ] {
            assert_eq!(duration(text), Ok(Duration::from_secs(5400)), "{text}");
        }
        for text in ["", "-1", "soon", "nan", "1e99", "99999999999999999999h"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn counts_and_capabilities() {
        assert_eq!(
            (count("2"), count("ALL")),
            (Ok(Count::Exactly(2)), Ok(Count::All))
        );
        assert!(count("0").is_err() && count("-1").is_err());
        for (text, read) in [
            ("8.6", (8, 6)),
            ("12", (12, 0)),
            ("86", (8, 6)),
            ("sm_120", (12, 0)),
        ] {
            assert_eq!(capability(text), Ok(read), "{text}");
        }
        assert!(capability("ampere").is_err());
    }
}
