"""The helpers that Optimum imports. The other modules are the real package's, if it is there."""

import sys
from pkgutil import extend_path

__path__ = extend_path(__path__, __name__)
# Those import each other as top-level modules.
sys.path.extend(__path__[1:])
