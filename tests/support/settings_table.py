"""Writes the table at the end of docs/configuration.md from the schema."""

import json

from myelin.common.settings import walk
from myelin.trainer.config import Config
from tests.support.ranks import ROOT

PAGE = ROOT / "docs/configuration.md"
HEADER = "| Setting | Default | Meaning |\n|---|---|---|\n"


def current_page():
    rows = []
    for key, declared, value in walk(Config()):
        default = "" if value is None else f"`{json.dumps(value).strip(chr(34))}`"
        choices = ", ".join(f"`{str(choice).lower()}`" for choice in declared.choices)
        meaning = declared.help.replace("|", r"\|") + (f" One of {choices}." if choices else "")
        rows.append(f"| `{key}`{' *' * declared.defines_run} | {default} | {meaning} |\n")
    return PAGE.read_text().partition(HEADER)[0] + HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(current_page())
