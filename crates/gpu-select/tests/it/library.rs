//! The library's own interface.

use std::path::Path;
use std::time::Duration;

use gpu_select::{
    Candidate, Error, ErrorKind, GpuId, LockDirStatus, Selection, Selector, Shortage, Survey, Wait,
};

use crate::support::*;
use crate::{inside_machine, this_test};

/// Runs `test`, given the machine's folder, in a process of a machine with these cards.
fn on_machine(cards: &[Card], test: impl FnOnce(&Path)) {
    match inside_machine() {
        Some(folder) => test(&folder),
        None => {
            let report = Outcome::of(&mut this_test(&Machine::new(cards))).success();
            assert!(report.contains("1 passed"), "{report}");
        }
    }
}

fn kind(selector: Selector) -> ErrorKind {
    selector.select().unwrap_err().kind()
}

#[test]
fn a_selection_holds_its_card_until_it_is_dropped() {
    on_machine(&[RTX_3090, H100], |_| {
        let [first, second] = [(); 2].map(|()| Selector::new().select().unwrap());
        assert_eq!(
            [first.gpu().uuid(), second.gpu().uuid()],
            [uuid(1), uuid(0)]
        );
        assert!(first.is_locked() && second.reason().starts_with("the only one available of 2"));
        assert_eq!(kind(Selector::new().lock(false)), ErrorKind::Busy);
        drop(first);
        let unlocked = Selector::new().lock(false).select().unwrap();
        assert!(!unlocked.is_locked());
        assert_eq!(Selector::new().select().unwrap().gpus(), unlocked.gpus());
    });
}

#[test]
fn a_card_that_will_not_open_is_excluded_and_the_next_is_chosen() {
    on_machine(&[RTX_3090, H100], |_| {
        let mut selector = Selector::new().wait(Wait::Forever);
        for expected in [1, 0] {
            let selection = selector.select().unwrap();
            assert_eq!(selection.gpu().id(), GpuId::SmiIndex(expected));
            selector = selector.exclude(selection.gpus());
        }
        assert_eq!(kind(selector), ErrorKind::Unsuitable);
    });
}

#[test]
fn each_list_of_gpus_narrows_the_choice() {
    let lost = Card {
        handle_status: GPU_IS_LOST,
        ..H100
    };
    on_machine(&[H100, RTX_3090, H100, lost], |_| {
        let only = |selector: Selector, cards: &[usize]| {
            selector.only(cards.iter().copied().map(GpuId::SmiIndex))
        };
        let both = only(only(Selector::new(), &[0, 1]), &[1, 2]);
        assert_eq!(both.select().unwrap().gpu().uuid(), uuid(1));
        assert_eq!(kind(only(Selector::new(), &[])), ErrorKind::Unsuitable);

        let survey = Selector::new().survey().unwrap();
        let rest = survey.candidates()[1..].iter().map(Candidate::gpu);
        assert_eq!(
            Selector::new().exclude(rest).select().unwrap().gpu().uuid(),
            uuid(0)
        );

        let unmarked = GpuId::Uuid("ffff01c0".into());
        assert_eq!(kind(Selector::new().only([unmarked])), ErrorKind::Invalid);
    });
}

#[test]
fn all_that_it_returns_can_cross_threads() {
    fn is_shared<T: Send + Sync + 'static>() {}
    is_shared::<(Selector, Selection, Survey, Shortage, LockDirStatus, Error)>();
}

#[test]
fn errors_tell_absent_from_busy_from_broken() {
    on_machine(&[], |folder| {
        assert_eq!(kind(Selector::new()), ErrorKind::NoGpu);
        write_cards(folder, 9, &[]);
        assert_eq!(kind(Selector::new()), ErrorKind::NoGpu);
        write_cards(folder, 18, &[H100]);
        assert_eq!(kind(Selector::new()), ErrorKind::Broken);
        write_cards(
            folder,
            0,
            &[Card {
                handle_status: GPU_IS_LOST,
                ..H100
            }],
        );
        assert_eq!(kind(Selector::new()), ErrorKind::Broken);
        write_cards(folder, 0, &[BUSY_H100]);
        assert_eq!(kind(Selector::new().idle_only(true)), ErrorKind::Busy);
        assert_eq!(kind(Selector::new().count(0)), ErrorKind::Invalid);
        let brief = Selector::new()
            .idle_only(true)
            .wait(Wait::For(Duration::ZERO));
        assert!(matches!(brief.select(), Err(Error::TimedOut { .. })));
    });
}

#[test]
fn a_requery_averages_the_load() {
    on_machine(&[Card { load: 90, ..H100 }], |folder| {
        let mut survey = Selector::new().survey().unwrap();
        write_cards(
            folder,
            0,
            &[Card {
                free_gib: 7,
                ..H100
            }],
        );
        survey.requery().unwrap();
        let gpu = survey.candidates()[0].gpu();
        assert_eq!((gpu.load(), gpu.free_bytes()), (Some(30.0), Some(7 << 30)));
    });
}

#[test]
fn a_query_that_fails_once_leaves_its_last_answer() {
    const TIMED_OUT: i64 = 10;
    on_machine(&[BUSY_H100], |folder| {
        let mut survey = Selector::new()
            .min_free(20 << 30)
            .idle_only(true)
            .survey()
            .unwrap();
        let before = survey.candidates().to_vec();
        write_cards(
            folder,
            0,
            &[Card {
                query_status: TIMED_OUT,
                ..H100
            }],
        );
        survey.requery().unwrap();
        assert_eq!(survey.candidates(), before);
    });
}

#[test]
fn a_forked_child_neither_releases_nor_keeps_the_lock_of_its_parent() {
    on_machine(&[H100], |_| {
        let selection = Selector::new().select().unwrap();
        for drops_it in [true, false] {
            // SAFETY: the only other thread is waiting for this one, and the child ends in `_exit`.
            let child = unsafe { libc::fork() };
            if child == 0 {
                if drops_it {
                    drop(selection);
                } else {
                    std::thread::sleep(PATIENCE);
                }
                // SAFETY: it ends the child without running the parent's exit handlers.
                unsafe { libc::_exit(0) };
            }
            let child = rustix::process::Pid::from_raw(child).unwrap();
            if drops_it {
                rustix::process::waitpid(Some(child), rustix::process::WaitOptions::empty())
                    .unwrap();
                assert_eq!(kind(Selector::new()), ErrorKind::Busy);
            } else {
                drop(selection);
                let again = Selector::new().select();
                rustix::process::kill_process(child, rustix::process::Signal::KILL).unwrap();
                return assert!(again.is_ok(), "{again:?}");
            }
        }
    });
}

#[test]
fn the_lock_folder_is_checked_without_a_gpu() {
    let parent = tempfile::tempdir().unwrap();
    let locks = parent.path().join("deep/locks");
    let check = |path: &Path| Selector::new().lock_dir(path).check_lock_dir();
    let status = check(&locks).unwrap();
    assert_eq!((status.path(), status.warnings()), (&*locks, &[][..]));

    set_mode(&locks, 0o755);
    std::os::unix::fs::symlink("elsewhere", locks.join("GPU-1.lock")).unwrap();
    let warnings = check(&locks).unwrap().warnings().join("\n");
    assert!(
        warnings.contains("mode 1777") && warnings.contains("GPU-1.lock"),
        "{warnings}"
    );
    assert_eq!(
        check(&locks.join("turn.lock")).unwrap_err().kind(),
        ErrorKind::Broken
    );
}

#[test]
fn one_process_can_hold_several_shares_and_its_use_is_counted_once() {
    on_machine(&[H100], |folder| {
        let share = |gib: u64| Selector::new().memory(gib << 30);
        let held = [30, 20].map(|gib| share(gib).select().unwrap());
        std::fs::write(
            folder.join("tenants"),
            format!("0 {} 40", std::process::id()),
        )
        .unwrap();
        let survey = share(30).survey().unwrap();
        let shares = survey.candidates()[0].shares().iter();
        let figures = shares.map(|share| (share.reserved_bytes() >> 30, share.used_bytes()));
        assert_eq!(
            Vec::from_iter(figures),
            [(30, Some(30 << 30)), (20, Some(10 << 30))]
        );
        assert!(share(30).select().is_ok());
        assert_eq!(kind(share(31)), ErrorKind::Busy);
        drop(held);
        assert!(Selector::new().select().is_ok());
    });
}

#[test]
fn a_wait_that_is_called_off_leaves_the_queue() {
    on_machine(&[H100], |_| {
        let _held = Selector::new().select().unwrap();
        let queue_len = || Selector::new().survey().unwrap().queue().len();
        let mut seen = Vec::new();
        let selection = Selector::new().wait(Wait::Forever).select_while(|news| {
            seen.push((news.is_some(), queue_len()));
            seen.len() < 2
        });
        assert!(selection.unwrap().is_none());
        assert_eq!((seen, queue_len()), (vec![(true, 1), (false, 1)], 0));
    });
}

#[test]
fn a_spawned_child_holds_the_card_and_one_that_cannot_start_does_not() {
    use std::process::{Command, Stdio};
    on_machine(&[H100], |_| {
        let spawn = |command| {
            Selector::new()
                .select()?
                .spawn(command, gpu_select::Export::Uuid)
        };
        assert!(matches!(
            spawn(Command::new("./missing")),
            Err(Error::Exec { .. })
        ));
        let mut cat = Command::new("cat");
        cat.stdin(Stdio::piped());
        let mut child = spawn(cat).unwrap();
        let survey = Selector::new().survey().unwrap();
        assert_eq!(
            survey.candidates()[0].holder().unwrap().pid(),
            Some(child.id())
        );
        child.wait().unwrap();
        assert!(Selector::new().select().is_ok());
    });
}
