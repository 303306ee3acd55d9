"""Gives each sweep an MLflow experiment of its own, though sweeps may have the same name one after another.

An experiment is tagged with its sweep's id. When a new sweep takes the name, the old experiment is renamed to its id.
"""

from typing import Any

from tunefleet_common.protocol.views import SweepView

RUN_TAG = "tunefleet.run"
"""A sweep's id, a slash and the run's number."""
_SWEEP_TAG = "tunefleet.sweep"


def experiment_of(client: Any, sweep: SweepView, artifacts: str | None) -> str:
    """The id of the sweep's experiment, which is made if there is none."""
    from mlflow.entities import ViewType

    tagged = client.search_experiments(ViewType.ALL, filter_string=f"tags.`{_SWEEP_TAG}` = '{sweep.id}'")
    if experiment := tagged[0] if tagged else client.get_experiment_by_name(sweep.name):
        experiment_id, was_deleted = str(experiment.experiment_id), experiment.lifecycle_stage == "deleted"
        if was_deleted:  # A deleted experiment still holds its name, and cannot be changed.
            client.restore_experiment(experiment_id)
        if not (owner := experiment.tags.get(_SWEEP_TAG)):
            owner = _owner_of_untagged(client, experiment_id, sweep.id)
            client.set_experiment_tag(experiment_id, _SWEEP_TAG, owner)
        if owner == sweep.id:
            return experiment_id
        client.rename_experiment(experiment_id, owner)
        if was_deleted:
            client.delete_experiment(experiment_id)
    # The kind tells MLflow's pages that the experiment holds runs, and not traces.
    tags = {_SWEEP_TAG: sweep.id, "mlflow.experimentKind": "custom_model_development"}
    return str(client.create_experiment(sweep.name, artifacts, tags))


def _owner_of_untagged(client: Any, experiment_id: str, claimant: str) -> str:
    """The id of the sweep that owns an untagged experiment, which an earlier release or a user made.

    The owner is `claimant`, unless the experiment holds runs of other sweeps only.
    """
    from mlflow.entities import ViewType

    for sweep_pattern in (claimant, "%"):
        query = f"tags.`{RUN_TAG}` LIKE '{sweep_pattern}/%'"
        if runs := client.search_runs([experiment_id], query, ViewType.ALL, max_results=1):
            return str(runs[0].data.tags[RUN_TAG].partition("/")[0])
    return claimant
