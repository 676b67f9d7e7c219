"""The README, the walk-throughs and the guides work as written."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

from support.data import ROOT
from support.manual import run_page

# The other guides need a cluster, a bucket or an orchestrator. with_pyg_lib.py runs the pages on graphs.
GUIDES = [
    "beam",
    "categories",
    "changing-rows",
    "choose-a-scheme",
    "columns",
    "custom-schemes",
    "decoded-rows",
    "embeddings",
    "gigl",
    "in-memory",
    "inputs",
    "large-inputs",
    "matrices",
    "model-inputs",
    "new-data",
    "plan-and-report",
    "python",
    "serving",
    "training",
    "tables",
    "verify-and-clean",
]


def fresh_clone(folder):
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


@pytest.mark.slow
def test_the_readme_works_in_a_fresh_clone(tmp_path):
    """The new environment borrows this one's libraries, so that `pip install` need not download torch again."""
    environment = tmp_path / "env"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    printed = run_page(ROOT / "README.md", fresh_clone(tmp_path / "clone"), environment / "bin" / "python")
    assert (packages / "featpack" / "reader").is_dir()
    assert printed.endswith("torch.Size([3, 66])\ntorch.Size([2, 66])\n")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["table", "embeddings"])
def test_walkthrough(tmp_path, name):
    run_page(ROOT / "docs" / "walkthroughs" / f"{name}.md", tmp_path)


@pytest.fixture(scope="module")
def quick_start(tmp_path_factory):
    """A folder with what the README's commands leave."""
    folder = tmp_path_factory.mktemp("quick-start")
    page = folder / "README.md"
    page.write_text((ROOT / "README.md").read_text().replace("pip install", "# pip install"))
    run_page(page, folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", GUIDES)
def test_guide(tmp_path, quick_start, name):
    shutil.copytree(quick_start / "out", tmp_path / "out")
    run_page(ROOT / "docs" / "guides" / f"{name}.md", tmp_path)


@pytest.mark.parametrize("block", ["```sh\nfalse | cat\ntrue\n```", "```python\nassert False\n```", "No code."])
def test_a_page_that_does_not_work_fails(tmp_path, block):
    (tmp_path / "page.md").write_text(f"# Title\n\n{block}\n")
    with pytest.raises(AssertionError):
        run_page(tmp_path / "page.md", tmp_path)
