"""Making a promotion hold in the backward pass of compiled code."""

from __future__ import annotations

import weakref

from lightning_amp_guard._utils.torch_private import autocast_of_compiled_backward


class _CompiledBackward:
    """Has backward passes compiled with autocast off, as uncompiled ones run, while any promotion is attached.

    Otherwise torch compiles them under the autocast around the whole graph, which undoes a promotion inside it.
    """

    def __init__(self) -> None:
        self._users: dict[int | None, weakref.finalize[..., object]] = {}
        self._changed = False

    def switch(self, user: object, *, promoted: bool) -> None:
        if promoted and id(user) not in self._users:
            self._users[id(user)] = weakref.finalize(user, self._drop, id(user))
        self._drop(None if promoted else id(user))

    def _drop(self, key: int | None) -> None:
        """Forget a user, and set torch's option as those that remain need it."""
        if key in self._users:
            self._users.pop(key).detach()
        config, name = autocast_of_compiled_backward()
        if self._users and getattr(config, name, None) == "same_as_forward":
            setattr(config, name, "off")
            self._changed = True
        elif self._changed and not self._users:
            setattr(config, name, "same_as_forward")
            self._changed = False


compiled_backward = _CompiledBackward()
