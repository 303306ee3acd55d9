"""A worker's measurements of a run for `tunefleet estimate`, sent as the values of the run's only history row."""

from pydantic import BaseModel


class Timings(BaseModel):
    """Times are in seconds."""

    total_steps: int
    step: float
    evaluations: float
    """How many evaluations the run makes after step 0."""
    evaluation: float
    warming_up: float
    """Time that only a worker's first such run takes: loading the model, preparing the data, a slow first step."""
    building: float = 0
    snapshots: float
    """The total time for writing the run's snapshots."""
    writing_model: float = 0
    peak_memory: int
    tokens_per_second: float

    def of_run(self, share: float = 1) -> float:
        """The worker time of a run that takes `share` of its steps."""
        training = self.total_steps * self.step + self.evaluations * self.evaluation + self.snapshots
        return self.building + share * training + self.writing_model
