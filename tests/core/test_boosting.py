import subprocess
import sys

import lightgbm as lgb
import numpy as np
import pytest

from waylore._core.boosting import Booster, TrainingRows, boost, load_trees, save_trees

OBJECTIVES = [
    {"objective": "huber"},
    {"objective": "gamma"},
    {"objective": "binary"},
    {"objective": "multiclass", "num_class": 3},
]


def rows(count, seed):
    """Features with a category of several words in a bitset, gaps and zeros; and a target."""
    random = np.random.default_rng(seed)
    features = random.normal(size=(count, 4)).round(2)
    features[:, 0] = random.integers(70, size=count)
    target = np.sin(features[:, 0] ** 2) + features[:, 1:].sum(axis=1)
    features[random.random(count) < 0.2, 1] = np.nan
    return features, target


@pytest.mark.parametrize("settings", OBJECTIVES)
@pytest.mark.parametrize("categorical", [[], [0]])
@pytest.mark.parametrize("min_data_in_leaf", [5, 5000])  # the second gives trees of one leaf
def test_predictions_are_exactly_lightgbms(settings, categorical, min_data_in_leaf):
    features, target = rows(2000, 0)
    labels = {"huber": target, "gamma": np.exp(target), "binary": target > 0}
    label = labels.get(settings["objective"], np.digitize(target, [-1, 1]))
    reference = lgb.train(
        settings | {"verbose": -1, "num_threads": 1, "min_data_in_leaf": min_data_in_leaf},
        lgb.Dataset(features, label, categorical_feature=categorical),
        12,
    )
    model, (new, _) = Booster(reference.model_to_string()), rows(3000, 1)
    unusual = np.random.default_rng(2).choice([np.nan, 0, -0.5, -1, 500, np.inf, -np.inf], (500, 4))
    for table in (new, new.astype(np.float32), np.asfortranarray(new), unusual, new[:1]):
        np.testing.assert_array_equal(
            model.predict(table), reference.predict(table, num_threads=1), strict=True
        )
    assert len(model.predict(new[:0])) == 0
    assert model.num_trees() == reference.num_trees()
    assert model.feature_name() == reference.feature_name()


def test_training_stops_early_and_a_saved_model_predicts_without_lightgbm(tmp_path):
    train, (features, target) = TrainingRows(*rows(300, 0)), rows(300, 1)
    model = boost({"objective": "regression"}, train, TrainingRows(features, target), 2000, seed=0)
    assert model.num_trees() < 500
    save_trees(model, tmp_path / "trees.txt")
    assert (load_trees(tmp_path / "trees.txt").predict(features) == model.predict(features)).all()
    code = (
        "import sys, pathlib, numpy; from waylore._core.boosting import load_trees; "
        "load_trees(pathlib.Path('trees.txt')).predict(numpy.zeros((1, 4))); "
        "print(*{'lightgbm', 'sklearn', 'pandas'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).strip()


def test_other_features_and_other_kinds_of_tree_are_refused():
    train = TrainingRows(*rows(300, 0))
    with pytest.raises(ValueError, match="Expected 4 features"):
        boost({"objective": "huber"}, train, None, 2, 0).predict(np.zeros((1, 3)))
    for option in ("linear_tree", "zero_as_missing"):
        with pytest.raises(ValueError, match="not supported"):
            boost({"objective": "huber", option: True}, train, None, 2, 0)
