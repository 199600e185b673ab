"""What the tracer knows about JAX's primitives. One that is not listed is still traced and blamed."""

from typing import Any


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_RELABELLING = _names(
    "broadcast_in_dim reshape squeeze transpose copy copy_p reshard sharding_constraint mesh_cast pvary"
    " name tracepoint stop_gradient"
)
_MOVING = _names(
    "concatenate split stack unstack tile slice dynamic_slice dynamic_update_slice gather pad rev"
    " all_gather all_to_all ppermute"
)
_ARITHMETIC = _names("add add_any sub mul neg")
_CHOOSING = _names("max min clamp abs sign floor ceil round")
_CASTS = _names("convert_element_type reduce_precision real imag complex conj")

#: Each element of the output is a copy of an element of an input.
COPYING = _RELABELLING | _MOVING | {"select_n"}
#: Each element of the output depends only on the elements at the same place in the inputs.
ELEMENTWISE = (_ARITHMETIC | _CHOOSING | _CASTS) | _names(
    "div rem pow integer_pow square sqrt rsqrt cbrt exp exp2 expm1 log log2 log1p logistic one_minus_square"
    " sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc erf_inv lgamma digamma"
    " polygamma igamma igammac zeta bessel_i0e bessel_i1e nextafter"
)
REDUCING = _names("reduce_sum reduce_prod reduce_max reduce_min")
PRINTING = _names("debug_callback debug_print")

_LEVELS = {
    0: _names("input output"),
    1: _names("dot_general conv_general_dilated ragged_dot_general"),
    3: _ARITHMETIC,
    4: _CHOOSING | {"select_n"},
    5: _MOVING,
    6: _RELABELLING | _CASTS | _names("bitcast_convert_type device_put iota"),
}


def level_of(primitive: str) -> int:
    """From 0 to 6: the lower, the more a floating-point output of this primitive tells about a model."""
    return next((level for level, names in _LEVELS.items() if primitive in names), 2)


def scan_layout(eqn: Any, body: Any) -> tuple[int, int]:
    """The numbers of constants and of carried values in a scan, whose body is the jaxpr `body`.

    The equation's parameters differ between versions of JAX, so this compares ranks: only what is scanned
    over has one more axis outside the body than inside.
    """

    def unsliced(outer: Any, inner: Any) -> int:
        ranks = [[getattr(var.aval, "ndim", 0) for var in side] for side in (outer, inner)]
        return sum(a == b for a, b in zip(*ranks, strict=True))

    carried = unsliced(eqn.outvars, body.outvars)
    return unsliced(eqn.invars, body.invars) - carried, carried
