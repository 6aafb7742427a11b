//! Sizes, times and counts, as people write them.

use std::time::Duration;

type Parsed<T> = Result<T, &'static str>;

/// Splits `1.5 GiB` into its number and its unit, in lower case.
fn quantity(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let (number, unit) =
        text.split_at(text.find(|it: char| !it.is_ascii_digit() && it != '.').unwrap_or(text.len()));
    Some((number.parse().ok()?, unit.trim_start().to_ascii_lowercase()))
}

/// Every unit is a power of 1024, as for Docker.
pub(crate) fn size(text: &str) -> Parsed<u64> {
    const ADVICE: &str = "expected a size such as 512m, 2G or 512MiB";
    let (number, unit) = quantity(text).ok_or(ADVICE)?;
    let power = match unit
        .strip_suffix("ib")
        .or(unit.strip_suffix(['b', 'i']))
        .filter(|it| !it.is_empty())
        .unwrap_or(&unit)
    {
        "" | "b" => 0,
        "k" => 1,
        "m" => 2,
        "g" => 3,
        "t" => 4,
        _ => return Err(ADVICE),
    };
    Some(number * 1024f64.powi(power))
        .filter(|bytes| *bytes < 2f64.powi(62))
        .map(|bytes| bytes as u64)
        .ok_or(ADVICE)
}

pub(crate) fn show_size(bytes: u64) -> String {
    let (unit, name) = [(1 << 30, "GiB"), (1 << 20, "MiB")]
        .into_iter()
        .find(|(unit, _)| bytes.is_multiple_of(*unit))
        .unwrap_or((1, "bytes"));
    format!("{} {name}", bytes / unit)
}

/// Seconds, unless a unit says otherwise. At most a century, which is safe to add to any clock.
pub(crate) fn duration(text: &str) -> Parsed<Duration> {
    const ADVICE: &str = "expected a number of seconds, or a time such as 45m, 12h or 30d";
    let (number, unit) = quantity(text).ok_or(ADVICE)?;
    let units = [("", 1), ("s", 1), ("m", 60), ("h", 3600), ("d", 86_400), ("w", 604_800)];
    let (_, seconds) = units.into_iter().find(|(name, _)| *name == unit).ok_or(ADVICE)?;
    Some(number * f64::from(seconds))
        .filter(|seconds| *seconds < 3.2e9)
        .map(Duration::from_secs_f64)
        .ok_or(ADVICE)
}

/// This decides what is deleted, so `30` and `6M`, which could be days and months, are refused.
pub(crate) fn age(text: &str) -> Parsed<Duration> {
    let is_clear = text == "0" || text.ends_with(['s', 'm', 'h', 'd', 'w']);
    duration(text).ok().filter(|_| is_clear).ok_or("expected an age such as 45m (minutes), 12h, 30d or 8w")
}

pub(crate) fn time_limit(text: &str) -> Parsed<Duration> {
    Some(duration(text)?)
        .filter(|limit| !limit.is_zero())
        .ok_or("expected more than 0 seconds; leave it out for the default")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_in_every_usual_spelling() {
        for text in ["512m", "512M", "512MiB", "512 MB", "512Mi", "0.5G", "524288k", "536870912"] {
            assert_eq!(size(text), Ok(512 << 20), "{text}");
        }
        for text in ["", "m", "-1g", "1,5G", "1e9", "12 parsecs", "1ib", "99999999t"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_are_seconds_unless_they_say_otherwise() {
        assert_eq!(
            [duration("0.5"), duration("2h")],
            [Ok(Duration::from_millis(500)), Ok(Duration::from_secs(7200))]
        );
        assert!(["nan", "inf", "-1", "1y", "1e30"].iter().all(|text| duration(text).is_err()));
    }
}
