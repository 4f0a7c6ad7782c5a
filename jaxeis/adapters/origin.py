"""Whose code an environment runs, told by names so that its library need not be imported."""

from typing import Any


def origin(env: Any, method: str) -> tuple[str, str]:
    """The module and the name of the class that defines a method of this very object.

    Both are empty if no class does. A method that was assigned to the object has no module.
    """
    if method in vars(env):
        return "", type(env).__name__
    owners = (cls for cls in type(env).__mro__ if method in vars(cls))
    return next(((cls.__module__, cls.__name__) for cls in owners), ("", ""))
