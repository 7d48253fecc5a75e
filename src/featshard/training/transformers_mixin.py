"""Lets transformers' `Trainer` take loaders as its data sets. It imports neither until it is used.

`Trainer` evaluates as if all batches had one size: it weighs their losses alike, and gathers their
outputs from the ranks as equal blocks. A loader's batches differ in size.
"""

import functools
from typing import TYPE_CHECKING, Any

from featshard.training.interface import Loader

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class TrainerMixin(_Base):
    """Put it before the trainer: `class SpeechTrainer(featshard.TrainerMixin, transformers.Trainer)`."""

    _is_evaluating_loader = False

    def get_train_dataloader(self) -> Any:
        return (
            self.train_dataset if isinstance(self.train_dataset, Loader) else super().get_train_dataloader()
        )

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        given = self.eval_dataset[given] if isinstance(given, str) else given
        return given if isinstance(given, Loader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return test_dataset if isinstance(test_dataset, Loader) else super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        from featshard.training.dataloader import TorchLoader

        if not isinstance(dataloader, TorchLoader):
            return super().evaluation_loop(dataloader, *arguments, **options)
        dataset, epoch = dataloader.dataset, dataloader.epoch
        before = self.gather_function, self.args.per_device_eval_batch_size, dataset.is_prepared
        self.gather_function: Any = functools.partial(_gather_uneven, dataset.schedule.rank)
        self.args.per_device_eval_batch_size = 1  # how often `Trainer` repeats each loss that it is given
        self._is_evaluating_loader = dataset.is_prepared = True  # `batch_eval_metrics` needs the last marked
        try:
            return super().evaluation_loop(dataloader, *arguments, **options)
        finally:
            self.gather_function, self.args.per_device_eval_batch_size, dataset.is_prepared = before
            self._is_evaluating_loader = False
            dataloader.set_epoch(epoch)  # each evaluation sees the same batches

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        from accelerate.utils import recursively_apply

        sizes: list[int] = []
        recursively_apply(lambda tensor: sizes.extend(tensor.shape[:1]), inputs)
        loss, logits, labels = super().prediction_step(model, inputs, *arguments, **options)
        if self._is_evaluating_loader and loss is not None:
            loss = loss.repeat(sizes[0])
        return loss, logits, labels


def _gather_uneven(rank: int, outputs: Any) -> Any:
    """Join the ranks' tensors along their first axis. Processes that share a rank's batches count once."""
    import torch
    from accelerate.utils import gather, pad_across_processes, recursively_apply

    def joined(tensor: Any) -> Any:
        tensor = torch.atleast_1d(tensor)
        shares = gather(torch.tensor([[rank, len(tensor)]], device=tensor.device)).tolist()
        blocks = gather(pad_across_processes(tensor, dim=0)).chunk(len(shares))
        by_rank = {own: block[:size] for (own, size), block in zip(shares, blocks, strict=True)}
        return torch.cat(list(by_rank.values()))

    return recursively_apply(joined, outputs)
