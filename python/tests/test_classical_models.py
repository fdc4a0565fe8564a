"""What scikit-learn's converter emits: counts of n-grams, and products in f64."""

import numpy as np
import onnxruntime
import pytest

import graphc

rng = np.random.default_rng(0)


def vectorizer(model_of, grams, skips):
    """It counts `grams`, which has a list for each length."""
    pool = [token for some in grams for gram in some for token in gram]
    starts = np.cumsum([0] + [n * len(some) for n, some in enumerate(grams[:-1], 1)]).tolist()
    columns = list(range(sum(map(len, grams))))
    return model_of(f"""g (int64[rows, tokens] x) => (y) {{
        y = TfIdfVectorizer<mode="TF", min_gram_length=1, max_gram_length={len(grams)},
            max_skip_count={skips}, ngram_counts={starts}, ngram_indexes={columns},
            pool_int64s={pool}>(x)
    }}""")


def test_grams_are_counted_with_skips(model_of):
    model = vectorizer(model_of, [[[7], [-3], [2**62]], [[7, 7], [-3, 5], [5, -3]]], skips=1)
    x = np.array([[7, -3, 7, 5, 7], [2**62, 0, 9, 8, -4]])
    (counts,) = graphc.InferenceSession(model).run(None, {"x": x})
    assert counts.tolist() == [[3, 1, 0, 2, 1, 0], [0, 0, 1, 0, 0, 0]]


def test_a_large_vocabulary_serves_texts_of_any_length(model_of):
    grams = [np.unique(rng.integers(0, 60, (3000, n)), axis=0)[1:].tolist() for n in (1, 2, 3)]
    model = vectorizer(model_of, grams, skips=2)
    ours, theirs = graphc.InferenceSession(model), onnxruntime.InferenceSession(model)
    for tokens in (500, 400, 300, 200, 100):
        feed = {"x": rng.integers(-2, 63, (3, tokens))}
        assert np.array_equal(ours.run(None, feed)[0], theirs.run(None, feed)[0])
    assert ours.compilations() == 2


@pytest.mark.parametrize(
    ("left", "right"),
    [((200, 300), (300, 21)), ((5, 1, 7), (5, 7, 9)), ((2, 1, 13, 4), (3, 4, 1)), ((3, 0), (0, 2))],
)
def test_products_in_f64(model_of, left, right):
    a, b = rng.standard_normal(left), rng.standard_normal(right)
    text = f"g (double{list(left)} a, double{list(right)} b) => (y) {{ y = MatMul(a, b) }}"
    (y,) = graphc.InferenceSession(model_of(text)).run(None, {"a": a, "b": b})
    np.testing.assert_allclose(y, a @ b, rtol=0, atol=1e-12)
