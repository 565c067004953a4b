"""Programs written against release 0.1 keep working."""

import importlib

import pytest

RELEASED = """
    book.building.build_book book.evidence.Evidence cases.find_case cases.Scope chapter.Chapter checks.find_edge
    cli.main commands.run.command comparing.compare_runs doctor.catalogue.__doc__ doctor.pages.__doc__
    doctor.text.__doc__ downloads.fetch execute.execute exhibits.Figure figures.new_figure figures.GOOD
    lessons.data.load lessons.review.__doc__ link.Link parameters.declared_parameters publishing.publish
    records.Finding records.LOST_LINK reproducer.make_reproducer running.run_stack specimens.PACKAGES stack.Stack
    cases.Message cases.Report cases.Sign comparing.Kind doctor.catalogue.Entry
    doctor.report.Remark doctor.report.Report
    stacks_file.read_stacks store.load_run targets.__doc__ worker.oracle.judge worker.plant.plant
"""


@pytest.mark.parametrize("name", RELEASED.split())
def test_a_released_name_imports(name):
    module, _, attribute = name.rpartition(".")
    assert getattr(importlib.import_module(f"casebook.{module}"), attribute)


def test_a_former_name_is_the_same_module_and_not_a_copy():
    from casebook.lessons import data as former

    from casebook.notebook.lessons import data

    assert former is data
    assert data.__spec__.name == "casebook.notebook.lessons.data"


def test_a_module_that_never_was_is_still_missing():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("casebook.book.nothing")
