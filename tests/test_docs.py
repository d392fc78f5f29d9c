import json
import re

import pytest
from support import PROJECT_ROOT

from griplab.components.settings import Settings
from griplab.flows.presets import flatten_settings

PAGES = [PROJECT_ROOT / "README.md", PROJECT_ROOT / "datasets/README.md", *sorted(PROJECT_ROOT.glob("docs/*.md"))]


def test_settings_page_lists_every_setting_with_its_default():
    documented_defaults = re.findall(
        r"^\| `([\w.]+)` \| `(.+?)` \|", (PROJECT_ROOT / "docs/settings.md").read_text(), re.MULTILINE
    )
    defaults = flatten_settings(Settings().model_dump(mode="json"))
    assert dict(documented_defaults) == {key: json.dumps(value).replace('"', "") for key, value in defaults.items()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT_ROOT)))
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
