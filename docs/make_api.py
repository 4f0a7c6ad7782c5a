"""Write api.md from the docstrings: `python docs/make_api.py`."""

import dataclasses
import inspect
from pathlib import Path

import jaxeis

METHODS = ["step", "sample_state", "initial_state", "maximizer", "legal", "terminal", "features"]
METHODS += ["replace", "action", "init", "run", "solution", "cost"]


def _signature(thing) -> str:
    parts = []
    for name, parameter in inspect.signature(thing).parameters.items():
        default = parameter.default
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            name = "*" * (1 + (parameter.kind is parameter.VAR_KEYWORD)) + name
        if default is not parameter.empty:
            shown = (
                f"{type(default).__name__}(...)"
                if dataclasses.is_dataclass(default)
                else repr(default)
            )
            name = f"{name}={shown}"
        if name != "self":
            parts.append(name)
    return f"({', '.join(parts)})"


def _entry(name: str, thing, level: str) -> list[str]:
    arguments = "" if thing is jaxeis.CheckpointError else _signature(thing)
    return [f"{level} `{name}{arguments}`", f"```text\n{inspect.getdoc(thing)}\n```"]


def page() -> str:
    things = {name: getattr(jaxeis, name) for name in jaxeis.__all__}
    things |= {"search.Search": jaxeis.search.Search, "models.Model": jaxeis.models.Model}
    things |= {f"evaluate.{x}": getattr(jaxeis.evaluate, x) for x in ("Outcome", "Estimate")}
    things |= {f"vaml.{name}": getattr(jaxeis.vaml, name) for name in jaxeis.vaml.__all__[1:]}
    for name in "value_and_policy", "error_against_cost", "overview":
        things[f"plot.{name}"] = getattr(jaxeis.plot, name)
    lines = ["# API", "Made from the docstrings by `python docs/make_api.py`."]
    for name, thing in things.items():
        if inspect.ismodule(thing):
            lines += [f"## `{name}`", inspect.getdoc(thing)]
            continue
        lines += _entry(name, thing, "##")
        for method in METHODS if inspect.isclass(thing) else []:
            if callable(found := vars(thing).get(method)) and found.__doc__:
                lines += _entry(f"{name}.{method}", getattr(thing, method), "###")
    return "\n\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), "utf-8")
