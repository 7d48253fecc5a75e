"""Trains with Lightning, transformers' Trainer and Accelerate as their users would, on one rank or several.

Each scenario returns the batches that the model saw. Run as a script, it writes them all to RANK.json.
"""

import gc
import json
import os
from pathlib import Path

import lightning
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.device_mesh import init_device_mesh
from training_helpers import SMALL_STORE

import featshard

EPOCHS = 3


def as_inputs(batch):
    return {"ids": batch["id"], "fbank": batch["fbank"].float() + torch.rand(1)}


def make_loader(**options):
    options = {"max_duration": 2, "buffer_batches": 2, "transform": as_inputs} | options
    return featshard.loader(SMALL_STORE, **options)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(4, 1), []

    def forward(self, ids, fbank):
        self.seen.append([ids, fbank.sum().item()])
        return {"loss": self.layer(fbank).mean()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def validation_step(self, batch):
        pass

    def predict_step(self, batch):
        return batch["ids"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


class OwnLoaders(Model):
    def train_dataloader(self):
        return make_loader(num_workers=1, persistent_workers=True)

    def predict_dataloader(self):
        return make_loader(shuffle=False)


def with_lightning(folder):
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}

    def trainer(save=None, **options):
        callbacks = (
            [ModelCheckpoint(folder / save.pop("name"), "{step}", save_top_k=-1, **save)] if save else []
        )
        options = {"callbacks": callbacks, "enable_checkpointing": bool(callbacks), **quiet, **options}
        return lightning.Trainer(accelerator="cpu", devices=ranks, **options)

    def fit(fitter, checkpoint=None, validate=False):
        model, validation = Model(), make_loader(shuffle=False, max_duration=9) if validate else None
        fitter.fit(model, make_loader(), validation, ckpt_path=checkpoint and folder / f"{checkpoint}.ckpt")
        return model.seen

    # The first loader is made before Lightning starts torch.distributed.
    runs = {"whole": fit(trainer({"name": "steps", "every_n_train_steps": 1}, max_epochs=EPOCHS))}
    steps = len(runs["whole"]) // EPOCHS
    fit(trainer({"name": "epochs"}, max_epochs=1))
    fit(trainer({"name": "checks"}, max_epochs=2, val_check_interval=steps // 2), validate=True)
    fit(stopped := trainer(max_steps=steps + 2))
    stopped.save_checkpoint(folder / "stopped.ckpt")
    by_epochs, by_steps = {"max_epochs": EPOCHS}, {"max_steps": EPOCHS * steps}
    for name, done, limit in [
        ("steps", 2, by_epochs),
        ("steps", steps, by_epochs),
        ("steps", steps, by_steps),
        ("steps", steps + 3, by_steps),
        ("epochs", steps, by_epochs),
        ("checks", steps // 2 * 2, by_epochs | {"val_check_interval": steps // 2}),
        ("checks", steps + steps // 2, by_steps | {"val_check_interval": steps // 2}),
    ]:
        seen = fit(trainer(**limit), f"{name}/step={done}", validate=name == "checks")
        runs[f"{name}, {next(iter(limit))}: {done}"] = seen
    runs[f"stopped: {steps + 2}"] = fit(trainer(max_steps=EPOCHS * steps), "stopped")

    trainer(max_epochs=EPOCHS).fit(model := OwnLoaders())
    runs["from a hook, with workers: 0"] = model.seen
    runs["predicted"] = [trainer().predict(Model(), make_loader(shuffle=False)), trainer().predict(model)]
    return runs


def with_trainer(folder):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            batches = make_loader(**self.loader_options)
            return self.accelerator.prepare(batches) if self.prepares else batches

    def train(checkpoint=None, prepares=False, accumulation=1, **options):
        output = folder / f"by-{accumulation}"
        arguments = transformers.TrainingArguments(
            output,
            num_train_epochs=EPOCHS,
            gradient_accumulation_steps=accumulation,
            save_strategy="no" if checkpoint else "steps",
            save_steps=1,
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
        )
        trainer = Trainer(model := Model(), arguments)
        trainer.prepares, trainer.loader_options = prepares, options
        trainer.train(resume_from_checkpoint=checkpoint and str(output / f"checkpoint-{checkpoint}"))
        return model.seen

    runs = {"whole": train()}
    steps = len(runs["whole"]) // EPOCHS
    for done in (steps, steps + 3):
        runs[f"resumed: {done}"] = train(done)
    runs[f"prepared, with workers: {steps + 1}"] = train(steps + 1, prepares=True, num_workers=1)
    runs["accumulated: 0"] = train(accumulation=2)
    runs[f"accumulated: {steps + 2}"] = train(-(-steps // 2) + 1, accumulation=2)
    return runs


def with_accelerate(folder):
    def train(done=0, skips=False):
        accelerator, model = Accelerator(cpu=True), Model()
        wrapped, optimizer, batches = accelerator.prepare(model, model.configure_optimizers(), make_loader())
        if done:
            accelerator.load_state(folder / str(done))
        for epoch in range(batches.epoch, EPOCHS):
            is_skipping = skips and epoch == done // len(batches)
            for batch in (
                accelerator.skip_first_batches(batches, done % len(batches)) if is_skipping else batches
            ):
                accelerator.backward(wrapped(**batch)["loss"])
                optimizer.step()
                accelerator.save_state(folder / str(done + len(model.seen)))
        accelerator.wait_for_everyone()
        return model.seen

    runs = {"whole": train()}
    steps = len(runs["whole"]) // EPOCHS
    runs[f"skipped: {steps + 1}"] = train(steps + 1, skips=True)
    for done in (steps + 2, steps):  # the first of these was saved while skipping
        runs[f"loaded: {done}"] = train(done)

    accelerator, runs["synced"] = Accelerator(cpu=True, gradient_accumulation_steps=steps - 1), []
    for _ in accelerator.prepare(make_loader()):
        with accelerator.accumulate():
            runs["synced"].append(accelerator.sync_gradients)
    return runs


class Scorer(lightning.LightningModule):
    """Its loss is the mean of the items' durations, and it predicts each item's number."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, seconds, labels):
        return {"loss": seconds.mean() + 0 * self.weight.sum(), "logits": labels[:, None].float()}

    def validation_step(self, batch):
        self.log("loss", self(**batch)["loss"], batch_size=len(batch["labels"]), sync_dist=True)


def numbered(batch):
    return {"seconds": batch["duration"], "labels": torch.tensor([int(name[1:]) for name in batch["id"]])}


class SpeechTrainer(featshard.TrainerMixin, transformers.Trainer):
    pass


def evaluations(folder):
    """Return each trainer's mean loss, and the items that it predicted."""

    def evaluated(**options):
        seen = []

        def note(outputs, compute_result=True):
            seen.extend(zip(outputs.predictions[:, 0].tolist(), outputs.label_ids.tolist(), strict=True))
            return {"items": len(seen)} if compute_result else {}

        quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "save_strategy": "no"}
        arguments = transformers.TrainingArguments(
            folder, num_train_epochs=1, eval_strategy="epoch", **quiet, **options
        )
        trainer = SpeechTrainer(
            Scorer(),
            arguments,
            train_dataset=make_loader(transform=numbered),
            eval_dataset={"dev": batches},
            compute_metrics=note,
        )
        trainer.train()
        (logged,) = (entry for entry in trainer.state.log_history if "eval_dev_loss" in entry)
        assert logged["eval_dev_items"] == len(seen)
        return {"loss": logged["eval_dev_loss"], "predicted": list(seen)}

    batches = make_loader(shuffle=False, bucket=True, transform=numbered)
    runs = {"trainer": evaluated(), "by batch": evaluated(batch_eval_metrics=True)}
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    validator = lightning.Trainer(accelerator="cpu", devices=ranks, logger=False, enable_progress_bar=False)
    runs["lightning"] = validator.validate(Scorer(), batches, verbose=False)[0]
    accelerator, seconds = Accelerator(cpu=True), []
    for batch in accelerator.prepare(make_loader(transform=numbered)):
        seconds += accelerator.gather_for_metrics(batch["seconds"].tolist(), use_gather_object=True)
    runs["accelerate"] = {"loss": sum(seconds) / len(seconds)}
    if ranks > 1:
        mesh = init_device_mesh("cpu", (ranks,), mesh_dim_names=["tp"])
        batches = make_loader(shuffle=False, bucket=True, transform=numbered)
        runs["tensor parallel"] = evaluated()
        del mesh
    return runs


def with_meshes(folder):
    """Return the items that this process gets under each layout. Its loader is older than the mesh."""
    runs = {}
    for names in ["dp tp", "tensor_parallel data_parallel", "pp cp"] * torch.distributed.is_initialized():
        gc.collect()
        batches, own = make_loader(), make_loader(rank=int(os.environ["RANK"]), world_size=2)
        mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=names.split())
        runs[names] = [[batch["ids"] for batch in each] for each in (batches, own)]
        del mesh
    return runs


def with_own_loop(folder):
    """Under torchrun it would hang if the ranks took unlike numbers of steps."""
    epochs = []
    for streaming in (False, True):
        epochs.append([])
        for batch in featshard.loader(SMALL_STORE, max_items=9, streaming=streaming, num_workers=2):
            if torch.distributed.is_initialized():
                torch.distributed.all_reduce(torch.ones(1))
            epochs[-1].append(batch["id"])
    return epochs


def run_all(folder):
    scenarios = {
        "lightning": with_lightning,
        "accelerate": with_accelerate,
        "trainer": with_trainer,
        "own loop": with_own_loop,
        "evaluations": evaluations,
        "meshes": with_meshes,
    }
    gc.freeze()  # the trainers collect garbage often, and would walk all that was imported
    try:
        return {name: scenario(folder / name) for name, scenario in scenarios.items()}
    finally:
        gc.unfreeze()
        AcceleratorState._reset_state(reset_partial_state=True)


if __name__ == "__main__":
    Path(f"{os.environ['RANK']}.json").write_text(json.dumps(run_all(Path.cwd())))
