"""RegMean and Fisher merging: each expert runs on its inputs once, and the weights follow in closed form."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from lightning_merge import defaults
from lightning_merge.merging.plan import MergePlan, Treatment
from lightning_merge.methods.linalg import reciprocal
from lightning_merge.reporting import progress
from lightning_merge.serving.model import MultiTaskModel
from lightning_merge.specs import Role
from lightning_merge.tasks.examples import Examples
from lightning_merge.training.every_task import task_seed

_RIDGE = 1e-6  # of the mean eigenvalue. It leaves an input that no expert saw at their mean
_FISHER_FLOOR = 1e-12  # the same for a parameter that no expert depends on


class ExpertStatistics:
    """`model` holds the mean of the experts, and takes each expert's weights in turn."""

    def __init__(self, model: MultiTaskModel, plan: MergePlan, examples: Mapping[str, Examples]) -> None:
        self.model, self.plan, self.examples = model, plan, examples
        self.backbone = model.backbone
        merged = {job.spec.name: job.spec for job in plan.jobs if job.treatment is Treatment.METHOD}
        self.specs = {name: spec for name, spec in merged.items() if spec.is_parameter and name in self.backbone}
        self.mean = {name: self.backbone[name].detach().clone() for name in self.specs}

    def _each_expert(self) -> Iterator[tuple[str, Examples]]:
        for task, expert in progress("Running the experts", self.plan.experts.items()):
            for name in self.backbone.keys() & expert.specs.keys():
                own, weight = expert.read(name), self.backbone[name].data
                torch.atleast_1d(weight)[: expert.specs[name].rows] = own.to(
                    weight
                )  # other experts may have added tokens
            yield task, self.examples[task]

    def _change(self, name: str) -> Tensor:
        """The current expert's difference from the mean."""
        return self.backbone[name].detach() - self.mean[name]

    @torch.no_grad()
    def regmean(self, off_diagonal: float) -> dict[str, Tensor]:
        linear = [name for name, spec in self.specs.items() if spec.role is Role.LINEAR]
        grams: dict[str, Tensor] = {}
        products: dict[str, Tensor] = {}  # Σ Gᵢ(Wᵢ − mean), as (in, out)
        for task, examples in self._each_expert():
            for name, gram in self._input_grams(task, examples, linear).items():
                gram = off_diagonal * gram + (1 - off_diagonal) * gram.diagonal().diag()
                change = self._change(name) if self.specs[name].transposed else self._change(name).T
                grams[name], products[name] = grams.get(name, 0) + gram, products.get(name, 0) + gram @ change
        weights = {}
        for name, gram in grams.items():
            gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-30)
            change = torch.linalg.solve(gram, products[name])
            weights[name] = self.mean[name] + (change if self.specs[name].transposed else change.T)
        return weights

    def _input_grams(self, task: str, examples: Examples, names: Sequence[str]) -> dict[str, Tensor]:
        """The mean of xxᵀ over each layer's inputs x."""
        sums: dict[str, Tensor] = {}
        counts: dict[str, int] = {}

        def add(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            rows = self.model.real_rows(inputs[0], batch)
            sums[name], counts[name] = sums.get(name, 0) + rows.T @ rows, counts.get(name, 0) + len(rows)

        self.model.run_layers_per_item()
        with ExitStack() as hooks:
            for name, layer in self.model.layers_of(names):
                hooks.enter_context(layer.register_forward_pre_hook(partial(add, name)))
            for indices in examples.inference_batches(defaults.INFERENCE_BATCH):
                batch = examples.batch(indices)
                self.model.outputs(task, batch)
        return {name: total / counts[name] for name, total in sums.items()}

    def fisher(self) -> dict[str, Tensor]:
        """As in the authors' code, each expert's Fisher information is scaled to unit norm."""
        totals = {name: torch.full_like(mean, _FISHER_FLOOR) for name, mean in self.mean.items()}
        changes = {name: torch.zeros_like(mean) for name, mean in self.mean.items()}
        for task, examples in self._each_expert():
            information = self._squared_gradients(task, examples)
            norm = torch.stack([each.norm() for each in information.values()]).norm()
            for name, each in information.items():
                totals[name] += each.mul_(reciprocal(norm))
                changes[name] += each * self._change(name)
        return {name: mean + changes[name] / totals[name] for name, mean in self.mean.items()}

    def _squared_gradients(self, task: str, examples: Examples) -> dict[str, Tensor]:
        """Summed over the inputs, each with one target drawn from the expert's own prediction."""
        definition, weights = self.model.definition(task), [self.backbone[name].requires_grad_() for name in self.specs]
        squares = [torch.zeros_like(each) for each in weights]
        torch.manual_seed(task_seed(0, task))
        for indices in examples.inference_batches(1):
            outputs = self.model.outputs(task, examples.batch(indices))
            loss = definition.loss(outputs, definition.sample_targets(outputs.detach()))
            for total, gradient in zip(
                squares, torch.autograd.grad(loss, weights, materialize_grads=True), strict=True
            ):
                total.addcmul_(gradient, gradient)
        return dict(zip(self.specs, squares, strict=True))
