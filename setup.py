"""Hands the native build to CMake and Ninja. CMakeLists.txt has all of its logic."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


def tool(name: str) -> str:
    """A build tool, also from a virtual environment that is not activated."""
    path = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if path is None:
        raise RuntimeError(f"Building leadnet_ext needs {name}: pip install {name}")
    return path


class CMakeBuild(build_ext):
    def run(self) -> None:
        package = Path(self.get_ext_fullpath("leadnet_ext._C")).parent.resolve()
        build = ROOT / "build" / f"cmake-{sys.implementation.cache_tag}"
        settings = {
            "CMAKE_MAKE_PROGRAM": tool("ninja"),
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": package,
            "Python_EXECUTABLE": sys.executable,
            "LEADNET_VERSION": self.distribution.get_version(),
            "LEADNET_CUDA": os.environ.get("LEADNET_CUDA", "auto"),
        }
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        subprocess.run([tool("cmake"), "-S", ROOT, "-B", build, "-GNinja", *defines], check=True)
        subprocess.run([tool("cmake"), "--build", build], check=True)


setup(ext_modules=[Extension("leadnet_ext._C", [])], cmdclass={"build_ext": CMakeBuild})
