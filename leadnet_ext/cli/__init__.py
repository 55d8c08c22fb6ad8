"""The ``leadnet`` command: thin shells over the Python API."""

import sys

_INSTALL = """\
leadnet: this command needs the 'train' extra ({name} is not installed). Install it with
    pip install --no-build-isolation "leadnet_ext[train]"
or, from a checkout,
    pip install --no-build-isolation ".[train]\""""


def main() -> None:
    """Run the command line. Bad input ends it with one message and status 1."""
    try:
        from leadnet_ext.cli.app import app

        app(prog_name="leadnet")
    except ModuleNotFoundError as error:
        if error.name is None or error.name.startswith("leadnet_ext"):
            raise
        sys.exit(_INSTALL.format(name=error.name.partition(".")[0]))
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit("\n".join([f"leadnet: {error}", *getattr(error, "__notes__", [])]))
