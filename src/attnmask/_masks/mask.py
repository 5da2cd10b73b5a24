"""The `Mask` value."""

import math
from typing import Any, NamedTuple, NoReturn

from attnmask._arrays import (
    HOST,
    Array,
    Target,
    choose_target,
    default_dtype,
    entered,
    kind_in,
    library_of,
    namespace_named,
    target_of,
)
from attnmask._backends import backend_for
from attnmask._backends.arguments import fill_for
from attnmask._formula.formula import Formula, Leaves, join, merge_placements, negate
from attnmask._formula.leaves import (
    freeze,
    in_range,
    read_integers,
    row_leaf,
    same_leaf,
    thaw,
    whole_number,
)
from attnmask._layout.grid import Grid, batch_of
from attnmask._layout.tiles import Tiles
from attnmask._layout.vectors import Vectors, is_host
from attnmask._masks import text


class _Parts(NamedTuple):
    parts: dict[Formula, Leaves]


def _not_a_sequence(*_: Any) -> NoReturn:
    raise TypeError(
        "a Mask is not an array or a sequence: combine masks with &, | and ~, "
        "or get an array with mask.dense(q_len, kv_len)"
    )


class Mask(_Parts):
    """Which keys each query may attend to. Immutable; combine masks with `&`, `|` and `~`.

    >>> mask = am.causal() & am.same_document([0, 0, 1, 1])
    >>> print(mask.show(4))
    # . . .
    # # . .
    . . # .
    . . # #
    """

    # A named tuple around {formula: leaves} is a pytree that needs no registration: `jax.jit` and
    # `torch.compile` take the key as static and the leaves as inputs. They need `len` and `iter`.
    __slots__ = ()
    __array_ufunc__ = None
    __array__ = __getitem__ = __contains__ = count = index = _not_a_sequence
    __add__ = __radd__ = __mul__ = __rmul__ = _not_a_sequence
    __lt__ = __le__ = __gt__ = __ge__ = _not_a_sequence

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a Mask has no truth value: write a & b, a | b and ~a instead of and, or and not, "
            "and `mask is not None` to test for one"
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mask):
            return False
        (a, a_leaves), (b, b_leaves) = unpack(self), unpack(other)
        return a == b and all(map(same_leaf, a_leaves, b_leaves))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(unpack(self)[0])

    def __and__(self, other: "Mask") -> "Mask":
        return pack(*join("&", *unpack(self), *unpack(other, "the other operand of &")))

    def __or__(self, other: "Mask") -> "Mask":
        return pack(*join("|", *unpack(self), *unpack(other, "the other operand of |")))

    __rand__, __ror__ = __and__, __or__  # reached only by non-masks, which they refuse

    def complement(self) -> "Mask":
        """`~mask`, under a name that `torch.compile` can trace: torch 2.13 lacks `~` on objects."""
        formula, leaves = unpack(self)
        return pack(negate(formula), leaves)

    __invert__ = complement

    def __repr__(self) -> str:
        return text.expression(*unpack(self))

    @property
    def batch(self) -> int | None:
        """The size of the mask's batch axis, or None if it has none."""
        formula, leaves = unpack(self)
        return batch_of(formula, [thaw(leaf) for leaf in leaves])

    def at(
        self, offset: Any = None, *, q_positions: Any = None, kv_positions: Any = None
    ) -> "Mask":
        """Say where the queries and keys sit in the sequence.

        >>> print(am.causal().at(offset="end").show(2, 4))
        # # # .
        # # # #
        >>> print(am.causal().at(q_positions=[4], kv_positions=[4, -1, 2, 3]).show(1, 4))
        # . # #

        `offset` is the position of the first query: an int, an integer array (0-d, or one per batch
        row), or "end" when the queries are the last of the keys. Positions are `(tokens,)` or
        `(batch, tokens)`; keys default to `0..kv_len-1`, and a negative one is an empty slot.
        """
        formula, leaves = unpack(self)
        if (offset is None) == (q_positions is None and kv_positions is None):
            raise TypeError(".at takes either offset=, or q_positions= and kv_positions=")
        if offset is not None:
            kind, leaf = read_offset(offset)
            places = (leaf, None)
        else:
            kind = "positions"
            places = (
                _positions("q_positions", q_positions),
                _positions("kv_positions", kv_positions),
            )
        kind, merged = merge_placements(formula.placement, leaves[:2], kind, places)
        return pack(Formula(formula.program, formula.band, kind, *formula[3:]), merged + leaves[2:])

    def dense(
        self,
        q_len: int,
        kv_len: int | None = None,
        *,
        like: Array = None,
        xp: Any = None,
        device: Any = None,
    ) -> Array:
        """A new bool array, True where visible: `(q, kv)`, or `(batch, 1, q, kv)` with a batch.

        >>> am.causal().dense(2)
        array([[ True, False],
               [ True,  True]])

        It is made beside `like`, or in `xp` on `device`; otherwise beside the mask's own data.
        """
        grid = place(self, q_len, kv_len)
        target = target_for(grid, like, xp, device)
        return backend_for(target.library).build(grid, target)

    def additive(
        self,
        q_len: int,
        kv_len: int | None = None,
        *,
        dtype: Any = None,
        fill: float = -math.inf,
        like: Array = None,
        xp: Any = None,
        device: Any = None,
    ) -> Array:
        """A bias to add to scores, shaped like `dense`: 0 where visible, `fill` where hidden.

        >>> am.causal().additive(2)
        array([[  0., -inf],
               [  0.,   0.]])

        `dtype` defaults to that of a floating `like`, or else to the library's default float.
        """
        grid = place(self, q_len, kv_len)
        target = target_for(grid, like, xp, device)
        xp = target.xp
        if dtype is None:
            floating = like is not None and kind_in(like) == "real floating"
            dtype = like.dtype if floating else default_dtype(target, "real floating")
        else:
            with entered(target):
                zero = xp.zeros((), dtype=dtype, device=target.device)
            if kind_in(zero) != "real floating":
                raise TypeError(f"dtype must be floating, got {dtype}; for booleans use .dense")
            dtype = zero.dtype
        return backend_for(target.library).bias(grid, target, dtype, fill_for(xp, dtype, fill))

    def tiles(self, q_len: int, kv_len: int | None = None, *, size: int = 128) -> Array:
        """An int8 summary by tiles of `size` tokens: 0 hidden, 1 mixed or unsure, 2 visible.

        >>> am.causal().tiles(6, size=2)
        array([[1, 0, 0],
               [2, 1, 0],
               [2, 2, 1]], dtype=int8)
        """
        grid, size = place(self, q_len, kv_len), whole_number("size", size, 1)
        target = home_of(grid)
        on_host = grid.static and grid.readable
        with entered(target):
            states = Tiles(Vectors(grid, HOST if on_host else target), size, size).all()
            states = states[0, :, :] if grid.batch is None else states[:, None, :, :]
            return target.xp.asarray(states) if on_host else states

    def show(self, q_len: int, kv_len: int | None = None, *, limit: int = 128) -> str:
        """The mask as a text grid, a row per query: `#` is visible and `.` is hidden.

        >>> am.causal().show(3000, limit=3)
        + . .
        # + .
        # # +
        <BLANKLINE>
        each sign is 1000 x 1000 cells: # visible, . hidden, + partly visible

        With more than `limit` queries or keys it is a summary, of at most 32 signs a side.
        """
        grid = place(self, q_len, kv_len)
        return text.grid(grid, home_of(grid), whole_number("limit", limit, 1))

    def _repr_html_(self) -> str:
        from attnmask._masks import notebook

        return notebook.html(self)


def pack(formula: Formula, leaves: Leaves) -> Mask:
    """The mask with these parts."""
    return Mask({formula: leaves})


def unpack(mask: Mask, name: str = "mask") -> tuple[Formula, Leaves]:
    """The parts of a mask. Anything else gets an error that shows the way to one."""
    if not isinstance(mask, Mask):
        remedy = "build one from the patterns, such as attnmask.causal()"
        if library_of(mask) or isinstance(mask, list):
            remedy = 'wrap it with from_dense(array, convention="visible", "hidden" or "additive")'
        raise TypeError(f"{name} must be a Mask, got {type(mask).__name__}; {remedy}")
    (parts,) = mask.parts.items()
    return parts


def place(mask: Mask, q_len: int, kv_len: int | None = None) -> Grid:
    """A mask at a size that a user gave."""
    q_len = whole_number("q_len", q_len, 0)
    kv_len = q_len if kv_len is None else whole_number("kv_len", kv_len, 0)
    return Grid(*unpack(mask), q_len, kv_len)


def home_of(grid: Grid) -> Target:
    """Where a mask's arrays go when the caller does not say: beside the data it was built from."""
    for value in grid.values:
        if not is_host(value) and library_of(value):
            return target_of(value)
    home = grid.formula.home
    return Target(home, namespace_named(home), "cpu" if home == "torch" else None) if home else HOST


def target_for(grid: Grid, like: Array, xp: Any, device: Any) -> Target:
    """Where a mask's arrays go, given the caller's `like=`, `xp=` and `device=`."""
    return choose_target(like, xp, device, home_of(grid) if like is None else HOST)


def read_offset(offset: Any) -> tuple[str, Any]:
    """The kind of placement that `offset=` asks for, and its leaf."""
    if not isinstance(offset, str):
        return "offset", row_leaf("offset", offset)
    if offset != "end":
        raise ValueError(f'offset must be "end", an integer or an integer array, got {offset!r}')
    return "end", None


def _positions(name: str, positions: Any) -> Any:
    if positions is None:
        return None
    return freeze(
        in_range(name, read_integers(name, positions, (1, 2), "(tokens,) or (batch, tokens)"))
    )
