"""Fill the gaps in a table of wines, whose columns have many units and one category."""

import numpy as np
from sklearn.datasets import load_wine

from thalweg.completion import DeepMatrixImputer

wine = load_wine(as_frame=True)
numbers = wine.data
truth = numbers.assign(cultivar=wine.target_names[wine.target])
given = truth.mask(np.random.default_rng(0).random(truth.shape) < 0.15)

filled = DeepMatrixImputer().fit_transform(given)

gaps = given[numbers.columns].isna().to_numpy()
before, after = (
    np.sqrt(np.mean(((numbers - guess) / numbers.std()).to_numpy()[gaps] ** 2))
    for guess in (given[numbers.columns].mean(), filled[numbers.columns])
)
print(f"From column means to the model, in deviations: error {before:.2f} -> {after:.2f}")
right = (filled.cultivar == truth.cultivar)[given.cultivar.isna()]
print(f"{right.sum()} of {len(right)} missing cultivars are right.")
