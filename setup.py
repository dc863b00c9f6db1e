"""Builds the compiled layers, and packs the stock pipelines. The rest is in pyproject.toml."""

import platform
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

KERNEL = "tabtransformer/backbone/kernel"
COMMON = ["-O2", "-ffp-contract=fast", "-fno-math-errno", "-fPIC", "-shared"]
TARGETS = {"portable": []}
if platform.machine() == "x86_64":
    TARGETS["avx2"] = ["-march=haswell"]
    TARGETS["avx512"] = ["-march=skylake-avx512", "-mprefer-vector-width=512"]
    TARGETS["avx2_bf16"] = [*TARGETS["avx2"], "-DBF16"]
    TARGETS["avx512_bf16"] = [*TARGETS["avx512"], "-DBF16", "-mavx512bf16"]
if sys.platform == "win32":
    TARGETS = {}

HEADERS = "attention", "lanes", "muon", "products", "similarities"

# With no C compiler on the machine, pip fetches one for the length of the build.
HAS_COMPILER = shutil.which("cc") is not None


class BuildLibraries(build_ext):
    """Plain shared libraries, for ctypes: they depend on neither Python nor torch."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + ".so"

    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        compiler, flags = ["cc"], ext.extra_compile_args
        if not HAS_COMPILER:
            compiler = [sys.executable, "-m", "ziglang", "cc"]
            flags = [flag.replace("skylake-", "skylake_") for flag in flags] or ["-mcpu=baseline"]
        self.spawn([*compiler, *COMMON, *flags, *ext.sources, "-o", str(output)])


class BuildWithPipelines(build_py):
    """The stock pipelines go inside the package: a top-level name would clash with users' own."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            folder = Path(self.build_lib, "tabtransformer", "pipelines")
            shutil.copytree("pipelines", folder, dirs_exist_ok=True)


setup(
    ext_modules=[
        Extension(
            f"{KERNEL}/{name}".replace("/", "."),
            [f"{KERNEL}/layers.c"],
            depends=[f"{KERNEL}/{header}.h" for header in HEADERS],
            extra_compile_args=flags,
            optional=True,
        )
        for name, flags in TARGETS.items()
    ],
    cmdclass={"build_ext": BuildLibraries, "build_py": BuildWithPipelines},
    setup_requires=["ziglang>=0.13"] if TARGETS and not HAS_COMPILER else [],
)
