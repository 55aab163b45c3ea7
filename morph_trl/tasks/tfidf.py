"""The classifier that a fine-tuned model has to beat: TF-IDF on words and characters, with a linear SVM."""

import warnings
from collections.abc import Sequence
from importlib.util import find_spec

from morph_trl.utils.logging import logger

MAX_CHARACTERS = 20_000_000  # of training text. Its features take about a hundred times as many bytes
MAX_WEIGHTS = 50_000_000


def tfidf_predictions(
    train: Sequence[tuple[str, frozenset[str]]], texts: Sequence[str], multi_label: bool | None
) -> list[frozenset[str]] | None:
    """The labels of each of `texts`, after fitting on `train`. None, with the reason in the log, if it cannot be."""
    names = {label for _, labels in train for label in labels}
    reasons = {
        "it needs scikit-learn": not find_spec("sklearn"),
        f"the training text is over {MAX_CHARACTERS:,} characters": sum(len(x) for x, _ in train) > MAX_CHARACTERS,
        "the training rows have one label": len(names) < 2,
    }
    if reason := next(filter(reasons.get, reasons), None):
        logger.info(f"There is no TF-IDF baseline: {reason}.")
        return None
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.pipeline import make_union
    from sklearn.preprocessing import MultiLabelBinarizer
    from sklearn.svm import LinearSVC

    options = {"sublinear_tf": True, "max_features": MAX_WEIGHTS // (2 * len(names))}
    features = make_union(
        TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", **options),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **options),
    )
    known, new, svm = (
        features.fit_transform([x for x, _ in train]),
        features.transform(texts),
        LinearSVC(random_state=0),
    )
    with warnings.catch_warnings(action="ignore"):  # of convergence, and of labels that every row has
        if not multi_label:
            svm.fit(known, [min(labels) for _, labels in train])
            return [frozenset([str(label)]) for label in svm.predict(new)]
        binarizer = MultiLabelBinarizer()
        model = OneVsRestClassifier(svm).fit(known, binarizer.fit_transform([labels for _, labels in train]))
        return list(map(frozenset, binarizer.inverse_transform(model.predict(new))))
