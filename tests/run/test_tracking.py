import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pipeline.training.progress import Progress
from tests.support import SMALL_RUN, copy_run, metrics_of, run_stage


@pytest.mark.parametrize("tower", ["afn", "dnn"])
def test_tensorboard_reads_every_epoch_once(fitted, tower):
    events = EventAccumulator(str(fitted.tensorboard / tower)).Reload().Scalars("valid/auc")
    epochs = Progress.read(fitted.tower(tower).folder).finished
    assert [event.step for event in events] == [epoch.number for epoch in epochs]
    assert [event.value for event in events] == pytest.approx([epoch.goal for epoch in epochs])


def test_mlflow_gets_a_model_once_and_its_failure_costs_nothing(fitted, tmp_path, capsys):
    folder, uri = copy_run(fitted, tmp_path), f"sqlite:///{tmp_path}/mlflow.db"
    for store in ("nonsense://store", uri, uri):
        run_stage("fit", folder, *SMALL_RUN, f"mlflow.uri={store}")
    assert capsys.readouterr().out.count("WARNING: MLflow did not take this run") == 1

    # Only now, after the job has turned MLflow's telemetry off.
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    [run] = client.search_runs([client.get_experiment_by_name("afnplus").experiment_id])
    assert run.data.metrics["ensemble.test.auc"] == metrics_of(folder)["ensemble"]["test"]["auc"]
    assert run.data.params["towers.afn.embedding_dim"] == "10"
    assert len(client.get_metric_history(run.info.run_id, "afn/valid/auc")) == 4
