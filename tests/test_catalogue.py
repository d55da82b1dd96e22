"""The tables agree with the code that they describe."""

from pkgutil import resolve_name

from fabench.catalogue import FIGURES, KERNELS
from fabench.contenders import Contender
from fabench.results import COLUMNS, Record


def test_every_metric_is_a_field_and_a_column():
    assert set(FIGURES) <= set(Record.model_fields) & set(COLUMNS)


def test_every_kernel_names_a_contender_and_presets_its_own_options():
    for kernel in KERNELS.values():
        assert issubclass(resolve_name(f"fabench.contenders.{kernel.contender}"), Contender)
        assert set(kernel.preset) <= set(kernel.options)
