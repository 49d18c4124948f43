"""The callbacks in real Trainers. Needs the `frameworks` extra."""

import importlib

import pytest
import torch
from torch.utils.data import DataLoader

import hpdaemon.runtime
from tests.metrics.listener import listening


@pytest.fixture
def reports():
    with listening() as reports:
        yield reports


def series(events, name):
    return [(event["step"], event["values"][name]) for event in events if name in event["values"]]


def test_hugging_face_logs_arrive_as_they_were_logged(reports, tmp_path):
    from transformers import Trainer, TrainingArguments

    from hpdaemon.integrations.huggingface import ReportCallback

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            logits = super().forward(x)
            return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}

    hpdaemon.runtime.current().count_steps()
    data = [{"x": torch.randn(3), "labels": index % 2} for index in range(16)]
    arguments = TrainingArguments(
        tmp_path, max_steps=4, logging_steps=2, eval_strategy="steps", save_strategy="no", use_cpu=True
    )
    trainer = Trainer(
        Model(3, 2),
        arguments,
        train_dataset=data,
        eval_dataset=data,
        compute_metrics=lambda _: {"score": 0.5, "sample": "a text", "per_class": [0.25, 0.75]},
        callbacks=[ReportCallback],
    )
    trainer.train()

    events = reports()
    assert [{"step": event["step"], **event["values"]} for event in events] == [
        {name: value for name, value in entry.items() if name not in ("eval_sample", "eval_per_class")}
        for entry in trainer.state.log_history
    ]
    assert [step for step, _ in series(events, "loss")] == [2, 4]
    assert series(events, "eval_score") == [(2, 0.5), (4, 0.5)]


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("with_logger", [False, True])
def test_lightning_logs_arrive_once_each_at_their_step(reports, tmp_path, package, with_logger):
    from hpdaemon.integrations.lightning import ReportCallback

    lightning = importlib.import_module(package)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def training_step(self, batch, index):
            self.log("index", float(index), on_epoch=True)
            self.log("constant", 1.0)
            self.log("private", 1.0, logger=False)
            return self.weight.sum()

        def on_train_epoch_end(self):
            self.log("epochs_done", self.current_epoch + 1.0)

        def validation_step(self, batch, index):
            self.log("val", batch.mean())

        def test_step(self, batch, index):
            self.log("test", batch.mean())

    hpdaemon.runtime.current().count_steps()
    data = DataLoader(torch.arange(8.0))
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=2,
        log_every_n_steps=2,
        logger=with_logger and lightning.loggers.CSVLogger(tmp_path),
        enable_checkpointing=False,
        callbacks=[ReportCallback()],
    )
    trainer.fit(Module(), data, data)
    trainer.test(Module(), data)

    events = reports()
    assert {name: series(events, name) for event in events for name in event["values"]} == {
        "index_step": [(2, 3), (4, 7), (6, 3), (8, 7)],
        "constant": [(2, 1), (4, 1), (6, 1), (8, 1)],
        "index_epoch": [(4, 3.5), (8, 3.5)],
        "epochs_done": [(4, 1), (8, 2)],
        "val": [(4, 3.5), (8, 3.5)],
        "test": [(8, 3.5)],
    }
