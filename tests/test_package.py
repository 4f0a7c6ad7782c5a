"""The command line, the manual, the examples and the layers."""

import ast
import re
import runpy
from pathlib import Path

import pytest

import jaxeis
from jaxeis import __main__ as cli

ROOT = Path(__file__).parents[1]
PAGES = [
    path
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in path.read_text()
]


def test_the_main_job(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "case-study.png").write_text("mine")
    assert cli.main([]) == 0
    estimated, true = map(float, re.findall(r"error +([\d.e-]+)", capsys.readouterr().out))
    assert true <= estimated <= 0.01
    assert (tmp_path / "case-study.png").read_text() == "mine"
    assert (tmp_path / "case-study-2.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "arguments",
    [["tests.small:Drift"], ["garnet"], pytest.param(["--paper"], marks=pytest.mark.slow),
     pytest.param(["tic-tac-toe"], marks=pytest.mark.slow)],
)  # fmt: skip
def test_other_games(tmp_path, arguments):
    assert cli.main([*arguments, "--output", str(tmp_path / "out.png")]) == 0
    assert (tmp_path / "out.png").stat().st_size > 5000


@pytest.mark.parametrize(
    "arguments", [["chess"], ["os:getcwd"], ["nowhere:Game"], ["--tolerance", "0"]]
)
def test_bad_arguments(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert capsys.readouterr().err.startswith("error: ")


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_manuals_code_runs(foreign, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    assert blocks
    exec(compile("\n".join(blocks), page.name, "exec"), {"__name__": "manual"})


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples_run(foreign, example, capsys):
    runpy.run_path(str(example))["main"](small=True)
    printed = capsys.readouterr().out
    assert printed and "nan" not in printed


def test_the_api_page_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "make_api.py"))["page"]()
    assert page == (ROOT / "docs" / "api.md").read_text(), "run: python docs/make_api.py"
    public = {name for name, x in vars(jaxeis).items() if callable(x) and name[0] != "_"}
    assert public <= set(re.findall(r"^## `(\w+)\(?", page, re.M))


def test_imports_point_downward_only():
    table = (ROOT / "docs" / "architecture.md").read_text()
    rows = [
        re.findall(r"`(\w+)`", line.split("|")[2])
        for line in table.splitlines()
        if re.match(r"\| \d", line)
    ]
    order = [name for row in rows for name in row]
    for path in (ROOT / "jaxeis").rglob("[a-z]*.py"):
        name = "adapters" if path.parent.name == "adapters" else path.stem
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                for target in (
                    [node.module] if node.module else [alias.name for alias in node.names]
                ):
                    assert order.index(target) > order.index(name), f"{name} imports {target}"
