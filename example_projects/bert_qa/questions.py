"""Questions about the wines in scikit-learn's copy of the UCI wine data, by M. Forina and others.

[CLS] what hue [SEP] alcohol 14.23 magnesium 127 hue 1.04 [SEP]    the answer is the span "hue 1.04"
[CLS] has proline [SEP] alcohol 14.23 magnesium 127 hue 1.04 [SEP]    the answer is no, and there is no span
"""

import random

import torch
from sklearn.datasets import load_wine

WINES = load_wine()
FIELDS = list(WINES.feature_names)
WORDS = ["[CLS]", "[SEP]", "what", "has", *FIELDS, *sorted({f"{value:g}" for value in WINES.data.flat})]
IDS = {word: index for index, word in enumerate(WORDS)}
FACTS = 3
PASSAGE = 4  # The position at which the passage starts.
LENGTH = PASSAGE + 2 * FACTS + 1
SPAN, YES, NO = range(3)


def question(yes_or_no):
    wine = dict(zip(FIELDS, random.choice(WINES.data), strict=True))
    shown = random.sample(FIELDS, FACTS)
    asked = random.choice(FIELDS if yes_or_no else shown)
    passage = [word for field in shown for word in (field, f"{wine[field]:g}")]
    words = ["[CLS]", "has" if yes_or_no else "what", asked, "[SEP]", *passage, "[SEP]"]

    may_answer = torch.zeros(LENGTH)
    if yes_or_no:
        kind, start = YES if asked in shown else NO, 0
    else:
        kind, start = SPAN, PASSAGE + passage.index(asked)
        may_answer[PASSAGE:-1] = 1
    tokens = torch.tensor([IDS[word] for word in words])
    return {"tokens": tokens, "may_answer": may_answer, "kind": kind, "start": start, "end": start + 1}


def questions(count):
    """One in 20 is a yes-or-no question."""
    return [question(yes_or_no=random.random() < 0.05) for _ in range(count)]
