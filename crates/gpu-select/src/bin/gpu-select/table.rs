//! `list`, for people.

use bytesize::{ByteSize, GIB};
use comfy_table::{Table, presets};
use gpu_select::{Candidate, Gpu, Holder, Rejection, Share, Survey, Term};

const UNKNOWN: &str = "unknown";

pub(crate) fn render(survey: &Survey, explain: bool) -> String {
    let gpus = survey.candidates().iter();
    let header = [
        "GPU",
        "NAME",
        "FREE MEMORY",
        "LOAD",
        "PROCESSES",
        "SCORE",
        "STATUS",
    ];
    let mut tables = vec![table(header, gpus.clone().map(gpu_row))];
    if explain {
        tables.push(table(
            ["GPU", "UUID", "MERITS, FROM 0 TO 1"],
            gpus.clone().map(explanation_row),
        ));
    }
    if gpus.clone().any(|gpu| !gpu.shares().is_empty()) {
        let header = ["GPU", "RESERVED", "USED", "SHARER", "STATUS"];
        tables.push(table(header, gpus.flat_map(share_rows)));
    }
    if !survey.queue().is_empty() {
        let rows = survey.queue().iter().zip(1..).map(|(waiter, place)| {
            let state = if waiter.is_stopped() {
                "stopped, queued"
            } else {
                "waiting"
            };
            let holder = waiter.holder();
            [
                format!("{place}"),
                match waiter.memory() {
                    Some(bytes) => format!("{} x {}", waiter.wanted(), ByteSize(bytes)),
                    None => waiter.wanted().to_string(),
                },
                holder.to_string(),
                lasting(state, holder),
            ]
        });
        tables.push(table(["QUEUE", "GPUS", "WAITER", "STATUS"], rows));
    }
    tables.join("\n\n")
}

fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header)
        .add_rows(rows);
    table
        .column_iter_mut()
        .for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

fn gpu_row(candidate: &Candidate) -> [String; 7] {
    let gpu = candidate.gpu();
    let locked = match candidate.shares() {
        [] => (candidate.holder()).map(|holder| lasting(&format!("locked by {holder}"), holder)),
        shares => {
            let reserved = shares.iter().map(Share::reserved_bytes);
            let reserved = ByteSize(reserved.fold(0, u64::saturating_add));
            Some(format!("shared by {}, {reserved} reserved", shares.len()))
        }
    };
    let rejection = candidate
        .rejection()
        .filter(|why| !matches!(why, Rejection::Locked(_)));
    let status = match (locked, rejection) {
        (Some(locked), Some(why)) => format!("{locked}; {why}"),
        (Some(locked), None) => locked,
        (None, Some(why)) => why.to_string(),
        (None, None) => "available".to_owned(),
    };
    [
        gpu.id().to_string(),
        gpu.name().to_owned(),
        memory(gpu),
        gpu.load()
            .map_or(UNKNOWN.into(), |load| format!("{load:.0}%")),
        gpu.processes()
            .map_or(UNKNOWN.into(), |count| count.to_string()),
        candidate
            .score()
            .map_or("-".into(), |score| format!("{:.2}", score.value())),
        status,
    ]
}

fn share_rows(candidate: &Candidate) -> impl Iterator<Item = [String; 5]> {
    candidate.shares().iter().map(|share| {
        let used = share.used_bytes().map(ByteSize);
        [
            candidate.gpu().id().to_string(),
            ByteSize(share.reserved_bytes()).to_string(),
            used.map_or(UNKNOWN.into(), |used| used.to_string()),
            share.holder().to_string(),
            lasting("running", share.holder()),
        ]
    })
}

fn explanation_row(candidate: &Candidate) -> [String; 3] {
    let terms = candidate
        .score()
        .into_iter()
        .flat_map(|score| score.terms())
        .map(Term::to_string);
    let gpu = candidate.gpu();
    [
        gpu.id().to_string(),
        gpu.uuid().to_owned(),
        terms.collect::<Vec<_>>().join(", "),
    ]
}

fn memory(gpu: &Gpu) -> String {
    let gib = |bytes: u64| bytes as f64 / GIB as f64;
    match (gpu.free_bytes(), gpu.total_bytes()) {
        (Some(free), Some(total)) => format!("{:.1} of {:.1} GiB", gib(free), gib(total)),
        (_, Some(total)) => format!("{UNKNOWN}, of {}", ByteSize(total)),
        (_, None) => UNKNOWN.to_owned(),
    }
}

/// `state`, and how long it has lasted: to the second under an hour, and then to the minute.
fn lasting(state: &str, holder: &Holder) -> String {
    let Some(elapsed) = holder.since().and_then(|since| since.elapsed().ok()) else {
        return state.to_owned();
    };
    let seconds = elapsed.as_secs();
    let shown = if seconds < 3600 {
        seconds
    } else {
        seconds / 60 * 60
    };
    format!(
        "{state} for {}",
        humantime::format_duration(std::time::Duration::from_secs(shown))
    )
}
