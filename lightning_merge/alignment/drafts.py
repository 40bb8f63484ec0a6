"""Guides a language model's sampling toward the sentences that make good probes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_merge.alignment.vocabulary import Sentence, WriterVocabulary

LONGEST_SENTENCE = 22  # in the writer's tokens
_QUESTION_SHARE = 0.25
_TOPIC_WORDS, _TOPIC_BONUS, _REPEAT_BONUS = 4, 5.5, -2.0  # bonuses are added to logits
_STRONGEST_PULL = 22.0  # toward the first sentence's next word, times the cosine with it
_NEAR = 0.3  # the cosine above which a word counts as that word
_FORBIDDEN = -1e4


class Draft:
    """A batch of sentences being written. Each has a length, a few topic words, and is a question or a statement."""

    def __init__(self, vocabulary: WriterVocabulary, count: int, generator: torch.Generator) -> None:
        self.vocabulary, self.generator, self.count = vocabulary, generator, count
        self.questions = self._uniform() < _QUESTION_SHARE
        self.lengths = (5 + self._uniform() * (LONGEST_SENTENCE - 8)).long()
        topics = torch.multinomial(
            vocabulary.content * vocabulary.weights, count * _TOPIC_WORDS, True, generator=generator
        )
        self.bonus = torch.zeros(count, len(vocabulary.ids)).scatter_(1, topics.view(count, -1), _TOPIC_BONUS)

    def _uniform(self) -> Tensor:
        return torch.rand(self.count, generator=self.generator)

    def guide(self, logits: Tensor, rows: Tensor, step: int) -> Tensor:
        """The language model's logits for the unfinished `rows`, adjusted."""
        words, question = self.vocabulary, self.questions[rows, None]
        logits = logits + words.weights.log() + self.bonus[rows]
        if step == 0:
            logits += _FORBIDDEN * ~torch.where(question, words.question_words, words.capitals)
        logits += words.ends * (_FORBIDDEN if step < 3 else 1.5 * (step + 2 - self.lengths[rows, None]).clamp(min=-2))
        return logits + _FORBIDDEN * (words.ends & (question != words.question_mark))

    def advance(self, rows: Tensor, chosen: Tensor) -> None:
        self.bonus[rows, chosen] = _REPEAT_BONUS


class SecondDraft(Draft):
    """Second sentences. Each follows its first word by word, with a random strength, and may take a word near that one.

    So pairs run from copies, through paraphrases and near misses, to sentences that only share a topic.
    """

    def __init__(self, vocabulary: WriterVocabulary, first: Sequence[Sentence], generator: torch.Generator) -> None:
        super().__init__(vocabulary, len(first), generator)
        self.first = nn.utils.rnn.pad_sequence([torch.tensor(each) for each in first], batch_first=True)
        self.last = torch.tensor([len(each) - 1 for each in first])
        self.questions, self.lengths = vocabulary.question_words[self.first[:, 0]], self.last + 3
        self.pull = self._uniform() * _STRONGEST_PULL
        self.place = torch.where(
            self._uniform() < 0.3, self._uniform() * self.last / 2, 0
        ).long()  # some skip the start
        nearness = (vocabulary.directions[self.first] @ vocabulary.directions.T).amax(1).clamp(min=0)
        self.bonus = nearness * vocabulary.content * (2 + 4 * self._uniform()[:, None])

    def _upcoming(self, rows: Tensor, count: int) -> Tensor:
        """The directions of the first sentences' next words, (rows, count, width)."""
        places = (self.place[rows, None] + torch.arange(count)).minimum(self.last[rows, None])
        return self.vocabulary.directions[self.first[rows[:, None], places]]

    def guide(self, logits: Tensor, rows: Tensor, step: int) -> Tensor:
        pull = self.pull[rows, None] * (self._upcoming(rows, 1)[:, 0] @ self.vocabulary.directions.T)
        return super().guide(logits + pull, rows, step)

    def advance(self, rows: Tensor, chosen: Tensor) -> None:
        super().advance(rows, chosen)
        cosine, ahead = (self._upcoming(rows, 3) * self.vocabulary.directions[chosen, None]).sum(2).max(1)
        self.place[rows] += torch.where(cosine > _NEAR, ahead + 1, (self._uniform()[rows] < 0.5).long())
