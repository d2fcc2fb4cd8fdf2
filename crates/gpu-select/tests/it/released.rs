//! This version beside version 0.1, which is played here by the protocol that its manual defines.

use std::fs::{self, File};
use std::os::fd::AsRawFd;

use libc::{F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK, c_int};
use serde_json::{Value, json};

use crate::BUSY;
use crate::support::*;

/// Applies a command to one byte of a file, or to all. Gives the resulting type, unless it fails.
fn fcntl(file: &File, command: c_int, kind: c_int, byte: Option<i64>) -> Option<c_int> {
    // SAFETY: `flock` holds only integers, for which zero is valid.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = kind as _;
    (lock.l_start, lock.l_len) = byte.map_or((0, 0), |at| (at, 1));
    // SAFETY: the file is open, and both commands take one `flock`.
    let status = unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) };
    (status == 0).then_some(lock.l_type.into())
}

/// The 64-bit FNV-1a hash of the first card's UUID, divided by 4.
fn folder_byte() -> Option<i64> {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(1_099_511_628_211);
    Some((uuid(0).bytes().fold(14_695_981_039_346_656_037, step) / 4) as i64)
}

/// Unlocks on drop, since other tests' children hold copies of the descriptor for a moment.
struct Locked(File);

impl Drop for Locked {
    fn drop(&mut self) {
        fcntl(&self.0, F_OFD_SETLK, F_UNLCK, None);
    }
}

fn lock_and_write(machine: &Machine, name: &str, record: &Value) -> Option<Locked> {
    fs::create_dir_all(machine.locks()).unwrap();
    let path = machine.locks().join(name);
    let file = File::options()
        .append(true)
        .create(true)
        .open(&path)
        .unwrap();
    fcntl(&file, F_OFD_SETLK, F_WRLCK, None)?;
    fs::write(path, format!("{record}\n")).unwrap();
    Some(Locked(file))
}

fn owner() -> Value {
    json!({"user": "old", "pid": 7, "label": "train", "since": 60})
}

/// Takes the first card as version 0.1 does.
fn take_as_released(machine: &Machine) -> Option<[Locked; 2]> {
    let record = json!({"owner": owner(), "job": null, "process": null});
    let file = lock_and_write(machine, &format!("{}.lock", uuid(0)), &record)?;
    let folder = File::open(machine.locks()).unwrap();
    if fcntl(&folder, F_OFD_GETLK, F_WRLCK, folder_byte()) != Some(F_UNLCK) {
        return None;
    }
    fcntl(&folder, F_OFD_SETLK, F_RDLCK, folder_byte()).unwrap();
    Some([file, Locked(folder)])
}

#[test]
fn a_released_holder_keeps_out_sharers_and_whole_requests() {
    let machine = Machine::new(&[H100]);
    machine.choice("--memory 1GiB");
    let held = take_as_released(&machine).unwrap();
    for holder in ["old (pid 7, train)", "an unknown process"] {
        for options in ["", "--memory 1GiB"] {
            machine
                .run(options)
                .fails(BUSY, &format!("locked by {holder}"));
        }
        let _ = fs::remove_file(machine.lock_file(0));
    }
    let mut waiter = machine.enqueue("--memory 1GiB");
    drop(held);
    assert_eq!(waiter.line(), uuid(0));
}

#[test]
fn a_released_request_stays_out_until_the_last_holder_of_any_kind_has_ended() {
    let machine = Machine::new(&[H100]);
    for requests in [&[""][..], &["--memory 1GiB"; 2]] {
        for deletes_file in [false, true] {
            let holders = Vec::from_iter(requests.iter().map(|options| machine.hold(options)));
            let record = fs::read_to_string(machine.lock_file(0)).unwrap();
            assert_eq!(record.parse::<Value>().unwrap()["owner"]["user"], "one");
            if deletes_file {
                fs::remove_file(machine.lock_file(0)).unwrap();
            }
            for holder in holders {
                assert!(take_as_released(&machine).is_none());
                holder.end();
            }
            assert!(take_as_released(&machine).is_some());
        }
    }
}

#[test]
fn both_versions_wait_in_one_queue() {
    let machine = Machine::new(&[H100]);
    let _sharer = machine.hold("--memory 1GiB");
    let ticket = json!({"owner": owner(), "arrival": 1, "wanted": 1, "cards": [uuid(0)]});
    let place = lock_and_write(&machine, "waiter-0.lock", &ticket).unwrap();
    let mut sharer = std::thread::scope(|scope| {
        let sharer = scope.spawn(|| machine.enqueue("--memory 1GiB"));
        eventually(|| {
            place.0.set_modified(std::time::SystemTime::now()).unwrap();
            sharer.is_finished()
        });
        sharer.join().unwrap()
    });
    let written = fs::read_to_string(machine.locks().join("waiter-1.lock")).unwrap();
    let written: Value = written.parse().unwrap();
    assert_eq!(
        json!([written["wanted"], written["cards"]]),
        json!([1, [uuid(0)]])
    );
    assert!(written["arrival"].as_u64() > Some(1) && written["owner"]["since"].is_u64());
    drop(place);
    assert_eq!(sharer.line(), uuid(0));
}
