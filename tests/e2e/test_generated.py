from tests import ROOT
from tests.generated import generated_files


def test_generated_files_are_current():
    files = generated_files()
    stale = [
        str(path.relative_to(ROOT)) for path, text in files.items() if path.read_text() != text
    ]
    assert stale == [], "run `make generate`"
    assert set((ROOT / "schemas" / "json").iterdir()) <= set(files)
    provisioned = [*ROOT.glob("deploy/grafana/**/*.*"), *ROOT.glob("deploy/prometheus/*")]
    assert set(provisioned) <= set(files)
