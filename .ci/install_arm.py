"""Make a virtual environment whose Python is Debian's for arm64, run by QEMU: install_arm.py FOLDER.

Everything is unpacked into that folder. It needs no root and no binfmt_misc, and apt keeps its lists there
too, so the host's packages and architectures stay as they are. In the environment, the variable QEMU_CPU
names the processor to emulate.
"""

import compileall
import importlib.metadata
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

from layout import ROOT, package_folders

# The wheels of NumPy and llvmlite link to the C++ library and zlib.
PACKAGES = ["python3", "libstdc++6", "zlib1g"]
# The host generates machine code and bytecode for the emulated process, so these versions must match.
AS_ON_HOST = ["llvmlite", "pytest"]
SELDOM_IMPORTED = re.compile(r"/(tests|f2py|lib2to3|pygments/lexers)/")
QEMU = "qemu-aarch64-static"
# QEMU's own default has pointer authentication, whose emulation slows every call.
DEFAULT_CPU = "neoverse-n1"


def run(*command: str | Path, purpose: str) -> None:
    if subprocess.run(command).returncode:
        sys.exit(f"make test-arm could not {purpose}; the output of {command[0]} is above")


def download(packages: list[str], folder: Path, architecture: str) -> list[Path]:
    """The files of those packages and all that they depend on, from the sources that apt is set to use."""
    for name in ("lists/partial", "archives/partial"):
        (folder / name).mkdir(parents=True)
    (folder / "status").touch()
    settings = {
        "Dir::State::lists": folder / "lists",
        "Dir::State::status": folder / "status",
        "Dir::Cache": folder,
        "APT::Architecture": architecture,
        "APT::Architectures": architecture,
        "Acquire::Languages": "none",
        "Debug::NoLocking": 1,
    }
    apt = ["apt-get", "-qq", *(f"--option={name}={value}" for name, value in settings.items())]
    purpose = f"download {', '.join(packages)} for {architecture}, which apt's sources must offer"
    run(*apt, "update", purpose=purpose)
    run(*apt, "install", "--download-only", "--no-install-recommends", *packages, purpose=purpose)
    return sorted((folder / "archives").glob("*.deb"))


def find_qemu(folder: Path, scratch: Path) -> Path:
    """The host's QEMU, or else a copy from Debian's package."""
    if installed := shutil.which(QEMU):
        return Path(installed)
    host = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    # The package holds an emulator for every architecture, so it is read only as far as this one. Since
    # Debian 13, the program is in a package that this one depends on, and has no suffix.
    for file in download(["qemu-user-static"], scratch / "host", host):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with (
            subprocess.Popen(["dpkg-deb", "--fsys-tarfile", file], **pipes) as unpacking,
            tarfile.open(fileobj=unpacking.stdout, mode="r|") as archive,
        ):
            for member in archive:
                if member.isfile() and member.name.removesuffix("-static") == "./usr/bin/qemu-aarch64":
                    (copy := folder / "bin" / QEMU).write_bytes(archive.extractfile(member).read())
                    copy.chmod(0o755)
                    return copy
    sys.exit(f"make test-arm found no {QEMU} in qemu-user-static; put one on PATH")


def install_wheels(requirements: list[str], version: str, site: Path, scratch: Path) -> None:
    (libc,) = scratch.glob("arm64/archives/libc6_*.deb")
    newest = int(re.findall(r"_2\.(\d+)", libc.name)[0])
    # Given a platform, pip takes only wheels with that very tag.
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, newest + 1))]
    options = [f"--platform={tag}_aarch64" for tag in tags]
    options += [f"--python-version={version}", "--only-binary=:all:", f"--target={site}", "--no-compile"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    run(*pip, *options, *requirements, purpose=f"install the wheels for Python {version} on aarch64")


def link_source(site: Path) -> None:
    """Makes `oarlock` import from the checkout, as an editable install does."""
    folders = {name: str(folder) for name, folder in package_folders().items()}
    (site / "oarlock_checkout.pth").write_text("import oarlock_checkout\n")
    (site / "oarlock_checkout.py").write_text(
        f"""import importlib.util, sys

FOLDERS = {folders!r}

class Finder:
    def find_spec(name, path=None, target=None):
        if name in FOLDERS:
            return importlib.util.spec_from_file_location(name, FOLDERS[name] + "/__init__.py")

sys.meta_path.append(Finder)
"""
    )


def write_launcher(folder: Path, qemu: Path, root: Path, interpreter: Path) -> None:
    """The script passes its own path as argv[0]. That makes it `sys.executable`, so child processes work."""
    (folder / "pyvenv.cfg").write_text(f"home = {interpreter.parent}\ninclude-system-site-packages = false\n")
    launcher = folder / "bin/python"
    command = shlex.join(map(str, [qemu, "-L", root, "-0", launcher, interpreter]))
    launcher.write_text(f'#!/bin/sh\nexport QEMU_CPU="${{QEMU_CPU:-{DEFAULT_CPU}}}"\nexec {command} "$@"\n')
    launcher.chmod(0o755)


def main() -> None:
    folder = Path(sys.argv[1]).resolve()
    if missing := [tool for tool in ("apt-get", "dpkg", "dpkg-deb") if not shutil.which(tool)]:
        sys.exit(
            "make test-arm needs an ARM processor, or a Debian system to emulate one on; "
            f"this one has no {', '.join(missing)}"
        )
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    root = folder / "root"
    for name in ("bin", "lib", "root"):
        shutil.rmtree(folder / name, ignore_errors=True)
        (folder / name).mkdir(parents=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # As root, apt downloads under another user's name.
        scratch.chmod(0o755)
        for file in download(PACKAGES, scratch / "arm64", "arm64"):
            run("dpkg-deb", "--extract", file, root, purpose=f"unpack {file.name}")
        interpreter = (root / "usr/bin/python3").resolve()
        version = interpreter.name.removeprefix("python")
        if tuple(map(int, version.split("."))) < (3, 11):
            sys.exit(f"make test-arm needs Python 3.11 or later, but apt's sources offer {version}")
        site = folder / "lib" / interpreter.name / "site-packages"
        pinned = [f"{each}=={importlib.metadata.version(each)}" for each in AS_ON_HOST]
        install_wheels([*project["dependencies"], *pinned], version, site, scratch)
        link_source(site)
        write_launcher(folder, find_qemu(folder, scratch), root, interpreter)
    # Compiling under emulation takes ten times as long, but only the same Python writes the same bytecode.
    if version == "{}.{}".format(*sys.version_info):
        for library in (root / "usr/lib" / interpreter.name, site):
            compileall.compile_dir(library, rx=SELDOM_IMPORTED, quiet=2, workers=0)


if __name__ == "__main__":
    main()
