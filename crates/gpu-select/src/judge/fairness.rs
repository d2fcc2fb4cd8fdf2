//! Leaves to earlier waiters what they need, so that nobody in the queue starves.

use super::Needs;
use crate::{Gpu, Rejection, Waiter};

/// What is left of a card that nobody holds whole.
#[derive(Debug, Clone, Copy)]
pub(super) struct Vacancy {
    pub(super) sharers: usize,
    pub(super) room: u64,
}

/// Plays through the waiters who are `ahead`, and rejects the cards that they leave too little of.
///
/// A waiter that could start now takes only what it asked for. One that could not closes every card
/// that it can use, so a request for four cards gathers them, and a shared card drains for a large request.
pub(super) fn serve_earlier_waiters(
    gpus: &[Gpu],
    needs: Needs,
    vacancies: &mut [Option<Vacancy>],
    rejections: &mut [Option<Rejection>],
    mut ahead: impl Iterator<Item = Waiter>,
) {
    while rejections.iter().any(Option::is_none)
        && let Some(waiter) = ahead.next()
    {
        let position = |uuid: &String| gpus.iter().position(|gpu| gpu.uuid == *uuid);
        let usable = Vec::from_iter(waiter.usable_cards().iter().filter_map(position));
        let share = waiter.memory();
        let suits = |vacancy: Vacancy| share.map_or(vacancy.sharers == 0, |b| b <= vacancy.room);
        let mut best = usable.clone();
        best.retain(|&at| vacancies[at].is_some_and(suits));
        best.sort_by_key(|&at| vacancies[at].map(|vacancy| vacancy.sharers));
        let (cards, share) = match best.get(..waiter.wanted()) {
            Some(enough) => (enough, share),
            None => (&*usable, None),
        };
        for &at in cards {
            vacancies[at] = vacancies[at].zip(share).map(|(vacancy, bytes)| Vacancy {
                sharers: vacancy.sharers + 1,
                room: vacancy.room.saturating_sub(bytes),
            });
            let still_fits = |left: Vacancy| needs.share.is_some() && left.room >= needs.room();
            if !vacancies[at].is_some_and(still_fits) {
                rejections[at].get_or_insert_with(|| Rejection::Reserved(waiter.holder().clone()));
            }
        }
    }
}
