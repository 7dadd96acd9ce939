from types import SimpleNamespace

import pytest

from sser_hpc.report.sections.protocol import _describe_validation_use


@pytest.mark.parametrize(
    ("method", "section", "validation_speakers", "is_described"),
    [
        ("finetune", "finetune", {"corpus": ["a"]}, True),
        ("finetune", "finetune", {}, False),
        ("probe", "probe", {"corpus": ["a"]}, False),
        ("uninstalled", "method_options", {"corpus": ["a"]}, False),
    ],
)
def test_only_a_method_that_describes_its_refit_is_reported(method, section, validation_speakers, is_described):
    run = SimpleNamespace(protocol=SimpleNamespace(speakers=SimpleNamespace(validation=validation_speakers)))
    group = SimpleNamespace(settings={"method": method, section: {"refit": True, "keep": "auto"}}, done_runs=[run])
    assert ("fitted to the validation speakers" in (_describe_validation_use(group) or "")) == is_described
