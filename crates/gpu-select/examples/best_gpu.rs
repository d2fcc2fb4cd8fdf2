//! Shows how each GPU scores, then takes the best.

use gpu_select::{Preference, Selector};

fn main() -> anyhow::Result<()> {
    let selector = Selector::new()
        .lock(Selector::CAN_LOCK)
        .prefer(Preference::NoSharing);
    for candidate in selector.survey()?.candidates() {
        let gpu = candidate.gpu();
        if let Some(rejection) = candidate.rejection() {
            println!("{} {}: {rejection}", gpu.id(), gpu.name());
        } else if let Some(score) = candidate.score() {
            println!("{} {}: {:.2}", gpu.id(), gpu.name(), score.value());
        }
    }
    let selection = selector.select()?;
    println!("chose {}: {}", selection.gpu().uuid(), selection.reason());
    Ok(())
}
