"""What a worker measures of a run for `tunefleet estimate`. It travels as the values of the run's one row."""

from pydantic import BaseModel


class Timings(BaseModel):
    """Times are in seconds."""

    total_steps: int
    step: float
    evaluations: float
    """How many the run makes after step 0."""
    evaluation: float
    warming_up: float
    """What only a worker's first such run takes: loading the model, preparing the data, and a slow first step."""
    building: float = 0
    snapshots: float
    """All that the run writes."""
    writing_model: float = 0
    peak_memory: int
    tokens_per_second: float

    def of_run(self, share: float = 1) -> float:
        """The time on a worker of a run that takes this share of its steps."""
        training = self.total_steps * self.step + self.evaluations * self.evaluation + self.snapshots
        return self.building + share * training + self.writing_model
