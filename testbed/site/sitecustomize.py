"""Points at the bridge the one outside probe of Ray's that has no switch.

Ray learns its own address by connecting a socket to a public name server. This changes that
default as Ray loads, and leaves programs that do not import Ray alone.
"""

import importlib.machinery
import os
import sys


class Redirect:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "ray._private.services":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_redirect(module):
            load(module)
            probe = module.node_ip_address_from_perspective
            bridge = os.environ["LOCKSTEP_TESTBED_BRIDGE"] + ":53"
            module.node_ip_address_from_perspective = lambda address=None: probe(address or bridge)

        spec.loader.exec_module = load_and_redirect
        return spec


sys.meta_path.insert(0, Redirect)
