"""Where a site stands in the job, and after which step each part of the model takes its turn."""

from .rates import Rates


class Timetable:
    """The parts are the fragments and then the exact averages, and are known by their places."""

    def __init__(self, every: int, fragments: int, rates: Rates) -> None:
        self.every, self.rates = every, rates
        self.phases = [*((index + 1) * every // fragments for index in range(fragments)), every]
        """For each part, the step of a period after which it is sent, counted from 1."""
        self.step = self.outer_steps = self.skipped = self.synchronized = 0
        self.round, self.merged = "", 0
        """The last round in which this site has met the others, and the turns merged since."""
        self.rounds = 0
        """The number of that round in the job."""
        self.unsent = [0] * len(self.phases)
        """The steps that this site has taken since each part's last turn."""
        self._next = 0

    def count_step(self) -> None:
        self.step, self.unsent = self.step + 1, [steps + 1 for steps in self.unsent]

    def jump_to(self, step: int) -> None:
        self.rates.missed += step - self.step
        self.step = step

    def resume(self, step: int, missed: int) -> None:
        self.step, self.rates.missed, self.round, self.rounds = step, missed, "", 0
        self.unsent = [min((step - phase) % self.every, step) for phase in self.phases]

    def go_on_from(self, step: int) -> None:
        """All sites call this with one step, while nothing is under way."""
        self.jump_to(max(self.step, step))
        periods, phase = divmod(step, self.every)
        self._next = periods * len(self.phases) + sum(each <= phase for each in self.phases)

    def step_of(self, turns_ahead: int) -> int:
        """The step after which a turn is taken. The next one is 0 turns ahead."""
        periods, part = divmod(self._next + turns_ahead, len(self.phases))
        return periods * self.every + self.phases[part]

    def take_turn(self) -> int:
        """The part that is next."""
        self._next += 1
        return (self._next - 1) % len(self.phases)
