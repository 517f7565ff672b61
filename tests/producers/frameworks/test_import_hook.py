"""when_imported()."""

import importlib
import importlib.machinery
import importlib.resources
import importlib.util
import pkgutil
import sys
import uuid
import zipfile

import pytest

from gputrail.producers.frameworks.import_hook import when_imported


@pytest.fixture
def name(tmp_path, monkeypatch):
    """A package that can be imported, and has not been."""
    name = f"package_{uuid.uuid4().hex}"
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").write_text("loader = __loader__, __spec__.loader\nvalue = 1")
    (tmp_path / name / "part.py").write_text("value = 2")
    monkeypatch.syspath_prepend(tmp_path)
    return name


def watch(name):
    seen = []
    when_imported(name, lambda module: seen.append(module.value))
    return seen


def test_it_runs_once_when_the_import_ends_or_at_once(name):
    package, part = watch(name), watch(f"{name}.part")
    assert package == []
    importlib.reload(importlib.import_module(name))
    assert (package, part, watch(name)) == ([1], [], [1])
    importlib.import_module(f"{name}.part")
    assert (package, part) == ([1], [2])


def test_the_module_never_sees_our_loader(name):
    watch(name)
    module = importlib.import_module(name)
    loaders = (*module.loader, module.__loader__, module.__spec__.loader)
    assert set(map(type, loaders)) == {importlib.machinery.SourceFileLoader}
    assert pkgutil.get_data(name, "part.py") == b"value = 2"


def test_looking_for_it_neither_runs_the_callback_nor_uses_it_up(name):
    seen = watch(name)
    spec = importlib.util.find_spec(name)
    assert isinstance(spec.loader, importlib.machinery.SourceFileLoader)
    assert "value = 1" in spec.loader.get_source(name)
    assert (seen, name in sys.modules) == ([], False)
    assert (importlib.resources.files(name) / "part.py").is_file()
    assert seen == [1]


def test_a_lazy_module_stays_lazy(name):
    seen = watch(name)
    spec = importlib.util.find_spec(name)
    spec.loader = importlib.util.LazyLoader(spec.loader)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert seen == []
    assert (module.value, seen) == (1, [1])


def test_a_zip_file_and_a_failed_first_import(name, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr(f"{name}_zip.py", "import os\nvalue = os.environ['THE_VALUE']")
    monkeypatch.syspath_prepend(tmp_path / "all.zip")
    seen = watch(f"{name}_zip")
    with pytest.raises(KeyError):
        importlib.import_module(f"{name}_zip")
    monkeypatch.setenv("THE_VALUE", "set")
    importlib.import_module(f"{name}_zip")
    assert seen == ["set"]


@pytest.mark.parametrize("position", [0, 1])
def test_another_hook_that_asks_all_the_finders_works_too(name, monkeypatch, position):
    class Other:
        busy, found = False, ()

        def find_spec(self, wanted, path=None, target=None):
            if wanted != name or self.busy:
                return None
            self.busy, self.found = True, (wanted,)
            return importlib.util.find_spec(wanted)

    seen = watch(name)
    ours = next(f for f in sys.meta_path if f.__module__ == when_imported.__module__)
    finders = [ours, *(finder for finder in sys.meta_path if finder is not ours)]
    finders.insert(position, other := Other())
    monkeypatch.setattr(sys, "meta_path", finders)
    importlib.import_module(name)
    assert (seen, other.found) == ([1], (name,))


def test_a_failing_callback_gives_one_warning_and_the_others_run(name, capsys):
    for _ in range(2):
        when_imported(name, lambda module: 1 / 0)
    seen = watch(name)
    importlib.import_module(name)
    assert seen == [1]
    assert capsys.readouterr().err.count(f"cannot hook {name}: ZeroDivisionError") == 1
