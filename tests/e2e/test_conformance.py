from skyiac.testing import Conformance


class TestLocal(Conformance):
    pass
