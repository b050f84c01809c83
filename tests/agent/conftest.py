import pytest

from tests.agent.node import Node


@pytest.fixture
def node(machine):
    node = Node(machine)
    yield node
    node.close()
