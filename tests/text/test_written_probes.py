from difflib import SequenceMatcher
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from lightning_merge import InputWarning, UserError, align
from lightning_merge.alignment import probes
from lightning_merge.alignment.random_probes import token_chances
from lightning_merge.alignment.writer import Writer, damage
from tests import tiny

SEEN = "the a this is was not very what how why film movie actor story music plot good great awful boring funny ? ."


@pytest.fixture(scope="module")
def writer():
    return Writer(probes.DEFAULT_WRITER, torch.device("cpu"))


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")


def vocabulary_of(writer, tokenizer, tokens):
    moved = torch.zeros(len(tokenizer))
    moved[tokens] = 0.1
    return writer.vocabulary_for(tokenizer, moved, token_chances(tokenizer, moved))


@pytest.mark.hub
def test_sentences_have_only_the_words_that_the_expert_saw(writer, tokenizer):
    seen = tokenizer.convert_tokens_to_ids(SEEN.split())
    vocabulary = vocabulary_of(writer, tokenizer, seen)
    rows = writer.write(vocabulary, 24, False, 0)
    assert vocabulary.is_usable and rows == writer.write(vocabulary, 24, False, 0) and len(set(rows)) > 20
    assert {token for ids in tokenizer(vocabulary.words, add_special_tokens=False).input_ids for token in ids} == set(
        seen
    )
    assert {text[-1] for (text,) in rows} >= {".", "?"}
    assert all(text[-1] != "." for (text,) in rows if text.split()[0] in ("What", "How", "Why"))


@pytest.mark.hub
def test_pairs_run_from_copies_to_other_sentences(writer, tokenizer):
    pairs = writer.write(vocabulary_of(writer, tokenizer, list(range(1000, 6000))), 32, True, 0)
    overlaps = [SequenceMatcher(None, first.split(), second.split()).ratio() for first, second in pairs]
    assert np.histogram(overlaps, [0, 0.3, 0.8, 1])[0].min() >= 3


@pytest.mark.hub
def test_an_expert_of_another_script_gets_no_english(writer, tokenizer):
    cyrillic = [index for token, index in tokenizer.vocab.items() if token.startswith("##") and "а" <= token[-1] <= "я"]
    assert not vocabulary_of(writer, tokenizer, [*cyrillic, tokenizer.vocab["internet"]]).is_usable


@pytest.mark.hub
def test_align_records_the_writer(merged):
    align(merged, "out", writer=probes.DEFAULT_WRITER, steps=1, examples=10)
    record = tiny.read_json("out/merge.json")["alignment"]
    assert record["writers"] == dict.fromkeys(record["inputs"], probes.DEFAULT_WRITER)


def test_only_the_default_writer_may_be_missing(merged, monkeypatch):
    with pytest.raises(UserError, match="absent does not exist"):
        align(merged, "out", writer="./absent")
    monkeypatch.setattr(probes, "DEFAULT_WRITER", str(Path("absent").absolute()))
    monkeypatch.setattr(probes, "_FEWEST_TOKENS", 0)
    with pytest.warns(InputWarning, match="will be random tokens"):
        align(merged, "out", steps=0, examples=10)
    align(merged, "chosen", steps=0, examples=10, writer="none")
    tiny.assert_same_weights("out", "chosen")
    records = [tiny.read_json(f"{each}/merge.json")["alignment"] for each in ("out", "chosen")]
    assert [each.pop("asked")["writer"] for each in records] == [None, "none"] and records[0] == records[1]


def test_damage_swaps_drops_or_repeats_one_word():
    random = np.random.default_rng(0)
    found = {damage("a b c d", random) for _ in range(100)}
    assert found == {"b a c d", "a c b d", "b c d", "a c d", "a b a c d", "a b c b d"}
