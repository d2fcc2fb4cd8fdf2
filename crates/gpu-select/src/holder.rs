//! Who holds a lock or waits for one.

use std::fmt;
use std::time::SystemTime;

/// Who holds a lock or waits for one, by their own account. The text is short and safe to print.
/// All of it is `None` for a holder that left no readable record.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Holder(pub(crate) Option<Box<Account>>);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Account {
    pub(crate) user: String,
    pub(crate) pid: u32,
    pub(crate) label: String,
    pub(crate) since: Option<SystemTime>,
}

impl Holder {
    pub(crate) const UNKNOWN: Self = Self(None);

    /// The user's name.
    pub fn user(&self) -> Option<&str> {
        Some(&self.0.as_ref()?.user)
    }

    /// The process id, in the holder's own namespace.
    pub fn pid(&self) -> Option<u32> {
        Some(self.0.as_ref()?.pid)
    }

    /// The program, or the [label](crate::Selector::label) that it gave.
    pub fn label(&self) -> Option<&str> {
        Some(&self.0.as_ref()?.label)
    }

    /// When it took the lock or began to wait.
    pub fn since(&self) -> Option<SystemTime> {
        self.0.as_ref()?.since
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Some(account) => write!(
                f,
                "{} (pid {}, {})",
                account.user, account.pid, account.label
            ),
            None => f.write_str("an unknown process"),
        }
    }
}
