//! One line of the report.

use std::fmt::Display;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    /// Something is absent or busy, and gradwire works without it.
    Note,
    /// Something is there and does not work.
    Problem,
}

#[derive(Debug, Serialize)]
pub(super) struct Finding {
    subject: String,
    pub(super) status: Status,
    detail: String,
    remedy: Option<String>,
}

impl Finding {
    pub(super) fn ok(subject: impl Display, detail: impl Display) -> Self {
        Self {
            subject: subject.to_string(),
            status: Status::Ok,
            detail: detail.to_string(),
            remedy: None,
        }
    }

    pub(super) fn new(
        status: Status,
        subject: impl Display,
        detail: impl Display,
        remedy: impl Display,
    ) -> Self {
        Self {
            status,
            remedy: Some(remedy.to_string()),
            ..Self::ok(subject, detail)
        }
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = [String; 3]> {
        let status = match self.status {
            Status::Ok => "ok",
            Status::Note => "note",
            Status::Problem => "PROBLEM",
        };
        let remedy = self
            .remedy
            .iter()
            .map(|remedy| [String::new(), String::new(), format!("-> {remedy}")]);
        [[self.subject.clone(), status.into(), self.detail.clone()]]
            .into_iter()
            .chain(remedy)
    }
}
