"""What differs between array libraries, found without importing any that the caller has not."""

from attnmask._arrays.dtypes import (
    bits_of,
    default_dtype,
    float_range,
    kind_in,
    kind_of,
    wide_dtype,
)
from attnmask._arrays.libraries import (
    HOST,
    Array,
    Target,
    choose_target,
    entered,
    library_of,
    namespace_named,
    target_of,
)
from attnmask._arrays.tracing import (
    capturing,
    compiling,
    constant,
    is_dtensor,
    is_plain_tensor,
    is_traced,
    is_tracer,
    memoized,
    unsharded,
)
from attnmask._arrays.values import extremes, host_values, lasting_tensor, to_host

__all__ = [
    "HOST",
    "Array",
    "Target",
    "bits_of",
    "capturing",
    "choose_target",
    "compiling",
    "constant",
    "default_dtype",
    "entered",
    "extremes",
    "float_range",
    "host_values",
    "is_dtensor",
    "is_plain_tensor",
    "is_traced",
    "is_tracer",
    "kind_in",
    "kind_of",
    "lasting_tensor",
    "library_of",
    "memoized",
    "namespace_named",
    "target_of",
    "to_host",
    "unsharded",
    "wide_dtype",
]
