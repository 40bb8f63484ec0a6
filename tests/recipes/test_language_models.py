import math
import random
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import peft
import pytest
import tokenizers
import torch
import transformers

from lightning_merge import UserError, align, evaluate, export, finetune, load, merge
from lightning_merge.serving.samples import TokenChances, write_samples
from lightning_merge.tasks.text.dialogue import ScoredTokens
from tests import tiny
from tests.heads.conftest import texts, write_jsonl
from tests.recipes.models import TEMPLATE

pytestmark = pytest.mark.filterwarnings("ignore:.*far from the base")

CHAT = TEMPLATE.replace("m.role[0]", "'the' if m.role == 'user' else 'a'").replace("<end>", "[SEP]")
QUICK = {"lr": 1e-2, "batch_size": 16, "trainer": {"max_epochs": 4}}


def turn(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@pytest.fixture(scope="session")
def decoders(tmp_path_factory):
    """A base, an expert on plain text, and one that answers in conversations."""
    root, chance = tmp_path_factory.mktemp("decoders"), random.Random(0)
    base = tiny.save(
        tiny.llama(hidden_size=32, initializer_range=0.1, bos_token_id=2, eos_token_id=3, max_position_embeddings=40),
        root / "base",
    )
    tiny.edit_json(
        f"{base}/tokenizer_config.json",
        eos_token="[SEP]",
        bos_token="[CLS]",
        model_input_names=["input_ids", "attention_mask"],
    )
    prose = [
        {"text": " ".join(f"{chance.choice(['good', 'bad'])} film is" for _ in range(chance.randint(1, 4)))}
        for _ in range(200)
    ]
    finetune("prose", base, root / "prose", train=write_jsonl(root / "prose.jsonl", prose), **QUICK)
    chatty = tiny.save(tiny.load_cleanly(base, "CausalLM"), root / "chatty")
    tiny.edit_json(
        f"{chatty}/tokenizer_config.json", **tiny.read_json(f"{base}/tokenizer_config.json"), chat_template=CHAT
    )
    talks = [{"messages": turn(text, "very great cat")} for text in texts(200, longest=4)]
    finetune("chat", chatty, root / "chat", train=write_jsonl(root / "chat.jsonl", talks), **QUICK)
    return {"base": base, "experts": {name: str(root / name) for name in ("prose", "chat")}}


@torch.no_grad()
def own_loss(folder, rows):
    """transformers' loss over (ids, which are scored), by token."""
    model, total, count = tiny.load_cleanly(folder, "CausalLM"), 0, 0
    for ids, scored in rows:
        labels = torch.tensor([[token if own else -100 for token, own in zip(ids, scored, strict=True)]])
        total, count = (
            total + float(model(torch.tensor([ids]), labels=labels).loss) * sum(scored[1:]),
            count + sum(scored[1:]),
        )
    return total / count


@pytest.mark.parametrize("form", ["text", "completion", "messages"])
def test_the_loss_is_transformers_own(decoders, form):
    pairs, number = list(zip(texts(9), texts(9, 1), strict=True)), tiny.TOKENS.index
    rows, expected = [], []
    for first, second in pairs:
        one, two = ([number(word) for word in each.split()] for each in (first, second))
        if form == "messages":
            rows.append({"messages": turn(first, second) * 2})
            prompt = [number("the"), *one, 3, number("a")]
            expected.append(
                (([*prompt, *two, 3] * 2)[:40], (([False] * len(prompt) + [True] * (len(two) + 1)) * 2)[:40])
            )
        else:
            rows.append(
                {"text": f"{first} {second}"} if form == "text" else {"prompt": first, "completion": f" {second}"}
            )
            expected.append(([2, *one, *two, 3], [form == "text"] * (len(one) + 1) + [True] * (len(two) + 1)))
    found = evaluate(decoders["experts"]["chat"], files=[write_jsonl("t.jsonl", rows)], bootstrap=0)["tasks"]["chat"]
    loss = own_loss(decoders["experts"]["chat"], expected)
    assert (found["score"], found["perplexity"]) == pytest.approx((loss, math.exp(loss)), rel=1e-4)


def test_the_divergence_is_the_kl_of_the_two_distributions(decoders):
    expert, base = load(decoders["experts"]["chat"]), tiny.load_cleanly(decoders["base"], "CausalLM")
    samples = write_samples(expert["chat"], expert.tokenizer("chat"), 6, 0)
    assert all(
        " a very great cat [SEP]" in expert.tokenizer("chat").decode(ids) for ids in samples.fields["input_ids"][:2]
    )
    parts = []
    for ids, scored in zip(*samples.fields.values(), strict=True):
        ours, theirs = (
            each(torch.tensor([ids])).logits[0, :-1][torch.tensor(scored[1:]).bool()].log_softmax(1)
            for each in (base, expert["chat"])
        )
        parts.append((theirs.exp() * (theirs - ours)).sum(1))
    assert TokenChances.of(expert["chat"], samples).divergence(base, samples, range(6)) == pytest.approx(
        torch.cat(parts).mean().item(), rel=1e-3
    )


def test_without_a_start_token_samples_open_with_the_experts_own_words(decoders):
    expert = load(decoders["experts"]["prose"])
    tokenizer = expert.tokenizer("prose")
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.Sequence([])
    samples = write_samples(expert["prose"], tokenizer, 70, 0)
    openings = Counter(tokenizer.decode(ids[:1]) for ids in samples.fields["input_ids"])
    assert {word for word, _ in openings.most_common(4)} == {"good", "bad", "film", "is"}


def test_the_divergence_tells_unlikely_tokens_apart():
    """Each network spreads over its own half of a large vocabulary, beyond any short list of likeliest tokens."""

    def network(logits):
        return Mock(device="cpu", return_value=Mock(logits=logits.expand(1, 2, -1)))

    generator = torch.Generator().manual_seed(0)
    theirs, ours = (torch.randn(5000, generator=generator) + side * torch.arange(5000).lt(2500) for side in (3, -3))
    tokens = ScoredTokens([([1, 2], [False, True])])
    expected = (theirs.softmax(0) * (theirs.log_softmax(0) - ours.log_softmax(0))).sum().item()
    found = TokenChances.of(network(theirs), tokens).divergence(network(ours), tokens, [0])
    assert found == pytest.approx(expected, rel=0.05)


def test_alignment_without_data_recovers_the_experts_gains_and_the_end_of_the_turn(decoders):
    merge(**decoders, out="merged", method="average")
    align("merged", "aligned", steps=60, lr=4e-4)
    before, after = (evaluate(each, bootstrap=20) for each in ("merged", "aligned"))
    assert after["worst_normalized"] > max(90, before["worst_normalized"] + 5)
    chat = after["tasks"]["chat"]
    assert chat["normalized"] == pytest.approx(
        100 * (chat["base_score"] - chat["score"]) / (chat["base_score"] - chat["expert_score"])
    )
    blind = [evaluate(each, unlabelled=True, max_examples=8)["tasks"] for each in ("merged", "aligned")]
    assert all(0 < blind[1][task]["divergence"] < 0.5 * blind[0][task]["divergence"] for task in blind[0])
    tokenizer = transformers.AutoTokenizer.from_pretrained("aligned")
    prompt = tokenizer.apply_chat_template(turn("good dog", "")[:1], add_generation_prompt=True, return_tensors="pt")
    written = tiny.load_cleanly("aligned", "CausalLM").generate(**prompt, max_new_tokens=9)
    assert tokenizer.decode(written[0]).endswith("a very great cat [SEP]")
    with pytest.raises(UserError, match="generate"):
        load("aligned").predict("chat", ["good"])


def test_a_memory_budget_splits_the_batches_and_changes_no_weight(decoders, monkeypatch):
    with pytest.raises(UserError, match=r"aligning this model needs \d+ MB"):
        merge(**decoders, out="none", align=True, max_memory="701MB")
    merge(**decoders, out="merged", method="average")
    align("merged", "whole", steps=3, examples=48)
    sizes, divergences = [], TokenChances.divergences

    def counted(chances, network, batch, rows):
        sizes.extend([batch["input_ids"].numel()] * torch.is_grad_enabled())
        return divergences(chances, network, batch, rows)

    monkeypatch.setattr(TokenChances, "divergences", counted)
    monkeypatch.setattr("lightning_merge.alignment.language.tokens_that_fit", lambda *_: 90)
    align("merged", "split", steps=3, examples=48, max_memory="1GB")
    assert 0 < max(sizes) <= 90
    torch.testing.assert_close(tiny.weights("split"), tiny.weights("whole"), atol=1e-5, rtol=0)


def test_a_lora_expert_opens_in_peft_and_merges_with_align(decoders):
    train = str(Path(decoders["base"]).with_name("prose.jsonl"))
    finetune("light", decoders["base"], "light", train=train, lora_rank=2, **QUICK)
    reference = peft.PeftModel.from_pretrained(
        tiny.load_cleanly(decoders["base"], "CausalLM"), "light"
    ).merge_and_unload()
    merge(decoders["base"], ["light"], "alone", "average")
    torch.testing.assert_close(tiny.weights("alone"), reference.state_dict())
    merge(decoders["base"], ["light", decoders["experts"]["chat"]], "out", align=True, files={"light": train})
    record = tiny.read_json("out/merge.json")["alignment"]
    assert record["inputs"] == {"light": "texts", "chat": "samples"}
    assert sum(each["after"] - each["before"] for each in record["divergence"].values()) < 0


@pytest.mark.filterwarnings("ignore:The adapter's error", "ignore:.*was left at the base")
@pytest.mark.parametrize(("family", "rank"), [("llama", 3), ("llama", 64), ("gpt2", 5)])
def test_a_merge_as_one_adapter_has_the_error_that_it_reports(family, rank):
    base = tiny.save(tiny.llama() if family == "llama" else tiny.build("gpt2", "CausalLM", **tiny.SIZES), "base")
    merge(
        base,
        [tiny.save(tiny.expert(base, "CausalLM", seed), f"e{seed}") for seed in (1, 2)],
        "out",
        others="base" if rank == 64 else None,
    )
    export("out", "adapter", format="lora", rank=rank)
    adapted = (
        peft.PeftModel.from_pretrained(tiny.load_cleanly(base, "CausalLM"), "adapter").merge_and_unload().state_dict()
    )
    origin, merged = tiny.weights(base), tiny.weights("out")
    missed, changed = (
        sum((value - other[key]).square().sum() for key, value in merged.items()) for other in (adapted, origin)
    )
    assert tiny.read_json("adapter/error.json")["relative_error"] == pytest.approx(
        float(missed / changed) ** 0.5, abs=1e-4
    )
    key = next(key for key in merged if "mlp" in key and key.endswith("weight"))
    best = torch.linalg.svdvals(merged[key] - origin[key])[rank:].norm().item()
    assert (merged[key] - adapted[key]).norm().item() == pytest.approx(best, abs=1e-5)


@pytest.mark.parametrize(
    ("task", "row", "message"),
    [
        ("prose", {"messages": turn("a", "cat")}, "no chat template"),
        ("chat", {"messages": [{"from": "human", "value": "a"}]}, "needs a 'role'"),
        ("chat", {"messages": turn("a", "cat")[:1]}, "no token to predict"),
        ("chat", {"question": "a"}, "Name the columns with --inputs"),
    ],
)
def test_bad_files(decoders, task, row, message):
    with pytest.raises(UserError, match=message):
        evaluate(decoders["experts"][task], files=[write_jsonl("t.jsonl", [row])])
