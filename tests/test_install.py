"""factory as users install it, far from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.commands import finish, start

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
# What the package is made of, without what running it leaves behind.
SHIPPED = ("factory", "kernels", "configs", "pyproject.toml", "README.md", "LICENSE", ".gitignore")


def run(*command, cwd=None):
    subprocess.run(list(map(str, command)), cwd=cwd, check=True)


def pip(*arguments):
    run(sys.executable, "-m", "pip", "--quiet", *arguments)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in SHIPPED:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, symlinks=True)
        else:
            shutil.copy(ROOT / name, folder)
    run("git", "init", "--quiet", cwd=folder)
    run("git", "add", ".", cwd=folder)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    run("git", *author, "commit", "--quiet", "--message", "Test", cwd=folder)
    return folder


def install(source, folder):
    """Into a new environment, which borrows this one's other packages. Returns its own."""
    venv.create(folder)
    pip("--python", folder / "bin" / "python", "install", "--no-deps", "--no-compile", source)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "others.pth").write_text(sysconfig.get_path("purelib"))
    return packages


def files(folder):
    found = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(folder): path.read_bytes() for path in found if path.is_file()}


def test_a_git_url_and_a_wheel_install_the_same_files_and_the_demo_runs(repository, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, repository)  # by way of the sdist
    (wheel,) = tmp_path.glob("*.whl")
    from_git = install(f"git+{repository.as_uri()}", tmp_path / "from_git")
    from_wheel = install(wheel, tmp_path / "from_wheel")
    for packages in (from_git, from_wheel):
        assert files(packages / "multilora") == files(ROOT / "kernels" / "multilora")
        configs = {"configs" / path: own for path, own in files(ROOT / "configs").items()}
        assert files(packages / "factory") == files(ROOT / "factory") | configs

    def factory(*arguments):
        program = [tmp_path / "from_wheel" / "bin" / "factory"]
        return finish(
            start(tmp_path, *arguments, program=program, PYTHONPATH="", PYTHONDONTWRITEBYTECODE="")
        )

    summary = factory("demo")
    assert summary["simulated"]
    assert summary["out_of_fold_r"] > max(0.3, summary["uniform_r"], summary["best_member_r"])
    assert "Simulated data" in (tmp_path / summary["report"]).read_text()
    members = factory("status")["members"]
    r = {(member["adapter"], member["readout"]): member["validation_r"] for member in members}
    assert all(r["lora", readout] > r["none", readout] for _, readout in r)
    assert (from_wheel / "factory" / "training" / "__pycache__").is_dir(), "another copy ran"
