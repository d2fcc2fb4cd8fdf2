//! Reads a model's size and a duration as people type them.

const SCALES: [(&str, f64); 5] = [("k", 1e3), ("m", 1e6), ("b", 1e9), ("g", 1e9), ("t", 1e12)];

pub(super) fn count(text: &str) -> Result<u64, &'static str> {
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    let (number, scale) = SCALES
        .iter()
        .find_map(|&(suffix, scale)| Some((text.strip_suffix(suffix)?, scale)))
        .unwrap_or((&text, 1.0));
    // Whoever types a bare 7 or 124 does not mean so few parameters.
    match number.trim().parse::<f64>().map(|number| number * scale) {
        Ok(count @ 1e3..=1e15) => Ok(count.round() as u64),
        _ => Err("give a number from 1k to 1000T, such as 124M, 1.5B or 7e9"),
    }
}

/// A bare number is seconds. Letter case is ignored, so `5M` is minutes and not months.
pub(super) fn seconds(text: &str) -> Result<f64, &'static str> {
    let with_unit = || humantime::parse_duration(&text.to_lowercase()).ok();
    let bare = text.trim().parse().ok();
    match bare.or_else(|| Some(with_unit()?.as_secs_f64())) {
        Some(seconds @ 1e-6..=86_400.0) => Ok(seconds),
        _ => Err("give a duration from 1us to 24h, such as 350ms or 1.2s"),
    }
}
