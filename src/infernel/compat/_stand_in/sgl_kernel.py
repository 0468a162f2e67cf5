"""What `import sgl_kernel` finds in a process that has this folder on its path. It gives its place to infernel's."""

import sys

from infernel.compat import install

del sys.modules[__name__]
install("sgl_kernel")
