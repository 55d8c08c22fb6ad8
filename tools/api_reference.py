"""Writes docs/api.md from the public names' signatures and the first lines of their docstrings."""

import dataclasses
import inspect
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

PAGE = Path(__file__).resolve().parent.parent / "docs" / "api.md"
GUIDES = {
    "ops": "ops.md",
    "nn": "heads.md",
    "models": "training.md",
    "data": "data.md",
    "training": "training.md",
    "recipes": "training.md",
    "inference": "inference.md",
    "interop": "integration.md",
}
HEADER = """# API reference

Every public name, by module. `help(name)` has the full text and the types.
`leadnet_ext.reference` has the same functions as `leadnet_ext.ops`, in plain PyTorch.
`make format` writes this page from the source.
"""


def call(name: str, value: Any) -> str:
    """The name with its parameters, less their types. A record of settings shows none."""
    if hasattr(value, "model_fields") or isinstance(value, property):
        return name
    if isinstance(value, type) and (
        issubclass(value, Exception) or dataclasses.is_dataclass(value)
    ):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        shown = [field.name for field in fields if not field.name.startswith("_")]
        return f"{name}({', '.join(shown)})" if shown and len(shown) == len(fields) else name

    def bare(parameter: inspect.Parameter) -> inspect.Parameter:
        plain = isinstance(parameter.default, int | float | str | None)
        default = parameter.default if plain or parameter.default is parameter.empty else ...
        return parameter.replace(annotation=parameter.empty, default=default)

    given = inspect.signature(value).parameters.values()
    parameters = [bare(parameter) for parameter in given if parameter.name != "self"]
    return name + str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def entry(name: str, value: Any) -> str:
    summary = " ".join(inspect.cleandoc(value.__doc__ or "").split("\n\n")[0].split())
    written = not summary.startswith(f"{name}(")  # records are given their signature as a docstring
    return f"- `{call(name, value)}`" + (f": {summary}" if summary and written else "")


def entries(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict | tuple):
        yield f"- `{name}`: {', '.join(f'`{key}`' for key in value)}"
    elif inspect.isclass(value) or inspect.isroutine(value):
        yield entry(name, value)
        for member in vars(value) if inspect.isclass(value) else ():
            found = getattr(value, member, None) if not member.startswith("_") else None
            if (inspect.isroutine(found) or isinstance(found, property)) and found.__doc__:
                yield f"  {entry(member, found)}"
    else:
        yield f"- `{name}`"


def page() -> str:
    lines = [HEADER]
    for name, guide in GUIDES.items():
        module = import_module(f"leadnet_ext.{name}")
        lines.append(f"## `leadnet_ext.{name}`\n\nGuide: [{guide}]({guide}).\n")
        for public in module.__all__:
            lines += entries(public, getattr(module, public))
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
