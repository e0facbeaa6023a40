"""The primitives that compute each entry from the same entry of their operands."""

from .following import FOLLOWING

_NAMES = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh
    atanpi bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type
    copy cos cosh cospi digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1
    floor fma fmuladd ge gt igamma igammac imag integer_pow is_finite le le_to lgamma
    log log1p log2 log2p1 logistic lt lt_to max min mul mulhi name ne neg nextafter not
    one_minus_square or polygamma polynomial population_count pow real reduce_precision
    regularized_incomplete_beta rem round rsqrt select_n sharding_constraint shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square
    stop_gradient sub tan tanh tanpi xor zeta
"""
ELEMENTWISE = frozenset([*_NAMES.split(), FOLLOWING])
