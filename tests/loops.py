"""Small models that are fed their own outputs."""

import numpy as np
from graphs import normal, parse

CACHE = "present.*=past_key_values.*"
VOCABULARY, WIDTH = 24, 8

# The cache is the first input, so that a planted fault's `sizes` are its length.
_LANGUAGE = """g (float[B, P, 8] "past_key_values.0.key", float[B, P, 8] "past_key_values.0.value",
    int64[B, S] input_ids, int64[B, T] attention_mask, int64[B, S] position_ids)
    => (float[B, S, 24] logits, float[B, T, 8] "present.0.key", float[B, T, 8] "present.0.value") {
    word = Gather(words, input_ids)  place = Gather(places, position_ids)  x = Add(word, place)
    key = MatMul(x, to_key)  "present.0.key" = Concat<axis = 1>("past_key_values.0.key", key)
    value = MatMul(x, to_value)  "present.0.value" = Concat<axis = 1>("past_key_values.0.value", value)
    keys = Transpose<perm = [0, 2, 1]>("present.0.key")  scores = MatMul(x, keys)
    seen = Cast<to = 1>(attention_mask)  hidden = Sub(seen, one)  penalty = Mul(hidden, large)
    bias = Unsqueeze(penalty, second)  masked = Add(scores, bias)  weights = Softmax(masked)
    context = MatMul(weights, "present.0.value")  mixed = Add(x, context)  logits = MatMul(mixed, head)
}"""


def language_model(head=None):
    """One layer of attention, with a cache."""
    return parse(
        _LANGUAGE,
        words=normal(VOCABULARY, WIDTH, seed=1),
        places=normal(64, WIDTH, seed=2),
        to_key=normal(WIDTH, WIDTH, seed=3, scale=0.1),
        to_value=normal(WIDTH, WIDTH, seed=4, scale=0.5),
        head=normal(WIDTH, VOCABULARY, seed=5) if head is None else head,
        one=np.float32(1),
        large=np.float32(1e4),
        second=[1],
    )


def prompt(*texts):
    """With no cache."""
    ids = np.array(texts)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.indices(ids.shape)[1]}


def summing_model():
    """A state that forgets nothing, and so keeps every error."""
    return parse("g (float[N, 4] x, float[N, 4] h) => (float[N, 4] y, float[N, 4] g) { g = Add(h, x)  y = Tanh(g) }")


def rounded_away():
    """A model and its inputs, whose state is too large for fp16 to add its updates to."""
    text = "g (float[1, 8] x, float[1, 8] h) => (float[1, 8] g) { u = MatMul(x, w)  g = Add(h, u) }"
    feeds = {"x": 1 + normal(1, 8, scale=0.1), "h": np.full((1, 8), 1024, np.float32)}
    return parse(text, w=np.full((8, 8), 0.05, np.float32)), feeds
