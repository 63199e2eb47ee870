"""`Guard` holds back what a signal handler raises, with or without CPython's private module."""

import pytest
from scripts import output_of


@pytest.mark.parametrize("module", ["_signal", "signal"])
def test_ctrl_c_is_raised_only_once_the_call_has_ended(tmp_path, module):
    source = f"""
        import signal, sys

        signal.signal(signal.SIGINT, signal.default_int_handler)
        if {module == "signal"}:
            del sys.modules["_signal"]
        from envloom._util import interrupts

        def call():
            signal.raise_signal(signal.SIGINT)
            print(interrupts._signal.__name__)

        guard = interrupts.Guard()
        guard.defers = True
        try:
            guard.run(call)
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert output_of(tmp_path, source).split() == [module, "interrupted"]
