"""Real nats-server processes and network faults, for tests."""

from natsoc.testing._cluster import Cluster
from natsoc.testing._given import given
from natsoc.testing._proxy import FaultProxy
from natsoc.testing._recorded import recorded
from natsoc.testing._server import Server

__all__ = ["Cluster", "FaultProxy", "Server", "given", "recorded"]
