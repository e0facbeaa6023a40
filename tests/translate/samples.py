"""Arguments for every operation in the table. A trailing dict holds keywords."""

import math

import torch

_random = torch.Generator().manual_seed(0)


def real(*shape):
    return torch.randn(shape, generator=_random)


def ints(*shape, low=-5, high=6):
    return torch.randint(low, high, shape, generator=_random)


def t(values, dtype=None):
    return torch.tensor(values, dtype=dtype)


M = real(3, 4)
CUBE = real(2, 3, 4)
ZERO_D = t(0.75)
EMPTY = real(0, 4)
INTS = ints(3, 4)
MASK = real(3, 4) > 0
BYTES = t([0, 3, 200, 255], torch.uint8)
KINKS = t([-1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.5, 30.0])
SPECIAL = t([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0])
TIES = t([[1.0, 3.0, 3.0, 0.0], [2.0, 2.0, -1.0, -1.0]])
HALF = M.bfloat16()
COMPLEX = torch.complex(real(3, 4), real(3, 4))
DIVISORS = t([2, -3, 4, -1])
LINE = real(2, 4, 7)
IMAGE = real(2, 4, 7, 6)
VOLUME = real(1, 2, 5, 4, 6)
C = real(4)
STATS = C, C.exp()
ROWS = ints(2, 3, low=0, high=3)
UNIQUE = t([[2, 0, 1], [0, 1, 2]])
QKV = real(2, 4, 3, 5), real(2, 4, 6, 5), real(2, 4, 6, 2)
BLIND = t([[True] * 6, [False] * 6, [True, False] * 3])
ZEROS = t([[0.0, 0.0, 0.0, 0.0], [0.0, 3.0, 0.0, -1.0], [0.1, 0.1, 0.1, 0.1]])
GAPS = t([[1.0, math.nan, 3.0, 0.0], [2.0, 5.0, math.nan, math.nan]])
MASKED = real(3, 6).masked_fill(~BLIND, -math.inf)
REPEATS = t([[0, 0, 1, 1], [0, 1, 1, 3], [2, 2, 2, 0]])
SQUARES = real(2, 4, 4) + 3 * torch.eye(4)
GRID = torch.cat([real(2, 1, 3, 2) * 1.5, t([-1.0, 0.0, 1.0] * 4).view(2, 1, 3, 2)], 1)
BAGS = M, t([1, 2, 2, 0, 1, 0]), t([0, 3, 3, 5])
COUNTS = torch.arange(1.0, 50)
STEADY = COUNTS[:, None].repeat(1, 41)

_UNARY = [(M,), (INTS,), (ZERO_D,), (EMPTY,), (HALF,)]
_PROMOTED = [
    *[(M, C), (INTS, M), (INTS, DIVISORS), (HALF, ZERO_D), (INTS, ZERO_D)],
    *[(BYTES, t(7)), (EMPTY, C), (HALF, M.half())],
]
_WITH_NUMBERS = [(M, 2), (INTS, -3), (INTS, 2.5), (HALF, 0.1), (ZERO_D, -2.0)]
_ALONG_ONE = [(CUBE, 1), (TIES, -1), (INTS, 0), (ZERO_D, 0)]
_ALONG_MANY = [(CUBE, [0, -1]), (TIES, [1], True), (M, []), (ZERO_D, [0])]


def _each(names, *overloads):
    return " ".join(f"{name}.{x}" for name in names.split() for x in overloads)


def _scatters(reduce):
    cases = [(M, 0, ROWS, real(2, 3)), (INTS, -1, ROWS, ints(3, 5))]
    return [(*x, reduce, {"include_self": own}) for x in cases for own in (True, False)]


_GROUPS = {
    "acos acosh asin asinh atan atanh cos cosh digamma erf erfc erfinv exp exp2 expm1 "
    "lgamma log log10 log1p log2 reciprocal rsqrt sigmoid sin sinh sqrt": _UNARY,
    "tan tanh": _UNARY,
    "abs ceil floor neg relu round sign trunc": [(KINKS,), *_UNARY],
    "round.decimals": [(M, {"decimals": 1})],
    "silu gelu softplus elu leaky_relu hardtanh": [(KINKS,), (HALF,)],
    "gelu": [(KINKS, {"approximate": "tanh"})],
    "softplus": [(KINKS, 2.0, 1.0)],
    "elu": [(KINKS, 1.5, 2.0, 0.5)],
    "leaky_relu": [(KINKS, 0.2)],
    "hardtanh": [(KINKS, 0.0, 1.5), (INTS, 0, 2)],
    "isinf isnan logical_not signbit": [(SPECIAL,), (INTS,)],
    "logical_and logical_or logical_xor": [(MASK, INTS), (M, KINKS[:4])],
    "bitwise_not": [(MASK,), (INTS,), (BYTES,)],
    _each("bitwise_and bitwise_or bitwise_xor", "Tensor"): [
        (MASK, MASK[0]),
        (INTS, MASK),
    ],
    _each("bitwise_and bitwise_or bitwise_xor", "Scalar"): [(INTS, 6), (MASK, True)],
    _each("__lshift__ __rshift__ bitwise_left_shift bitwise_right_shift", "Tensor"): [
        (INTS, DIVISORS.abs())
    ],
    "__lshift__.Scalar __rshift__.Scalar": [(INTS, 2), (BYTES, 1)],
    _each("add sub mul div fmod remainder eq ne lt le gt ge", "Tensor")
    + " maximum minimum floor_divide": _PROMOTED,
    _each("add sub mul div fmod remainder eq ne lt le gt ge", "Scalar"): _WITH_NUMBERS,
    "add.Tensor sub.Tensor": [(M, C, {"alpha": 0.5}), (BYTES, -1), (INTS, 0.5)],
    "add.Scalar sub.Scalar": [(INTS, 2, 3)],
    "add.Tensor mul.Tensor maximum": [(MASK, MASK[0])],
    "maximum minimum": [(SPECIAL.half(), t(0.0))],
    "div.Tensor_mode div.Scalar_mode": [
        (x, y, {"rounding_mode": mode})
        for x, y in [(INTS, -2), (M, 0.3), (KINKS, 0.0)]
        for mode in ("floor", "trunc", None)
    ],
    "atan2 hypot logaddexp copysign.Tensor": [(M, C)],
    "atan2 copysign.Tensor": [(ZEROS, ZEROS.flip(0))],
    "fmax fmin": [(GAPS, GAPS.flip(1)), (TIES, TIES.flip(0)), (INTS, C)],
    "digamma lgamma": [(KINKS - 3.3,)],
    "log2 log10 sqrt rsqrt": [(t([0.0, -1.0, 1e-30, 3e38, math.inf]),)],
    "sinc celu hardsigmoid hardswish": [(KINKS * 3,), (KINKS * 50,), (HALF,)],
    "celu": [(KINKS, 2.0)],
    "xlogy.Tensor special_xlog1py": [(ZEROS, ZEROS.flip(0).abs()), (ZEROS[0], C)],
    "xlogy.Scalar_Self special_xlog1py.self_scalar": [(2, ZEROS), (0, ZEROS)],
    "xlogy.Scalar_Other special_xlog1py.other_scalar": [(ZEROS, 2)],
    "binary_cross_entropy": [
        (ZEROS.clamp(0, 1), MASK.float(), None, 0),
        (M.sigmoid(), M.cos().abs(), C),
        (M.sigmoid(), M.cos().abs(), None, 2),
    ],
    "div.Tensor": [(ZEROS[0], t(1e-25))],
    "copysign.Scalar": [(M, -1)],
    "pow.Tensor_Scalar": [(KINKS, 2), (M, -1), (M.abs(), 0.3), (INTS, 3), (KINKS, 3.0)],
    "pow.Tensor_Tensor": [
        (M.abs(), C),
        (INTS, DIVISORS),
        (t(2.0), INTS),
        (ZEROS.abs(), ZEROS.flip(0).abs()),
    ],
    "pow.Scalar": [(2, M), (10.0, DIVISORS)],
    "clamp": [(KINKS, 0, 1), (INTS, 0.5), (SPECIAL.half(), None, 0.5), (M, 1, -1)],
    "clamp.Tensor": [(M, C), (M, None, C)],
    "where.self": [(MASK, M, INTS), (MASK, HALF, ZERO_D)],
    "masked_fill.Scalar": [(M, MASK[0], -math.inf), (INTS, MASK, 2)],
    "masked_fill.Tensor": [(M, MASK, ZERO_D)],
    "complex polar": [(M.abs(), C)],
    "_conj view_as_real abs": [(COMPLEX,)],
    "view_as_complex": [(real(3, 2),)],
    "alias clone lift_fresh_copy": [(M,), (ZERO_D,)],
    "_to_copy": [(M * 3, {"dtype": x}) for x in (torch.int64, torch.bool, torch.half)],
    "view _unsafe_view": [(CUBE, [4, -1]), (ZERO_D, [1, 1]), (EMPTY, [2, 0, 2])],
    "unsqueeze squeeze.dim": [(real(1, 3, 1), -1), (M, 1), (ZERO_D, 0)],
    "squeeze.dims": [(real(1, 3, 1), [0, 1]), (real(1, 1), [])],
    "permute flip": [(CUBE, [2, 0, -2]), (ZERO_D, [])],
    "tril triu": [(CUBE,), (MASK, -1)],
    "repeat": [(M, [2, 1, 2]), (M, [0, 1])],
    "expand": [(real(3, 1), [2, -1, 4]), (ZERO_D, [0])],
    "full": [([2, 3], 1.5), ([], 3), ([0], True), ([2], 2.7, {"dtype": torch.int32})],
    "full_like fill.Scalar": [(INTS, 2), (HALF, 0.1)],
    "fill.Tensor": [(M, t(2))],
    "empty.memory_format": [([2, 0],)],
    "empty_strided empty_permuted": [([2, 0], [1, 0])],
    "scalar_tensor": [(2,), (-math.inf, {"dtype": torch.half})],
    "arange.start_step": [(0, 5), (7, -2, -3), (0, 1, 0.3), (3, 3)],
    "linspace": [(-1, 1, 7), (2, 5, 1), (0, 1, 0), (0, 77, 9, {"dtype": torch.int64})],
    "copy": [(M, DIVISORS), (INTS, M * 2)],
    "cat": [([M, INTS], 1), ([M, t([]), EMPTY],), ([t([]), t([])],)],
    "split_with_sizes": [(CUBE, [1, 0, 3], -1)],
    "slice.Tensor": [(M, 1, -3, 2**63 - 1, 2), (M, 0, 2, 1), (M, -1, -9, None)],
    "slice_scatter": [(M, real(3, 2), 1, -3, 2**63 - 1, 2)],
    "select.int": [(CUBE, -1, -2), (C, 0, 1)],
    "select_scatter": [(M, C, 0, -1)],
    "diagonal": [(CUBE, 1, 2, 1), (M,)],
    "diagonal_scatter": [(CUBE, real(2, 3), 1, 1, 2), (M, real(2), -1)],
    "unfold": [(CUBE, 1, 2, 1), (KINKS, 0, 3, 2), (ZERO_D, 0, 1, 1)],
    "constant_pad_nd": [(CUBE, [1, -2, 0, 1], 2.5), (INTS, [1, 1])],
    "embedding": [(M, ROWS), (M, ROWS, 1), (M, t([0, 0, 2]), -1, True), (M, t(1))],
    "embedding_bag": [(*BAGS, False, mode) for mode in range(3)],
    "embedding_bag.padding_idx": [
        *[(*BAGS, False, mode, False, None, False, 2) for mode in (1, 2)],
        (*BAGS[:2], t([0, 2, 6]), False, 0, False, real(6), True, None),
    ],
    "index_select": [(CUBE, -1, t([3, 0, 3])), (M, 0, t(1)), (ZERO_D, 0, t([0]))],
    "index.Tensor": [
        (CUBE, [None, ROWS - 3]),
        (CUBE, [t([1, 0]), None, t([[3], [-1]])]),
        (CUBE, [t(1), None, t([0, 2])]),
        (M, [ints(0)]),
    ],
    "index_put": [
        (CUBE, [None, t([2, -3])], C),
        (M, [ROWS], C, True),
        (M, [MASK], ZERO_D),
        (CUBE, [None, MASK[:, 0]], C, True),
    ],
    "gather": [(M, 0, ROWS), (M, -1, ROWS[:, :0]), (ZERO_D, 0, t(0))],
    "scatter.src": [(M, 1, UNIQUE, real(2, 3)), (ZERO_D, 0, t(0), t(2.0))],
    "scatter.value": [(M, 0, ROWS, 2), (MASK, 1, ROWS, True)],
    "scatter_add": [(M, 0, ROWS, real(2, 3))],
    "scatter_reduce.two": [
        *[
            x
            for name in ("sum", "mean", "amax", "amin", "prod")
            for x in _scatters(name)
        ],
        *[
            (ZEROS, 1, REPEATS, ZEROS.flip(0), name, {"include_self": includes})
            for name in ("prod", "amax")
            for includes in (True, False)
        ],
        (ZEROS, 1, REPEATS, ZEROS.flip(1), "amin", {"include_self": False}),
    ],
    "masked_scatter": [(M, MASK[0], real(12))],
    "searchsorted.Tensor": [
        (KINKS, TIES, {"right": True}),
        (TIES.sort().values, TIES),
        (C, M, {"sorter": C.argsort(), "side": "right"}),
    ],
    "bucketize.Tensor": [(TIES, KINKS), (INTS, KINKS, {"right": True})],
    "histc": [(TIES, 4, 0, 3), (M, 3)],
    "sum mean prod max min": [(TIES,), (ZERO_D,), (HALF,)],
    "sum any": [(MASK,), (BYTES,), (EMPTY,)],
    "sum.dim_IntList mean.dim amax amin any.dims": _ALONG_MANY,
    "sum.dim_IntList": [(HALF * 3, [0], {"dtype": torch.int64}), (EMPTY, [0])],
    "logsumexp": [(CUBE, [0, -1]), (INTS, [1], True)],
    "prod.dim_int any.dim argmax argmin max.dim min.dim cumsum cumprod": _ALONG_ONE,
    "argmax argmin": [(TIES,), (SPECIAL,), (TIES, None, True)],
    "cumsum": [(MASK, 1), (EMPTY, 0)],
    "prod.dim_int cumprod": [(ZEROS, 1)],
    "cummax cummin median.dim nanmedian.dim": [*_ALONG_ONE, (GAPS, 1)],
    "cummax": [(MASK, 1)],
    "median nanmedian": [(TIES,), (GAPS,), (INTS,), (ZERO_D,), (EMPTY,)],
    "kthvalue": [(CUBE, 2), (M, 1, 0, True), (GAPS[0], 4), (DIVISORS, 3), (ZERO_D, 1)],
    "logcumsumexp": [(CUBE, 1), (ZERO_D, 0), (MASKED, -1), (KINKS * 50, 0)],
    "_safe_softmax": [(MASKED, -1), (HALF, 0, torch.float32)],
    "var.correction var_mean.correction std.correction std_mean.correction": [
        (ZEROS, [1]),
        (CUBE, [0, 2]),
        (M, None, {"correction": 0, "keepdim": True}),
    ],
    "linalg_vector_norm": [
        *[(CUBE, order, [1]) for order in (2, 1, 0, 3, math.inf, -math.inf, -1)],
        (torch.zeros(3),),
    ],
    "_cdist_forward": [(CUBE, real(2, 5, 4), 2.0, None), (M, M, 1.0, None)],
    "_euclidean_dist": [(CUBE, real(2, 5, 4)), (TIES, TIES)],
    "_softmax _log_softmax": [(CUBE, 1, False), (HALF, -1, False), (ZERO_D, 0, False)],
    "sort": [(M,), (C, 0, True), (ZERO_D,)],
    "sort.stable": [(TIES, {"stable": True, "descending": x}) for x in (True, False)],
    "topk": [(CUBE, 2, 1), (M, 2, -1, False), (DIVISORS, 3), (ZERO_D, 1)],
    "_fft_c2c": [(COMPLEX, [0, 1], n, x) for n in (0, 1, 2) for x in (True, False)],
    "_fft_r2c": [(CUBE, [0, 2], 1, True), (M, [1], 0, False)],
    "_fft_c2r": [(torch.fft.rfft2(M), [0, 1], 2, 4)],
    "layer_norm": [(CUBE, [3, 4]), (M, [4], C, C, 0.1), (HALF, [4])],
    "group_norm": [(IMAGE, 2, C, C), (M, 1)],
    "_native_batch_norm_legit_no_training": [(IMAGE, C, None, *STATS, 0.1, 1e-5)],
    "_native_batch_norm_legit.no_stats": [(LINE, C, C, True, 0.1, 1e-5)],
    "_native_batch_norm_legit_functional": [
        (IMAGE, C, C, *STATS, x, 0.3, 1e-5) for x in (True, False)
    ],
    "matmul": [(CUBE, C), (C, C), (real(2, 1, 2, 3), CUBE), (HALF, HALF.T)],
    "mm": [(M, M.T), (INTS, INTS.T), (EMPTY.T, EMPTY)],
    "bmm": [(CUBE, CUBE.mT)],
    "linear": [(CUBE, M, real(3)), (C, M), (M, C)],
    "bilinear": [(CUBE, real(2, 3, 5), real(3, 4, 5), real(3)), (C, C, SQUARES)],
    "linalg_inv": [(SQUARES,)],
    "linalg_solve": [
        *[(SQUARES, b) for b in (C, M.T, M[:2])],
        (SQUARES, M, {"left": False}),
    ],
    "linalg_solve_triangular": [
        (SQUARES, M.T, {"upper": True}),
        (SQUARES[0], CUBE, {"upper": False, "left": False, "unitriangular": True}),
    ],
    "addmm": [(real(3), M, M.T, {"alpha": 2}), (SPECIAL[:3], M, M.T, {"beta": 0})],
    "baddbmm": [(real(2, 1, 3), CUBE, CUBE.mT, {"beta": 0.5})],
    "_grouped_mm transformers::grouped_mm_fallback": [
        (real(6, 4), real(3, 4, 8), t([2, 2, 6], torch.int32))
    ],
    "scaled_dot_product_attention": [
        QKV,
        (*QKV, BLIND, {"scale": 0.3}),
        (*QKV, MASKED),
        (QKV[0], QKV[1][:, :2], QKV[2][:, :2], None, 0.0, True, {"enable_gqa": True}),
    ],
    "convolution": [
        (LINE, real(6, 2, 3), real(6), [2], [1], [2], False, [0], 2),
        (IMAGE, real(3, 4, 2, 3), None, [1, 2], [0], [1], False, [0], 1),
        (IMAGE, real(4, 3, 2, 3), real(6), [3, 2], [1, 3], [1, 2], True, [2, 1], 2),
        (VOLUME, real(2, 1, 2, 2, 2), None, [2], [0], [1], True, [0], 1),
    ],
    "max_pool2d_with_indices": [
        (IMAGE.relu(), [3, 3], [2, 2], [1, 1]),
        (IMAGE[0], [2], [], [0], [2], True),
        (IMAGE, [2], [2], [1], [1], True),
    ],
    "avg_pool2d": [
        *[(IMAGE, [3, 2], [2], [1], True, x) for x in (True, False)],
        (IMAGE[0], [2], [], [0], False, True, 3),
    ],
    "max_pool3d_with_indices avg_pool3d": [(VOLUME, [2, 3, 2], [2, 1, 2], [1, 1, 0])],
    "adaptive_max_pool2d": [(IMAGE.relu(), [3, 8]), (LINE, [1, 1])],
    "adaptive_max_pool3d": [(VOLUME, [2, 1, 4])],
    "adaptive_avg_pool1d": [(LINE, [1])],
    "adaptive_avg_pool2d _adaptive_avg_pool2d": [(IMAGE, [3, 8])],
    "adaptive_avg_pool3d _adaptive_avg_pool3d": [(VOLUME, [2, 1, 4])],
    "upsample_nearest1d.vec": [(LINE, [10], None), (LINE, None, [1.7])],
    "upsample_nearest2d.vec": [(IMAGE, None, [2.0, 0.6])],
    "upsample_nearest3d.vec": [(VOLUME, [3, 4, 7], None)],
    "upsample_linear1d.vec": [(LINE, [10], True, None), (LINE, [1], True, None)],
    "upsample_bilinear2d.vec upsample_bicubic2d.vec": [
        (IMAGE, [9, 4], True, None),
        (IMAGE, None, False, [1.7, 0.6]),
    ],
    "_upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa.vec": [
        (IMAGE, [3, 4], True, None),
        (IMAGE, None, False, [1.7, 0.45]),
    ],
    "grid_sampler": [
        *[
            (IMAGE / 4, GRID, mode, padding, (mode + padding) % 2 == 0)
            for mode in range(3)
            for padding in range(3)
        ],
        (VOLUME, real(1, 2, 1, 3, 3), 0, 2, False),
    ],
    "upsample_trilinear3d.vec": [(VOLUME, [3, 4, 7], False, None)],
}

# Here torch's first result is exact, and ours must have the same bits.
_EXACT_GROUPS = {
    "div.Scalar": [(COUNTS * 41, 41), (COUNTS.long() * 41, 41)],
    "div.Tensor": [(COUNTS[:, None] * COUNTS, COUNTS), (COUNTS * 41, t(41.0))],
    "div.Scalar_mode": [
        (COUNTS * -41, 41, {"rounding_mode": mode}) for mode in ("floor", "trunc")
    ],
    "remainder.Scalar fmod.Scalar": [(COUNTS * -41, 41)],
    "round.decimals": [(COUNTS / 7, {"decimals": 2}), (COUNTS * 7, {"decimals": -1})],
    "log2": [(t([2.0**k for k in range(-126, 128)]),)],
    "log10": [(t([10.0**k for k in range(-30, 31)]),)],
    "exp2": [(COUNTS - 25,)],
    "pow.Scalar": [(2, COUNTS - 25), (10, COUNTS[:10])],
    "pow.Tensor_Scalar": [(COUNTS**2, 0.5), (COUNTS**2, 1.5), (COUNTS, 4)],
    "sqrt": [(COUNTS**2,)],
    "rsqrt reciprocal": [(4**COUNTS,)],
    "hypot": [(COUNTS * 3, COUNTS * 4)],
    "linalg_vector_norm": [(COUNTS[:, None] * t([3.0, 4.0]), 2, [1])],
    "mean.dim": [(STEADY, [1])],
    "var.correction": [(STEADY / 10, [1])],
    "std.correction": [(COUNTS[:, None] * t([-1.0, 1.0] * 41 + [0.0]), [1])],
    "layer_norm": [(STEADY, [41], None, None, 1e-12)],
    "avg_pool2d": [(STEADY[None], [1, 41]), (INTS[None] + 2**25, [2])],
    "adaptive_avg_pool1d": [(STEADY, [1]), (STEADY, [3])],
    "scatter_reduce.two": [
        (STEADY, 1, 0 * STEADY.long()[:, 1:], STEADY[:, 1:], "mean")
    ],
    "histc": [(COUNTS, 41, 0, 41)],
    "linspace": [(0, 41 * 48, 49), (0, 48, 17, {"dtype": torch.int64})],
    "arange.start_step": [(0, 2**33, 2**30, {"dtype": torch.float32})],
    "_to_copy": [(COUNTS * 9, {"dtype": x}) for x in (torch.uint8, torch.int8)],
}

# These results fit in torch's int64, and need more than 32 bits.
_LARGE = t([[2**30, 2**30, 2**30, 2**30]])
_FIRSTS = t([[0, 0, 0, 0]])
_HUGE = t([[3e9]])
_WIDE_GROUPS = {
    "add.Tensor mul.Tensor": [(_LARGE, _LARGE)],
    "add.Scalar": [(_LARGE, 2**15, 2**15)],
    "sub.Tensor": [(_LARGE, -_LARGE)],
    "mul.Scalar pow.Tensor_Scalar __lshift__.Scalar": [(_LARGE, 2)],
    "pow.Scalar": [(2, t([40]))],
    "bitwise_left_shift.Tensor": [(t([1]), t([40]))],
    "abs neg": [(-2 * _LARGE,)],
    "floor_divide": [(-2 * _LARGE, t(-1))],
    "sum": [(_LARGE,), (_HUGE.bfloat16(), {"dtype": torch.int64})],
    "prod": [(t([2**16, 2**16]),)],
    "cumsum cumprod": [(_LARGE[:, :2], 1)],
    "mm": [(_LARGE, _LARGE.T)],
    "addmm": [(t([0]), _LARGE, _LARGE.T)],
    "scatter_add": [(_LARGE, 1, _FIRSTS, _LARGE)],
    "scatter_reduce.two": [(_LARGE, 1, _FIRSTS, _LARGE, "mean")],
    "index_put": [(_LARGE, [t([0])], _LARGE, True)],
    "avg_pool2d": [(_LARGE[None], [1, 4])],
    "_to_copy": [
        (x, {"dtype": torch.int64}) for x in (_HUGE, -_HUGE, _HUGE.to(torch.uint32))
    ],
    "copy": [(_LARGE, _HUGE)],
    "arange.start_step": [(0, 2**33, 2**30)],
    "linspace": [(0, 2**33, 3, {"dtype": torch.int64})],
    "full": [([1], 2**33), ([1], 3e9, {"dtype": torch.int64})],
}


def _by_name(groups):
    samples = {}
    for names, cases in groups.items():
        for name in names.split():
            samples.setdefault(name, []).extend(cases)
    return samples


SAMPLES = _by_name(_GROUPS)
EXACT = _by_name(_EXACT_GROUPS)
TOO_WIDE = _by_name(_WIDE_GROUPS)
