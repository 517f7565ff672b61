"""The files that are made from the code. `make generate` runs this to rewrite them."""

import re

from gputrail.schemas.config.settings import settings_table
from gputrail.schemas.models.json_schemas import MODELS, json_schema
from gputrail.sinks.exports.grafana.files import grafana_files
from gputrail.sinks.query.reference import reference_page
from tests import ROOT


def generated_files():
    files = {ROOT / "schemas" / "json" / f"{m.__name__}.json": json_schema(m) for m in MODELS}
    files[ROOT / "docs" / "views.md"] = reference_page()
    commands = ROOT / "docs" / "commands.md"
    files[commands] = re.sub(
        r"(?m)^\| Variable \|.*\n(\|.*\n)*", lambda _: settings_table(), commands.read_text()
    )
    for_compose = grafana_files(
        "http://serve:4318", "http://prometheus:9090", "/run/secrets/gputrail_token"
    )
    return files | {ROOT / "deploy" / name: text for name, text in for_compose.items()}


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
