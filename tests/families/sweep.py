"""Merges a nudged expert of each family by the default, and compares the result with it in plain transformers.

    python -m tests.families.sweep [FAMILY ...]

A family is right or clearly refused. The exit status is 1 if any is wrong.
"""

import contextlib
import copy
import io
import logging
import multiprocessing
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import torch
import transformers
from peft import LoraConfig, get_peft_model

from lightning_merge import UserError, export, merge
from lightning_merge.errors import first_line
from tests import tiny
from tests.families.building import FAMILIES, build, outputs

_SECONDS_PER_FAMILY = 120
_WRITTEN_BY = ("_name_or_path", "transformers_version", "dtype", "architectures")


class Unbuildable(Exception):
    """transformers or peft cannot make, save or reopen this input themselves."""


class Verdict(NamedTuple):
    family: str
    outcome: str  # right, refused, wrong or not built
    cases: tuple[str, ...] = ()  # those that were right
    ran: bool = False  # whether outputs were compared, as well as every tensor and the config
    is_mixture: bool = False
    reason: str = ""


@contextlib.contextmanager
def building():
    try:
        yield
    except Exception as error:
        raise Unbuildable(first_line(error)) from error


def reopen(cls, folder):
    """As an Auto class does: some families have a config class of their own, and another family's model class."""
    return cls.from_pretrained(folder, config=transformers.AutoConfig.from_pretrained(folder), output_loading_info=True)


def saved(model, folder, **options):
    """The model as from_pretrained gives it back, which must be all of it."""
    model.save_pretrained(folder, **options)
    reopened, report = reopen(type(model), folder)
    assert not any(report.values()), f"from_pretrained reports {report}"
    return reopened


def _settings(config):
    return {
        key: _settings(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _WRITTEN_BY
    }


def assert_is(expert, folder):
    """Returns whether outputs could be compared too."""
    merged, report = reopen(type(expert), folder)
    assert not any(report.values()), report
    torch.testing.assert_close(merged.state_dict(), expert.state_dict(), rtol=1e-5, atol=2e-5)
    ours, theirs = (_settings(each.config.to_dict()) for each in (merged, expert))
    assert ours == theirs, f"the configs differ in {[key for key in ours | theirs if ours.get(key) != theirs.get(key)]}"
    expected = outputs(expert)
    if expected is not None:
        torch.testing.assert_close(outputs(merged), expected, rtol=0, atol=1e-3 * float(expected.abs().max()))
    return expected is not None


def assert_merge_is(expert, experts):
    merge("base", experts, "merged", accelerator="cpu", overwrite=True)
    export("merged", "exported", "expert", overwrite=True)
    if tiny.read_json("merged/config.json")["architectures"] == [type(expert).__name__]:
        assert_is(expert, "merged")
    return assert_is(expert, "exported")


def nudged(base):
    expert = tiny.nudge(copy.deepcopy(base), 1)
    for name, value in expert.named_buffers():
        if "running_" in name:
            value += 0.01
    return expert


def check_full(base):
    """Beside an expert that did not move, so that every matrix goes through the solver."""
    with building():
        expert = saved(nudged(base), "expert")
    return assert_merge_is(expert, {"expert": "expert", "frozen": "base"})


def check_fused(base):
    with building():
        expert = saved(nudged(base), "fused", save_original_format=False)
        assert tiny.weights("fused").keys() != tiny.weights("base").keys(), "the format is the same"
    return assert_merge_is(expert, {"expert": "fused"})


def check_lora(base):
    with building():
        model = get_peft_model(copy.deepcopy(base), LoraConfig(r=2, lora_alpha=3, target_modules="all-linear"))
        torch.manual_seed(0)
        for parameter in model.parameters():
            parameter.data += 1e-2 * torch.randn_like(parameter) * parameter.requires_grad
        model.save_pretrained("adapter", save_embedding_layers=False)
        expert = saved(model.merge_and_unload(), "unloaded")
        expert.config = reopen(type(base), "base")[0].config  # an adapter has no config, and peft edits its copy's
    return assert_merge_is(expert, {"expert": "adapter"})


def check_family(family):
    """Runs in the current folder."""
    passed, ran, is_mixture, base = [], False, False, None

    def new_base(tied=None):
        with building():
            return saved(build(family, tied), "base")

    def check_other_tie(first):
        with building():
            assert first.get_output_embeddings() is not None, "it has no head to tie"
            tied = first.get_output_embeddings().weight is first.get_input_embeddings().weight
        with contextlib.chdir(tempfile.mkdtemp(dir=".")), building():
            base = new_base(not tied)
            expert = saved(nudged(base), "expert")
            folder = Path.cwd()
        with contextlib.chdir(folder):
            return assert_merge_is(expert, {"expert": "expert"})

    checks = {"full": check_full, "fused": check_fused, "lora": check_lora, "other tie": check_other_tie}
    with warnings.catch_warnings(action="ignore"):
        for case, check in checks.items():
            try:
                base = new_base() if base is None else base
                is_mixture = any(".experts." in key for key in base.state_dict())
                ran |= check(base)
                passed.append(case)
            except Unbuildable as error:
                if case == "full":
                    return Verdict(family, "not built", reason=str(error))
            except UserError as error:
                return Verdict(family, "refused", tuple(passed), ran, is_mixture, f"{case}: {error}")
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                reason = f"{case}: {' '.join(str(error).split())[:300]} ({Path(place.filename).name}:{place.lineno})"
                return Verdict(family, "wrong", tuple(passed), ran, is_mixture, reason)
    return Verdict(family, "right", tuple(passed), ran, is_mixture)


def _check_quietly(family):
    def give_up(*_):
        raise TimeoutError(f"it takes over {_SECONDS_PER_FAMILY} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_SECONDS_PER_FAMILY)
    silence = io.StringIO()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), contextlib.redirect_stderr(silence):
        verdict = check_family(family)
    signal.alarm(0)
    return verdict


def main(families):
    logging.disable()
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # some default configs name a backbone on the Hub
    torch.set_num_threads(1)
    transformers.utils.logging.disable_progress_bar()
    verdicts = []
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=40) as pool:
        for each in pool.imap_unordered(_check_quietly, families or FAMILIES):
            verdicts.append(each)
            print(f"{each.family}: {each.outcome} [{', '.join(each.cases)}] {each.reason[:400]}", flush=True)
    right = [each for each in verdicts if each.outcome == "right"]
    print(f"\ntransformers {transformers.__version__}: {dict(Counter(each.outcome for each in verdicts))}")
    print(f"right, by kind: {dict(Counter(FAMILIES[each.family][0] for each in right))}")
    print(f"right, by case: {dict(Counter(case for each in right for case in each.cases))}")
    print(
        f"mixtures of experts: {sum(each.is_mixture for each in right)}; outputs compared: {sum(each.ran for each in right)}"
    )
    return any(each.outcome == "wrong" for each in verdicts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
