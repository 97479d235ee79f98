"""The operator library: NumPy-like functions that build the graph. Both frontends and custom converters use it.

Values never promote: `cast` operands to one dtype first. Python numbers and symbolic sizes take the value's dtype.
"""

# ruff: noqa: F403
from truefuse.ir import DType as DType
from truefuse.ir import Value as Value
from truefuse.ops.control import *
from truefuse.ops.creation import *
from truefuse.ops.elementwise import *
from truefuse.ops.indexing import *
from truefuse.ops.linalg import *
from truefuse.ops.reduction import *
from truefuse.ops.shape import *
