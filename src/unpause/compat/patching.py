"""Two ways to change behaviour without editing a class: for the length of a run, or for one object."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_ABSENT = object()
_runs: list[ExitStack] = []


@contextmanager
def patch_scope() -> Iterator[ExitStack]:
    with ExitStack() as scope:
        _runs.append(scope)
        scope.callback(_runs.remove, scope)
        yield scope


def in_patch_scope() -> bool:
    return bool(_runs)


def patch_for_run(owner: Any, name: str, value: Any) -> None:
    """Sets an attribute of a module or a class until the innermost `patch_scope` ends."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    if _runs:
        _runs[-1].callback(lambda: delattr(owner, name) if before is _ABSENT else setattr(owner, name, before))


def override(instance: Any, methods: dict[str, Any], below: type | None = None) -> None:
    """Moves the object to a subclass of the same name. `below` is what its own class's `super()` then reaches.

    Copies and pickles are of the user's own class again, so nothing saved depends on a shim.
    """
    current = type(instance)
    own = vars(current).get("_unshimmed", current)

    def reduce_as_own_class(self: Any, protocol: int) -> Any:
        _, _, *state = own.__reduce_ex__(self, max(protocol, 2))
        return (object.__new__, (own,), *state)

    namespace = {"__module__": own.__module__, "__qualname__": own.__qualname__, "__reduce_ex__": reduce_as_own_class}
    bases = (current, below) if below else (current,)
    metaclass: Any = type(current)
    instance.__class__ = metaclass(own.__name__, bases, {**namespace, "_unshimmed": own, **methods})
