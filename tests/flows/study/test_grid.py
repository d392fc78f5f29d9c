"""Study files, cell keys and the code digest."""

import shutil

import pytest
from support.processes import write_yaml

from griplab.components.errors import UserError
from griplab.flows.presets import resolve_settings
from griplab.flows.study import grid
from griplab.flows.study.grid import (
    NON_TRAINING_DIRECTORIES,
    SOURCE_ROOT,
    TRAINING_CODE_PATTERNS,
    collect_custom_modules,
    compute_code_digest,
    read_study,
    resolve_study_file,
)
from griplab.flows.workspace import Workspace


def test_code_digest_depends_only_on_training_code(tmp_path, lab, monkeypatch):
    def compute_edited_digest(name, edit):
        root_copy = tmp_path / name.replace("/", "-")
        for directory in ("components", "flows"):
            shutil.copytree(
                SOURCE_ROOT / directory, root_copy / directory, ignore=shutil.ignore_patterns("__pycache__")
            )
        (root_copy / name).write_bytes(edit((root_copy / name).read_bytes()))
        return compute_code_digest(root_copy)

    changed_digest = compute_edited_digest("components/policy/td3.py", lambda text: text + b"TAU = 1\n")
    assert changed_digest != compute_code_digest()
    assert (
        compute_edited_digest("components/report/page.py", lambda text: text + b"WIDTH = 1\n") == compute_code_digest()
    )
    assert compute_edited_digest("flows/train.py", lambda text: text.replace(b"\n", b"\r\n")) == compute_code_digest()

    path = write_yaml(tmp_path / "study.yaml", {"tasks": "cube", "seeds": 1})
    (original_cell,) = read_study(Workspace(lab), path)[1]
    monkeypatch.setattr(grid, "compute_code_digest", lambda: changed_digest)
    assert read_study(Workspace(lab), path)[1][0].key != original_cell.key


def test_custom_modules_include_transitive_imports(tmp_path):
    files = {
        "peer.py": "import numpy, peer\nfrom lab_kit.nets import Net\n",
        "lab_kit/__init__.py": "",
        "lab_kit/nets.py": "from . import layers\nfrom loose import shapes\n",
        "lab_kit/layers.py": "",
        "loose/shapes.py": "",
    }
    for name, text in (files | {"unrelated.py": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert collect_custom_modules(tmp_path, ["valve", "peer:Learner", "installed.package:Model"]).keys() == files.keys()


def test_code_digest_paths_exist():
    assert all(any(SOURCE_ROOT.glob(pattern)) for pattern in TRAINING_CODE_PATTERNS)
    assert all((SOURCE_ROOT / directory).is_dir() for directory in NON_TRAINING_DIRECTORIES)


def test_paper_study_uses_published_budgets_on_three_seeds(tmp_path):
    _, cells = read_study(Workspace(tmp_path), resolve_study_file("paper", quick=False))
    budgets = [(cell.task, cell.budget_label) for cell in cells if cell.preset.startswith("paper-")]
    assert sorted(budgets) == [("cube", "4000 episodes")] * 6 + [("valve", "1000 episodes")] * 6
    name, quick_cells = read_study(Workspace(tmp_path), resolve_study_file("paper", quick=True))
    assert name == "paper-quick" and len({(cell.task, cell.preset) for cell in quick_cells}) == 8
    with pytest.raises(UserError, match="--quick"):
        resolve_study_file("ablation", quick=True)


def test_last_ablation_variant_equals_dyna(tmp_path):
    _, cells = read_study(Workspace(tmp_path), resolve_study_file("ablation", quick=False), seed_count=1)
    last_cell = [cell for cell in cells if cell.variant[:1].isdigit()][-1]
    expected = resolve_settings("dyna", "valve", {"evaluation.rounds": 1})
    assert resolve_settings(last_cell.preset, "valve", last_cell.settings) == expected


def test_parts_inherit_unset_keys_from_study(tmp_path):
    study = {"tasks": "cube", "seeds": 1, "steps": 90, "settings": {"td3": {"tau": 0.5}}}
    parts = [{"seeds": [7]}, {"tasks": "valve", "episodes": 3, "settings": {"td3.batch_size": 8}}]
    _, cells = read_study(Workspace(tmp_path), write_yaml(tmp_path / "s.yaml", study | {"parts": parts}))
    assert [(cell.title, cell.settings) for cell in cells] == [
        ("cube, dyna, 90 steps, seed 7", {"td3.tau": 0.5}),
        ("valve, dyna, 3 episodes, seed 0", {"td3.tau": 0.5, "td3.batch_size": 8}),
    ]
    ambiguous = study | {"parts": [{}, {"settings": {"td3.batch_size": 8}}]}
    with pytest.raises(UserError, match="Name a variant"):
        read_study(Workspace(tmp_path), write_yaml(tmp_path / "ambiguous.yaml", ambiguous))
