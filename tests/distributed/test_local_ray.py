import os
from ipaddress import ip_address

import psutil
import pytest
from support import mlp

import gradstep as gs


def test_a_local_ray_stays_on_loopback_and_leaves_nothing():
    environment, before = dict(os.environ), psutil.Process().children(recursive=True)
    with gs.local_ray(num_cpus=0, object_store_memory=2**27):
        started = [p for p in psutil.Process().children(recursive=True) if p not in before]
        sockets = [s for process in started for s in process.net_connections()]
        addresses = [ip_address(end.ip) for s in sockets for end in (s.laddr, s.raddr) if end]
        assert addresses
        assert all((getattr(a, "ipv4_mapped", None) or a).is_loopback for a in addresses)
        with pytest.raises(RuntimeError, match="started before"), gs.local_ray():
            pass
    assert not psutil.wait_procs(started, timeout=60)[1]
    assert os.environ["HOME"] == environment["HOME"]
    with pytest.raises(RuntimeError, match="needs a running Ray"):
        gs.SGD(mlp(), replicas=gs.ParameterServer("too late", 1))


def test_bad_arguments():
    with pytest.raises(ValueError, match="aggregate"):
        gs.ParameterServer("name", 3, aggregate=2, asynchronous=True)
    with pytest.raises(ValueError, match="workers"):
        gs.ParameterServer("name", 0)
    with pytest.raises(TypeError, match="name"):
        gs.ParameterServer(3, 3)
