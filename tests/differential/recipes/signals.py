"""Spectra, determinants, optimisers and trees."""

import numpy as np
from differential.arrays import F32, F64, I32, I64, U8, code_of
from differential.builder import least
from differential.recipes import recipe
from onnx.numpy_helper import from_array


@recipe("HannWindow HammingWindow BlackmanWindow", 0.2)
def window(g, op):
    size = g.known(g.size(low=2, fixed=True), g.one(I32, I64), g.chance(0.4))
    g.op(op, size, periodic=g.maybe(0, 1), output_datatype=g.maybe(code_of(F32), code_of(F64)))


@recipe("MelWeightMatrix", 0.1)
def mel(g, op):
    counts = [g.known(n, I64) for n in (g.randint(1, 9), g.one(16, 30, 64), 8192)]
    g.op(op, *counts, g.known(g.one(0, 100), F32, g.chance(0.3)), g.known(g.one(3000, 4000), F32))


@recipe("DFT", 0.3)
def dft(g, op):
    shape, parts = [g.size(3, 1), *g.shape(g.one(1, 1, 2), 40, 1)], g.one(1, 2)
    x, inverse = g.fresh(g.dtype(op), [*shape, parts], fed=True), g.maybe(0, 1)
    length = g.maybe(np.array(g.size(20, 1, fixed=True)))
    onesided = g.maybe(0, 1) if parts == 1 and not inverse else None
    g.op(op, x, dft_length=length, axis=g.randrange(1, len(shape)), inverse=inverse, onesided=onesided)


@recipe("STFT", 0.2)
def stft(g, op):
    x = g.fresh(g.dtype(op), [g.size(2, 1), g.size(70, 8), g.one(1, 1, 2)], fed=True)
    length = g.randint(2, min(least(x.shape[1]), 16))
    shape = g.maybe(g.fresh(x.dtype, [length], "plain"))
    onesided = g.one(0, 1) if x.shape[2] == 1 else 0
    g.op(op, x, g.known(g.randint(1, 5)), shape, None if shape and g.chance() else g.known(length), onesided=onesided)


@recipe("Det", 0.3)
def determinant(g, op):
    size = g.size(6, 1)
    g.op(op, g.fresh(g.dtype(op), [*g.shape(g.one(0, 1, 2), 12), size, size], g.one("plain", "coarse"), True))


@recipe("Adagrad Adam Momentum", 0.15)
def optimiser(g, op):
    x = g.pick("Sqrt", where=lambda x: x.dtype in (F32, F64))
    states = [g.fresh(x.dtype, x.shape, "positive") for _ in range(2 if op == "Adam" else 1)]
    g.op(
        op,
        g.known(0.1, x.dtype, g.chance()),
        g.known(np.array(g.one(0, 1, 7)), I64, g.chance()),
        x,
        g.fresh(x.dtype, x.shape),
        *states,
        alpha=0.75,
        beta=0.5,
        epsilon=0.125,
        decay_factor=g.maybe(0.25),
        norm_coefficient=g.one(0.0, 0.25),
        mode=g.one("standard", "nesterov"),
        domain="ai.onnx.preview.training",
        outputs=1 + len(states),
    )


@recipe("TreeEnsemble", 0.1)
def trees(g, op):
    x = g.pick("Sqrt", [2], lambda x: x.dtype in (F32, F64) and x.is_full and x.size < 500)
    nodes, targets, leaves = [], g.one(1, 2, 3), []

    def branch(depth, is_root=False):
        """Whether it is a leaf, and its number."""
        if not is_root and (not depth or g.chance(0.3)):
            leaves.append(g.randrange(targets))
            return 1, len(leaves) - 1
        nodes.append(None)
        number = len(nodes) - 1
        nodes[number] = *branch(depth - 1), *branch(depth - 1)
        return 0, number

    roots = [branch(3, True)[1] for _ in range(g.one(1, 2, 5))]
    modes = [g.randrange(7) for _ in nodes]
    members = [value for mode in modes if mode == 6 for value in (0.5, g.one(-1, 1), np.nan)]
    columns = ("nodes_trueleafs", "nodes_truenodeids", "nodes_falseleafs", "nodes_falsenodeids")
    g.op(
        op,
        x,
        domain="ai.onnx.ml",
        **dict(zip(columns, map(list, zip(*nodes)))),
        nodes_featureids=[g.randrange(least(x.shape[1])) for _ in nodes],
        nodes_modes=from_array(np.array(modes, U8)),
        nodes_splits=from_array(np.array([g.one(-1, 0, 0.5, 1) for _ in nodes], x.dtype)),
        nodes_missing_value_tracks_true=g.maybe([g.one(0, 1) for _ in nodes]),
        membership_values=from_array(np.array(members, x.dtype)) if members else None,
        tree_roots=roots,
        leaf_targetids=leaves,
        leaf_weights=from_array(g.numpy.standard_normal(len(leaves)).astype(x.dtype)),
        n_targets=targets,
        # The least of no votes is not defined, and neither reference follows the spec on `post_transform`.
        aggregate_function=g.maybe(0, 1, *[2, 3] * (targets == 1)),
    )
