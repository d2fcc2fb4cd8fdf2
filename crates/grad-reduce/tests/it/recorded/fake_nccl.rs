//! A stand-in for NCCL between threads, whose sends and receives are jobs on the recorder's streams.
//!
//! A send never waits for its receiver, so this cannot find every deadlock that NCCL would have.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard};

use super::recorder::shim::{Id, Shim, exports, put};
use super::recorder::timeline::gpu;

pub(super) static NCCL: Shim = Shim::new("libnccl.so.2", exports);

/// A communicator, whose address is its handle.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Member {
    group: usize,
    rank: usize,
    ranks: usize,
}

#[derive(Default)]
struct Network {
    /// Messages on their way, by group, sender and receiver.
    mail: BTreeMap<[usize; 3], VecDeque<Vec<u8>>>,
    aborted: BTreeSet<Member>,
}

fn network() -> MutexGuard<'static, Network> {
    static NETWORK: LazyLock<Mutex<Network>> = LazyLock::new(Mutex::default);
    NETWORK.lock().unwrap()
}

struct Message {
    is_sent: bool,
    member: Member,
    peer: usize,
    address: usize,
    len: usize,
    stream: usize,
}

thread_local! {
    /// The messages since `ncclGroupStart`.
    static GROUP: RefCell<Option<Vec<Message>>> = const { RefCell::new(None) };
    /// The groups of messages that this thread has queued.
    pub(super) static EXCHANGES: Cell<usize> = const { Cell::new(0) };
}

/// # Safety
/// `member` must come from `ncclCommInitRank`.
unsafe fn post(
    is_sent: bool,
    [address, len]: [usize; 2],
    peer: usize,
    member: usize,
    stream: usize,
) -> usize {
    // SAFETY: communicators are leaked.
    let member = unsafe { *(member as *const Member) };
    assert!(peer < member.ranks && !network().aborted.contains(&member));
    let message = Message {
        is_sent,
        member,
        peer,
        address,
        len,
        stream,
    };
    GROUP.with_borrow_mut(|group| group.as_mut().expect("no group was started").push(message));
    0
}

fn queue(
    Message {
        is_sent,
        member,
        peer,
        address,
        len,
        stream,
    }: Message,
) {
    let Member { group, rank, .. } = member;
    if is_sent {
        return gpu().queue(stream, "NCCL's send", move |memory| {
            let bytes = memory.read(address, len);
            network()
                .mail
                .entry([group, rank, peer])
                .or_default()
                .push_back(bytes);
            true
        });
    }
    gpu().queue(stream, "NCCL's receive", move |memory| {
        let mut network = network();
        let Some(bytes) = network
            .mail
            .entry([group, peer, rank])
            .or_default()
            .pop_front()
        else {
            return network.aborted.contains(&member);
        };
        assert_eq!(
            bytes.len(),
            len,
            "rank {rank} expects another message from rank {peer}"
        );
        memory.write(address, &bytes);
        true
    });
}

exports! {
    ncclGetVersion(out: *mut i32) { put(out, 22800) }
    ncclGetErrorString() { c"the stand-in failed".as_ptr() as usize }
    ncclGetUniqueId(out: *mut Id) {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        put(out, Id([NEXT.fetch_add(1, Relaxed); 16]))
    }
    ncclCommInitRank(out: *mut usize, ranks: u32, id: Id, rank: u32) {
        let member = Member { group: id.0[0], rank: rank as usize, ranks: ranks as usize };
        put(out, Box::into_raw(Box::new(member)) as usize)
    }
    ncclCommGetAsyncError(_: usize, out: *mut i32) { put(out, 0) }
    ncclCommDestroy() { 0 }
    ncclCommAbort(member: usize) {
        network().aborted.insert(*(member as *const Member));
        gpu().wake();
        0
    }

    ncclGroupStart() { GROUP.set(Some(Vec::new())); 0 }
    ncclGroupEnd() {
        let mut messages = GROUP.take().expect("no group was started");
        // A group's messages travel together, so none of its sends waits for one of its receives.
        messages.sort_by_key(|message| !message.is_sent);
        messages.into_iter().for_each(queue);
        EXCHANGES.set(EXCHANGES.get() + 1);
        0
    }
    ncclSend(from: usize, len: usize, _: i32, peer: u32, member: usize, stream: usize) {
        post(true, [from, len], peer as usize, member, stream)
    }
    ncclRecv(to: usize, len: usize, _: i32, peer: u32, member: usize, stream: usize) {
        post(false, [to, len], peer as usize, member, stream)
    }
    ncclAllGather(from: usize, to: usize, len: usize, _: i32, member: usize, stream: usize) {
        for peer in 0..(*(member as *const Member)).ranks {
            post(true, [from, len], peer, member, stream);
            post(false, [to + peer * len, len], peer, member, stream);
        }
        0
    }
}
