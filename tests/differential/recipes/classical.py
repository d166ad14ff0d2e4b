"""The linear models, support vector machines and preprocessors of ai.onnx.ml."""

import numpy as np
from differential.arrays import F32
from differential.builder import is_fixed
from differential.recipes import recipe

ML = "ai.onnx.ml"


def rows(g, op):
    return g.pick(op, [2], lambda x: x.dtype == F32 and x.is_full and is_fixed(x.shape[1]) and x.size < 500, domain=ML)


def numbers(g, count):
    return g.numpy.standard_normal(count).tolist()


@recipe("Scaler Normalizer Imputer FeatureVectorizer", 0.1)
def preprocessing(g, op):
    x = rows(g, op)
    count = g.one(1, x.shape[1])
    attributes = {"offset": numbers(g, count), "scale": numbers(g, count), "norm": g.one("L1", "L2", "MAX")}
    attributes |= {"imputed_value_floats": numbers(g, count), "replaced_value_float": g.one(0.0, np.nan)}
    g.op(op, x, domain=ML, inputdimensions=[g.one(1, 3, 9)], **attributes)


@recipe("OneHotEncoder", 0.1)
def one_hot(g, op):
    g.op(op, g.integers(g.shape(2), -2, 5), domain=ML, cats_int64s=[3, -1, 0])


@recipe("LinearRegressor LinearClassifier", 0.1)
def linear(g, op):
    x, count = rows(g, op), g.one(2, 3)
    attributes = {"coefficients": numbers(g, count * x.shape[1]), "intercepts": numbers(g, count), "targets": count}
    outputs = 1 + (op == "LinearClassifier")
    g.op(op, x, domain=ML, outputs=outputs, classlabels_ints=[5, 2, 7][:count], **attributes)


@recipe("SVMRegressor SVMClassifier", 0.1)
def machine(g, op):
    x, is_classifier = rows(g, op), op == "SVMClassifier"
    g.op(
        op,
        x,
        domain=ML,
        outputs=1 + is_classifier,
        kernel_type=g.one("LINEAR", "POLY", "RBF", "SIGMOID"),
        kernel_params=[0.1, 0.5, 2.0],
        support_vectors=numbers(g, 5 * x.shape[1]),
        n_supports=5,
        vectors_per_class=[2, 1, 2],
        coefficients=numbers(g, 10 if is_classifier else 5),
        rho=numbers(g, 3 if is_classifier else 1),
        classlabels_ints=[5, 2, 7],
    )
